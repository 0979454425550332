"""Cut an output into the operands of the `cat` and `stack` ops that it was put together from."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Size, Tensor
from torch.fx import Node, map_arg

from ..graphs.exported import short_name, traced_shape

_JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")
_MOVES = (
    *("permute", "transpose", "swapaxes", "movedim", "t", "mT", "numpy_T", "flip", "roll"),
    *("flatten", "unflatten", "squeeze", "unsqueeze", "slice", "select", "narrow"),
    *("expand", "repeat", "pixel_shuffle"),
)
_RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as")
_KEEPS_POSITIONS = ("contiguous", "clone", "detach", "alias", "to", "dropout")


def parts_of(output: Any, shapes: Mapping[Node, Size] | None = None) -> dict[str, Tensor]:
    """A mask for each part, by its name. Empty for an output that is all of a piece.

    `shapes` are those of one call, if they are not the traced ones.
    """
    labels = _Labels(shapes or {}).of(output)
    if labels is None or len(present := labels.unique().tolist()) < 2:
        return {}
    masks = [labels == label for label in present]
    return {_slab(mask) or f"part {n + 1} of {len(masks)}": mask for n, mask in enumerate(masks)}


class _Labels:
    """Sends a tensor of operand numbers through the ops that follow a join."""

    def __init__(self, shapes: Mapping[Node, Size]) -> None:
        self._shapes = shapes
        self._numbers = count()
        self._known: dict[Node, Tensor | None] = {}

    def of(self, node: Any) -> Tensor | None:
        if self._shape(node) is None:
            return None
        if node not in self._known:
            self._known[node] = self._follow(node)
        return self._known[node]

    def _follow(self, node: Any) -> Tensor | None:
        name, sources = short_name(node), node.all_input_nodes
        if name in _JOINS and all(self._shape(source) is not None for source in sources):
            args, kwargs = map_arg((node.args, node.kwargs), self._of_operand)
            return node.target(*args, **kwargs)  # type: ignore[no-any-return]
        if name in (*_MOVES, *_RESHAPES) and (labels := self.of(sources[0])) is not None:
            if name in _RESHAPES:
                return labels.reshape(self._shape(node) or ())
            return node.target(labels, *node.args[1:], **node.kwargs) if len(sources) == 1 else None
        if name in _KEEPS_POSITIONS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            alike = (
                self.of(source) for source in sources if self._shape(source) == self._shape(node)
            )
            return next((labels for labels in alike if labels is not None), None)
        return None

    def _shape(self, node: Any) -> tuple[int, ...] | None:
        traced = traced_shape(node.meta.get("val")) if isinstance(node, Node) else None
        return traced and tuple(self._shapes.get(node, traced))

    def _of_operand(self, node: Node) -> Tensor:
        labels = self.of(node)
        return (
            torch.full(self._shape(node) or (), next(self._numbers)) if labels is None else labels
        )


def _slab(mask: Tensor) -> str | None:
    """The name of a part that is one range of one dim."""
    positions = mask.nonzero()
    for dim, size in enumerate(mask.shape):
        first, last = int(positions[:, dim].min()), int(positions[:, dim].max())
        if (last - first + 1) * (mask.numel() // size) == len(positions):
            span = f"{first}-{last}" if last > first else str(first)
            if dim == 1:
                return f"channels {span}" if last > first else f"channel {span}"
            return f"{span} of dim {dim}"
    return None
