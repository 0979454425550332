"""The targets side by side: how each fared, and what the model costs on it."""

from collections.abc import Iterable, Sequence

from ..records.figures import figures_of
from ..records.result import Result

_HEADINGS = {
    "cycles": "Cycles",
    "ram_bytes": "RAM",
    "sram_bytes": "NPU SRAM",
    "dram_bytes": "NPU DRAM",
    "flash_bytes": "Flash",
    "pte_bytes": ".pte",
}


def render(results: Sequence[Result]) -> list[str]:
    """A row per target and status, so that a failure's figures never mix with a pass's."""
    groups: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        groups.setdefault(str(result.target), {}).setdefault(result.status, []).append(result)
    figures = [name for name in _HEADINGS if any(_values(name, results))]
    rows = [["Target", "Status", "Layouts", *(_HEADINGS[name] for name in figures)]]
    for target, by_status in groups.items():
        total = sum(map(len, by_status.values()))
        for status, alike in by_status.items():
            layouts = f"{len(alike)} of {total}" if alike[0].layout else "-"
            spans = (_span(_values(name, alike)) for name in figures)
            rows.append([target, status, layouts, *spans])
    note = "Sizes are in bytes."
    if "cycles" in figures:
        note += " Cycles are the NPU's, estimated. Ranges span the layouts."
    return [*_aligned(rows), *([note] if figures else [])]


def _values(name: str, results: Iterable[Result]) -> list[int | None]:
    return [getattr(figures_of(result), name) for result in results]


def _span(values: Iterable[int | None]) -> str:
    ordered = sorted(value for value in values if value is not None)
    ends = dict.fromkeys([*ordered[:1], *ordered[-1:]])
    return "-".join(f"{end:,}" for end in ends) or "-"


def _aligned(rows: list[list[str]]) -> list[str]:
    """The target and the status to the left, and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position < 2 else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
