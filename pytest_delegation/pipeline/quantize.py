"""The quantize stage: prepare, calibrate, convert and export again."""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..accuracy.constants import Use, constant_losses, constants_of
from ..backends.target import PreparesForQuantizing
from ..case import Case
from ..errors import DelegationSetupError
from ..graphs.exported import as_module
from ..graphs.run import Program
from ..inputs.example import Inputs
from ..isolation.blame import call_out
from ..model import ModelUnderTest, OwnLowering
from ..programs import Exported, Quantized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .export import export_module
from .files import StageFiles
from .own_function import require_same_outputs
from .shortcuts import forward_compiled_on_use


def quantize(
    exported: Exported, model: ModelUnderTest, case: Case, session: Session, files: StageFiles
) -> Quantized:
    if model.own_lowering:
        files.keep(model.own_lowering.files)
        return _as_the_function_quantized(exported, model.own_lowering)
    recipe, target, program = model.recipe, case.target, exported.program
    blamed = partial(errors_blamed_on, root=session.root, so_far=exported.findings)
    with blamed("lower"):
        spec = target.compile_spec(quantized=exported.ends_up_quantized)
    # Copied now, because the quantizer folds a factor into the weights in place.
    as_exported = Program(program)
    if not exported.needs_quantizing:
        return Quantized(
            exported=exported, program=program, compile_spec=spec, runnable=as_exported
        )
    with blamed("quantize"):
        # torchao prints when first imported. Do that muted, before the user's function can.
        import_module("torchao.quantization.pt2e")
    with blamed("quantize", mute=recipe.quantizer is None):
        quantizer = call_out(recipe.quantizer or target.default_quantizer, spec)
    if not hasattr(quantizer, "annotate"):
        raise DelegationSetupError(
            f"The quantizer function must return a quantizer, not {type(quantizer).__name__}."
        )
    with blamed("quantize"):
        if isinstance(target, PreparesForQuantizing):
            export_again = partial(export_module, model=model)
            program = target.before_quantizing(program, model.example, export_again)
        module, constants = quantized_module(
            program, quantizer, model.calibration_samples(), target.traits.fold_quantize
        )
        program = export_module(module, model)
        # Measured now, because lowering changes the weights that it shares with `module`.
        is_wanted = model.measures_accuracy(case)
        losses = constant_losses(constants, module, session.root) if is_wanted else []
    files.keep_program("quantized", program)
    return Quantized(
        exported=exported,
        program=program,
        compile_spec=spec,
        runnable=Program(program),
        float_program=as_exported,
        constant_losses=losses,
    )


def _as_the_function_quantized(exported: Exported, own: OwnLowering) -> Quantized:
    require_same_outputs(own.source, exported.program)
    as_exported = Program(exported.program)
    return Quantized(
        exported=exported,
        program=exported.program,
        compile_spec=None,
        runnable=own.source if exported.needs_quantizing else as_exported,
        float_program=as_exported if exported.needs_quantizing else None,
        constant_losses=own.constant_losses,
    )


def quantized_module(
    exported: ExportedProgram, quantizer: Any, samples: Iterable[Inputs], fold_quantize: bool
) -> tuple[GraphModule, dict[Use, Tensor]]:
    """The converted module, and the float values that its constants had."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    with forward_compiled_on_use():
        prepared = call_out(prepare_pt2e, as_module(exported), quantizer)
    _calibrate(prepared, samples)
    constants = constants_of(prepared)
    converted: GraphModule = call_out(convert_pt2e, prepared, fold_quantize=fold_quantize)
    return converted, constants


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
