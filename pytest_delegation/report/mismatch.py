"""The paragraphs of a failure that say how the lowered program differs from the quantized model."""

from collections.abc import Iterator

from ..records.faults import allowed_families, faults_to_mend
from ..records.policy import op_family
from ..records.recipe import how_to_keep_values
from ..records.result import Comparison, DeviceFault, Divergence, Numerics, Result
from .wording import counted, indented, ranges

_MAX_OUTPUTS = 3
_MAX_FAULTS = 4


def mismatches(result: Result) -> Iterator[list[str]]:
    yield from _device_faults(result)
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
    if result.numerics and not result.numerics.matches:
        yield from _wrong_numbers(result.numerics)


def _device_faults(result: Result) -> Iterator[list[str]]:
    faults = list(dict.fromkeys(faults_to_mend(result)))
    allowed = allowed_families(result)
    said: set[str] = set()
    for fault in faults[:_MAX_FAULTS]:
        problem, *notes = _sentences(fault.problem)
        if op_family(fault.op) in allowed:
            notes.append("allow accepts an op on the CPU, but not one that cannot work there.")
        unsaid = [note for note in notes if note not in said]
        said.update(notes)
        yield [_place(fault), *indented([fault.source_line, problem, *unsaid])]
    if more := faults[_MAX_FAULTS:]:
        yield [f"And {counted(len(more), 'more step')}: {', '.join(sorted({f.op for f in more}))}"]


def _sentences(problem: str) -> list[str]:
    """A problem is worded like the reason of a CPU op, which it may also be."""
    return [f"{line[0].upper()}{line[1:].removesuffix('.')}." for line in problem.splitlines()]


def _place(fault: DeviceFault) -> str:
    return fault.title if fault.method == "forward" else f"{fault.title}, method {fault.method}"


def _wrong_numbers(numerics: Numerics) -> Iterator[list[str]]:
    if numerics.first_divergence:
        yield _divergence(numerics.first_divergence)
    faults = sorted((c for c in numerics.comparisons if c.is_fault), key=lambda c: c.max_steps)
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
        layer.source_line,
        f"up to {counted(layer.max_steps, 'step')} off, on {layer.sample}; {before}",
        _elements(layer),
        _channels(layer),
    ]
    return [f"It first goes wrong at {layer.title}", *indented(details)]


def _wrong_output(c: Comparison, runner: str) -> list[str]:
    worst = (
        f"worst at index {c.worst_index}: expected {c.expected}, actual {c.actual} "
        f"({counted(c.max_steps, 'step')})"
    )
    details = [_elements(c), worst, _channels(c)]
    return [f"output {c.output}, on {c.sample} (runner: {runner})", *indented(details)]


def _elements(found: Comparison | Divergence) -> str:
    limit = counted(found.limit_steps, "step")
    return f"{found.elements_off} of {found.elements} elements are off by over {limit}"


def _channels(found: Comparison | Divergence) -> str | None:
    return (
        f"channels affected (dim 1): {ranges(found.channels_off)}" if found.channels_off else None
    )
