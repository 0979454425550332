"""The candidates that need no search: other options, and changes to state, inputs or the script."""

import inspect
import keyword
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..backends import resolve_target
from ..backends.target import SuggestsSettings
from ..core.faults import Status
from ..core.findings import Cause, FedBack
from ..core.result import Fix, Proposal, Result
from ..core.wording import module_name
from ..execute.graphs.exported import is_quantized, updated_buffers, user_outputs
from ..execute.graphs.method import method_of
from ..model.example import Inputs
from ..model.model import private_copy
from ..model.state import with_state
from ..upstream.blame import call_out
from ..upstream.export_script import modules_without_guards
from ..upstream.output import muted
from .accuracy.plans import Plans, QuantizerStep
from .code import ScriptStep, run_code
from .failure import FailedCase
from .inputs import converted_inputs, layout_step
from .search import IN_THE_CHECK, IN_THE_MARKER, Candidate, Search


def setting_fixes(failed: FailedCase, search: Search) -> Iterator[Fix]:
    sources = (
        _shared_scales,
        _buffers_as_state,
        _uint8_io,
        _without_guards,
        _options,
        _integer_biases,
    )
    # Until a buffer is shared, its method has other ops than it will have.
    for source in (_write_back,) if failed.result.unshared_buffers else sources:
        yield from filter(None, map(search.try_candidate, source(failed)))


def needs_quantizing(failed: FailedCase) -> bool:
    """No rewrite brings a float model onto a device that has taken none of it."""
    failure = failed.result
    return _is_left_float(failed) and failure.delegates is not None and not failure.uses_the_device


def _is_left_float(failed: FailedCase) -> bool:
    recipe = failed.model.recipe
    return not (recipe.quantize or recipe.lower or is_quantized(failed.program))


def another_device(failed: FailedCase, search: Search) -> Iterator[Fix]:
    """Few users can change their chip, so this is the last strategy."""
    case, target = failed.case, failed.case.target
    # A simulator and its runner are built for one NPU.
    can_change = isinstance(target, SuggestsSettings) and case.options.numerics != "fvp"
    other = target.other_family if can_change else None  # type: ignore[attr-defined]
    is_hopeless = failed.result.unshared_buffers or _lacks_quantizing(failed)
    if not (other and failed.result.is_broken and _has_options_to_change(failed)) or is_hopeless:
        return
    if failed.is_large and search.has_a_pass:
        return
    summary, model = f"another {target.traits.device}", failed.model
    if inputs := converted_inputs(failed):
        summary, model = f"{summary}, with {inputs.proposal.summary}", inputs.model
    code = f'target="{other}"'
    proposal = Proposal(strategy="option", summary=summary, code=code, goes=IN_THE_MARKER)
    changed = replace(case, target=resolve_target(other))
    yield from filter(None, [search.try_candidate(Candidate(proposal, model, changed))])


def _lacks_quantizing(failed: FailedCase) -> bool:
    has_quantizer = failed.case.target.traits.has_quantizer
    return failed.result.is_broken and has_quantizer and _is_left_float(failed)


def _has_options_to_change(failed: FailedCase) -> bool:
    failure = failed.result
    is_for_another_core = any(fault.kind == "core" for fault in failure.device_faults)
    is_state = failure.mismatched_state and failure.status == Status.MISMATCH
    # The user's own function has its settings inside it.
    return not (failed.model.recipe.lower or is_for_another_core or is_state)


def _options(failed: FailedCase) -> Iterator[Candidate]:
    failure, model, case = failed.result, failed.model, failed.case
    if not _has_options_to_change(failed):
        return

    def helps(result: Result) -> bool:
        return result.passed or (needs_quantizing(failed) and result.uses_the_device)

    if _lacks_quantizing(failed):
        summary, code = "a quantized model", "quantize=True"
        proposal = Proposal(strategy="option", summary=summary, code=code, goes=IN_THE_CHECK)
        yield Candidate(proposal, model.with_recipe(quantize=True), case, helps, steps=())
    # Vela loses outputs among the transposes that an input in another order needs.
    is_in_vain = failure.unwanted_ops and failed.is_large
    if (
        failure.has_dropped_output
        and not is_in_vain
        and model.described_in("channels_last") != failure.inputs
    ):
        summary = "inputs that the firmware feeds in channels-last order"
        code, steps = 'layouts="channels_last"', (layout_step(failed.method, "channels_last"),)
        proposal = Proposal(strategy="option", summary=summary, code=code, goes=IN_THE_MARKER)
        yield Candidate(proposal, model, replace(case, layout="channels_last"), helps, steps)


def last_resorts(failed: FailedCase) -> Iterator[Candidate]:
    """The settings that a failure's own text advises, for a script to make."""
    failure, model, case = failed.result, failed.model, failed.case
    best = case.target.traits.best_layout
    if failure.error and failure.error.stage == "export" and model.recipe.strict:
        proposal = Proposal(summary="export with strict=False", code="strict=False")
        changed = model.with_recipe(strict=False)
        yield Candidate(proposal, changed, case, _is_exported, steps=())
    if failure.is_broken and failure.inputs != model.described_in(best):
        step = layout_step(failed.method, best)
        step = replace(step, interface=f"The firmware feeds {step.summary}, unlike the example.")
        proposal = Proposal(summary=step.summary, code=f'layouts="{best}"')
        laid_out = replace(case, layout=best)
        yield Candidate(proposal, model, laid_out, lambda result: not result.is_broken, (step,))


def _is_exported(result: Result) -> bool:
    return result.error is None or result.error.stage != "export"


# Changes to the export script.


_BIAS_PASS = (
    "from executorch.backends.transforms import quantize_fused_convbn_bias_pass as bias_pass",
)
_BIAS_CODE = "model = bias_pass.QuantizeFusedConvBnBiasAtenPass()(model).graph_module"


def _integer_biases(failed: FailedCase) -> Iterator[Candidate]:
    method = failed.method
    if not failed.result.has_cause(Cause.FLOAT_BIAS) or failed.model.recipe.lower or method.label:
        return
    try:
        with muted():
            module = run_code([*_BIAS_PASS, _BIAS_CODE], model=private_copy(method.module))["model"]
    except (ImportError, AttributeError):
        # Older releases lack the pass, and it takes only a module that is converted as a whole.
        return
    proposal = Proposal(
        strategy="script",
        summary="quantize the biases",
        code=_BIAS_CODE,
        goes="In your script, put this after convert_pt2e",
        definitions=_BIAS_PASS,
    )
    code = _BIAS_CODE.replace("model", "module")
    step = ScriptStep(changes="module", summary=proposal.summary, code=code, definitions=_BIAS_PASS)
    model = failed.model.with_method(replace(method, module=module))
    yield Candidate(proposal, model, failed.case, steps=(step,))


def _without_guards(failed: FailedCase) -> Iterator[Candidate]:
    lower = failed.model.recipe.lower
    if lower is None or not failed.result.has_cause(Cause.EXPORT_GUARDS):
        return

    def lower_mended(*args: Any, **kwargs: Any) -> Any:
        with modules_without_guards():
            return call_out(lower, *args, **kwargs)

    proposal = Proposal(
        strategy="script",
        summary="a module without guards",
        code=".module(check_guards=False)",
        goes="In your function, write this in place of each .module()",
    )
    yield Candidate(proposal, failed.model.with_recipe(lower=lower_mended), failed.case)


# Changes to the state.


def _write_back(failed: FailedCase) -> Iterator[Candidate]:
    """A buffer that a method writes to stays a buffer."""
    model, method = failed.model, failed.method
    own = {each for each in failed.result.unshared_buffers if each.method == method.name}
    buffers = tuple(
        each.buffer for each in failed.result.unshared_buffers if each in own and each.is_constant
    )
    # The user's function exports the method itself, so a trial could not add the line.
    if not buffers or model.recipe.lower:
        return
    paths = [module_name(f"self.{buffer}") for buffer in buffers]
    proposal = Proposal(
        kind="rewrite",
        strategy="write_back",
        summary="write the buffer back",
        goes=f"Make this the first line of the method {method.name}",
        code="\n".join(f"{path}.copy_({path})" for path in paths),
    )
    changed = replace(method, module=method_of(model.module, method.name, buffers))

    def helps(result: Result) -> bool:
        return own.isdisjoint(result.unshared_buffers) and not result.error

    yield Candidate(proposal, model.with_method(changed), failed.case, helps)


def _shared_scales(failed: FailedCase) -> Iterator[Candidate]:
    def own_state(result: Result) -> list[FedBack]:
        return [each for each in result.state if each.method == failed.method.label]

    def changes_scale(result: Result) -> bool:
        return any(each.changes_scale for each in own_state(result))

    if changes_scale(failed.result) and not is_quantized(failed.program):
        pairs = {s.input: s.output for s in own_state(failed.result) if s.takes and s.takes.scale}
        step = QuantizerStep(
            "one scale for a state's input and output", f"share_scales(quantizer, {pairs})"
        )
        yield Plans(failed).candidate(
            (step,),
            "share_scales",
            helps=lambda result: not (changes_scale(result) or result.error),
        )


_WRAPPER = """class WithState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, {parameters}):
        state = {{{copies}}}
        outputs = torch.func.functional_call(self.model, state, ({arguments},))
        return outputs, *state.values()"""


def _buffers_as_state(failed: FailedCase) -> Iterator[Candidate]:
    """A write to a buffer can break lowering, where the same write to an input's copy does not."""
    model, method, error = failed.model, failed.method, failed.result.error
    buffers = sorted(updated_buffers(failed.program))
    args, kwargs = method.example.arguments()
    # A function, a metric, methods, dynamic shapes and kwargs all need the model as it is.
    is_bound = model.recipe.lower or model.metric or method.label or method.dynamic_dims or kwargs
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
    first_input, first_output = len(method.example.leaves), len(user_outputs(failed.program))
    state = {
        **(method.state or {}),
        **{first_input + n: first_output + n for n in range(len(buffers))},
    }
    initial = [model.module.get_buffer(buffer).clone() for buffer in buffers]
    changed = replace(
        method.with_inputs(lambda inputs: Inputs.of((*inputs.arguments()[0], *initial))),
        module=run_code([wrapper])["WithState"](model.module).eval(),
        state=state,
        state_is_inferred=False,
    )
    given = "*inputs" if method.inputs_are_a_tuple else "inputs"
    values = ", ".join(f"model.get_buffer({buffer!r}).clone()" for buffer in buffers)
    proposal = Proposal(
        strategy="buffers_as_state",
        summary="take the buffers as inputs, and return them for the firmware to feed back",
        code=f"WithState(model).eval(), ({given}, {values}), state={state}",
        goes="Give the check this, in place of the model and its inputs",
        definitions=("import torch", wrapper),
    )
    variant = with_state(model.with_method(changed))
    yield Candidate(proposal, variant, failed.case, helps=lambda result: not result.error)


# A change to the inputs.

_UINT8_GOES = (
    "The model stays as it is, and the firmware feeds the same bytes. Give the check this in "
    "place of the inputs, and make your other data float too"
)


def _uint8_io(failed: FailedCase) -> Iterator[Candidate]:
    """A float input that is quantized with a scale of 1 is the model's uint8 input again."""
    model, method, target = failed.model, failed.method, failed.case.target
    # A function, a metric, a state and other methods call the model with inputs of their own.
    is_bound = model.recipe.lower or model.metric or method.state or method.label
    has_only_bytes = all(each.dtype == torch.uint8 for each in method.example.tensors)
    if is_bound or not has_only_bytes or not failed.result.casts_uint8_input:
        return
    setting = target.uint8_io() if isinstance(target, SuggestsSettings) else None
    if setting is None or is_quantized(failed.program):
        return

    def helps(result: Result) -> bool:
        taken = {(t.dtype, t.scale, t.zero_point) for t in result.program_inputs if t}
        return taken == {("uint8", 1.0, 0)} and not result.error and not result.casts_uint8_input

    imports, statements = setting
    floats = model.with_method(method.with_inputs(lambda inputs: inputs.map(torch.Tensor.float)))
    plans = Plans(replace(failed, model=floats.with_recipe(quantized_io=True)))
    step = QuantizerStep("uint8 inputs and outputs", statements, imports)
    candidate = plans.candidate((step,), "uint8_io", helps)
    is_one = len(method.example.leaves) == 1 and not method.inputs_are_a_tuple
    inputs = "inputs.float()" if is_one else "tuple(x.float() for x in inputs)"
    code = f"{inputs}, {candidate.proposal.code}, quantized_io=True"
    as_floats = ScriptStep(
        changes="inputs",
        summary="",
        code="inputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.float, inputs)",
    )
    proposal = replace(candidate.proposal, code=code, goes=_UINT8_GOES)
    yield replace(candidate, proposal=proposal, steps=(as_floats, *(candidate.steps or ())))
