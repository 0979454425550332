"""Other settings than the user's, where they could help."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...backends import resolve_target
from ...engine.case import Case
from ...engine.model import ModelUnderTest
from ...graphs.exported import is_quantized
from ...records.faults import is_broken
from ..subject import Subject


@dataclass(frozen=True)
class Setting:
    summary: str
    code: str
    model: ModelUnderTest
    case: Case
    definitions: tuple[str, ...] = ()


def is_left_float(subject: Subject) -> bool:
    recipe = subject.model.recipe
    return not (recipe.quantize or recipe.lower or is_quantized(subject.exported))


def settings_for(subject: Subject) -> Iterator[Setting]:
    failure, model, case = subject.failure, subject.model, subject.case
    # The user's own function has its settings inside it.
    if model.recipe.lower:
        return

    def in_recipe(summary: str, key: str, value: str, definitions: tuple[str, ...] = ()) -> Setting:
        namespace: dict[str, Any] = {}
        exec("\n".join([*definitions, f"value = {value}"]), namespace)
        recipe = replace(model.recipe, **{key: namespace["value"]})
        return Setting(summary, f"{key}={value}", replace(model, recipe=recipe), case, definitions)

    if is_broken(failure) and is_left_float(subject) and case.target.has_quantizer:
        yield in_recipe("a quantized model", "quantize", "True")
    # A simulator and its runner are built for one NPU.
    elif is_broken(failure) and case.numerics != "fvp" and (other := case.target.other_family):
        changed = replace(case, target=resolve_target(other))
        yield Setting(f"another {case.target.device}", f'target="{other}"', model, changed)
    # Vela loses outputs among the transposes that an input in another order needs.
    is_dropped = any(fault.kind == "interface" for fault in failure.device_faults)
    if is_dropped and model.example.in_layout("channels_last").describe() != failure.inputs:
        changed = replace(case, layout="channels_last")
        summary = "inputs that the firmware feeds in channels-last order"
        yield Setting(summary, 'layouts="channels_last"', model, changed)
    lacks_ram = any(budget.name == "max_ram" and budget.excess for budget in failure.budgets)
    if (
        lacks_ram
        and failure.memory
        and failure.memory.float_io_bytes
        and not is_left_float(subject)
    ):
        yield in_recipe("integer inputs and outputs", "quantized_io", "True")
    definitions = case.target.sixteen_bits
    if failure.status == "degraded" and definitions and not is_quantized(subject.exported):
        yield in_recipe("16-bit activations", "quantizer", "sixteen_bits", definitions)
