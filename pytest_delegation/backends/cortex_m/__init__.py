"""A Cortex-M without an NPU. CMSIS-NN's kernels take the place of ops, with no delegate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.findings import CpuOp
from ...execute.child import Child
from ...upstream.blame import call_out
from ..roles import ChecksSteps, Role, Step
from ..target import (
    ExplainsFallbacks,
    Lowered,
    PreparesForQuantizing,
    Programs,
    Target,
    Traits,
    Workspace,
    require_release,
)
from .roles import as_unquantized, role_of

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

    from ...model.example import Inputs
    from ...model.model import Recipe

_CORES = ("0", "0plus", "3", "4", "7", "23", "33", "35p", "55", "85")


class CortexMTarget(Target, PreparesForQuantizing, ChecksSteps, ExplainsFallbacks):
    names = tuple(f"cortex-m{core}" for core in _CORES)
    traits = Traits(
        device="CMSIS-NN",
        quantizer_code=(
            "from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer",
            "quantizer = CortexMQuantizer()",
        ),
        needs_integer_bias=True,
        repro_template="backends/cortex_m/repro.py.jinja",
        script_template="backends/cortex_m/script.py.jinja",
        host_runner="reference ops",
        host_runs_the_file=False,
        best_layout="channels_last",
        default_layouts=("channels_last",),
        has_delegates=False,
        most_input_elements=30_000_000,
        most_weights=250_000_000,
    )

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # A program is made for one core, and QEMU's board has a Cortex-M55.
        self.firmware_runners = ("qemu", "device") if name == "cortex-m55" else ("device",)

    def require_ready(self, child: Child, *, runs_on_host: bool = False) -> None:
        require_release(self.name, (1, 6))

    def compile_spec(self, *, quantized: bool = True) -> Any:
        from executorch.backends.cortex_m.target_config import CortexMTargetConfig

        return call_out(CortexMTargetConfig.from_target_string, self.name)

    def default_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

        return CortexMQuantizer()

    def before_quantizing(
        self,
        exported: ExportedProgram,
        example: Inputs,
        export: Callable[[GraphModule], ExportedProgram],
    ) -> ExportedProgram:
        """Arm's compiler makes the images and the weights channels-last.

        Any other layout stands for a script that does neither.
        """
        import torch

        from ...execute.graphs.exported import as_module

        pairs = zip(
            example.tensors, example.in_layout(self.traits.best_layout).tensors, strict=True
        )
        if any(given.ndim == 4 and given.stride() != best.stride() for given, best in pairs):
            return exported
        module = as_module(exported)
        weights = [each for each in (*module.parameters(), *module.buffers()) if each.ndim == 4]
        for each in weights:
            each.data = each.data.to(memory_format=torch.channels_last)
        return export(module) if weights else exported

    def lower(self, programs: Programs, spec: Any, recipe: Recipe, workspace: Workspace) -> Lowered:
        from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
        from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
        from executorch.exir import to_edge_transform_and_lower

        from ..edge import strip_lowered

        edge = call_out(
            to_edge_transform_and_lower,
            dict(programs),
            transform_passes=recipe.transform_passes,
            compile_config=cortex_m_edge_compile_config(),
        )
        if recipe.quantized_io:
            # Stripping comes first, because upstream's passes do not know the Cortex-M conversions.
            edge = strip_lowered(edge)
        passes = CortexMPassManager(target_config=spec)
        return self.lower_by(lambda: call_out(edge.transform, passes), workspace)

    def lower_by(self, make_edge: Callable[[], Any], workspace: Workspace) -> Lowered:
        from ...execute.lowered_graph import LoweredGraphRunner
        from .reference_ops import ReferenceDevice

        edge = make_edge()
        runner = LoweredGraphRunner(edge, ReferenceDevice)
        return Lowered(edge=edge, host_runner=lambda program: runner)

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        return f"this delegate belongs to {backend_id}, and a Cortex-M alone runs no delegate"

    def role_of(self, step: Step) -> Role:
        # A graph's steps have no arguments. It is the serialized program that is judged.
        if not (step.arguments and step.op.startswith("cortex_m.")):
            return role_of(step)
        from .cores import has_mve, require_known_call, why_not_on

        is_mve = has_mve(self.name)
        require_known_call(step)
        role = role_of(step, is_mve)
        is_optimized = role.kind == "kernel" and not role.fault
        if is_optimized and (problem := why_not_on(self.name, step, self.names)):
            return Role("kernel", problem, fault="core")
        return role

    def in_plain_words(
        self, ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
    ) -> tuple[CpuOp, ...]:
        from .pools import blamed_on_arguments

        return tuple(
            blamed_on_arguments(ops, exported, root) if quantized else map(as_unquantized, ops)
        )

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        return {"name": self.name}
