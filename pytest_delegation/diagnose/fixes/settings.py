"""Other settings under which a failed model might pass."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any
from unittest.mock import patch

from torch.export import ExportedProgram

from ...backends import resolve_target
from ...backends.target import SuggestsSettings
from ...case import Case
from ...graphs.exported import is_quantized
from ...isolation.blame import call_out
from ...isolation.output import muted
from ...model import ModelUnderTest, private_copy
from ...placement.reasons import FLOAT_BIAS
from ...result import Status
from ..failure import FailedCase
from ..wording import IN_THE_CHECK, IN_THE_MARKER, has_guards


@dataclass(frozen=True)
class Setting:
    """A setting other than the user's, with the model and case that have it."""

    summary: str
    code: str
    goes: str
    model: ModelUnderTest
    case: Case
    definitions: tuple[str, ...] = ()


def is_left_float(failed: FailedCase) -> bool:
    recipe = failed.model.recipe
    return not (recipe.quantize or recipe.lower or is_quantized(failed.program))


def settings_for(failed: FailedCase) -> Iterator[Setting]:
    failure, model, case = failed.result, failed.model, failed.case
    # The user's own function has its settings inside it.
    if model.recipe.lower:
        if has_guards(failure):
            yield _without_guards(model, case)
        return

    def switched_on(summary: str, key: str) -> Setting:
        values: dict[str, Any] = {key: True}
        recipe = replace(model.recipe, **values)
        return Setting(summary, f"{key}=True", IN_THE_CHECK, replace(model, recipe=recipe), case)

    suggests = case.target if isinstance(case.target, SuggestsSettings) else None
    # A simulator and its runner are built for one NPU.
    other = suggests.other_family if suggests and case.options.numerics != "fvp" else None
    is_for_another_core = any(fault.kind == "core" for fault in failure.device_faults)
    if is_for_another_core or (failure.spoilt_state and failure.status == Status.MISMATCH):
        return
    if failure.is_broken and is_left_float(failed) and case.target.traits.has_quantizer:
        yield switched_on("a quantized model", "quantize")
    elif failure.is_broken and other:
        changed = replace(case, target=resolve_target(other))
        summary = f"another {case.target.traits.device}"
        yield Setting(summary, f'target="{other}"', IN_THE_MARKER, model, changed)
    # Vela loses outputs among the transposes that an input in another order needs.
    is_dropped = any(fault.kind == "interface" for fault in failure.device_faults)
    if is_dropped and (failed.whole or model).described_in("channels_last") != failure.inputs:
        changed = replace(case, layout="channels_last")
        summary = "inputs that the firmware feeds in channels-last order"
        yield Setting(summary, 'layouts="channels_last"', IN_THE_MARKER, model, changed)
    lacks_ram = any(budget.name == "max_ram" and budget.excess for budget in failure.budgets)
    has_float_io = failure.memory and failure.memory.float_io_bytes
    if lacks_ram and has_float_io and not is_left_float(failed):
        yield switched_on("integer inputs and outputs", "quantized_io")
    if any(op.reason == FLOAT_BIAS for op in failure.unwanted_ops) and not failed.whole:
        yield from _with_integer_biases(model, case)


_BIAS_PASS = (
    "from executorch.backends.transforms import quantize_fused_convbn_bias_pass as bias_pass",
)
_BIAS_CODE = "model = bias_pass.QuantizeFusedConvBnBiasAtenPass()(model).graph_module"


def _with_integer_biases(model: ModelUnderTest, case: Case) -> list[Setting]:
    namespace = {"model": private_copy(model.module)}
    # Older releases lack the pass, and it takes only a module that is converted as a whole.
    with suppress(ImportError, AttributeError), muted():
        exec("\n".join([*_BIAS_PASS, _BIAS_CODE]), namespace)
        mended = replace(model, module=namespace["model"])
        goes = "In your script, put this after convert_pt2e"
        return [Setting("quantize the biases", _BIAS_CODE, goes, mended, case, _BIAS_PASS)]
    return []


def _without_guards(model: ModelUnderTest, case: Case) -> Setting:
    lower, module = model.recipe.lower, partialmethod(ExportedProgram.module, check_guards=False)
    assert lower is not None

    def lower_mended(*args: Any, **kwargs: Any) -> Any:
        with patch.object(ExportedProgram, "module", module):
            return call_out(lower, *args, **kwargs)

    mended = replace(model, recipe=replace(model.recipe, lower=lower_mended))
    goes = "In your function, write this in place of each .module()"
    return Setting("a module without guards", ".module(check_guards=False)", goes, mended, case)
