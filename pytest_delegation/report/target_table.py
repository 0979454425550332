"""The targets side by side: how each fared, and what the model costs on it."""

from collections.abc import Callable, Iterable, Sequence

from ..records.result import Result

_FIGURES: dict[str, Callable[[Result], int | None]] = {
    "Cycles": lambda result: result.estimates.cycles if result.estimates else None,
    "RAM": lambda result: result.memory.ram_bytes if result.memory else None,
    "NPU SRAM": lambda result: result.estimates.sram_bytes if result.estimates else None,
    "NPU DRAM": lambda result: result.estimates.dram_bytes if result.estimates else None,
    "Flash": lambda result: result.estimates.flash_bytes if result.estimates else None,
    ".pte": lambda result: result.memory.pte_bytes if result.memory else None,
}


def render(results: Sequence[Result]) -> list[str]:
    """A row per target and status, so that a failure's figures never mix with a pass's."""
    groups: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        groups.setdefault(str(result.target), {}).setdefault(result.status, []).append(result)
    figures = {name: of for name, of in _FIGURES.items() if any(map(of, results))}
    rows = [["Target", "Status", "Layouts", *figures]]
    for target, by_status in groups.items():
        total = sum(map(len, by_status.values()))
        for status, alike in by_status.items():
            layouts = f"{len(alike)} of {total}" if alike[0].layout else "-"
            spans = (_span(map(of, alike)) for of in figures.values())
            rows.append([target, status, layouts, *spans])
    note = "Sizes are in bytes."
    if "Cycles" in figures:
        note += " Cycles are the NPU's, estimated. Ranges span the layouts."
    return [*_aligned(rows), *([note] if figures else [])]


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
