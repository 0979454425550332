"""Run a Cortex-M program on the Python ops that ExecuTorch has for each kernel."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...execute.graphs.exported import called_op, named_arguments, schema_of
from ...execute.lowered_graph import Device
from ...upstream.arm import convolutions_in_int64


class ReferenceDevice(Device):
    def run_node(self, node: Node) -> Any:
        is_dilated = max(named_arguments(node).get("dilation") or [1]) > 1
        with (
            convolutions_in_int64()
            if is_dilated and "cortex_m" in called_op(node)
            else nullcontext()
        ):
            value = super().run_node(node)
        for each in tree_leaves(value) if schema_of(node) else ():
            if isinstance(each, Tensor) and each.dtype in (torch.int8, torch.int16):
                self.activations.append([each.numpy().copy()])
        return value
