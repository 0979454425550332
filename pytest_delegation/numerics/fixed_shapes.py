"""Tensors are compared element by element, which needs dense ones whose shape is fixed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..graphs.exported import called_op
from ..graphs.sizes import traced_shape
from ..records.errors import ToolError
from .programs import Program


@contextmanager
def fixed_shapes_assumed(program: Program) -> Iterator[None]:
    """Blame a failure on an op such as `nonzero`. Shapes that happen to agree are compared."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        for node in program.graph.nodes:
            if any(map(_has_no_fixed_shape, tree_leaves(node.meta.get("val")))):
                problem = f"The size of what {called_op(node)} returns depends on the data."
                raise ToolError(
                    f"{problem} Only fixed shapes can be compared.", transient=False
                ) from error
        raise


def _has_no_fixed_shape(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout != torch.strided or traced_shape(value) is None
