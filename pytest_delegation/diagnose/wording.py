"""The paragraphs of a failure on its cause, its smallest part, and the fixes that were tried."""

from collections.abc import Iterator, Sequence

from ..errors import GUARDS
from ..figures import BUDGET_FIGURES, FIGURES, figures_of, missed_limits, shown
from ..findings import op_family
from ..placement.wording import nothing_runs
from ..result import Fix, Result, Status
from ..wording import (
    Paragraph,
    Snippet,
    at_most,
    counted,
    indented,
    module_name,
    of_method,
    verbatim,
)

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


def has_guards(result: Result) -> bool:
    return result.error is not None and GUARDS in result.error.message


def _names_no_op(result: Result) -> bool:
    # A finished program has no layout, and cannot be cut.
    if result.layout is None or result.cpu_ops or result.compiler_fault:
        return False
    if error := result.error:
        is_lowering = error.stage in ("quantize", "lower", "serialize", "numerics")
        return is_lowering and not (error.source or error.inconclusive or has_guards(result))
    numerics = result.numerics
    return bool(numerics and not numerics.matches and not numerics.first_divergence)


# The paragraphs of a failure that say what was tried, and what came of it.

IN_THE_CHECK = "Add this to the arguments of the check, and do the same in your export script"
IN_THE_MARKER = "Put this in the fully_delegated marker. Without pytest, it is an option of check"
_MOST_REMAINING = 5


def what_remains(result: Result) -> tuple[str, ...]:
    """A line for each fault of a mended model."""
    layer = result.wrong_layer
    lines = [f"on the CPU: {op.title}" for op in result.unwanted_ops]
    if error := result.error:
        lines.append(f"an error in stage {error.stage}: {error.message.splitlines()[0]}")
    lines += [f"would not work: {fault.title}" for fault in result.faults_to_mend]
    lines += [
        f"{each.method} does not share the buffer {each.buffer}" for each in result.unshared_buffers
    ]
    lines += [
        f"{of_method(f'output {each.output}', each.method)} is unlike the input that it is fed to"
        for each in result.spoilt_state
    ]
    if result.wrong_run and not layer:
        fault = result.compiler_fault
        lines.append(f"compiled wrongly, first at {fault.title}" if fault else "compiled wrongly")
    elif layer or (result.status == Status.MISMATCH and not result.device_faults and not lines):
        lines.append(f"wrong numbers, first at {layer.title}" if layer else "wrong numbers")
    if result.status == Status.FALLBACK and not lines:
        lines.append(nothing_runs(result))
    lines += [f"too much lost to quantization: {each.name}" for each in result.shortfalls]
    lines += [
        f"over {each.name} by {shown(BUDGET_FIGURES[each.name], each.excess)}"
        for each in result.budgets
        if each.excess
    ]
    return tuple(dict.fromkeys(lines))


def tried_fixes(result: Result) -> Iterator[Paragraph]:
    fixes = [fix for fix in result.fixes if not fix.changes_quantizer]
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
        yield [f"Trying stopped at its limit.{advice}"]


def _with_figure(fix: Fix) -> str:
    is_one_argument = fix.goes in (IN_THE_CHECK, IN_THE_MARKER) and not fix.definitions
    name = fix.code if is_one_argument else fix.summary
    return f"{name} ({fix.figure})" if fix.figure else name


def deciding_figure(failure: Result, tried: Result) -> str | None:
    """What a fix made of the figure by which the model fails."""
    if tried.error:
        return f"error in stage {tried.error.stage}"
    measured = figures_of(tried).measured | {
        BUDGET_FIGURES[b.name]: b.figure for b in tried.budgets
    }
    missed = list(missed_limits(failure))
    if not failure.is_broken and missed and missed[0] in measured:
        return f"{FIGURES[missed[0]].label} {shown(missed[0], measured[missed[0]])}"
    if tried.unwanted_ops:
        return counted(len(tried.unwanted_ops), "CPU op")
    if tried.faults_to_mend:
        return f"{counted(len(tried.faults_to_mend), 'step')} that would not work"
    if tried.numerics and not tried.numerics.matches:
        return f"{counted((tried.wrong_layer or tried.numerics).max_steps, 'step')} off"
    if tried.wrong_run:
        return "compiled wrongly"
    if tried.status == Status.FALLBACK:
        return nothing_runs(tried)
    return None if tried.passed else f"status {tried.status}"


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
    return [*parts, *needed_by(fixes), *indented([_figures(first, result), *_remaining(first)])]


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
    imports = [each for each in blocks if each.startswith(("import ", "from "))]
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
    return " ".join(sentences)


def _remaining(fix: Fix) -> list[str]:
    lines = at_most(fix.remaining, _MOST_REMAINING)
    return ["What remains:", *indented(lines)] if fix.remaining else []


# What mends a failure only by changing the model's inputs or outputs, and so cannot be tried.

_MASKING = {"aten.where", "aten.masked_fill", "aten.logical_not", "aten.bitwise_not"}


def casts_uint8(result: Result) -> bool:
    takes_uint8 = any(tensor.dtype == "uint8" for tensor in result.inputs)
    return takes_uint8 and any("casts uint8" in str(op.reason) for op in result.unwanted_ops)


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
    is_tried = any("state=" in fix.code and fix.helps for fix in result.fixes)
    has_cycle = result.error and "writes to the buffer" in result.error.message and not is_tried
    if is_converted or has_cycle or result.lost_buffer_updates or result.lost_initial_values:
        yield (
            "Take the state as an input, return the new state as an output, and give the check "
            "state={input: output}."
        )
    if casts_uint8(result) and not any("quantized_io" in fix.code for fix in result.fixes):
        yield (
            "Export with the uint8 input as floats. Give it a uint8 config with a fixed scale of 1 "
            "through the quantizer's set_io, and quantized_io=True. That needs a release of "
            "ExecuTorch that has get_uint8_io_quantization_config."
        )
    if names & {"embedding", "aten.embedding"}:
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
