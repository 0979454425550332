"""State that the firmware feeds back: put it into the data, and find it in the `.pte`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from ..findings import FedBack, Findings
from ..graphs.method import method_of
from ..graphs.run import Program
from ..inputs.example import Inputs
from ..inputs.order import in_turn
from ..inputs.state import (
    WithState,
    may_have_state,
    next_state,
    outputs_of,
    state_shown_by,
    with_values,
)
from ..model import ModelUnderTest, in_eval_mode


def with_state(model: ModelUnderTest) -> ModelUnderTest:
    """The model with the state in each sample, or with the state that its data shows."""
    model = model.with_methods(
        {
            name: with_inferred_state(each, each.calibration or each.evaluation)
            for name, each in model.by_method.items()
        }
    )
    methods = model.by_method
    if not any(map(_is_fed, methods.values())):
        return model
    # One call would show the quantizer no state but the first.
    steps = {name: each.calibration or each.example_steps() for name, each in methods.items()}
    calibration = evaluation = _fed(model, steps)
    if any(each.evaluation for each in methods.values()):
        evaluation = _fed(model, {name: m.evaluation or steps[name] for name, m in methods.items()})
    calibrates = model.recipe.lower is None and model.program is None

    def fed(name: str, each: ModelUnderTest) -> ModelUnderTest:
        if _is_fed(each) and (each.calibration or calibrates):
            each = replace(each, calibration=calibration[name])
        if _is_fed(each) and each.evaluation:
            each = replace(each, evaluation=evaluation[name])
        return each

    return model.with_methods({name: fed(name, each) for name, each in methods.items()})


def _is_fed(model: ModelUnderTest) -> bool:
    return bool(model.state) and not model.state_is_inferred


def with_inferred_state(model: ModelUnderTest, data: Iterable[Inputs] | None) -> ModelUnderTest:
    if model.state is not None or data is None or not may_have_state(model.example):
        return model
    state = state_shown_by(in_eval_mode(model.module), data)
    return replace(model, state=state, state_is_inferred=True) if state else model


def _fed(model: ModelUnderTest, frames: Mapping[str, Iterable[Inputs]]) -> dict[str, WithState]:
    """Run the float model over the frames, from the example's state on."""
    module, methods = in_eval_mode(model.module), model.by_method
    # They all share the one copy, and so its buffers.
    modules = {name: method_of(module, name) if model.methods else module for name in methods}
    states: dict[str, list[Mapping[int, Tensor]]] = {
        name: [{n: each.example.leaves[n] for n in each.state or ()} if _is_fed(each) else {}]
        for name, each in methods.items()
    }
    for name, frame in in_turn(frames):
        state, sample = states[name][-1], with_values(frame, states[name][-1])
        outputs = outputs_of(modules[name], sample)
        if outputs is not None and state:
            state = next_state(methods[name].state or {}, sample, outputs)
        states[name].append(state)
    return {name: WithState(frames[name], states[name]) for name in methods}


def with_fed_back(
    findings: Findings, model: ModelUnderTest, programs: Mapping[str, Program]
) -> Findings:
    """Add each output that is fed back, and its input, as the `.pte` states them."""
    found = []
    for name, each in model.by_method.items():
        interface = findings.interface_of(name)
        # A program that writes to an input returns that input first.
        first = len(interface.program_outputs) - len(programs[name].outputs)
        found += [
            FedBack(
                method=each.method,
                input=given,
                output=returned,
                program_output=first + returned,
                inferred=each.state_is_inferred,
                takes=interface.program_inputs[given],
                returns=interface.program_outputs[first + returned],
            )
            for given, returned in (each.state or {}).items()
        ]
    return replace(findings, state=tuple(found))
