"""Say where another layout than the given one takes clearly fewer cycles."""

from ..records.figures import own_status
from .run import Row, Run

_CLEARLY_FEWER = 0.1


def cheaper_layouts(run: Run) -> dict[str, str]:
    """A sentence for each test and target that has one."""
    hints = {f"{row.name} on {row.target}": _cheaper_layout(row) for row in run.rows}
    return {place: hint for place, hint in hints.items() if hint}


def _cheaper_layout(row: Row) -> str | None:
    first, *others = row.entries
    # After a fallback, fewer cycles can mean that the CPU does more.
    if not first.estimates or own_status(first) not in ("delegated", "over_budget"):
        return None
    cycles = {
        str(entry.layout): entry.estimates.cycles
        for entry in others
        if entry.estimates
        and own_status(entry) == "delegated"
        and len(entry.cpu_ops) <= len(first.cpu_ops)
    }
    usual = first.estimates.cycles
    least = min(cycles.values(), default=usual)
    if usual - least < max(_CLEARLY_FEWER * usual, 1):
        return None
    cheapest = [layout for layout in cycles if cycles[layout] == least]
    name = "channels_last" if "channels_last" in cheapest else cheapest[0]
    hint = (
        f"{name} takes {100 - 100 * least / usual:.0f} % fewer cycles than {first.layout} "
        f"({least:,} against {usual:,})."
    )
    other = row.cells[name]
    reordered = [
        side
        for side, theirs, ours in (
            ("input", other.program_inputs, first.program_inputs),
            ("output", other.program_outputs, first.program_outputs),
        )
        if [t and t.dim_order for t in theirs] != [t and t.dim_order for t in ours]
    ]
    if reordered:
        hint += f" The firmware then has the {' and '.join(reordered)} in another order."
    return hint
