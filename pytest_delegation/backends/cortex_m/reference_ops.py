"""Run a Cortex-M program on the Python ops that ExecuTorch has for each kernel."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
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


# Programs from `load` may run in several threads, and a patch must be undone in order.
_patching = threading.RLock()


@contextmanager
def convolutions_in_int64() -> Iterator[None]:
    """The reference ops convolve in int32, for which torch has no dilated convolution."""
    from executorch.backends.cortex_m.ops import operators

    def widened(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = tree_map_only(Tensor, Tensor.long, (args, kwargs))
        return call_out(F.conv2d, *args, **kwargs).int()

    # Only the reference ops get it, since other threads may be running float models.
    with _patching, patch.object(operators, "F", SimpleNamespace(**vars(F) | {"conv2d": widened})):
        yield
