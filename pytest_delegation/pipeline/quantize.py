"""The quantize stage: prepare, calibrate, convert and export again."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..accuracy.constants import BeforeConverting
from ..accuracy.unrounded import clipped_only
from ..backends.target import PreparesForQuantizing, Target
from ..case import Case
from ..errors import DelegationSetupError
from ..graphs.exported import as_module
from ..graphs.run import Program
from ..inputs.example import Inputs
from ..isolation.blame import call_out
from ..model import ModelUnderTest, OwnLowering
from ..numerics.quantization import Originals
from ..programs import Exported, Quantized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .export import export_module
from .files import StageFiles
from .idle_settings import idle_settings
from .own_function import require_same_outputs
from .shortcuts import forward_compiled_on_use


def quantize(
    exported: Exported, model: ModelUnderTest, case: Case, session: Session, files: StageFiles
) -> Quantized:
    if model.own_lowering:
        files.keep(model.own_lowering.files)
        return _as_the_function_quantized(exported, model.own_lowering)
    target, program = case.target, exported.program
    blamed = partial(errors_blamed_on, root=session.root, so_far=exported.findings)
    with blamed("lower"):
        spec = target.compile_spec(quantized=exported.ends_up_quantized)
    # Copied now, because the quantizer folds a factor into the weights in place.
    as_exported = Program(program)
    if not exported.needs_quantizing:
        return Quantized(
            exported=exported,
            program=program,
            compile_spec=spec,
            runnable=as_exported,
            unrounded=clipped_only(program) if as_exported.is_quantized else None,
        )
    with blamed("quantize"):
        # torchao prints when first imported. Do that muted, before the user's function can.
        import_module("torchao.quantization.pt2e")
    with blamed("quantize", mute=model.recipe.quantizer is None):
        quantizer = quantizer_of(model, target, spec)
    if not hasattr(quantizer, "annotate"):
        raise DelegationSetupError(
            f"The quantizer function must return a quantizer, not {type(quantizer).__name__}."
        )
    with blamed("quantize"):
        module, before = quantized_module(program, quantizer, model, target)
        program = export_module(module, model)
        originals = before.originals(module) if model.measures_accuracy(case) else Originals()
    files.keep_program("quantized", program)
    return Quantized(
        exported=_with_warnings(exported, idle_settings(quantizer, as_exported, module)),
        program=program,
        compile_spec=spec,
        runnable=Program(program),
        float_program=as_exported,
        originals=originals,
    )


def _as_the_function_quantized(exported: Exported, own: OwnLowering) -> Quantized:
    require_same_outputs(own.source, exported.program)
    as_exported = Program(exported.program)
    if own.quantizer and own.converted:
        exported = _with_warnings(
            exported, idle_settings(own.quantizer, as_exported, own.converted)
        )
    return Quantized(
        exported=exported,
        program=exported.program,
        compile_spec=None,
        runnable=own.source if exported.needs_quantizing else as_exported,
        float_program=as_exported if exported.needs_quantizing else None,
        unrounded=clipped_only(exported.program) if as_exported.is_quantized else None,
        originals=own.originals,
    )


def _with_warnings(exported: Exported, warnings: list[str]) -> Exported:
    return replace(exported, findings=exported.findings.with_warnings(*warnings))


def quantizer_of(model: ModelUnderTest, target: Target, spec: Any) -> Any:
    make = model.recipe.quantizer or target.default_quantizer
    data = {"samples": model.calibration_arguments()} if model.recipe.wants_samples else {}
    return call_out(make, spec, **data)


def quantized_module(
    exported: ExportedProgram, quantizer: Any, model: ModelUnderTest, target: Target
) -> tuple[GraphModule, BeforeConverting]:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if isinstance(target, PreparesForQuantizing):
        export_again = partial(export_module, model=model)
        exported = target.before_quantizing(exported, model.example, export_again)
    with forward_compiled_on_use():
        prepared = call_out(prepare_pt2e, as_module(exported), quantizer)
    _calibrate(prepared, model.calibration_samples())
    before = BeforeConverting(prepared)
    converted = call_out(convert_pt2e, prepared, fold_quantize=target.traits.fold_quantize)
    return converted, before


def _calibrate(prepared: GraphModule, samples: Iterable[Inputs]) -> None:
    """Reset the buffers afterwards, since a stateful model is compared from its first state."""
    read = {node.target for node in prepared.graph.find_nodes(op="get_attr")}
    state = [(buffer, buffer.clone()) for name, buffer in prepared.named_buffers() if name in read]
    with torch.no_grad():
        for sample in samples:
            sample.pass_to(prepared)
        for buffer, initial in state:
            if not torch.equal(buffer, initial):
                buffer.copy_(initial)
