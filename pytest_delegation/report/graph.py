"""Where the boxes of the lowered graph stand in its picture. Each is as high as its text needs."""

import textwrap
from dataclasses import dataclass

from ..result import Result
from ..wording import module_name

# The characters that fit a box, in the two sizes of type.
_LABEL_WIDTH, _DETAIL_WIDTH = 47, 56
_LINE, _PADDING, _GAP = 15, 10, 16


@dataclass(frozen=True)
class Box:
    kind: str
    label: list[str]
    detail: list[str]
    # The positions of the boxes that feed it.
    inputs: tuple[int, ...]
    top: int

    @property
    def bottom(self) -> int:
        return self.top + _PADDING + _LINE * (len(self.label) + max(len(self.detail), 1))

    def baseline(self, line: int) -> int:
        return self.top + 2 + _LINE * (line + 1)


def boxes_of(result: Result) -> list[Box]:
    boxes: list[Box] = []
    for node in result.graph:
        labels = {"delegate": f"{result.device} partition", "cpu": f"CPU: {node.label}"}
        detail = module_name(node.detail) if node.kind in ("cpu", "kernel") else node.detail
        boxes.append(
            Box(
                node.kind,
                textwrap.wrap(labels.get(node.kind, node.label), _LABEL_WIDTH),
                textwrap.wrap(detail, _DETAIL_WIDTH),
                node.inputs,
                top=boxes[-1].bottom + _GAP if boxes else 2,
            )
        )
    return boxes
