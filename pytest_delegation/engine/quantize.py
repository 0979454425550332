"""The quantize stage: prepare, calibrate, convert and export again."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..backends.protocol import Target
from ..graphs.exported import as_module
from ..inputs.example import Inputs
from ..isolation.blame import call_out
from ..numerics.accuracy.constants import Use, constant_losses, constants_of
from ..numerics.programs import Program
from ..records.errors import DelegationSetupError
from ..records.result import LayerLoss
from . import shortcuts
from .export import export
from .model import ModelUnderTest
from .resources import Resources
from .stage_errors import errors_blamed_on


@dataclass(frozen=True)
class Quantized:
    # Copies to run, which lowering leaves alone.
    program: Program
    float_program: Program
    # The worst first. Measured on demand, since most layouts reuse another's findings.
    constant_losses: Callable[[], list[LayerLoss]]


def quantize_model(
    exported: ExportedProgram,
    model: ModelUnderTest,
    target: Target,
    spec: Any,
    resources: Resources,
) -> tuple[ExportedProgram, Quantized]:
    recipe, root = model.recipe, resources.root
    # Copied now, because the quantizer folds a factor into the weights in place.
    float_program = Program(exported)
    with errors_blamed_on("quantize", root):
        # torchao prints when first imported. Do that muted, before the user's function can.
        import_module("torchao.quantization.pt2e")
    with errors_blamed_on("quantize", root, mute=recipe.quantizer is None):
        quantizer = call_out(recipe.quantizer or target.default_quantizer, spec)
    if not hasattr(quantizer, "annotate"):
        raise DelegationSetupError(
            f"The quantizer function must return a quantizer, not {type(quantizer).__name__}."
        )
    with errors_blamed_on("quantize", root):
        exported = target.before_quantizing(exported, model.example, partial(export, model=model))
        samples = model.calibration_samples()
        module, constants = quantized_module(
            exported, quantizer, samples, resources.known_ranges, fold_quantize=target.fold_quantize
        )
        program = export(module, model)
    losses = partial(constant_losses, constants, module, root)
    return program, Quantized(Program(program), float_program, losses)


def quantized_module(
    exported: ExportedProgram,
    quantizer: Any,
    samples: Iterable[Inputs],
    known_ranges: shortcuts.KnownRanges | None,
    *,
    fold_quantize: bool,
) -> tuple[GraphModule, dict[Use, Tensor]]:
    """The converted module, and the float values that its constants had."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    with shortcuts.forward_compiled_on_use():
        prepared = call_out(prepare_pt2e, as_module(exported), quantizer)
    _calibrate(prepared, samples)
    constants = constants_of(prepared)
    with nullcontext() if known_ranges is None else shortcuts.range_searches_kept(known_ranges):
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
