"""The calls on which a finished program is held against its model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from torch import Tensor

from ...backends.target import Call
from ...build.graphs import updates_buffers
from ...build.producers import FileBuild
from ...build.requantize import example_is_data, synthetic_samples
from ...execute.float_io import Conversions
from ...execute.graphs.quantization import Quantization, Span
from ...execute.graphs.runnable import RunnableGraph
from ...execute.layouts import is_float_tensor
from ...model.data import interleaved
from ...model.example import Inputs
from ...model.model import Method, in_eval_mode
from ...model.state import outputs_of

# So few scores can agree on one example by chance.
_FEW_VALUES = 3
# The methods of a program with buffers take this many more turns, so that each follows each.
_SECOND_ROUND = 16


@dataclass(frozen=True, kw_only=True)
class ComparedCall(Call):
    # False if the reference is known to clip the sample just as a fresh program would.
    may_clip: bool
    # The call begins another recording, so all state starts anew.
    restarts: bool = False


@dataclass(frozen=True)
class _Samples:
    """Some of one method's samples. They can be iterated over any number of times."""

    method: str
    role: str
    samples: Iterable[Inputs]
    may_clip: bool

    def __iter__(self) -> Iterator[ComparedCall]:
        first = 0
        for sample in self.samples:
            rows = sample.batch_size or 1
            name = f"{self.role} sample {first}"
            if self.role == "example":
                name = "the example input"
            elif rows > 1:
                name = f"{self.role} samples {first}-{first + rows - 1}"
            is_made_up = self.role == "made-up"
            yield ComparedCall(self.method, name, sample.leaves, is_made_up, may_clip=self.may_clip)
            first += rows


class ComparedCalls:
    """All calibration data and then all evaluation data, with the methods in turn."""

    def __init__(self, build: FileBuild) -> None:
        has_buffers = updates_buffers(build.quantized)
        self._are_interleaved = has_buffers and len(build.quantized) > 1
        self._rounds = {
            name: list(_rounds_of(name, build, has_buffers)) for name in build.quantized
        }

    def __call__(self) -> Iterator[ComparedCall]:
        count = max(map(len, self._rounds.values()))
        for number in range(count):
            for position, call in enumerate(self._round(number)):
                # The methods of one program reset their own state, if they need to.
                yield replace(
                    call, restarts=number > 0 and position == 0 and not self._are_interleaved
                )
        if self._are_interleaved and count == 1:
            yield from islice(self._round(0), _SECOND_ROUND)

    def _round(self, number: int) -> Iterator[ComparedCall]:
        """A method without data for this round takes part again, if others read its buffers."""
        samples = {
            name: own[min(number, len(own) - 1)]
            for name, own in self._rounds.items()
            if number < len(own) or self._are_interleaved
        }
        return (call for _, call in interleaved(samples))


def _rounds_of(
    method: str, build: FileBuild, has_buffers: bool
) -> Iterator[Iterable[ComparedCall]]:
    given, calibrated = build.model.methods[method], build.calibrated_model.methods[method]
    quantized, takes = build.quantized[method], build.takes[method]
    reference, came_quantized = quantized.graph, quantized.unrounded is not None
    # The same scales at the inputs show that the export saw the reference's data.
    is_alike = _has_the_reference_inputs(reference, takes)
    is_named = given.calibration is not None or build.call or came_quantized
    is_the_exports = is_alike and bool(is_named)
    # Unless the user has named that data as the export's, the export may have seen more.
    was_seen = is_the_exports or (is_alike and _has_one_extreme(calibrated.calibration_samples()))
    if given.calibration is not None:
        yield _Samples(method, "calibration", given.calibration, not is_the_exports)
    elif given.evaluation is not None:
        yield _Samples(method, "evaluation", given.evaluation, not was_seen)
        return
    elif not example_is_data(given, takes):
        yield _Samples(method, "made-up", calibrated.calibration_samples(), not is_the_exports)
    else:
        example = _Samples(method, "example", [given.example], not was_seen)
        more = synthetic_samples(given, takes)[1:] if has_buffers or _has_few_outputs(given) else []
        yield list(chain(example, _Samples(method, "made-up", more, not is_the_exports)))
    if given.evaluation is not None:
        yield _Samples(method, "evaluation", given.evaluation, not is_the_exports)


def _has_the_reference_inputs(reference: RunnableGraph, takes: Conversions) -> bool:
    pairs = [
        (theirs, ours)
        for theirs, ours in zip(takes, map(Quantization.of_input, reference.inputs), strict=True)
        if theirs and ours
    ]
    # ExecuTorch 1.1 writes a scale with twelve decimals.
    return bool(pairs) and all(
        theirs.zero_point == ours.zero_point and abs(theirs.scale - ours.scale) < 1e-12
        for theirs, ours in pairs
    )


def _has_one_extreme(samples: Iterable[Inputs]) -> bool:
    """Whether one value alone sets the range. Any set of saturated images has the same range."""
    peak, count = 0.0, 0
    for sample in samples:
        for tensor in filter(is_float_tensor, sample.tensors):
            if (own := Span.of(tensor).peak) > peak:
                peak, count = own, 0
            count += int((tensor.abs() == peak).sum())
    return count == 1


def _has_few_outputs(method: Method) -> bool:
    outputs = outputs_of(in_eval_mode(method.module), method.example) or ()
    return sum(each.numel() for each in outputs if isinstance(each, Tensor)) < _FEW_VALUES
