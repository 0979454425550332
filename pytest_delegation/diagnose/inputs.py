"""Changes to the form of the inputs: their layout, and that of token ids and masks."""

from contextlib import suppress
from dataclasses import replace
from textwrap import indent

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..core.findings import Cause, op_family
from ..core.result import Proposal
from ..execute.compare import Tolerance, agree
from ..execute.graphs.exported import user_inputs
from ..model.example import Inputs
from ..model.model import Method, private_copy
from .code import ScriptStep, run_code
from .failure import FailedCase
from .search import Candidate

_AS_INT32 = "{0} = {0}.int()"
# Attention adds such a mask to its scores. A larger number would use up the range of int8.
_AS_ADDITIVE_MASK = "{0} = ({0}[:, None, None, :].float() - 1) * 30"
_MASKING = {"aten.where", "aten.masked_fill", "aten.logical_not", "aten.bitwise_and"}
_GOES = "Convert the example and all your data like this. The firmware must feed the same"


def converted_inputs(failed: FailedCase) -> Candidate | None:
    """Each conversion is one under which the float model gives the same outputs."""
    method, result = failed.method, failed.result
    has_masking = any(op_family(op.op) in _MASKING for op in result.unwanted_ops)
    if not (has_masking or result.has_cause(Cause.INT64_INPUT)):
        return None
    # A metric and a state call the model with inputs of their own.
    if failed.model.metric or method.state:
        return None
    names = [node.name for node in user_inputs(failed.program)]
    lines: dict[str, str] = {}
    for position, (name, leaf) in enumerate(zip(names, method.example.leaves, strict=True)):
        forms = [_AS_ADDITIVE_MASK] * (has_masking and _is_a_mask(method, position))
        if result.has_cause(Cause.INT64_INPUT) and getattr(leaf, "dtype", None) == torch.int64:
            forms.append(_AS_INT32)
        for line in (form.format(name) for form in forms):
            if _changes_no_output(method, _converted(method, names, line)):
                lines[name] = line
                break
    if not lines:
        return None
    summary = " and ".join(
        f"{name} as {'int32' if line == _AS_INT32.format(name) else 'an additive mask'}"
        for name, line in lines.items()
    )
    code = "\n".join(lines.values())
    proposal = Proposal(kind="rewrite", strategy="inputs", summary=summary, code=code, goes=_GOES)
    leaves, function = ", ".join(names), f"convert_{'_and_'.join(lines)}"
    body = indent(f"{code}\nreturn [{leaves}]", "    ")
    step = ScriptStep(
        changes="inputs",
        summary=summary,
        code=f"inputs = on_leaves({function}, inputs)",
        definitions=(f"def {function}({leaves}):\n{body}",),
        interface=f"The firmware feeds {summary}: {'; '.join(lines.values())}",
    )
    model = failed.model.with_method(_converted(method, names, code))
    return Candidate(proposal, model, failed.case, steps=(step,))


def layout_step(method: Method, layout: str) -> ScriptStep:
    """`layout` is "contiguous" or "channels_last". A state keeps its own."""
    kept = [] if method.state_is_inferred else sorted(method.state or ())
    is_last = layout == "channels_last"
    arguments = ", channels_last=True" * is_last + f", but={kept}" * bool(kept)
    return ScriptStep(
        changes="layout",
        summary="channels-last inputs" if is_last else "contiguous inputs",
        code=f"inputs = laid_out(inputs{arguments})",
    )


def _is_a_mask(method: Method, position: int) -> bool:
    values = [sample.leaves[position] for sample in method.compared_samples().values()]
    return all(
        isinstance(x, Tensor) and x.ndim == 2 and bool(((x == 0) | (x == 1)).all()) for x in values
    )


def _converted(method: Method, names: list[str], code: str) -> Method:
    def convert(inputs: Inputs) -> Inputs:
        values = run_code([code], **dict(zip(names, inputs.leaves, strict=True)))
        return replace(inputs, leaves=tuple(values[name] for name in names))

    return method.with_inputs(convert)


def _changes_no_output(method: Method, converted: Method) -> bool:
    one, other = private_copy(method.module), private_copy(method.module)
    # Most models refuse a mask of another shape, and some ops take no int32.
    with torch.no_grad(), suppress(Exception):
        samples = (each.compared_samples().values() for each in (method, converted))
        return all(
            agree(expected, actual, Tolerance(share_of_peak=1e-4))
            for given, changed in zip(*samples, strict=True)
            for expected, actual in zip(
                tree_leaves(given.pass_to(one)), tree_leaves(changed.pass_to(other)), strict=True
            )
        )
    return False
