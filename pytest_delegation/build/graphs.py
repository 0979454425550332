"""The graphs of one method, as the export and quantize stages leave them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram

from ..core.findings import Place
from ..core.warning_codes import CaseWarning
from ..execute.graphs.quantization import Originals
from ..execute.graphs.runnable import GraphRunner, RunnableGraph, StatelessGraph
from ..execute.runner import Buffers
from ..model.model import Model
from .mode_blocks import ModeBlocks


@dataclass(frozen=True, kw_only=True)
class Exported:
    program: ExportedProgram
    # False if the recipe says so, or the model is quantized already.
    needs_quantizing: bool
    ends_up_quantized: bool
    # The method is one of several methods, and only fills or copies tensors.
    computes_nothing: bool = False
    # The blocks under `no_grad` or `autocast`, whose ops the quantizer will leave in float.
    mode_blocks: ModeBlocks
    # Each write to a buffer, with the buffer's name. Lowering can lose a write.
    writes: Sequence[tuple[Place, str]]
    updated_buffers: frozenset[str]
    warnings: tuple[CaseWarning, ...]


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """What goes into lowering. A model that needed no quantizing is here as it was exported."""

    exported: Exported
    program: ExportedProgram
    compile_spec: Any
    # The graphs are copies to run, since lowering changes `program`. `float_graph` is None unless
    # the check saw the model before it was quantized.
    graph: RunnableGraph
    float_graph: RunnableGraph | None = None
    # For a model that came converted: the same, with its activations clipped but not rounded.
    unrounded: RunnableGraph | None = None
    originals: Originals = field(default_factory=Originals)
    # A warning for each setting of the quantizer that matches nothing in this method.
    unused_settings: tuple[CaseWarning, ...] = ()

    @property
    def reference(self) -> RunnableGraph | None:
        """What the accuracy is measured against."""
        return self.float_graph or self.unrounded

    @property
    def as_exported(self) -> RunnableGraph:
        return self.float_graph or self.graph


@dataclass(frozen=True)
class StatelessMethod:
    """A method whose programs take and return their buffers, after their own inputs and outputs."""

    quantized: Quantized
    # The buffers that it takes, with the values that they start with.
    used: Buffers
    # The buffers that the method returns, by their positions among the outputs.
    updated: Mapping[int, str]


def graphs_of(quantized: Mapping[str, Quantized]) -> dict[str, RunnableGraph]:
    return {name: each.graph for name, each in quantized.items()}


def updates_buffers(quantized: Mapping[str, Quantized]) -> bool:
    return any(each.as_exported.state for each in quantized.values())


def stateless_methods(
    quantized: Mapping[str, Quantized], model: Model
) -> dict[str, StatelessMethod] | None:
    """None if no buffer is updated."""
    names = model.buffer_names
    runner = GraphRunner({name: each.as_exported for name, each in quantized.items()}, names)

    def opened(method: str, own: Quantized) -> StatelessMethod:
        used = {name: runner.buffers[name] for name in runner.used_by(method)}
        updated = runner.updated_by(method)
        programs: dict[str, Any] = {
            key: StatelessGraph(program, used, updated, names)
            for key, program in vars(own).items()
            if isinstance(program, RunnableGraph)
        }
        positions = dict(enumerate(updated, len(own.graph.outputs)))
        return StatelessMethod(replace(own, **programs), used, positions)

    return (
        {name: opened(name, each) for name, each in quantized.items()} if runner.buffers else None
    )


def shared_buffers(quantized: Mapping[str, Quantized], model: Model) -> dict[str, list[str]]:
    """The buffers that some method updates and that several use, each with those methods."""
    runner = GraphRunner({n: each.as_exported for n, each in quantized.items()}, model.buffer_names)
    users = {name: [m for m in quantized if name in runner.used_by(m)] for name in runner.buffers}
    return {name: methods for name, methods in users.items() if len(methods) > 1}
