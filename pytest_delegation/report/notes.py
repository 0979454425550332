"""What a run has to say beside its verdict and its failures. Every format lists the same notes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..core.faults import Status
from ..core.figures import delta, label_of
from ..core.findings import op_family
from .baseline.file import describe_keys
from .failure import worded_warnings
from .paragraphs.numerics import inferred_state
from .run import Entry, Report, Row, places_of

_NO_KERNEL = (
    "ExecuTorch has no kernel for {}, so it was not tried. "
    "The program loads only if your firmware registers one."
)
_GONE = (
    "The tests of these entries in the baseline are gone. To remove the entries, add "
    "--delegation-prune-baseline to an update of a complete run."
)
_CLEARLY_FEWER = 0.1


@dataclass(frozen=True)
class Section:
    heading: str
    # By each note's text, the tests that it is about.
    notes: dict[str, list[str]]
    # What stands before each note where there is no room for the heading.
    lead: str = ""
    # The notes weaken a pass, and may quote the user's names.
    is_warning: bool = False
    # A report with little room lists this many tests for each note.
    most_places: int = 5


def sections_of(run: Report) -> list[Section]:
    """All sections that have a note."""
    sections = [*notices_of(run), unused_allow(run), cheaper_layouts(run)]
    return [section for section in sections if section.notes]


def notices_of(run: Report) -> list[Section]:
    """The sections that a run shows unasked, since a bare pass would hide them."""
    entries = run.entries
    gone = {_GONE: describe_keys(run.unused_entries)} if run.unused_entries else {}
    # Only an update of the baseline lets a worse figure pass.
    moved = notes_on(entries, _moved("worse")) | notes_on(entries, _moved("better"))
    # These two have no warning code: a team with such a kernel or state must pass a strict run.
    kernels = notes_on(entries, _kernels_to_bring)
    state = notes_on(entries, lambda entry: filter(None, [inferred_state(entry)]))
    return [
        Section("Warnings", notes_on(entries, worded_warnings), "Warning: ", is_warning=True),
        Section("Kernels that the firmware must bring", kernels, is_warning=True),
        Section("State that the data shows", state, is_warning=True),
        Section("Changes that pass", moved),
        Section("Baseline entries whose tests are gone", gone, most_places=10),
    ]


def notes_on(
    entries: Iterable[Entry], texts_of: Callable[[Entry], Iterable[str]]
) -> dict[str, list[str]]:
    """Each text once, with the tests that have it."""
    having: dict[str, list[Entry]] = {}
    for entry in entries:
        for text in texts_of(entry):
            having.setdefault(text, []).append(entry)
    return {text: places_of(own) for text, own in having.items()}


def _kernels_to_bring(entry: Entry) -> Iterator[str]:
    for kernel in entry.missing_kernels:
        if op_family(kernel) in entry.allowed_families:
            yield _NO_KERNEL.format(kernel)


def _moved(direction: str) -> Callable[[Entry], Iterator[str]]:
    def texts_of(entry: Entry) -> Iterator[str]:
        names = getattr(entry.baseline, direction, ())
        steps = [f"{label_of(each)} {delta(each)}" for each in entry.changes if each.key in names]
        if steps and not entry.check_failed:
            yield f"{direction.capitalize()} than the baseline: {', '.join(steps)}"

    return texts_of


def unused_allow(run: Report) -> Section:
    notes: dict[str, list[str]] = {}
    for test, ops in run.unused_allow.items():
        notes.setdefault(f"no case in this run needed {', '.join(ops)}", []).append(test)
    return Section("Unused entries of allow", notes, "Unused allow: ")


# A layout that takes clearly fewer cycles than a test's first.


class CheaperLayout(NamedTuple):
    first: Entry
    cheapest: Entry

    @property
    def saving(self) -> str:
        share = 1 - _cycles(self.cheapest) / _cycles(self.first)
        return f"{self.cheapest.layout} takes {100 * share:.0f} % fewer cycles"

    @property
    def sentences(self) -> str:
        first, other = self
        text = f"{self.saving} than {first.layout} ({_cycles(other):,} against {_cycles(first):,})."
        reordered = [
            side
            for side, theirs, ours in (
                ("input", other.program_inputs, first.program_inputs),
                ("output", other.program_outputs, first.program_outputs),
            )
            if [t and t.dim_order for t in theirs] != [t and t.dim_order for t in ours]
        ]
        if reordered:
            text += f" The firmware then has the {' and '.join(reordered)} in another order."
        return text


def cheaper_layouts(run: Report) -> Section:
    notes: dict[str, list[str]] = {}
    for row in run.rows:
        if cheaper := cheaper_layout(row):
            notes.setdefault(cheaper.sentences, []).append(f"{row.name} on {row.target}")
    return Section("Cheaper layouts", notes, "Cheaper layout: ")


def cheaper_layout(row: Row) -> CheaperLayout | None:
    first, *others = row.entries
    # After a fallback, fewer cycles can mean that the CPU does more.
    if not first.estimates or first.own_status not in (Status.DELEGATED, Status.OVER_BUDGET):
        return None
    sound = (
        entry
        for entry in others
        if entry.estimates
        and entry.own_status == Status.DELEGATED
        and len(entry.cpu_ops) <= len(first.cpu_ops)
    )
    cheapest = min(sound, key=lambda e: (_cycles(e), e.layout != "channels_last"), default=first)
    is_clear = _cycles(first) - _cycles(cheapest) >= max(_CLEARLY_FEWER * _cycles(first), 1)
    return CheaperLayout(first, cheapest) if is_clear else None


def _cycles(entry: Entry) -> int:
    return entry.estimates.cycles if entry.estimates else 0
