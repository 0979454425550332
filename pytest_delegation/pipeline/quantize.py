"""The quantize stage: prepare, calibrate, convert and export again."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..accuracy.constants import BeforeConverting
from ..accuracy.unrounded import clipped_only
from ..backends.target import PreparesForQuantizing, Target
from ..case import Case
from ..errors import DelegationSetupError
from ..graphs.exported import as_module
from ..graphs.run import Program
from ..inputs.order import in_turn
from ..isolation.blame import call_out
from ..model import ModelUnderTest, OwnMethod
from ..numerics.quantization import Originals
from ..programs import Exported, Quantized, findings_of
from ..session import Session
from ..stage_errors import errors_blamed_on, method_named
from .export import export_module
from .files import StageFiles
from .idle_settings import idle_settings
from .own_function import require_same_outputs
from .shortcuts import forward_compiled_on_use


def quantize(
    exported: Mapping[str, Exported],
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
) -> dict[str, Quantized]:
    """Each method is quantized on its own, but all are calibrated in turn."""
    target, methods = case.target, model.by_method
    if model.own_lowering:
        files.keep(model.own_lowering.files)
        own = model.own_lowering.methods
        found = {name: _as_the_function_quantized(exported[name], own[name]) for name in methods}
        return _without_idle_elsewhere(found, exported)
    so_far = findings_of(exported.values())
    blamed = partial(errors_blamed_on, root=session.root, so_far=so_far)
    with blamed("lower"):
        spec = target.compile_spec(quantized=any(e.ends_up_quantized for e in exported.values()))
    # Copied now, because the quantizer folds a factor into the weights in place.
    found = {name: _as_it_is(each, spec) for name, each in exported.items()}
    if not (wanted := [name for name, each in exported.items() if each.needs_quantizing]):
        return found
    with blamed("quantize"):
        # torchao prints when first imported. Do that muted, before the user's function can.
        import_module("torchao.quantization.pt2e")
    quantizers, modules = {}, {}
    for name, each in methods.items():
        with method_named(each.method):
            if name in wanted:
                with blamed("quantize", mute=each.recipe.quantizer is None):
                    quantizers[name] = _checked(quantizer_of(each, target, spec))
            with blamed("quantize"):
                modules[name] = _prepared(
                    exported[name].program, quantizers.get(name), each, target
                )
    with blamed("quantize"):
        _calibrate(modules, model)
    for name in wanted:
        each, as_exported = methods[name], found[name].runnable
        with method_named(each.method), blamed("quantize"):
            module, before = _converted(modules[name], target)
            program = export_module(module, each)
            originals = before.originals(module) if model.measures_accuracy(case) else Originals()
        files.keep_program("quantized", program, each.method)
        warnings = idle_settings(quantizers[name], as_exported, module)
        found[name] = Quantized(
            exported=_with_warnings(exported[name], warnings),
            program=program,
            compile_spec=spec,
            runnable=Program(program),
            float_program=as_exported,
            originals=originals,
        )
    return _without_idle_elsewhere(found, exported)


def _as_it_is(exported: Exported, spec: Any) -> Quantized:
    runnable = Program(exported.program)
    return Quantized(
        exported=exported,
        program=exported.program,
        compile_spec=spec,
        runnable=runnable,
        unrounded=clipped_only(exported.program) if runnable.is_quantized else None,
    )


def _checked(quantizer: Any) -> Any:
    if not hasattr(quantizer, "annotate"):
        raise DelegationSetupError(
            f"The quantizer function must return a quantizer, not {type(quantizer).__name__}."
        )
    return quantizer


def _without_idle_elsewhere(
    found: dict[str, Quantized], exported: Mapping[str, Exported]
) -> dict[str, Quantized]:
    """A setting for one method's layer is idle in the others, and that is no mistake."""
    added = [
        set(each.exported.findings.warnings) - set(exported[name].findings.warnings)
        for name, each in found.items()
        if each.float_program
    ]
    if len(added) < 2:
        return found
    in_all = sorted(set.intersection(*added))
    return {n: replace(q, exported=_with_warnings(exported[n], in_all)) for n, q in found.items()}


def _as_the_function_quantized(exported: Exported, own: OwnMethod) -> Quantized:
    require_same_outputs(own.source, exported.program)
    found = replace(_as_it_is(exported, None), originals=own.originals)
    as_exported = found.runnable
    if own.quantizer and own.converted:
        warnings = idle_settings(own.quantizer, as_exported, own.converted)
        found = replace(found, exported=_with_warnings(exported, warnings))
    if exported.needs_quantizing:
        return replace(found, runnable=own.source, float_program=as_exported)
    return found


def _with_warnings(exported: Exported, warnings: list[str]) -> Exported:
    return replace(exported, findings=exported.findings.with_warnings(*warnings))


def quantizer_of(model: ModelUnderTest, target: Target, spec: Any) -> Any:
    make = model.recipe.quantizer or target.default_quantizer
    data = {"samples": model.calibration_arguments()} if model.recipe.wants_samples else {}
    return call_out(make, spec, **data)


def quantized_module(
    exported: ExportedProgram, quantizer: Any, model: ModelUnderTest, target: Target
) -> tuple[GraphModule, BeforeConverting]:
    """For a model with one method."""
    prepared = _prepared(exported, quantizer, model, target)
    _calibrate(dict.fromkeys(model.by_method, prepared), model)
    return _converted(prepared, target)


def _prepared(
    exported: ExportedProgram, quantizer: Any, model: ModelUnderTest, target: Target
) -> GraphModule:
    """Without a quantizer, the module only takes its turn in calibrating the others."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    if quantizer is None:
        return as_module(exported)
    if isinstance(target, PreparesForQuantizing):
        export_again = partial(export_module, model=model)
        exported = target.before_quantizing(exported, model.example, export_again)
    with forward_compiled_on_use():
        prepared: GraphModule = call_out(prepare_pt2e, as_module(exported), quantizer)
    return prepared


def _converted(prepared: GraphModule, target: Target) -> tuple[GraphModule, BeforeConverting]:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    before = BeforeConverting(prepared)
    return call_out(convert_pt2e, prepared, fold_quantize=target.traits.fold_quantize), before


def _calibrate(prepared: Mapping[str, GraphModule], model: ModelUnderTest) -> None:
    """Reset the buffers afterwards, since a stateful model is compared from its first state."""
    buffers = {name: _buffers_read_by(module) for name, module in prepared.items()}
    initial = [(each, each.clone()) for own in buffers.values() for each in own.values()]
    samples = {name: each.calibration_samples() for name, each in model.by_method.items()}
    with torch.no_grad():
        for name, sample in in_turn(samples):
            before = {key: each.clone() for key, each in buffers[name].items() if model.methods}
            sample.pass_to(prepared[name])
            # Each method has a copy of the model, so the others are told what this one wrote.
            for key in (k for k in before if not torch.equal(before[k], buffers[name][k])):
                for own in buffers.values():
                    if key in own:
                        own[key].copy_(buffers[name][key])
        for buffer, value in initial:
            if not torch.equal(buffer, value):
                buffer.copy_(value)


def _buffers_read_by(module: GraphModule) -> dict[str, Tensor]:
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    return {name: buffer for name, buffer in module.named_buffers() if name in read}
