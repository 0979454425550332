"""Quantize and lower for XNNPACK."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...isolation.child import Child
from ...records.errors import DelegationSetupError
from ...records.layout_names import LAYOUT_NAMES
from ...records.result import CpuOp, DelegateMemory, Estimates
from ...records.settings import Settings
from ..protocol import Lowered, Simulator

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from ...graphs.pte_memory import Delegate
    from ...records.recipe import Recipe


class XnnpackTarget:
    name = "xnnpack"
    device = "XNNPACK"
    host_runner = "runtime"
    # Under `transpose`, ordinary models come out wrong or fail to run.
    default_layouts: tuple[str, ...] = tuple(name for name in LAYOUT_NAMES if name != "transpose")
    has_estimates = False
    has_simulator = False
    most_input_elements = 250_000_000
    most_weights = 4_000_000_000
    repro_template = "backends/xnnpack/repro.py.jinja"
    other_family: str | None = None
    sixteen_bits: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.id = self.name
        self.tools: dict[str, str] = {}
        self.budgets: dict[str, int] = {}

    def require_ready(self, child: Child) -> None:
        """The backend and its runtime are part of ExecuTorch itself."""

    def find_simulator(self, settings: Settings) -> Simulator:
        raise DelegationSetupError(f"There is no FVP for {self.id}.")

    def fingerprint(self) -> str:
        return self.name

    def compile_spec(self) -> None:
        return None

    def default_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())

    def lower(self, program: ExportedProgram, spec: Any, recipe: Recipe, child: Child) -> Lowered:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        from ..edge import to_edge
        from ..quantized_io import strip_exported

        if recipe.quantized_io:
            strip_exported(program)
        make_edge = partial(to_edge, program, XnnpackPartitioner(), recipe.transform_passes)
        return self.lower_by(make_edge, child)

    def lower_by(self, make_edge: Callable[[], Any], child: Child) -> Lowered:
        from ..runtime import run_on_runtime

        return Lowered(edge=make_edge(), run_on_host=partial(run_on_runtime, child))

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        if backend_id != "XnnpackBackend":
            return f"this delegate belongs to {backend_id}, not to the XNNPACK backend"
        return None

    def in_plain_words(
        self, ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
    ) -> tuple[CpuOp, ...]:
        return tuple(ops)

    def delegate_memory(
        self, delegates: Sequence[Delegate], estimates: Estimates | None
    ) -> tuple[DelegateMemory, list[str]]:
        """XNNPACK takes its workspace from the heap, in a size that depends on the CPU."""
        return DelegateMemory(), []

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        return {}
