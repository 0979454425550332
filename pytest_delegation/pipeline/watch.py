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
from torch.fx import GraphModule

from ..accuracy.constants import BeforeConverting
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


class QuantizationWatch:
    def __init__(self) -> None:
        # Evenly spread over all that the function calibrated with.
        self.samples: list[Inputs] = []
        # The first quantizer that it calibrated with.
        self.quantizer: Any = None
        # The last module that was converted, and what that discarded.
        self.converted: GraphModule | None = None
        self._before: BeforeConverting | None = None
        self._calibrated: object = None
        self._calls = 0
        self._keep_every = 1

    def originals(self) -> Originals:
        if self._before is None or self.converted is None:
            return Originals()
        return self._before.originals(self.converted)

    @contextmanager
    def watching(self) -> Iterator[None]:
        pt2e = import_module("torchao.quantization.pt2e.quantize_pt2e")
        prepare, convert = pt2e.prepare, pt2e._convert_to_reference_decomposed_fx

        def prepare_and_hook(*args: Any, **kwargs: Any) -> Any:
            prepared = call_out(prepare, *args, **kwargs)
            if not kwargs.get("is_qat"):
                # No bound method, which a copy of the module would copy too. Converting drops it.
                hook = lambda *call: self._note_call(*call)  # noqa: E731
                prepared.register_forward_pre_hook(hook, with_kwargs=True)
                self.quantizer = self.quantizer or kwargs["obs_or_fq_callback"].__self__
            return prepared

        def note_and_convert(prepared: GraphModule, *args: Any, **kwargs: Any) -> Any:
            self._before = BeforeConverting(prepared)
            self.converted = call_out(convert, prepared, *args, **kwargs)
            return self.converted

        with (
            patch.object(pt2e, "prepare", prepare_and_hook),
            patch.object(pt2e, "_convert_to_reference_decomposed_fx", note_and_convert),
        ):
            yield

    def _note_call(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Branches are prepared apart. The whole model is the first to be called.
        if self._calibrated is None:
            self._calibrated = module
        if module is not self._calibrated:
            return
        if self._calls % self._keep_every == 0:
            self.samples.append(Inputs.of(args, kwargs).map(Tensor.clone))
        self._calls += 1
        if len(self.samples) > _MOST_SAMPLES:
            self.samples = self.samples[::2]
            self._keep_every *= 2


@contextmanager
def lowerings_reported(report: Callable[[ExportedProgram], None]) -> Iterator[None]:
    """Call `report` with each program that `to_edge` or `to_edge_transform_and_lower` is given."""
    make_manager = _program._gen_edge_manager_for_partitioners
    decompose = ExportedProgram.run_decompositions

    def report_outermost(program: ExportedProgram) -> None:
        # While it is at work, XNNPACK's backend lowers patterns of its own.
        if all(frame.f_code.co_name != "to_backend" for frame, _ in traceback.walk_stack(None)):
            report(program)

    def report_and_make(partitioner: Any, aten_programs: Any, *args: Any, **kwargs: Any) -> Any:
        for program in aten_programs.values():
            report_outermost(program)
        return call_out(make_manager, partitioner, aten_programs, *args, **kwargs)

    def report_and_decompose(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        # This is the first thing that `to_edge` does with its program.
        if sys._getframe(1).f_code.co_name == "to_edge":
            report_outermost(program)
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
