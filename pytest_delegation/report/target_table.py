"""The targets side by side: how each fared, and what the model costs on it."""

from collections.abc import Iterable, Sequence

from ..records.result import Result

_FIGURES = {
    "Cycles": "cycles",
    "SRAM bytes": "sram_bytes",
    "Flash bytes": "flash_bytes",
    "DRAM bytes": "dram_bytes",
}


def render(results: Sequence[Result]) -> list[str]:
    """A row per target and status, so that a failure's figures never mix with a pass's."""
    groups: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        groups.setdefault(str(result.target), {}).setdefault(result.status, []).append(result)
    estimates = [result.estimates for result in results if result.estimates]
    figures = dict(_FIGURES)
    if not any(estimate.dram_bytes for estimate in estimates):
        del figures["DRAM bytes"]
    rows = [["Target", "Status", "Layouts", *figures]]
    for target, by_status in groups.items():
        total = sum(map(len, by_status.values()))
        for status, alike in by_status.items():
            layouts = f"{len(alike)} of {total}" if alike[0].layout else "-"
            measured = [result.estimates for result in alike if result.estimates]
            spans = (_span(getattr(each, name) for each in measured) for name in figures.values())
            rows.append([target, status, layouts, *spans])
    note = ["Figures are estimates for the NPU alone. A range spans the layouts."]
    return [*_aligned(rows), *(note if estimates else [])]


def _span(values: Iterable[int]) -> str:
    ordered = sorted(values)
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
