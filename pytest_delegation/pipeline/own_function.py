"""Call the user's `lower` on copies, and make the model agree with what it did.

This imports ExecuTorch only once it is called, since a run from the cache never needs that.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..backends.target import Target
from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..graphs.exported import user_outputs
from ..graphs.flatc import flatc_found
from ..graphs.run import Program
from ..inputs.data import spooled
from ..inputs.dynamic import dims_within
from ..inputs.example import Inputs, dtype_name
from ..isolation.blame import call_out
from ..isolation.global_state import seed_all
from ..model import ModelUnderTest, OwnLowering, private_copy
from ..numerics.quantization import Originals
from ..placement.graph import delegate_calls, delegate_of
from ..placement.reasons import rejections_noted
from ..session import Session
from ..stage_errors import errors_blamed_on
from .eager import eager_failure
from .files import StageFiles


def call_own_function(
    model: ModelUnderTest, case: Case, session: Session, files: StageFiles
) -> ModelUnderTest:
    """The model with `own_lowering`, and the function's eval mode, data, dims and strides."""
    call = _Call(model, case.target, session, files)
    try:
        with errors_blamed_on("lower", session.root, mute=False):
            own = call.run()
    except StageFailure as failure:
        # A model that cannot run on this input says why more plainly than its export does.
        raise eager_failure(model.module, model.example, session.root) or failure from None
    traced = _traced(own.source.inputs)
    _require_alike("takes", traced, model.example.tensors)
    model = replace(
        model,
        own_lowering=own,
        # Our own export of it is only run, so it takes the settings that refuse the fewest models.
        recipe=replace(model.recipe, quantize=own.source.is_quantized, strict=False),
        gradients=True,
        dynamic_dims=dims_within(own.source.size_ranges),
    )
    if model.module.training and not call.module.training:
        model = replace(model, module=private_copy(model.module).eval())
    # Data that the function could calibrate with is no reason to refuse the check.
    with suppress(DelegationSetupError):
        if data := _calibration_data(call.quantization.samples, model):
            with spooled(data, model.module, model.example, dims=model.dynamic_dims) as samples:
                model = replace(model, calibration=list(samples)).in_layout(case.layout)
    example = model.example

    def as_traced(inputs: Inputs) -> Inputs:
        return inputs.with_tensors(map(_restrided, inputs.tensors, example.tensors, traced))

    return model.with_inputs(as_traced).on(case.target)


class _Call:
    """One call of the function, watched for what it gives to torchao and ExecuTorch."""

    def __init__(
        self, model: ModelUnderTest, target: Target, session: Session, files: StageFiles
    ) -> None:
        from .watch import QuantizationWatch

        # The function's own copy of the model.
        self.module = private_copy(model.module)
        self.quantization = QuantizationWatch()
        self._model, self._target, self._session = model, target, session
        self._files = StageFiles(are_wanted=files.are_wanted)
        # Each program that it lowered, with what converting had discarded.
        self._sources: list[tuple[Program, Originals]] = []
        self._serializations: list[Any] = []
        self._manager: Any = None

    def run(self) -> OwnLowering:
        """A lowering that failed is returned too, if it is clear which program went into it."""
        from .watch import lowerings_reported, serializations_reported

        with (
            rejections_noted(),
            flatc_found(),
            self.quantization.watching(),
            lowerings_reported(self._note_source),
            serializations_reported(self._serializations.append),
        ):
            lowered = self._target.lower_by(self._make_edge, self._session.child)
        is_misuse = isinstance(lowered.error, DelegationSetupError)
        if lowered.error and (is_misuse or len(self._sources) != 1):
            raise lowered.error
        lowered = replace(lowered, manager=self._manager)
        watch, files = self.quantization, self._files.by_name
        return OwnLowering(*self._sources[0], watch.quantizer, watch.converted, files, lowered)

    def _note_source(self, program: ExportedProgram) -> None:
        copied = Program(program)
        self._files.keep_program("quantized" if copied.is_quantized else "exported", program)
        self._sources.append((copied, self.quantization.originals()))

    def _make_edge(self) -> Any:
        model = self._model
        assert model.recipe.lower is not None
        args, kwargs = model.example.copy().arguments()
        inputs = args if model.inputs_are_a_tuple else args[0]
        named = {"kwargs": kwargs} if kwargs else {}
        seed_all()
        with torch.set_grad_enabled(model.gradients):
            returned = call_out(model.recipe.lower, self.module, inputs, **named)
        edge = self._edge_of(returned)
        for call in delegate_calls(edge.exported_program().graph_module):
            delegate = delegate_of(call)
            if reason := self._target.why_foreign(delegate.backend_id, delegate.compile_specs):
                raise DelegationSetupError(
                    f"lower compiles for another target than {self._target.id}: {reason}. "
                    "Give your function and the check the same target and board."
                )
        return edge

    def _edge_of(self, returned: object) -> Any:
        from executorch.exir import EdgeProgramManager

        from .program import manager_in

        if (manager := manager_in(returned)) is None:
            raise DelegationSetupError(
                "lower must return an EdgeProgramManager, an ExecutorchProgramManager or an "
                f"ExportSession, not {type(returned).__name__}. Return what "
                "to_edge_transform_and_lower or to_executorch gives you."
            )
        if manager.methods != {"forward"}:
            raise DelegationSetupError(
                f"lower made the methods {', '.join(sorted(manager.methods))}, and only forward "
                "can be compared with the model. Use assert_fully_delegated for such a program."
            )
        if len(self._sources) > 1:
            raise DelegationSetupError(
                f"lower lowered {len(self._sources)} programs, so it is not clear which one its "
                "result should be compared with. Have it lower just one."
            )
        for each in reversed(self._serializations):
            if self._sources and (manager is each.edge or manager is each.manager):
                self._manager = each.manager
                return each.edge_before
        if not self._sources or not isinstance(manager, EdgeProgramManager):
            raise DelegationSetupError(
                "lower returned a program that it did not lower in this call. Have it export the "
                "model and inputs that it is given, or use assert_fully_delegated."
            )
        return manager


_CHECK_THE_WRAPPER = (
    "If the function wraps the model or changes its inputs, do that before the check instead."
)


def require_same_outputs(source: Program, exported: ExportedProgram) -> None:
    # The Arm quantizer makes 32-bit integers of 64-bit ones, so dtypes may differ.
    _require_alike(
        "returns", _traced(source.outputs), _traced(user_outputs(exported)), dtypes=False
    )


def _traced(nodes: Sequence[Any]) -> list[Tensor]:
    values = (getattr(node, "meta", {}).get("val") for node in nodes)
    return [value for value in values if isinstance(value, Tensor)]


def _require_alike(
    verb: str, lowered: Sequence[Tensor], own: Sequence[Tensor], *, dtypes: bool = True
) -> None:
    def is_alike(one: Tensor, other: Tensor) -> bool:
        # A size that is no plain number is dynamic.
        sizes = zip(one.shape, other.shape, strict=False)
        fit = all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
        return fit and one.ndim == other.ndim and (not dtypes or one.dtype == other.dtype)

    if len(lowered) != len(own) or not all(map(is_alike, lowered, own)):
        raise DelegationSetupError(
            f"The program that lower exported {verb} {_described(lowered)}, and the model {verb} "
            f"{_described(own)}, so they cannot be compared. {_CHECK_THE_WRAPPER}"
        )


def _described(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{dtype_name(t.dtype)} {tuple(t.shape)}" for t in tensors) or "no tensor"


def _calibration_data(samples: Sequence[Inputs], model: ModelUnderTest) -> list[Any]:
    """The samples as a user would pass them, or none if the function used only the example."""
    example = model.example
    samples = [sample for sample in samples if len(sample.tensors) == len(example.tensors)]
    if len(samples) == 1 and all(map(torch.equal, samples[0].tensors, example.tensors)):
        return []
    names = inspect.signature(model.module.forward).parameters
    calls = (example.with_tensors(sample.tensors).arguments() for sample in samples)
    return [
        dict(zip(names, args, strict=False)) | named if named else args for args, named in calls
    ]


def _restrided(tensor: Tensor, example: Tensor, traced: Tensor) -> Tensor:
    """The function may have copied the example, and the graph's views need the copy's strides."""
    strides = traced.stride()
    if not all(isinstance(stride, int) for stride in strides) or strides == example.stride():
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
