"""Call the user's `lower` on a copy of the model, and make the model agree with what it did."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from ..backends.target import Lowered, Target, Workspace
from ..core.errors import DelegationSetupError, StageFailure, Uncacheable
from ..execute.graphs.exported import delegates_by_method, is_quantize, user_outputs
from ..execute.graphs.quantization import Originals
from ..execute.graphs.runnable import RunnableGraph
from ..execute.layouts import dtype_name
from ..model.data import spooled
from ..model.example import Inputs, dims_within
from ..model.model import Method, Model, private_copy
from ..model.state import with_inferred_state
from ..upstream.blame import call_out
from ..upstream.export_script import (
    Serialization,
    flatc_found,
    lowerings_reported,
    quantizing_through,
    rejections_noted,
    serializations_reported,
)
from ..upstream.global_state import seed_all
from ..upstream.redirected_writes import WriteStopped, writes_redirected
from .cache.fingerprint import as_lowered, cache_key
from .case import Case
from .export import eager_failure
from .files import StageFiles
from .graphs import Exported, Quantized
from .quantize import BeforeConverting, unchanged, unused_settings
from .stage_errors import errors_blamed_on, method_named


class MustWrite(DelegationSetupError):
    """The function cannot be called for a variant, since its writes cannot be redirected."""


@dataclass(frozen=True)
class LoweredMethod:
    """One method as the function gave it to ExecuTorch, and how the function had quantized it."""

    graph: RunnableGraph
    # What the cache knows the graph by.
    fingerprint: str | Uncacheable
    originals: Originals
    quantization: Watched


@dataclass(frozen=True)
class FunctionCall:
    """What the function did with its copy of the model."""

    # The model with the function's eval mode, data, dynamic shapes and strides.
    model: Model
    methods: Mapping[str, LoweredMethod]
    lowered: Lowered
    files: Mapping[str, bytes]

    def quantized(self, exported: Mapping[str, Exported]) -> dict[str, Quantized]:
        """`exported` is our own export of the float model."""
        return {name: _as_quantized(each, self.methods[name]) for name, each in exported.items()}


def call_lower(
    model: Model,
    case: Case,
    workspace: Workspace,
    *,
    keeps_files: bool = False,
    may_write: bool = False,
) -> FunctionCall:
    """Only the call for the user's own case `may_write` to the user's files."""
    files = StageFiles(are_wanted=keeps_files)
    call = _WatchedCall(model, case.target, workspace, files, may_write=may_write)
    try:
        with errors_blamed_on("lower", workspace.root, mute=False):
            lowered = call.run()
    except StageFailure as failure:
        # A model that cannot run on this input says why more plainly than its export does.
        for method in model.methods.values():
            with method_named(method.label):
                if plainer := eager_failure(method.module, method.example, workspace.root):
                    raise plainer from None
        raise failure from None
    methods = dict(call.methods)
    if model.module.training and not call.module.training:
        model = model.in_eval_mode()
    is_quantized = any(each.graph.is_quantized for each in methods.values())
    # Our own export of the model is only run, so it takes the settings that refuse the fewest.
    model = model.with_recipe(quantize=is_quantized, strict=False, gradients=True)
    model = model.with_each_method(lambda m: _with_its_data(m, methods[m.name], case.layout))
    return FunctionCall(case.suited(model), methods, lowered, files.by_name)


def _as_quantized(exported: Exported, lowered: LoweredMethod) -> Quantized:
    # The Arm quantizer makes 32-bit integers of 64-bit ones, so dtypes may differ.
    returned = _traced(lowered.graph.outputs), _traced(user_outputs(exported.program))
    _require_alike("returns", *returned, dtypes=False)
    found, watched = (
        replace(unchanged(exported, None), originals=lowered.originals),
        lowered.quantization,
    )
    if watched.quantizer and watched.converted:
        unused = unused_settings(watched.quantizer, found.graph, watched.converted)
        found = replace(found, unused_settings=unused)
    if exported.needs_quantizing:
        return replace(found, graph=lowered.graph, float_graph=found.graph)
    return found


def _with_its_data(method: Method, lowered: LoweredMethod, layout: str) -> Method:
    source, watched = lowered.graph, lowered.quantization
    traced = _traced(source.inputs)
    _require_alike("takes", traced, method.example.tensors)
    method = replace(method, dynamic_dims=dims_within(source.size_ranges))
    # Data that the function could calibrate with is no reason to refuse the check.
    with suppress(DelegationSetupError):
        samples = _as_samples(watched.opening, method)
        method = with_inferred_state(method, samples)
        if watched.has_more and not method.state:
            samples = _as_samples(watched.samples, method)
        if samples:
            method = replace(method, calibration=samples).in_layout(layout)
    example = method.example

    def as_traced(inputs: Inputs) -> Inputs:
        return inputs.with_tensors(map(_restrided, inputs.tensors, example.tensors, traced))

    return method.with_inputs(as_traced)


def _as_samples(calls: Sequence[Inputs], method: Method) -> list[Inputs] | None:
    if not (data := _calibration_data(calls, method)):
        return None
    with spooled(data, method.module, method.example, dims=method.dynamic_dims) as samples:
        return list(samples)


class _WatchedCall:
    """One call of the function, watched for what it gives to torchao and ExecuTorch."""

    def __init__(
        self,
        model: Model,
        target: Target,
        workspace: Workspace,
        files: StageFiles,
        *,
        may_write: bool,
    ) -> None:
        # The function's own copy of the model.
        self.module = private_copy(model.module)
        # Each method that the function has lowered, with its name.
        self.methods: list[tuple[str, LoweredMethod]] = []
        self._model, self._target, self._workspace = model, target, workspace
        self._files, self._may_write = files, may_write
        self._quantization = QuantizationWatch()
        self._serializations: list[Serialization] = []
        self._manager: Any = None

    def run(self) -> Lowered:
        """A lowering that failed is returned too, if it is clear which program went into it."""
        with (
            rejections_noted(),
            flatc_found(),
            self._quantization.watching(),
            lowerings_reported(self._note_method),
            serializations_reported(self._serializations.append),
        ):
            lowered = self._target.lower_by(self._make_edge, self._workspace)
        is_misuse = isinstance(lowered.error, DelegationSetupError)
        if lowered.error and (is_misuse or not self._lowered_each_method_once()):
            raise lowered.error
        return replace(lowered, manager=self._manager)

    def _lowered_each_method_once(self) -> bool:
        return sorted(name for name, _ in self.methods) == sorted(self._model.methods)

    def _note_method(self, name: str, program: ExportedProgram) -> None:
        graph, watch = RunnableGraph(program), self._quantization
        stage = "quantized" if graph.is_quantized else "exported"
        self._files.keep_program(stage, program, name if self._model.has_named_methods else None)
        watched = watch.of(program) if len(self._model.methods) > 1 else watch.of_the_only_method()
        fingerprint = cache_key(lambda: as_lowered(program))
        self.methods.append((name, LoweredMethod(graph, fingerprint, watched.originals(), watched)))

    def _make_edge(self) -> Any:
        model = self._model
        assert model.recipe.lower is not None
        given = {name: _as_given(method) for name, method in model.methods.items()}
        inputs: Any = {name: args for name, (args, _) in given.items()}
        kwargs = {name: named for name, (_, named) in given.items() if named}
        if not model.has_named_methods:
            inputs, kwargs = given["forward"]
        seed_all()
        with torch.set_grad_enabled(model.recipe.gradients):
            named = {"kwargs": kwargs} if kwargs else {}
            call = partial(call_out, model.recipe.lower, self.module, inputs, **named)
            returned = call() if self._may_write else self._contained(call)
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

    def _edge_of(self, returned: object) -> Any:
        from executorch.exir import EdgeProgramManager

        from ..execute.program import manager_in

        if (manager := manager_in(returned)) is None:
            raise DelegationSetupError(
                "lower must return an EdgeProgramManager, an ExecutorchProgramManager or an "
                f"ExportSession, not {type(returned).__name__}. Return what "
                "to_edge_transform_and_lower or to_executorch gives you."
            )
        if manager.methods != set(self._model.methods):
            raise DelegationSetupError(
                f"lower made the methods {', '.join(sorted(manager.methods))}, and the check has "
                f"inputs for {', '.join(self._model.methods)}. Give it those of each method, as "
                'in methods={"encode": x, "decode": token}.'
            )
        if self.methods and not self._lowered_each_method_once():
            raise DelegationSetupError(
                f"lower lowered {len(self.methods)} programs, so it is not clear which one its "
                "result should be compared with. Have it lower just one."
            )
        for each in reversed(self._serializations):
            if self.methods and (manager is each.edge or manager is each.manager):
                self._manager = each.manager
                return each.edge_before
        if not self.methods or not isinstance(manager, EdgeProgramManager):
            raise DelegationSetupError(
                "lower returned a program that it did not lower in this call. Have it export the "
                "model and inputs that it is given, or use assert_fully_delegated."
            )
        return manager


def _as_given(method: Method) -> tuple[Any, dict[str, Any]]:
    args, kwargs = method.example.copy().arguments()
    return args if method.inputs_are_a_tuple else args[0], kwargs


_CHECK_THE_WRAPPER = (
    "If the function wraps the model or changes its inputs, do that before the check instead."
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


def _calibration_data(samples: Sequence[Inputs], method: Method) -> list[Any]:
    """The samples as a user would pass them, or none if the function used only the example."""
    example = method.example
    samples = [sample for sample in samples if len(sample.tensors) == len(example.tensors)]
    if not example.tensors or (
        len(samples) == 1 and all(map(torch.equal, samples[0].tensors, example.tensors))
    ):
        return []
    names = inspect.signature(method.module.forward).parameters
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


# See how the user's `lower` function quantizes each module, without changing any of it.


# Memory must not grow with the calibration data.
_MOST_SAMPLES = 64


class Watched:
    """One module, from its calibration to its conversion."""

    def __init__(self, quantizer: Any = None, position: int = 0) -> None:
        self.quantizer = quantizer
        # How many calls of `prepare_pt2e` came before this module's.
        self.position = position
        # Evenly spread over all that the function calibrated with.
        self.samples: list[Inputs] = []
        # The first of them, without gaps, which show whether state is fed back.
        self.opening: list[Inputs] = []
        self.converted: GraphModule | None = None
        self.before: BeforeConverting | None = None
        self._calls = 0
        self._keep_every = 1

    @property
    def has_more(self) -> bool:
        """Whether `samples` are others than `opening`."""
        return self._keep_every > 1

    def originals(self) -> Originals:
        if self.before is None or self.converted is None:
            return Originals()
        return self.before.originals(self.converted)

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._calls % self._keep_every == 0:
            self.samples.append(Inputs.of(args, kwargs).map(Tensor.clone))
        self._calls += 1
        if self._keep_every == 1:
            self.opening = list(self.samples)
        if len(self.samples) > _MOST_SAMPLES:
            self.samples = self.samples[::2]
            self._keep_every *= 2


class QuantizationWatch:
    def __init__(self) -> None:
        # In the order in which they were first called, and in which they were converted.
        self._called: dict[Watched, None] = {}
        self._converted: list[Watched] = []
        self._prepared: dict[GraphModule, Watched] = {}

    def of_the_only_method(self) -> Watched:
        """Branches are prepared apart. The whole is called first, and converted last."""
        found = copy.copy(next(iter(self._called), Watched()))
        found.quantizer = next((each.quantizer for each in self._prepared.values()), None)
        found.position = 0
        for last in self._converted[-1:]:
            found.converted, found.before = last.converted, last.before
        return found

    def of(self, program: ExportedProgram) -> Watched:
        """The module that one of several methods was made from. Only the scales show that."""
        scales = _scales(program.graph)
        alike = (w for w in self._converted if w.converted and _scales(w.converted.graph) == scales)
        return next(alike, Watched()) if scales else Watched()

    def watching(self) -> AbstractContextManager[None]:
        return quantizing_through(self._prepare, self._convert)

    def _prepare(self, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        prepared = call_out(prepare, *args, **kwargs)
        if not kwargs.get("is_qat"):
            quantizer = kwargs["obs_or_fq_callback"].__self__
            watched = self._prepared[prepared] = Watched(quantizer, len(self._prepared))

            # No bound method, which a copy of the module would copy too. Converting drops the hook.
            def hook(module: object, *call: Any) -> None:
                self._called[watched] = None
                watched.note_call(*call)

            prepared.register_forward_pre_hook(hook, with_kwargs=True)
        return prepared

    def _convert(
        self, convert: Callable[..., Any], prepared: GraphModule, /, *args: Any, **kwargs: Any
    ) -> Any:
        watched = self._prepared.get(prepared) or Watched()
        watched.before = BeforeConverting(prepared)
        watched.converted = call_out(convert, prepared, *args, **kwargs)
        self._converted.append(watched)
        return watched.converted


def _scales(graph: Graph) -> set[float]:
    scales = (node.args[1] for node in graph.nodes if is_quantize(node))
    return {scale for scale in scales if isinstance(scale, float)}
