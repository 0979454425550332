"""The fixes for a model that loses its state, or whose state cannot be lowered."""

import inspect
import keyword
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ...graphs.exported import is_quantized, updated_buffers, user_outputs
from ...graphs.method import method_of
from ...inputs.example import Inputs
from ...pipeline.state import with_state
from ...result import Fix
from ...wording import module_name
from ..failure import FailedCase, Trials, outcome_of
from ..rescue.code import Step, fix_of
from ..rescue.trials import QuickTrials


def writing_back(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    """A buffer that a method writes to stays a buffer."""
    model = failed.model
    own = [each for each in failed.result.unshared_buffers if each.method == model.method]
    if not (buffers := tuple(each.buffer for each in own if each.is_constant)):
        return
    module = method_of(model.users_module, str(model.method), buffers)
    if result := trials.check(replace(model, module=module), failed.case):
        paths = [module_name(f"self.{buffer}") for buffer in buffers]
        yield Fix(
            kind="rewrite",
            summary="write the buffer back",
            goes=f"Make this the first line of the method {model.method}",
            code="\n".join(f"{path}.copy_({path})" for path in paths),
            helps=not set(own) & set(result.unshared_buffers) and not result.error,
            **outcome_of(result, failed.result),
        )


def sharing_scales(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    own = [each for each in failed.result.state if each.method == failed.model.method]
    if not any(each.changes_scale for each in own) or is_quantized(failed.program):
        return
    pairs = {each.input: each.output for each in own if each.takes and each.takes.scale}
    plan = (Step("one scale for a state's input and output", f"share_scales(quantizer, {pairs})"),)
    if result := trials.check(QuickTrials(failed).variant(plan), failed.case):
        is_left = any(s.changes_scale and s.method == failed.model.method for s in result.state)
        yield fix_of(plan, result, failed, helps=not is_left and not result.error)


_WRAPPER = """class WithState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, {parameters}):
        state = {{{copies}}}
        outputs = torch.func.functional_call(self.model, state, ({arguments},))
        return outputs, *state.values()"""


def taking_the_buffers(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    """A write to a buffer can break lowering, where the same write to an input's copy does not."""
    model, error = failed.model, failed.result.error
    buffers = sorted(updated_buffers(failed.program))
    args, kwargs = model.example.arguments()
    # These take or call the model as it is.
    is_bound = model.recipe.lower or model.metric or failed.whole or model.dynamic_dims or kwargs
    if not error or error.stage not in ("quantize", "lower") or not buffers or is_bound:
        return
    names = [*inspect.signature(model.module.forward).parameters][: len(args)]
    if len(names) < len(args):
        return
    own = list(names)
    for buffer in buffers:
        name = re.sub(r"\W|^(?=\d)", "_", buffer)
        while name in (*names, "self", "state", "outputs", "torch") or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    pairs = zip(buffers, names[len(own) :], strict=True)
    wrapper = _WRAPPER.format(
        parameters=", ".join(names),
        copies=", ".join(f"{buffer!r}: {name}.clone()" for buffer, name in pairs),
        arguments=", ".join(own),
    )
    namespace: dict[str, Any] = {"torch": torch}
    exec(wrapper, namespace)
    first_input, first_output = len(model.example.leaves), len(user_outputs(failed.program))
    state = {
        **(model.state or {}),
        **{first_input + n: first_output + n for n in range(len(buffers))},
    }
    initial = [model.module.get_buffer(buffer).clone() for buffer in buffers]
    variant = replace(
        model.with_inputs(lambda inputs: Inputs.of((*inputs.arguments()[0], *initial))),
        module=namespace["WithState"](model.module).eval(),
        state=state,
        state_is_inferred=False,
    )
    if result := trials.check(with_state(variant), failed.case):
        given = "*inputs" if model.inputs_are_a_tuple else "inputs"
        values = ", ".join(f"model.get_buffer({buffer!r}).clone()" for buffer in buffers)
        yield Fix(
            kind="setting",
            summary="take the buffers as inputs, and return them for the firmware to feed back",
            code=f"WithState(model).eval(), ({given}, {values}), state={state}",
            goes="Give the check this, in place of the model and its inputs",
            definitions=("import torch", wrapper),
            helps=not result.error,
            **outcome_of(result, failed.result),
        )
