"""The paragraphs of a failure on its cause, its smallest part, and the fixes that were tried."""

from collections.abc import Iterator, Sequence

from ...core.faults import Status
from ...core.figures import shown
from ...core.findings import Accuracy, Cause, op_family
from ...core.result import Fix, Result, gains_accuracy
from ...core.wording import (
    Paragraph,
    Snippet,
    Table,
    at_most,
    counted,
    indented,
    module_name,
    verbatim,
)
from .culprit import worked_around

_NOT_THE_LAYOUT = "The input's layout is not the cause"
_CANONICAL_COPY = "x.clone(memory_format=torch.contiguous_format)"


def layout_cause(result: Result) -> list[str]:
    if result.layout_is_cause is None or not (result.layout_is_cause or _suspects_input(result)):
        return []
    if result.best_layout == "channels_last":
        return _against_channels_last(result)
    odd = [(n, tensor) for n, tensor in enumerate(result.inputs) if not tensor.is_canonical]
    if not result.layout_is_cause:
        # Nobody suspects a layout whose strides are the usual ones.
        return [f"{_NOT_THE_LAYOUT}: it fails with canonical strides too."] if odd else []
    lines = [f"The input's layout causes this: with canonical strides {_passes(result)}."]
    for position, tensor in odd:
        offset = f", storage offset {tensor.storage_offset}" if tensor.storage_offset else ""
        lines += [
            f"    input {position}, shape {tensor.shape}:",
            f"    strides {tensor.strides}{offset}, canonical {tensor.canonical_strides}",
        ]
    if any(tensor.is_contiguous for _, tensor in odd):
        lines.append("    .contiguous() leaves these strides as they are.")
    return [*lines, f"    Export with {_CANONICAL_COPY}."]


def _against_channels_last(result: Result) -> list[str]:
    if not result.layout_is_cause:
        is_the_best = result.layout == result.best_layout
        return [] if is_the_best else [f"{_NOT_THE_LAYOUT}: it fails in channels_last too."]
    lines = [f"The input's layout causes this: in channels_last {_passes(result)}."]
    for position, tensor in enumerate(result.inputs):
        if len(tensor.shape) == 4:
            mended = "x.to(memory_format=torch.channels_last)"
        elif not tensor.is_canonical:
            mended = _CANONICAL_COPY
        else:
            continue
        lines += [
            f"    input {position}, shape {tensor.shape}, strides {tensor.strides}:",
            f"    Export with {mended}.",
        ]
    return lines


def batch_cause(result: Result) -> list[str]:
    if result.batch_one_passes is None:
        return []
    if result.batch_one_passes:
        return [f"The batch size causes this: with batch 1 {_passes(result)}. Export with x[:1]."]
    cleared = "The batch size is not the cause: it fails with batch 1 too."
    return [cleared] if _suspects_input(result) else []


def _suspects_input(result: Result) -> bool:
    """Whether a reader might blame the input, so that clearing it is worth a line."""
    # A device fault names its own cause, which can be a dim order that the input has no part in.
    if result.status == Status.OVER_BUDGET or (
        result.status == Status.MISMATCH and (result.device_faults or result.loses_state)
    ):
        return False
    return not (result.error and result.error.stage == "export")


def _passes(result: Result) -> str:
    return "the model passes, accuracy aside" if result.shortfalls else "the model passes"


# The paragraph on the smallest part that fails alike, or on how to find it.

_MOST_LISTED = 10
_HOW = (
    "This names no op. To find the ops at fault, run again with --delegation-shrink "
    "(without pytest, the option shrink)."
)


def shrinking(result: Result) -> list[str]:
    shrunk = result.shrunk
    if shrunk is None:
        return [_HOW] if _names_no_op(result) else []
    count = len(shrunk.ops)
    lines = [f"It fails in the same way with only {count} of its {shrunk.ops_before} ops:"]
    if count == shrunk.ops_before:
        lines = [f"No smaller part than all of its {counted(count, 'op')} was found to fail alike:"]
    for place in shrunk.places[:_MOST_LISTED]:
        lines += indented(
            [f"{place.op}  {place.where}".rstrip(), *indented([verbatim(place.source_line)])]
        )
    if count > _MOST_LISTED:
        lines.append(f"    and {count - _MOST_LISTED} more")
    if shrunk.cut_short:
        lines.append("Shrinking stopped at its limit, so fewer may do.")
    return lines


def _names_no_op(result: Result) -> bool:
    # A finished program has no layout, and cannot be cut.
    if result.layout is None or result.cpu_ops or result.compiler_fault:
        return False
    if error := result.error:
        is_lowering = error.stage in ("quantize", "lower", "serialize", "numerics")
        return is_lowering and not (
            error.source or error.inconclusive or error.cause == Cause.EXPORT_GUARDS
        )
    numerics = result.numerics
    return bool(numerics and not numerics.matches and not numerics.first_divergence)


# The paragraphs of a failure that say what was tried, and what came of it.

_MOST_REMAINING = 5
_MORE_TIME = " A larger fix_seconds gives it more time."


def tried_fixes(result: Result) -> Iterator[Paragraph]:
    fixes = [fix for fix in result.fixes if not fix.changes_quantizer and fix.strategy != "cost"]
    helpful = [fix for fix in fixes if fix.helps]
    if rewrites := [fix for fix in helpful if fix.kind == "rewrite"]:
        yield _tried(rewrites, result)
    yield from (_tried([fix], result) for fix in helpful if fix.kind == "setting")
    if any(fix.status == Status.DELEGATED for fix in helpful):
        return
    # Once the layout is known to be the cause, what else was tried only distracts.
    in_vain = [] if result.layout_is_cause else [fix for fix in fixes if not fix.helps]
    if in_vain:
        yield [f"Tried, and no help: {'; '.join(dict.fromkeys(map(_with_figure, in_vain)))}."]
    if result.fixes_cut_short and not result.quick_trials:
        advice = " Make these changes, and run again." if helpful else ""
        yield [f"Trying stopped at its limit.{advice or _MORE_TIME}"]


def _with_figure(fix: Fix) -> str:
    is_one_argument = fix.strategy == "option"
    name = fix.code if is_one_argument else fix.summary
    return f"{name} ({fix.figure})" if fix.figure else name


def _tried(fixes: Sequence[Fix], result: Result) -> Paragraph:
    first = fixes[0]
    together = " together" if len(fixes) > 1 else ""
    layout = f" in the layout {first.layout}" if first.layout != result.layout else ""
    verdict = "it passes" if first.status == Status.DELEGATED else "it mends a part"
    parts: list[str | Snippet] = [f"Tried{together}{layout}, and {verdict}:"]
    for fix in fixes:
        place = ", ".join(
            filter(None, (fix.module and f"in {module_name(fix.module)}", fix.source))
        )
        parts += indented([f"{fix.summary}  {place}".rstrip(), fix.goes and f"{fix.goes}:"])
        parts.append(Snippet(fix.code, fix.replaces, depth=1 if fix.replaces else 2))
    return [
        *parts,
        *needed_by(fixes),
        *indented([_figures(first, result), *what_remains(first.remaining)]),
    ]


def needed_by(fixes: Sequence[Fix]) -> Paragraph:
    """The definitions that the fixes use, for each file that they go to."""
    by_file: dict[str, list[str]] = {}
    for fix in fixes:
        file = fix.source.rpartition(":")[0] if fix.replaces and fix.source else ""
        by_file.setdefault(file, []).extend(fix.definitions)
    parts: list[str | Snippet] = []
    for file, definitions in by_file.items():
        lead = f"    It needs this below {f'the imports of {file}' if file else 'your imports'}:"
        parts += ["", lead, Snippet(_joined(definitions), depth=2)] if definitions else []
    return [*parts, ""] if parts else []


def _joined(definitions: Sequence[str]) -> str:
    blocks = list(dict.fromkeys(definitions))
    imports = [each for start in ("import ", "from ") for each in blocks if each.startswith(start)]
    rest = [each for each in blocks if each not in imports]
    return "\n\n".join(filter(None, ["\n".join(imports), *rest]))


def _figures(fix: Fix, failure: Result) -> str:
    costs = [
        fix.cycles and f"{fix.cycles:,} cycles",
        fix.ram_bytes and f"{fix.ram_bytes:,} bytes of RAM",
    ]
    sentences = ["The float model's outputs are unchanged."] if fix.kind == "rewrite" else []
    if known := ", ".join(cost for cost in costs if cost):
        sentences.append(f"{known}.")
    if fix.cycles and failure.estimates and failure.estimates.cycles and failure.unwanted_ops:
        sentences.append(
            f"The {failure.estimates.cycles:,} cycles of the model as it is leave out its "
            f"{counted(len(failure.cpu_ops), 'op')} on the CPU."
        )
    if fix.kind == "rewrite" and (fault := worked_around(failure)):
        sentences.append(f"The change only works around {fault}.")
    return " ".join(sentences)


def what_remains(faults: Sequence[str]) -> list[str]:
    return ["What remains:", *indented(at_most(faults, _MOST_REMAINING))] if faults else []


# What mends a failure only by changing the model's inputs or outputs, and so cannot be tried.

_MASKING = {"aten.where", "aten.masked_fill", "aten.logical_not", "aten.bitwise_not"}


def untried_advice(result: Result) -> list[str]:
    is_mended = any(
        fix.kind == "rewrite" and fix.status == Status.DELEGATED for fix in result.fixes
    )
    advice = [] if is_mended else indented(_advice(result))
    return (
        ["Not tried, since it changes what the model takes or returns:", *advice] if advice else []
    )


def _advice(result: Result) -> Iterator[str]:
    unwanted = result.unwanted_ops
    names = {op_family(op.op) for op in unwanted} | {op.decomposed_from for op in unwanted}
    is_converted = any(op.buffer for op in unwanted)
    is_tried = any(fix.strategy == "buffers_as_state" and fix.helps for fix in result.fixes)
    has_cycle = result.has_cause(Cause.BUFFER_CYCLE) and not is_tried
    if is_converted or has_cycle or result.lost_buffer_updates or result.lost_initial_values:
        yield (
            "Take the state as an input, return the new state as an output, and give the check "
            "state={input: output}."
        )
    if result.casts_uint8_input and not any(fix.strategy == "uint8_io" for fix in result.fixes):
        yield (
            "Export with the uint8 input as floats. Give it a uint8 config with a fixed scale of 1 "
            "through the quantizer's set_io, and quantized_io=True. That needs a release of "
            "ExecuTorch that has get_uint8_io_quantization_config."
        )
    is_looked_up = any(fix.strategy == "lookup" and fix.helps for fix in result.fixes)
    if names & {"embedding", "aten.embedding"} and not is_looked_up:
        yield (
            "Look the embedding up before the model, or take one-hot rows and use a Linear. "
            "A U85 also takes ids of dtype int32."
        )
    if names & _MASKING and any(tensor.dtype == "bool" for tensor in result.inputs):
        yield (
            "Take the mask as floats of 0 and 1, and multiply by it. Before a softmax, add "
            "(mask - 1) * 20: a larger number would use up the range of int8."
        )
    if names & {"aten.argmax", "aten.argmin"}:
        yield "Return the scores, and let the firmware find the best of them."


# The paragraphs of a failure that show what brings the accuracy back, and at what cost.


_MOST_TRIALS = 5


def rescues(result: Result) -> Iterator[Paragraph]:
    fixes = [fix for fix in result.fixes if fix.changes_quantizer]
    if fixes:
        yield _table(fixes, result)
    shown_above = {fix.summary for fix in fixes}
    trials = [trial for trial in result.quick_trials if trial.summary not in shown_above]
    if trials and not any(fix.helps for fix in fixes):
        trials.sort(key=lambda trial: -(trial.sqnr_db or 0))
        rows = [["" if t.sqnr_db is None else f"{t.sqnr_db:.1f}", t.summary] for t in trials]
        more = [f"and {len(rows) - _MOST_TRIALS} more"] if rows[_MOST_TRIALS:] else []
        table = Table(["dB", ""], rows[:_MOST_TRIALS], words=(1,))
        yield ["Tried in PyTorch alone, the best first:", table, *indented(more)]
    if fixes and _is_worth_pasting(fixes[0], result):
        yield _how(fixes[0], result)
    if result.quick_trials and result.fixes_cut_short:
        yield [f"The search stopped at its limit, so there may be a better fix.{_MORE_TIME}"]


def _is_worth_pasting(fix: Fix, result: Result) -> bool:
    if fix.status != Status.DEGRADED:
        return fix.helps
    return gains_accuracy(result.accuracy, fix.accuracy)


def more_cycles(before: float | None, after: float | None) -> str:
    more = round(100 * (after / before - 1)) if before and after else 0
    return f"{more:+} %" if more else ""


def _table(fixes: Sequence[Fix], result: Result) -> Paragraph:
    cycles = result.estimates.cycles if result.estimates else None
    ram = result.memory.ram_bytes if result.memory else None
    missed = {each.name for each in result.shortfalls}

    def cells(accuracy: Accuracy | None, own_cycles: int | None, own_ram: int | None) -> list[str]:
        metric = accuracy.metric_quantized if accuracy else None
        agreement = accuracy.agreement if accuracy and "min_agreement" in missed else None
        return [
            "" if accuracy is None or accuracy.sqnr_db is None else f"{accuracy.sqnr_db:.1f}",
            "" if agreement is None else shown("agreement", agreement),
            "" if metric is None else shown("metric", metric),
            f"{own_cycles:,}" if own_cycles else "",
            more_cycles(cycles, own_cycles),
            f"{own_ram:,}" if own_ram else "",
        ]

    rows = [[*cells(result.accuracy, cycles, ram), "as it is"]]
    for fix in fixes:
        left = f" ({'; '.join(fix.remaining[:2])})" if fix.remaining else ""
        rows.append([*cells(fix.accuracy, fix.cycles, fix.ram_bytes), fix.summary + left])
    head = ["dB", "agreement", "metric", "cycles", "", "RAM", ""]
    table = Table(head, rows, words=(6,), marked=1 if _is_worth_pasting(fixes[0], result) else None)
    title = "Tried, cheapest first:"
    if not any(fix.status == Status.DELEGATED for fix in fixes):
        title = "Tried, and nothing passes. These came nearest:"
    note = ["Cycles leave out the ops on the CPU."] if cycles and result.cpu_ops else []
    return [title, table, *indented(note)]


def _how(fix: Fix, result: Result) -> Paragraph:
    verdict = "passes" if fix.status == Status.DELEGATED else "mends a part"
    lines = [f"The marked one {verdict}. {fix.goes}:", Snippet(fix.code), *needed_by([fix])]
    if "samples" in fix.definitions[-1]:
        lines += indented(["In an export script, samples are the tuples that you calibrate with."])
    if result.accuracy and result.accuracy.data != "evaluation":
        lines += indented(["It was fitted to the data that judged it. Pass evaluation to be sure."])
    return lines
