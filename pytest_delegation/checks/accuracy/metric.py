"""Call the user's own metric on the float model and on the quantized one."""

import inspect
import math
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ...build.graphs import Quantized, graphs_of
from ...build.producers import Build, FileBuild
from ...build.stage_errors import errors_blamed_on
from ...core.errors import DelegationSetupError, StageFailure
from ...core.findings import Accuracy, Findings
from ...execute.float_io import FloatIO
from ...execute.graphs.runnable import GraphRunner, RunnableGraph
from ...execute.runner import Runner
from ...model.example import Inputs, resized
from ...model.model import Method, Model, private_copy
from ...upstream.blame import call_out
from ...upstream.global_state import seed_all


def check_metric(build: Build, findings: Findings) -> Findings:
    """No key of the cache covers the user's metric, so it is called in every run."""
    if findings.accuracy is None or build.given is None or build.given.metric is None:
        return findings
    program = FloatIO(build.host, build.boundaries) if isinstance(build, FileBuild) else None
    scored = with_metric(findings.accuracy, build.quantized, build.model, build.root, program)
    return replace(findings, accuracy=scored)


def with_metric(
    accuracy: Accuracy,
    quantized: Mapping[str, Quantized],
    model: Model,
    root: Path,
    program: Runner | None = None,
) -> Accuracy:
    """With `program`, that runs in the place of the quantized graphs."""
    # A module that came from an exported program is bound to one batch size too.
    is_exported = isinstance(model.module, GraphModule) or any(
        each.unrounded for each in quantized.values()
    )
    references = {name: each.reference or each.graph for name, each in quantized.items()}
    modules = {
        accuracy.against: _as_module(references, model)
        if is_exported
        else private_copy(model.module),
        "quantized": _as_module(graphs_of(quantized), model, program),
    }
    scores: dict[str, float] = {}
    for kind, module in modules.items():
        # A metric that draws its data must get the same for both models, and in every run.
        seed_all()
        scores[kind] = _score(model, module, kind, root)
    exact, rounded = scores.values()
    return replace(accuracy, metric_float=exact, metric_quantized=rounded)


def _as_module(
    graphs: Mapping[str, RunnableGraph], model: Model, runner: Runner | None = None
) -> nn.Module:
    """What the metric gets: a module with the model's methods, which share their buffers."""
    runner = runner or GraphRunner(graphs, model.buffer_names)
    runner.reset()
    methods = {
        name: AnyBatch(graphs[name], method, runner) for name, method in model.methods.items()
    }
    module = methods.pop("forward", None) or nn.Module().eval()
    for name, method in methods.items():
        setattr(module, name, method)
    return module


def _score(model: Model, module: nn.Module, kind: str, root: Path) -> float:
    assert model.metric is not None
    try:
        with errors_blamed_on("numerics", root, mute=False), torch.no_grad():
            returned = call_out(model.metric, module)
    except StageFailure as failure:
        place = f" at {failure.error.source}" if failure.error.source else ""
        message = f"metric raised{place}, on the {kind} model: {failure.error.message}"
        raise DelegationSetupError(message) from failure.__cause__
    try:
        score = math.nan if isinstance(returned, str | bytes) else float(returned)
    except (TypeError, ValueError, RuntimeError):
        score = math.nan
    if not math.isfinite(score):
        raise DelegationSetupError(
            f"metric must return one finite number, and gave {returned!r:.80} for the {kind} model."
        )
    return score


class AnyBatch(nn.Module):
    """A program that was exported for one batch size, as a module that takes any.

    It runs the rows in batches of the example's size. State carries over from call to call.
    """

    def __init__(self, graph: RunnableGraph, method: Method, runner: Runner) -> None:
        super().__init__()
        self.training = False
        # Many loops find the device with `next(model.parameters())`.
        self.unused = nn.Parameter(torch.empty(0))
        self._graph = graph
        self._call = partial(runner.run, method.name)
        self._example = method.example
        self._signature = inspect.signature(method.module.forward)

    def train(self, mode: bool = True) -> Self:
        """The graph is that of eval mode, whatever a loop asks for."""
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._like_example(args, kwargs)
        example = self._example_for(given)
        batch = example.batch_size or 1
        pairs = list(zip(given.tensors, example.tensors, strict=True))
        rows = next((x.shape[0] for x, like in pairs if x.ndim and x.shape != like.shape), batch)
        for tensor, like in pairs:
            has_rows = like.shape[:1] == (batch,) and tensor.shape == (rows, *like.shape[1:])
            if not rows or not (has_rows or tensor.shape == like.shape):
                raise DelegationSetupError(
                    f"metric called the model with shape {tuple(tensor.shape)}, and the example "
                    f"input has {tuple(like.shape)}. Only the batch size, in dim 0, may differ."
                )
        calls = []
        for start in range(0, rows, batch):
            # The last batch is filled up with its last row.
            chosen = torch.arange(start, start + batch).clamp(max=rows - 1)
            part = given.with_tensors(_rows_of(tensor, chosen, like) for tensor, like in pairs)
            calls.append(self._call(part.leaves))
        if rows != batch:
            calls = [[_joined(values, batch, rows) for values in zip(*calls, strict=True)]]
        return self._graph.out_spec.unflatten(calls[0])

    def _example_for(self, given: Inputs) -> Inputs:
        """The example input, with the given input's size in each dynamic dim."""

        def sized(like: Tensor, tensor: Tensor, dims: Container[int]) -> Tensor:
            if tensor.ndim != like.ndim:
                return like
            return resized(
                like, [(tensor if n in dims else like).shape[n] for n in range(like.ndim)]
            )

        example, ranges = self._example, self._graph.size_ranges
        if not ranges:
            return example
        return example.with_tensors(map(sized, example.tensors, given.tensors, ranges))

    def _like_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """The same arguments by position or by name, as the example has them."""
        own_args, own_kwargs = self._example.arguments()
        bound = call_out(self._signature.bind, *args, **kwargs)
        named = dict(zip(self._signature.parameters, bound.args, strict=False)) | bound.kwargs
        given = Inputs.of(
            bound.args[: len(own_args)],
            {name: named.get(name, v) for name, v in own_kwargs.items()},
        )
        extra = len(bound.args) + len(bound.kwargs) > len(own_args) + len(own_kwargs)
        if extra or _without_tensors(given) != _without_tensors(self._example):
            raise DelegationSetupError(
                "metric called the model with other arguments than the example's. The quantized "
                "model was exported for those, so only the values of tensors may differ."
            )
        return given


def _without_tensors(inputs: Inputs) -> object:
    return inputs.structure, [Tensor if isinstance(x, Tensor) else x for x in inputs.leaves]


def _rows_of(tensor: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    """These rows of the tensor, in the example's dim order, which the graph's views need."""
    return torch.empty_like(like).copy_(tensor if tensor.shape == like.shape else tensor[rows])


def _joined(values: tuple[Any, ...], batch: int, rows: int) -> Any:
    if not isinstance(values[0], Tensor):
        return values[0]
    if values[0].shape[:1] != (batch,):
        raise DelegationSetupError(
            f"An output of shape {tuple(values[0].shape)} has no batch in dim 0, so metric must "
            f"call the model with the example's batch size of {batch}."
        )
    return torch.cat(values)[:rows]
