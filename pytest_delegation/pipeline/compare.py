"""The compare stage: what to expect of the lowered program, and whether it computes that."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from ..case import Case
from ..errors import StageFailure, ToolError
from ..findings import Findings, MeasuredOutput, Measurement
from ..graphs.method import own_name
from ..graphs.run import Program
from ..graphs.turns import Buffers, Turns
from ..inputs.dynamic import at_extreme_sizes
from ..inputs.example import Inputs
from ..model import ModelUnderTest
from ..numerics.compare import compare_output
from ..numerics.expected import Expected, Sample, expected_of, fixed_shapes_assumed
from ..numerics.layers.faults import compare_layers
from ..numerics.tolerance import first_fault
from ..programs import OpenMethod, Quantized, Script, Turn, open_buffers
from ..runtime.calls import Call
from ..session import Session
from ..stage_errors import errors_blamed_on, method_named
from ..wording import in_method
from .files import StageFiles
from .run import Outputs

# Two calls in a row show the state that a method leaves for itself.
_CALLS_IN_A_ROW = 2
_LEAST_ROUNDS = 2


def expected_outputs(
    quantized: Mapping[str, Quantized], model: ModelUnderTest, case: Case, session: Session
) -> Script:
    """Run the PyTorch models. Their failure is held back, since one of lowering says more."""
    if case.options.numerics == "off":
        return Script()
    try:
        if not model.methods or (opened := open_buffers(quantized, model)) is None:
            return _each_alone(quantized, model, case, session)
        with errors_blamed_on("numerics", session.root):
            turns = _turns(model)
            return Script(turns, _expected(opened, turns, _states(quantized, model, turns)))
    except StageFailure as failure:
        return Script(failure=failure.error)


def _each_alone(
    quantized: Mapping[str, Quantized], model: ModelUnderTest, case: Case, session: Session
) -> Script:
    expected = {}
    for name, each in model.by_method.items():
        program, float_program = quantized[name].runnable, quantized[name].float_program
        blamed = errors_blamed_on("numerics", session.root)
        with method_named(each.method), blamed, fixed_shapes_assumed(program):
            resized = _extreme_samples(each, program)
            is_slow = case.options.numerics == "fvp"
            samples = each.compared_samples()
            expected[name] = expected_of(float_program, program, samples, resized, slow=is_slow)
    turns = (Turn(name, s.name, s.leaves) for name, each in expected.items() for s in each.samples)
    return Script(tuple(turns), expected)


# Methods with buffers are called in turn. Each call is then compared as one without state.


def _turns(model: ModelUnderTest) -> tuple[Turn, ...]:
    samples = {name: each.compared_samples() for name, each in model.methods.items()}
    supply = {name: cycle(each.items()) for name, each in samples.items()}
    rounds = max(_LEAST_ROUNDS, *(len(each) // _CALLS_IN_A_ROW for each in samples.values()))
    turns: list[Turn] = []
    for method in [*samples] * rounds:
        for name, sample in islice(supply[method], _CALLS_IN_A_ROW):
            place = f", in call {len(turns) + 1}" if turns else ""
            turns.append(Turn(method, name + place, sample.leaves))
    return tuple(turns)


def _states(
    quantized: Mapping[str, Quantized], model: ModelUnderTest, turns: Sequence[Turn]
) -> Iterator[Buffers]:
    """The quantized model's buffers before each call."""
    run = Turns.of({name: each.runnable for name, each in quantized.items()}, model.buffer_names)
    for turn in turns:
        yield run.buffers
        run.values_of(turn.method, turn.leaves, ())


def _expected(
    opened: Mapping[str, OpenMethod], turns: Sequence[Turn], states: Iterable[Buffers]
) -> dict[str, Expected]:
    inputs: dict[str, dict[str, Inputs]] = {name: {} for name in opened}
    for turn, state in zip(turns, states, strict=True):
        buffers = (state.get(name, first) for name, first in opened[turn.method].used.items())
        inputs[turn.method][turn.name] = Inputs.of((*turn.leaves, *buffers))
    found = {}
    for name, each in opened.items():
        programs = each.quantized.float_program, each.quantized.runnable
        found[name] = expected_of(*programs, inputs[name], {}, every_input=True)
        if each.quantized.exported.computes_nothing:
            found[name] = replace(found[name], warnings=())
    return found


def compare(
    outputs: Outputs,
    quantized: Mapping[str, Quantized],
    script: Script,
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Findings:
    findings, calls, expected = outputs.findings, outputs.calls, script.expected
    if calls is None:
        return findings
    opened = open_buffers(quantized, model) if model.methods else None
    if opened and calls[0].buffers_before is not None:
        # Each call is expected anew from the lowered program's own state, so no error adds up.
        with errors_blamed_on("numerics", session.root, findings):
            states = (_by_own_names(call.buffers_before, model) for call in calls)
            expected = _expected(opened, script.turns, states)
    measurements = {}
    for name, each in model.by_method.items():
        own = [call for turn, call in zip(script.turns, calls, strict=True) if turn.method == name]
        program = quantized[name].runnable
        buffers: Mapping[int, str] = {}
        if opened:
            program, buffers = opened[name].quantized.runnable, opened[name].updated
            own = [_with_buffers(call, buffers.values(), model) for call in own]
        blamed = errors_blamed_on("numerics", session.root, findings)
        with method_named(each.method), blamed, fixed_shapes_assumed(program):
            pairs = list(zip(expected[name].samples, own, strict=True))
            measured = tuple(_measured(pairs, buffers))
            layers, right_values = compare_layers(program, pairs, session.root)
        if fault := first_fault(layers, case.options.tolerance):
            np.save(saved := io.BytesIO(), right_values[fault])
            files.keep({"expected_layer.npy": saved.getvalue()})
        runner = "fvp" if case.options.numerics == "fvp" else case.target.traits.host_runner
        if measured:
            measurements[name] = Measurement(runner, expected[name].sqnr_db, measured, layers)
        findings = findings.with_warnings(*in_method(each.method, expected[name].warnings))
    return replace(findings, measurements=measurements)


def _by_own_names(buffers: Buffers | None, model: ModelUnderTest) -> Buffers:
    return {own_name(name, model.buffer_names): value for name, value in (buffers or {}).items()}


def _with_buffers(call: Call, updated: Iterable[str], model: ModelUnderTest) -> Call:
    """None stands for a buffer that the runner does not show."""
    after = _by_own_names(call.buffers_after, model)
    return replace(call, outputs=[*call.outputs, *map(after.get, updated)])


def _measured(
    calls: Sequence[tuple[Sample, Call]], buffers: Mapping[int, str]
) -> Iterator[MeasuredOutput]:
    for sample, call in calls:
        for index, expectation in sample.expected.items():
            if call.outputs[index] is not None or index not in buffers:
                found = compare_output(expectation, call.outputs[index], index, sample.name)
                yield replace(
                    found, comparison=replace(found.comparison, buffer=buffers.get(index))
                )


def _extreme_samples(model: ModelUnderTest, program: Program) -> dict[str, Inputs]:
    """Export does not try the ends of a range, so the model itself may refuse them."""
    samples = at_extreme_sizes(model.example, model.dynamic_dims, program.size_ranges)
    for name, sample in samples.items():
        try:
            program.values_of(sample.leaves, ())
        except (RuntimeError, IndexError) as error:
            raise ToolError(
                f"The model itself fails on {name}. Narrow the min and max of its Dim.\n"
                f"{str(error).splitlines()[0]}",
                transient=False,
            ) from None
    return samples
