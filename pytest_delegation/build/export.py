"""The eager and export stages, and the mistakes that only a run or an exported graph shows."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from ..core.errors import DelegationSetupError, StageFailure
from ..core.findings import Cause
from ..core.warning_codes import CaseWarning, WarningCode
from ..execute.graphs.exported import (
    all_nodes,
    buffer_writes,
    is_quantized,
    module_of,
    short_name,
    size_ranges,
    updated_buffers,
)
from ..execute.graphs.method import MethodOf, computes_nothing, forget_wrapper, own_name
from ..execute.graphs.quantization import rounded_layers
from ..execute.graphs.runnable import RunnableGraph
from ..execute.graphs.sources import place_of
from ..execute.layouts import dtype_name
from ..model.example import Inputs, for_export
from ..model.model import Method, Model, Recipe, private_copy
from ..upstream.blame import call_out
from ..upstream.global_state import seed_all
from .case import Case
from .files import StageFiles
from .graphs import Exported
from .mode_blocks import mode_blocks
from .stage_errors import errors_blamed_on, method_named
from .training_mode import (
    TRAINING_MODE,
    Outcome,
    require_no_training_ops,
    require_same_in_eval_mode,
)

# What PyTorch's attention layers turn into without gradients. No backend takes them.
_FUSED_OPS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_NEEDS_GRADIENTS = WarningCode.NEEDS_GRADIENTS.saying(
    "Under torch.no_grad(), this model's attention is exported as one fused op that no backend "
    "takes. It was exported with gradients on instead. Do the same in your export script."
)


def export_methods(model: Model, case: Case, root: Path, files: StageFiles) -> dict[str, Exported]:
    exported = {}
    for name, method in model.methods.items():
        with method_named(method.label):
            run_eagerly(method, root)
            exported[name] = export(method, model, case, root, files)
    return exported


def export(method: Method, model: Model, case: Case, root: Path, files: StageFiles) -> Exported:
    recipe, warnings = model.recipe, []
    program = _attempt(method, recipe, root)
    if not recipe.gradients and _is_fused(program):
        # Tests run under no_grad out of habit, which must not fail a sound transformer.
        recipe = replace(recipe, gradients=True)
        program = _attempt(method, recipe, root)
        warnings = [] if _is_fused(program) else [_NEEDS_GRADIENTS]
    _require_converted(method.module, program)
    if isinstance(program, ExportedProgram):
        require_no_training_ops(program)

    def run_and_export(module: nn.Module) -> Outcome:
        failure = eager_failure(module, method.example, root)
        return failure or _attempt(replace(method, module=module), recipe, root)

    require_same_in_eval_mode(method.module, program, run_and_export, root)
    if isinstance(program, StageFailure):
        raise program
    if not (case.target.traits.has_quantizer or method.quantizer or recipe.lower):
        recipe = replace(recipe, quantize=False)
    _require_fitting_recipe(program, method, recipe)
    # Arm's quantizer would drop the fill of a buffer, and leave such a method empty.
    only_copies = method.label is not None and computes_nothing(program)
    if not only_copies:
        _require_measurable(replace(model.with_only(method), recipe=recipe), case, program)
    files.keep_program("exported", program, method.label)
    came_quantized, names = is_quantized(program), model.buffer_names
    needs_quantizing = recipe.quantize and not came_quantized and not only_copies
    # A write to a part of a buffer comes first, as the likelier cause of a cycle.
    writes = sorted(
        buffer_writes(program).items(), key=lambda write: short_name(write[0]) == "copy"
    )
    return Exported(
        program=program,
        needs_quantizing=needs_quantizing,
        ends_up_quantized=needs_quantizing or came_quantized,
        computes_nothing=only_copies,
        mode_blocks=mode_blocks(program, root) if needs_quantizing else {},
        writes=[(place_of(node, root), own_name(buffer, names)) for node, buffer in writes],
        updated_buffers=frozenset(own_name(each, names) for each in updated_buffers(program)),
        warnings=(*warnings, *_unbounded_dims(program)),
    )


def export_module(module: nn.Module, method: Method, recipe: Recipe) -> ExportedProgram:
    """Export `module` with the example and the dynamic shapes of `method`."""
    example = method.example.copy()
    shapes = for_export(method.dynamic_dims, example)
    with torch.set_grad_enabled(recipe.gradients):
        program = call_out(
            torch.export.export,
            module,
            *example.arguments(),
            dynamic_shapes=shapes,
            strict=recipe.strict,
        )
    if isinstance(module, MethodOf):
        forget_wrapper(program)
    return program


def _attempt(method: Method, recipe: Recipe, root: Path) -> ExportedProgram | StageFailure:
    # Lazy layers draw their weights here.
    seed_all()
    try:
        module = private_copy(method.module)
        with errors_blamed_on("export", root):
            return export_module(module, method, recipe)
    except StageFailure as failure:
        return failure


def _is_fused(outcome: Outcome) -> bool:
    nodes = all_nodes(outcome) if isinstance(outcome, ExportedProgram) else ()
    return any(short_name(node) in _FUSED_OPS for node in nodes)


def _require_converted(module: nn.Module, outcome: Outcome) -> None:
    """A model may hold observers that it never calls, so those alone are no mistake."""
    observers = {
        path
        for path, each in module.named_modules()
        # By name, since torch and torchao each have these classes.
        if {"FakeQuantizeBase", "ObserverBase"} & {kind.__name__ for kind in type(each).__mro__}
    }
    is_prepared = bool(observers)
    if isinstance(outcome, ExportedProgram):
        is_prepared = any(
            "fake_quant" in short_name(node) or module_of(node)[0] in observers
            for node in all_nodes(outcome)
        )
    if is_prepared:
        raise DelegationSetupError(
            "The model is prepared for quantizing and was never converted: it still has its "
            "observers or fake quantizers. After training or calibrating, check this instead:\n"
            "    move_exported_model_to_eval(convert_pt2e(prepared))\n"
            "ExecuTorch takes only what torchao's prepare_qat_pt2e or prepare_pt2e has prepared."
        )


def _require_fitting_recipe(program: ExportedProgram, method: Method, recipe: Recipe) -> None:
    if is_quantized(program) and method.quantizer:
        raise DelegationSetupError(
            "The model is already quantized, so quantizer would go unused. Drop it, "
            "or pass the float model."
        )
    if recipe.quantized_io and not (recipe.quantize or recipe.lower or is_quantized(program)):
        raise DelegationSetupError(
            "quantized_io=True needs a quantized model: drop quantize=False, "
            "or give a Backend its quantizer."
        )


def _require_measurable(model: Model, case: Case, exported: ExportedProgram) -> None:
    """Refuse what could only be used if there were something to hold the model against."""
    if is_quantized(exported):
        relative = [name for name in case.accuracy_limits if name != "min_metric"]
        if relative and not rounded_layers(RunnableGraph(exported)):
            drop = 'set min_sqnr="off"' if relative[0] == "min_sqnr" else "drop it"
            raise DelegationSetupError(
                f"{relative[0]} has nothing to compare: this model is already quantized, and none "
                f"of its activations has a fixed scale. Pass the float model, or {drop}."
            )
    elif not model.recipe.quantize and model.program is None:
        cause = (
            "quantize=False"
            if case.target.traits.has_quantizer
            else "A Backend without a quantizer"
        )
        if model.recipe.lower:
            cause = "A lower that does not quantize"
        for name in model.accuracy_arguments:
            raise DelegationSetupError(f"{cause} leaves {name} unused. Drop one of them.")


def _unbounded_dims(exported: ExportedProgram) -> list[CaseWarning]:
    return [
        WarningCode.UNBOUNDED_DIM.saying(
            f"Dim {dim} of input {position} has no max, so ExecuTorch picks one, which can be as "
            "low as the example's size. No larger size was compared. Give its Dim a max."
        )
        for position, dims in enumerate(size_ranges(exported))
        for dim, sizes in dims.items()
        if sizes.most is None
    ]


# The eager stage: run the model before any tracing, to tell its own faults from a tool's.


_VIEW_ADVICE = (
    "The model itself rejects this layout: .view() needs strides that this tensor does not have.\n"
    "Write .reshape() in its place."
)


def run_eagerly(method: Method, root: Path) -> None:
    def attempt(module: nn.Module) -> StageFailure | None:
        return eager_failure(module, method.example, root)

    if failure := attempt(method.module):
        require_same_in_eval_mode(method.module, failure, attempt, root)
        raise failure


def eager_failure(model: nn.Module, inputs: Inputs, root: Path) -> StageFailure | None:
    # Lazy layers draw their weights here.
    seed_all()
    model = private_copy(model)
    try:
        with errors_blamed_on("eager", root, mute=False), torch.no_grad():
            inputs.pass_to(model)
    except StageFailure as failure:
        if failure.error.cause == Cause.VIEW_STRIDES:
            return StageFailure(replace(failure.error, message=_VIEW_ADVICE))
        if failure.error.cause == Cause.TRAINING_MODE and model.training:
            raise DelegationSetupError(f"The model {TRAINING_MODE}") from None
        _blame_dtypes(model, inputs)
        return failure
    return None


def _blame_dtypes(model: nn.Module, inputs: Inputs) -> None:
    """Raise a setup error if the model runs once its inputs are cast."""
    weights = (p.dtype for p in model.parameters() if p.is_floating_point())
    own = next(weights, torch.float32)
    floats = [n for n, tensor in enumerate(inputs.tensors) if tensor.is_floating_point()]
    singly = [({n}, dtype) for n in range(len(inputs.tensors)) for dtype in (own, torch.int64)]
    for positions, dtype in [(set(floats), own), *singly]:
        tensors = inputs.tensors
        wrong = [n for n in sorted(positions) if tensors[n].dtype != dtype]
        cast = inputs.with_tensors(t.to(dtype) if n in wrong else t for n, t in enumerate(tensors))
        if wrong and _runs(model, cast):
            raise DelegationSetupError(
                f"Example input {wrong[0]} has dtype {dtype_name(tensors[wrong[0]].dtype)}, and "
                f"the model needs {dtype_name(dtype)}. Pass torch.as_tensor(x).to({dtype})."
            ) from None


def _runs(model: nn.Module, inputs: Inputs) -> bool:
    with suppress(Exception), torch.no_grad():
        inputs.pass_to(model)
        return True
    return False
