"""Quantize a model anew, to see how near to it a finished program of it should be."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ..backends.target import RoundsWeightsTwoWays
from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..graphs.method import method_of
from ..graphs.run import Program
from ..graphs.turns import Turns
from ..model import ModelUnderTest
from ..programs import Exported, Quantized
from ..session import Session
from .export import export_methods
from .files import NO_FILES
from .quantize import quantize


def quantized_anew(model: ModelUnderTest, case: Case, session: Session) -> dict[str, Quantized]:
    """If the model has a `lower` function, that has been called by now."""
    try:
        exported = export_methods(model, case, session, NO_FILES)
    except StageFailure as failure:
        if failure.error.stage == "eager":
            raise
        # The script that made the program may have exported in the other way.
        strict = not model.recipe.strict
        model = model.with_each(lambda m: replace(m, recipe=replace(m.recipe, strict=strict)))
        exported = export_methods(model, case, session, NO_FILES)
    if not model.recipe.lower and (mended := _with_buffers_kept(model, exported)):
        model, exported = mended, export_methods(mended, case, session, NO_FILES)
    return quantize(exported, model, case, session, NO_FILES)


def _with_buffers_kept(
    model: ModelUnderTest, exported: Mapping[str, Exported]
) -> ModelUnderTest | None:
    """Converting makes a constant of a buffer that a method only reads. None if there is none."""
    if not model.methods:
        return None
    turns = Turns.of({n: Program(each.program) for n, each in exported.items()}, model.buffer_names)
    changed = {
        name: replace(each, module=method_of(each.users_module, name, read))
        for name, each in model.methods.items()
        if (read := tuple(n for n in turns.used_by(name) if n not in turns.updated_by(name)))
    }
    return model.with_methods({**model.methods, **changed}) if changed else None


def other_twin(model: ModelUnderTest, case: Case, session: Session) -> dict[str, Program] | None:
    target = case.target
    recipes = [each.recipe for each in model.by_method.values()]
    is_known = any(recipe.quantizer or recipe.lower or not recipe.quantize for recipe in recipes)
    if is_known or not isinstance(target, RoundsWeightsTwoWays):
        return None
    recipe = replace(model.recipe, quantizer=target.per_tensor_quantizer)
    try:
        quantized = quantized_anew(model.with_each(partial(replace, recipe=recipe)), case, session)
    except DelegationSetupError:
        # The model came quantized.
        return None
    return {name: each.runnable for name, each in quantized.items()}
