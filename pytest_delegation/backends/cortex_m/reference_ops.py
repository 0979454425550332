"""Run a Cortex-M program on the Python ops that ExecuTorch has for each kernel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ...graphs.exported import called_op, named_arguments, schema_of
from ...isolation.blame import call_out
from ...runtime.interpreter import Device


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


def convolutions_in_int64() -> AbstractContextManager[Any]:
    """The reference ops convolve in int32, for which torch has no dilated convolution."""
    conv2d = F.conv2d

    def widened(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = tree_map_only(Tensor, Tensor.long, (args, kwargs))
        return call_out(conv2d, *args, **kwargs).int()

    return patch.object(F, "conv2d", widened)
