"""The paragraphs of a failure that say where the lowered program computes wrong numbers."""

from collections.abc import Iterator
from typing import NamedTuple

from ...core.faults import FIRMWARE_PLACES
from ...core.findings import LATE_STEPS, Comparison, Divergence, Numerics
from ...core.result import Result
from ...core.wording import (
    Paragraph,
    Snippet,
    counted,
    how_to_keep_values,
    in_method,
    indented,
    module_name,
    of_method,
    ranges,
    verbatim,
)

_MAX_OUTPUTS = 3
_EXPORT_AGAIN = (
    "Export it again. If it still fails, check the model with lower=your_export_function, "
    "which finds the op."
)
_OLDER_WEIGHTS = "The likely cause: it was exported from older weights. Export it again."
_OTHER_DIGEST = "By the digest in its bundle's manifest, it was made from other weights or ops."
_OWN_ROUNDING = (
    "If your export changes the weights or learns their rounding, give the check its quantizer, "
    "or lower=your_export_function."
)
_TOO_NOISY = (
    "Quantization alone adds so much noise that a fresh file cannot be told from a stale one. "
    'Mend the accuracy, or set min_sqnr="off" if the weights are only placeholders.'
)
_LOWERED_WRONGLY = (
    "The file is up to date: your lower function gives the very same bytes. So the model is "
    "lowered wrongly. Check it without program, which finds the op."
)
_ON_THE_BOARD = (
    "The usual causes: firmware for another memory mode, a data cache that is not cleaned or "
    "invalidated around the NPU, and input bytes in another dim order. "
    'numerics="qemu" shows whether Arm\'s own firmware agrees with the host.'
)
_ON_QEMU = (
    "That firmware was built from ExecuTorch 1.1, so a later release may have mended this kernel. "
    "Otherwise, keep the op off the CPU, or write it in another way."
)
_ADVICE = {"device": _ON_THE_BOARD, "qemu": _ON_QEMU}
_SHARING = """ExecutorchBackendConfig(
    memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
    emit_mutable_buffer_names=True,
)"""
_COARSE_TABLE = (
    "In 16 bits, this function is a table of 513 entries, which is too coarse where it is steep. "
    "Keep its operand away from there, or compute it outside the model."
)


def mismatches(result: Result) -> Iterator[Paragraph]:
    if result.lost_buffer_updates:
        yield [
            f"The model updates the buffer {', '.join(result.lost_buffer_updates)}, "
            "and the lowered program has lost that update.",
        ]
    if result.lost_initial_values:
        yield [
            f"The .pte does not hold the initial value of the buffer "
            f"{', '.join(result.lost_initial_values)}.",
            "On the device it starts as whatever is in memory.",
            f"To keep it, {how_to_keep_values(result.lost_initial_values)}.",
        ]
    yield from _unshared(result)
    yield from _mismatched_state(result)
    for numerics in [each.numerics for each in result.methods] or [result.numerics]:
        if numerics and not numerics.matches:
            yield from _wrong_numbers(numerics, [c for c in numerics.comparisons if c.is_fault])


def _unshared(result: Result) -> Iterator[Paragraph]:
    for each in result.unshared_buffers:
        if each.is_constant:
            path = module_name(f"self.{each.buffer}")
            advice = [f"Have it write the buffer too, with {path}.copy_({path})."]
            yield [
                f"The method {each.method} never sees what the others write to the buffer "
                f"{each.buffer}. It only reads it, so converting made a constant of it.",
                *([] if result.fixes else advice),
            ]
    if copies := [each for each in result.unshared_buffers if not each.is_constant]:
        methods = ", ".join(dict.fromkeys(each.method for each in copies))
        buffers = ", ".join(dict.fromkeys(each.buffer for each in copies))
        yield [
            f"The methods {methods} share the buffer {buffers} in the model, and not in the .pte.",
            "Export each from the same wrapper class, and give to_executorch this config:",
            Snippet(_SHARING),
        ]


def _mismatched_state(result: Result) -> Iterator[list[str]]:
    for each in result.mismatched_state:
        output = of_method(f"Output {each.output}", each.method)
        lines = [f"{output} is fed back as input {each.input}, and they differ:"]
        for name, tensor in (
            (f"output {each.output}", each.returns),
            (f"input {each.input}", each.takes),
        ):
            assert tensor is not None
            scale = (
                f", scale {tensor.scale:.6g}, zero point {tensor.zero_point}"
                if tensor.scale
                else ""
            )
            order = f", dim order {tensor.dim_order}" if each.changes_order else ""
            lines.append(f"    {name}: {tensor.dtype}{scale}{order}")
        lines.append("So the bytes that the firmware copies back mean other values there.")
        if each.changes_order:
            lines.append("Give the example's state the dim order of the output.")
        yield lines
    if result.mismatched_state:
        late = [o for a in result.accuracies for o in a.outputs if o.part == LATE_STEPS]
        worst = min(late, key=lambda output: output.sqnr_db, default=None)
        is_measured = worst and any(each.changes_scale for each in result.state)
        yield [
            *(
                [f"Late in a closed loop, output {worst.output} has {worst.sqnr_db:g} dB."]
                if worst and is_measured
                else []
            ),
            *filter(None, [inferred_state(result)]),
            "If your firmware converts the state itself, give the check state={}.",
        ]


def inferred_state(result: Result) -> str | None:
    by_method: dict[str | None, dict[int, int]] = {}
    for each in result.state:
        if each.inferred:
            by_method.setdefault(each.method, {})[each.input] = each.output
    if not by_method:
        return None
    return (
        "The data shows that an output is fed back, so the model was judged as with "
        f"state={by_method.get(None, by_method)}."
    )


def miscompiled(result: Result) -> Iterator[list[str]]:
    """How the `.pte` differs from the lowered graph, and where the compiler goes wrong."""
    if run := result.wrong_run:
        lead = "The graph that Vela was given is right. The commands that it made are not:"
        if run.at_fault == "file":
            lead = (
                "The NPU's commands are right. The rest of the .pte is not like the lowered graph:"
            )
        elif run.at_fault == "run":
            lead = "It fails when it is run, so it is damaged or was compiled wrongly:"
        elif run.at_fault == "vectors":
            lead = "It does not compute what its own test vectors expect:"
        elif result.numerics and not result.numerics.matches:
            lead = "Also, the commands that Vela made do not compute the graph that it was given:"
        yield [lead, *indented((run.problem or "").splitlines())]
        if run.at_fault in ("run", "vectors"):
            yield [_EXPORT_AGAIN]
    if fault := result.compiler_fault:
        known = fault.known_as and f"A known fault of Vela: {fault.known_as}."
        pin = fault.absent_from and f"Another release lacks it: pip install {fault.absent_from}"
        verb = "It first goes wrong" if run else "Vela goes wrong"
        yield [f"{verb} at {fault.title}", *indented([verbatim(fault.source_line), known, pin])]


def in_firmware(result: Result) -> Iterator[list[str]]:
    if (run := result.wrong_firmware) is None:
        return
    lead = f"The .pte runs otherwise {FIRMWARE_PLACES[run.runner]} than on the host:"
    yield [lead, *indented((run.problem or "").splitlines())]
    if place := run.first_wrong:
        yield [f"It first goes wrong at {place.title}", *indented([verbatim(place.source_line)])]
    if run.suspects:
        yield [
            f"It first goes wrong in one of {counted(len(run.suspects), 'op')}:",
            *indented([f"from {run.suspects[0].title}", f"to {run.suspects[-1].title}"]),
        ]
        lines = (run.search_problem or "").splitlines()
        yield ["The search on the board got no further:", *indented(lines)]
    if run.runner in _ADVICE and not result.device_faults:
        yield [_ADVICE[run.runner]]


def another_model(result: Result) -> Iterator[list[str]]:
    """How a finished program differs from the model that it was checked with."""
    found = result.against_model
    if found is None or found.matches:
        return
    if found.problem:
        yield [in_method(found.method, f"{found.problem}.")]
        yield [
            "The likely cause: it was exported from an older model, or with another example "
            "input. Export it again."
        ]
    elif layer := found.stale_layer:
        lead = f"Its integer weights are no rounding of those of {layer.title}"
        yield [lead, *indented([verbatim(layer.source_line)])]
        yield [_OLDER_WEIGHTS, _OWN_ROUNDING]
    elif found.known_by == "digest":
        yield [_OTHER_DIGEST, "Export it again."]
    elif found.proves_little and found.tolerance is None:
        output = of_method(f"Output {found.output}", found.method)
        yield [f"{output} has an SQNR of only {found.sqnr_db:g} dB against the model.", _TOO_NOISY]
    elif found.tolerance is not None:
        steps = counted(found.max_steps or 0, "step")
        limit = f"(tolerance: {found.tolerance:g})"
        yield [
            in_method(found.method, f"It is up to {steps} from the model quantized anew {limit}.")
        ]
        yield [_OLDER_WEIGHTS, "A tolerance needs the calibration and quantizer of the export."]
    else:
        output = of_method(f"Output {found.output}", found.method)
        needs = f", and needs {found.least_sqnr_db:g} dB"
        if (found.sqnr_db or 0) > (found.least_sqnr_db or 0):
            needs = f" over all {found.samples} samples"
        yield [
            f"{output} has an SQNR of {found.sqnr_db:g} dB against the model{needs}. "
            f"Quantized anew, the model has {found.fresh_sqnr_db:g} dB."
        ]
        if found.worst_samples:
            yield [f"On their own, these are too far off: {', '.join(found.worst_samples)}."]
        if found.known_by == "bytes":
            yield [_LOWERED_WRONGLY]
            return
        yield [_OLDER_WEIGHTS]
        yield [
            "If it is fresh, it was quantized far worse for this data than the check expects. "
            "Give the check the calibration and quantizer of the export, and any other data as "
            "evaluation. "
            "Or check with lower=your_export_function, which finds an op that is lowered wrongly."
        ]


class StageComparison(NamedTuple):
    """One stage on the way to the device, held against the stage before it."""

    stage: str
    against: str
    matches: bool
    outcome: str


def comparisons_of(result: Result) -> Iterator[StageComparison]:
    """Every comparison of numbers that the case has had, so that none that failed is missed."""
    if numerics := result.numerics:
        steps = None if numerics.matches else (result.wrong_layer or numerics).max_steps
        stage = f"The lowered program (runner: {numerics.runner})"
        yield _compared(stage, "the quantized model", numerics.matches, steps)
    if (run := result.program_run) and run.matches is not None:
        stage = f"The .pte itself, run on the host on {counted(run.samples, 'sample')}"
        against = "its own test vectors" if run.vectors else "nothing: it only has to run"
        against = "the lowered program" if numerics else against
        yield _compared(stage, against, run.matches, run.max_steps)
    if found := result.against_model:
        yield _compared(found.program, "the model", found.matches, None)
    if (firmware := result.firmware) and firmware.matches is not None:
        stage = f"The .pte {FIRMWARE_PLACES[firmware.runner]}"
        yield _compared(stage, "the host's run", firmware.matches, firmware.max_steps)


def _compared(stage: str, against: str, matches: bool, steps: float | None) -> StageComparison:
    wrong = f"wrong, by up to {counted(steps, 'step')}" if steps else "wrong"
    return StageComparison(stage, against, matches, "right" if matches else wrong)


def _wrong_numbers(numerics: Numerics, outputs: list[Comparison]) -> Iterator[list[str]]:
    if numerics.first_divergence:
        yield _divergence(numerics.first_divergence)
    faults = sorted(outputs, key=lambda c: c.max_steps)
    worst = {comparison.output: comparison for comparison in faults}
    for output in sorted(worst)[:_MAX_OUTPUTS]:
        yield _wrong_output(worst[output], numerics.runner)
    if len(worst) > _MAX_OUTPUTS:
        yield [f"Also wrong: outputs {ranges(sorted(worst)[_MAX_OUTPUTS:])}."]
    if numerics.layers_compared and not numerics.first_divergence:
        compared = f"{numerics.layers_compared} of {numerics.layers_total}"
        yield [f"{compared} layers could be compared, and those agree."]


def _divergence(layer: Divergence) -> list[str]:
    count = layer.layers_before
    before = f"the {count} layers compared before it agree"
    if count < 2:
        before = (
            "the layer compared before it agrees" if count else "it is the first layer compared"
        )
    details = [
        verbatim(layer.source_line),
        f"up to {counted(layer.max_steps, 'step')} off, on {layer.sample}; {before}",
        _elements(layer),
        _channels(layer),
        _COARSE_TABLE if layer.is_coarse_table else None,
    ]
    return [f"It first goes wrong at {layer.title}", *indented(details)]


def _wrong_output(c: Comparison, runner: str) -> list[str]:
    worst = (
        f"worst at index {c.worst_index}: expected {c.expected}, actual {c.actual} "
        f"({counted(c.max_steps, 'step')})"
    )
    details = [_elements(c), worst, _channels(c)]
    return [f"{c.name}, on {c.sample} (runner: {runner})", *indented(details)]


def _elements(found: Comparison | Divergence) -> str:
    limit = counted(found.limit_steps, "step")
    return f"{found.elements_off} of {found.elements} elements are off by over {limit}"


def _channels(found: Comparison | Divergence) -> str | None:
    return (
        f"channels affected (dim 1): {ranges(found.channels_off)}" if found.channels_off else None
    )
