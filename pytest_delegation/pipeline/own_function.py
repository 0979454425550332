"""Call the user's `lower` on copies, and make the model agree with what it did.

This imports ExecuTorch only once it is called, since a run from the cache never needs that.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..backends.target import Target
from ..cache.lowering import LoweringKey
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
from ..isolation.redirected_writes import WriteStopped, writes_redirected
from ..model import ModelUnderTest, OwnLowering, OwnMethod, private_copy
from ..placement.graph import delegates_by_method
from ..placement.reasons import rejections_noted
from ..session import Session
from ..stage_errors import errors_blamed_on, method_named
from .eager import eager_failure
from .files import StageFiles
from .state import with_inferred_state

if TYPE_CHECKING:
    from .watch import Watched


class MustWrite(DelegationSetupError):
    """The function cannot be called for a variant, since its writes cannot be redirected."""


# Neither is an `Exception`, which a backend would take for a failure of the function.


class MustLower(BaseException):
    """The lowering was skipped, and is needed after all. The case has to begin again."""


class _Skipped(BaseException):
    """The function has returned a stand-in, which the backend must not get."""


def call_own_function(
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
    key: LoweringKey | None = None,
    *,
    may_write: bool = False,
) -> ModelUnderTest:
    """The model with `own_lowering`, and the function's eval mode, data, dims and strides.

    With a `key`, a lowering that the cache knows is skipped. Raises `MustLower` if that went wrong.
    Only the call for the user's own case `may_write` to the user's files.
    """
    call = _Call(model, case.target, session, files, key, may_write=may_write)
    try:
        with errors_blamed_on("lower", session.root, mute=False):
            own = call.run()
    except StageFailure as failure:
        # A model that cannot run on this input says why more plainly than its export does.
        for each in model.by_method.values():
            with method_named(each.method):
                if plainer := eager_failure(each.module, each.example, session.root):
                    raise plainer from None
        raise failure from None
    has_set_eval_mode = model.users_module.training and not call.module.training

    def as_lowered(each: ModelUnderTest) -> ModelUnderTest:
        is_quantized = any(method.source.is_quantized for method in own.methods.values())
        return replace(
            each,
            module=private_copy(each.module).eval() if has_set_eval_mode else each.module,
            own_lowering=own,
            # Our own export of it is only run, so it takes the settings that refuse the fewest.
            recipe=replace(each.recipe, quantize=is_quantized, strict=False),
            gradients=True,
        )

    model = model.with_each(as_lowered)
    methods = {
        name: _with_its_data(each, own.methods[name].source, call.watched[name], case.layout)
        for name, each in model.by_method.items()
    }
    return model.with_methods(methods).on(case.target)


def _with_its_data(
    model: ModelUnderTest, source: Program, watched: "Watched", layout: str
) -> ModelUnderTest:
    traced = _traced(source.inputs)
    _require_alike("takes", traced, model.example.tensors)
    model = replace(model, dynamic_dims=dims_within(source.size_ranges))
    # Data that the function could calibrate with is no reason to refuse the check.
    with suppress(DelegationSetupError):
        samples = _as_samples(watched.opening, model)
        model = with_inferred_state(model, samples)
        if watched.has_more and not model.state:
            samples = _as_samples(watched.samples, model)
        if samples:
            model = replace(model, calibration=samples).in_layout(layout)
    example = model.example

    def as_traced(inputs: Inputs) -> Inputs:
        return inputs.with_tensors(map(_restrided, inputs.tensors, example.tensors, traced))

    return model.with_inputs(as_traced)


def _as_samples(calls: Sequence[Inputs], model: ModelUnderTest) -> list[Inputs] | None:
    if not (data := _calibration_data(calls, model)):
        return None
    with spooled(data, model.module, model.example, dims=model.dynamic_dims) as samples:
        return list(samples)


class _Call:
    """One call of the function, watched for what it gives to torchao and ExecuTorch."""

    def __init__(
        self,
        model: ModelUnderTest,
        target: Target,
        session: Session,
        files: StageFiles,
        key: LoweringKey | None,
        *,
        may_write: bool,
    ) -> None:
        from .watch import QuantizationWatch

        # The function's own copy of the model.
        self.module = private_copy(model.users_module)
        self._quantization = QuantizationWatch()
        self._model, self._target, self._session = model, target, session
        self._files = StageFiles(are_wanted=files.are_wanted)
        # By method, how it was quantized.
        self.watched: dict[str, Watched] = {}
        # Each method that it lowered, by its name.
        self._sources: list[tuple[str, OwnMethod]] = []
        self._serializations: list[Any] = []
        self._manager: Any = None
        self._key, self._may_write = key, may_write

    def run(self) -> OwnLowering:
        """A lowering that failed is returned too, if it is clear which program went into it."""
        from .watch import lowerings_reported, serializations_reported

        with (
            rejections_noted(),
            flatc_found(),
            self._quantization.watching(),
            lowerings_reported(self._note_source),
            serializations_reported(self._serializations.append),
        ):
            try:
                lowered = self._target.lower_by(self._make_edge, self._session.child)
            except _Skipped:
                return OwnLowering(dict(self._sources), {}, None)
        is_misuse = isinstance(lowered.error, DelegationSetupError)
        if lowered.error and (is_misuse or not self._lowered_each_method_once()):
            raise lowered.error
        lowered = replace(lowered, manager=self._manager)
        return OwnLowering(dict(self._sources), self._files.by_name, lowered)

    def _lowered_each_method_once(self) -> bool:
        return sorted(name for name, _ in self._sources) == sorted(self._model.by_method)

    def _note_source(self, method: str, program: ExportedProgram) -> None:
        copied, watch = Program(program), self._quantization
        stage = "quantized" if copied.is_quantized else "exported"
        self._files.keep_program(stage, program, method if self._model.methods else None)
        found = watch.of(program) if len(self._model.methods) > 1 else watch.of_the_only_method()
        self.watched[method] = found
        own = OwnMethod(copied, found.originals(), found.quantizer, found.converted)
        self._sources.append((method, own))

    def _make_edge(self) -> Any:
        model = self._model
        assert model.recipe.lower is not None
        inputs = {name: _as_given(each) for name, each in model.methods.items()} or _as_given(model)
        kwargs = model.example.copy().arguments()[1]
        named = {"kwargs": kwargs} if kwargs else {}
        seed_all()
        with torch.set_grad_enabled(model.gradients):
            call = partial(call_out, model.recipe.lower, self.module, inputs, **named)
            returned = self._followed(call if self._may_write else partial(self._contained, call))
        edge = self._edge_of(returned)
        for delegate in chain(*delegates_by_method(edge).values()):
            if reason := self._target.why_foreign(delegate.backend_id, delegate.compile_specs):
                raise DelegationSetupError(
                    f"lower compiles for another target than {self._target.id}: {reason}. "
                    "Give your function and the check the same target and board."
                )
        return edge

    def _contained(self, call: Callable[[], object]) -> object:
        """A function that must be stopped has usually made its program by then."""
        try:
            with writes_redirected():
                return call()
        except WriteStopped as stop:
            if self._serializations:
                return self._serializations[-1].manager
            raise MustWrite(
                f"lower {stop} before it has serialized its program, so it cannot be called "
                "without touching your files. Do that after to_executorch, or outside lower."
            ) from None

    def _followed(self, call: Callable[[], object]) -> object:
        from .known_lowering import Chain

        if self._key is None:
            return call()
        chain = Chain(self._key, self._note_source)
        try:
            with chain.following():
                chain.finish(returned := call())
        except Exception:
            # It is the real lowering's failure that is reported.
            if chain.has_skipped:
                raise MustLower from None
            raise
        if chain.has_skipped:
            raise _Skipped if self._key.key else MustLower
        return returned

    def _edge_of(self, returned: object) -> Any:
        from executorch.exir import EdgeProgramManager

        from .program import manager_in

        if (manager := manager_in(returned)) is None:
            raise DelegationSetupError(
                "lower must return an EdgeProgramManager, an ExecutorchProgramManager or an "
                f"ExportSession, not {type(returned).__name__}. Return what "
                "to_edge_transform_and_lower or to_executorch gives you."
            )
        if manager.methods != set(self._model.by_method):
            raise DelegationSetupError(
                f"lower made the methods {', '.join(sorted(manager.methods))}, and the check has "
                f"inputs for {', '.join(self._model.by_method)}. Give it those of each method, as "
                'in methods={"encode": x, "decode": token}.'
            )
        if self._sources and not self._lowered_each_method_once():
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


def _as_given(model: ModelUnderTest) -> Any:
    args, _ = model.example.copy().arguments()
    return args if model.inputs_are_a_tuple else args[0]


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
    if not example.tensors or (
        len(samples) == 1 and all(map(torch.equal, samples[0].tensors, example.tensors))
    ):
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
