"""See what an export function hands to torchao and ExecuTorch, without changing any of it.

Scripts import the public functions by name, so the patches sit one call further in.
"""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

from executorch.exir import EdgeProgramManager
from executorch.exir.program import _program
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from ..accuracy.constants import BeforeConverting
from ..graphs.exported import is_quantize
from ..inputs.example import Inputs
from ..isolation.blame import call_out
from ..numerics.quantization import Originals

# Memory must not grow with the calibration data.
_MOST_SAMPLES = 64


class Serialization(NamedTuple):
    edge: Any
    # Serializing changes `edge` in place, into ops that torch cannot run.
    edge_before: Any
    manager: Any


class Watched:
    """One module, from its calibration to its conversion."""

    def __init__(self, quantizer: Any = None) -> None:
        self.quantizer = quantizer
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
        for last in self._converted[-1:]:
            found.converted, found.before = last.converted, last.before
        return found

    def of(self, program: ExportedProgram) -> Watched:
        """That of one of several methods. Only its scales show which module it was made from."""
        scales = _scales(program.graph)
        alike = (w for w in self._converted if w.converted and _scales(w.converted.graph) == scales)
        return next(alike, Watched()) if scales else Watched()

    @contextmanager
    def watching(self) -> Iterator[None]:
        pt2e = import_module("torchao.quantization.pt2e.quantize_pt2e")
        prepare, convert = pt2e.prepare, pt2e._convert_to_reference_decomposed_fx

        def prepare_and_hook(*args: Any, **kwargs: Any) -> Any:
            prepared = call_out(prepare, *args, **kwargs)
            if not kwargs.get("is_qat"):
                watched = self._prepared[prepared] = Watched(kwargs["obs_or_fq_callback"].__self__)

                # No bound method, which a copy of the module would copy too. Converting drops it.
                def hook(module: object, *call: Any) -> None:
                    self._called[watched] = None
                    watched.note_call(*call)

                prepared.register_forward_pre_hook(hook, with_kwargs=True)
            return prepared

        def note_and_convert(prepared: GraphModule, *args: Any, **kwargs: Any) -> Any:
            watched = self._prepared.get(prepared) or Watched()
            watched.before = BeforeConverting(prepared)
            watched.converted = call_out(convert, prepared, *args, **kwargs)
            self._converted.append(watched)
            return watched.converted

        with (
            patch.object(pt2e, "prepare", prepare_and_hook),
            patch.object(pt2e, "_convert_to_reference_decomposed_fx", note_and_convert),
        ):
            yield


def _scales(graph: Graph) -> set[float]:
    scales = (node.args[1] for node in graph.nodes if is_quantize(node))
    return {scale for scale in scales if isinstance(scale, float)}


@contextmanager
def lowerings_reported(report: Callable[[str, ExportedProgram], None]) -> Iterator[None]:
    """Call `report` with each method that `to_edge` or `to_edge_transform_and_lower` is given."""
    make_manager = _program._gen_edge_manager_for_partitioners
    decompose = ExportedProgram.run_decompositions

    def report_outermost(method: str, program: ExportedProgram) -> None:
        # While it is at work, XNNPACK's backend lowers patterns of its own.
        if all(frame.f_code.co_name != "to_backend" for frame, _ in traceback.walk_stack(None)):
            report(method, program)

    def report_and_make(partitioner: Any, aten_programs: Any, *args: Any, **kwargs: Any) -> Any:
        for method, program in aten_programs.items():
            report_outermost(method, program)
        return call_out(make_manager, partitioner, aten_programs, *args, **kwargs)

    def report_and_decompose(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        # This is the first thing that `to_edge` does with its program.
        if (caller := sys._getframe(1)).f_code.co_name == "to_edge":
            report_outermost(caller.f_locals["name"], program)
        return call_out(decompose, program, *args, **kwargs)

    with (
        patch.object(_program, "_gen_edge_manager_for_partitioners", report_and_make),
        patch.object(ExportedProgram, "run_decompositions", report_and_decompose),
    ):
        yield


@contextmanager
def serializations_reported(report: Callable[[Serialization], None]) -> Iterator[None]:
    serialize = EdgeProgramManager.to_executorch

    def serialize_and_report(edge: Any, *args: Any, **kwargs: Any) -> Any:
        before = copy.deepcopy(edge)
        manager = call_out(serialize, edge, *args, **kwargs)
        report(Serialization(edge, before, manager))
        return manager

    with patch.object(EdgeProgramManager, "to_executorch", serialize_and_report):
        yield
