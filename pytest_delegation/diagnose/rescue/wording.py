"""The paragraphs of a failure that show what brings the accuracy back, and at what cost."""

from collections.abc import Iterator, Sequence

from ...figures import shown
from ...findings import Accuracy
from ...result import Fix, Result, Status
from ...wording import Paragraph, Snippet, Verbatim, at_most, indented, with_margin
from ..wording import needed_by

# A plan that does not pass is still worth its code if it gains this much.
_WORTH_PASTING_DB = 3.0
_MOST_TRIALS = 5


def rescues(result: Result) -> Iterator[Paragraph]:
    fixes = [fix for fix in result.fixes if fix.changes_quantizer]
    if fixes:
        yield _table(fixes, result)
    shown_above = {fix.summary for fix in fixes}
    trials = [trial for trial in result.quick_trials if trial.summary not in shown_above]
    if trials and not any(fix.helps for fix in fixes):
        trials.sort(key=lambda trial: -(trial.sqnr_db or 0))
        figures = ("" if t.sqnr_db is None else f"{t.sqnr_db:5.1f} dB  " for t in trials)
        lines = [Verbatim(f"{db}{t.summary}") for db, t in zip(figures, trials, strict=True)]
        yield ["Tried in PyTorch alone, the best first:", *indented(at_most(lines, _MOST_TRIALS))]
    if fixes and _is_worth_pasting(fixes[0], result):
        yield _how(fixes[0], result)
    if result.quick_trials and result.fixes_cut_short:
        yield ["The search stopped at its limit, so there may be a better fix."]


def _is_worth_pasting(fix: Fix, result: Result) -> bool:
    if fix.status != Status.DEGRADED:
        return fix.helps
    before, after = (each.sqnr_db if each else None for each in (result.accuracy, fix.accuracy))
    return before is not None and after is not None and after >= before + _WORTH_PASTING_DB


def _table(fixes: Sequence[Fix], result: Result) -> list[str]:
    cycles = result.estimates.cycles if result.estimates else None
    ram = result.memory.ram_bytes if result.memory else None
    missed = {each.name for each in result.shortfalls}

    def cells(accuracy: Accuracy | None, own_cycles: int | None, own_ram: int | None) -> list[str]:
        more = round(100 * (own_cycles / cycles - 1)) if cycles and own_cycles else 0
        metric = accuracy.metric_quantized if accuracy else None
        agreement = accuracy.agreement if accuracy and "min_agreement" in missed else None
        return [
            "" if accuracy is None or accuracy.sqnr_db is None else f"{accuracy.sqnr_db:.1f}",
            "" if agreement is None else shown("agreement", agreement),
            "" if metric is None else shown("metric", metric),
            f"{own_cycles:,}" if own_cycles else "",
            f"{more:+} %" if more else "",
            f"{own_ram:,}" if own_ram else "",
        ]

    head = ["dB", "agreement", "metric", "cycles", "", "RAM"]
    rows = [cells(result.accuracy, cycles, ram)]
    rows += [cells(fix.accuracy, fix.cycles, fix.ram_bytes) for fix in fixes]
    columns = [n for n in range(len(head)) if any(row[n] for row in rows)]
    widths = {n: max(len(row[n]) for row in (head, *rows)) for n in columns}
    heading, own, *others = (
        "  ".join(row[n].rjust(widths[n]) for n in columns) for row in (head, *rows)
    )
    lines: list[str] = [Verbatim(f"  {heading}"), Verbatim(f"  {own}  as it is")]
    for fix, figures in zip(fixes, others, strict=True):
        mark = ">" if fix is fixes[0] and _is_worth_pasting(fix, result) else " "
        lines.append(Verbatim(f"{mark} {figures}  {fix.summary}"))
        lines += [Verbatim(f"{' ' * len(figures)}      {each}") for each in fix.remaining[:2]]
    title = "Tried, cheapest first:"
    if not any(fix.status == Status.DELEGATED for fix in fixes):
        title = "Tried, and nothing passes. These came nearest:"
    note = ["Cycles leave out the ops on the CPU."] if cycles and result.cpu_ops else []
    return [title, *(with_margin(line, "  ") for line in (*lines, *note))]


def _how(fix: Fix, result: Result) -> Paragraph:
    verdict = "passes" if fix.status == Status.DELEGATED else "mends a part"
    lines = [f"The marked one {verdict}. {fix.goes}:", Snippet(fix.code), *needed_by([fix])]
    if "samples" in fix.definitions[-1]:
        lines += indented(["In an export script, samples are the tuples that you calibrate with."])
    if result.accuracy and result.accuracy.data != "evaluation":
        lines += indented(["It was fitted to the data that judged it. Pass evaluation to be sure."])
    return lines
