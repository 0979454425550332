"""VGF, the format in which Arm's GPUs with neural accelerators take a model through Vulkan."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ...core.errors import DelegationSetupError, ToolError
from ...core.findings import CpuOp
from ...execute.child import Child, describe_exit, with_last_output
from ...upstream.blame import call_out, causes_of
from ..target import (
    ExplainsFallbacks,
    Lowered,
    Programs,
    RoundsWeightsTwoWays,
    Target,
    Traits,
    Workspace,
    of_another_backend,
    require_module,
    require_release,
)

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from ...execute.program import Program
    from ...execute.runner import Runner
    from ...model.model import Recipe

BACKEND_ID = "VgfBackend"


class VgfTarget(Target, RoundsWeightsTwoWays, ExplainsFallbacks):
    names = ("vgf",)
    tools: ClassVar = {
        "tosa-tools": "tosa_reference_model",
        "ai-ml-sdk-model-converter": "model_converter",
        "ai-ml-emulation-layer-for-vulkan": "emulation_layer",
    }
    traits = Traits(
        device="GPU",
        host_runner="vulkan",
        quantizer_code=(
            "from executorch.backends.arm.quantizer import arm_quantizer",
            "quantizer = arm_quantizer.VgfQuantizer(spec)\n"
            "quantizer.set_global(arm_quantizer.get_symmetric_quantization_config())",
        ),
        per_channel_code="quantizer.set_global(arm_quantizer.get_symmetric_quantization_config())",
        needs_integer_bias=True,
        repro_template="backends/vgf/repro.py.jinja",
        script_template="backends/vgf/script.py.jinja",
    )

    def require_ready(self, child: Child, *, runs_on_host: bool = False) -> None:
        require_release(self.name, (1, 6))
        require_module("tosa_serializer", "tosa-tools", _extra())
        require_module("model_converter", "Arm's model converter", _extra())
        if runs_on_host:
            self._require_driver(child)

    def _require_driver(self, child: Child) -> None:
        from ...execute.runtime import runtime_has

        require_module("emulation_layer", "Arm's Vulkan emulation layer", _extra())
        emulating = child.with_variables(emulation_variables())
        try:
            if runtime_has(emulating, BACKEND_ID):
                return
            problem = with_last_output("The runtime found none that it can use.", emulating.output)
        except ToolError as error:
            problem = str(error)
        raise DelegationSetupError(
            f"Comparing numbers on vgf needs a Vulkan driver. Install one with:\n"
            f"    {_install_command()}\n{problem}"
        )

    def compile_spec(self, *, quantized: bool = True) -> Any:
        from executorch.backends.arm.vgf import VgfCompileSpec

        return call_out(VgfCompileSpec, "TOSA-1.0+INT" if quantized else "TOSA-1.0+FP")

    def default_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.arm import quantizer as arm

        return arm.VgfQuantizer(compile_spec).set_global(arm.get_symmetric_quantization_config())

    def per_tensor_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.arm import quantizer as arm

        config = arm.get_symmetric_quantization_config(is_per_channel=False)
        return arm.VgfQuantizer(compile_spec).set_global(config)

    def lower(self, programs: Programs, spec: Any, recipe: Recipe, workspace: Workspace) -> Lowered:
        from executorch.backends.arm.vgf import VgfPartitioner

        from ..edge import strip_lowered, to_edge

        def make_edge() -> Any:
            edge = to_edge(programs, [VgfPartitioner(spec)], recipe.transform_passes)
            return strip_lowered(edge) if recipe.quantized_io else edge

        return self.lower_by(make_edge, workspace)

    def lower_by(self, make_edge: Callable[[], Any], workspace: Workspace) -> Lowered:
        from ...execute.runtime import RuntimeRunner

        try:
            edge = make_edge()
        except Exception as error:
            return Lowered(error=_converters_failure(error) or error)

        def on_emulation_layer(program: Program) -> Runner:
            return RuntimeRunner(workspace.child.with_variables(emulation_variables()), program)

        return Lowered(edge=edge, host_runner=on_emulation_layer)

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        if backend_id != BACKEND_ID:
            return of_another_backend(backend_id, "VGF")
        return None

    def in_plain_words(
        self, ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
    ) -> tuple[CpuOp, ...]:
        from ..tosa_reasons import in_plain_words

        return in_plain_words(ops, exported, root, self.traits.device)


def _extra() -> str:
    return f'"executorch[vgf]=={version("executorch")}"'


def _converters_failure(error: BaseException) -> ToolError | None:
    """Upstream's message begins with a command line that has a temporary path in it."""
    cause = causes_of(error)[-1].__context__
    if not isinstance(cause, subprocess.CalledProcessError) or "converter" not in str(cause.cmd):
        return None
    output = (cause.stdout + cause.stderr).decode(errors="replace")
    message = f"Arm's model converter {describe_exit(cause.returncode)}."
    return ToolError(with_last_output(message, output), transient=cause.returncode < 0)


# The environment in which Arm's emulation layer runs VGF on any Vulkan driver.

_LAYERS = "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation"
# Lavapipe, Mesa's driver for the CPU.
_DRIVER = "share/vulkan/icd.d/lvp_icd*.json"


def _install_command() -> str:
    """The driver gets a folder of its own, since the Python environment need not be conda's."""
    folder = shlex.quote(str(_own_prefix()))
    return f"micromamba create -y -p {folder} -c conda-forge mesa-lavapipe libvulkan-loader"


def emulation_variables() -> dict[str, str]:
    """Without a driver in the Python environment, the system's Vulkan loader picks one."""
    deployed = import_module("emulation_layer.cli").get_deploy_paths()
    libraries, driver = [deployed["LD_LIBRARY_PATH"]], {}
    for prefix in (_own_prefix(), Path(sys.prefix)):
        if manifest := next(prefix.glob(_DRIVER), None):
            libraries.append(str(prefix / "lib"))
            driver = {"VK_DRIVER_FILES": str(manifest)}
            break
    inherited = os.environ.get("LD_LIBRARY_PATH")
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*libraries, inherited])),
        "VK_LAYER_PATH": deployed["VK_LAYER_PATH"],
        "VK_INSTANCE_LAYERS": _LAYERS,
        **driver,
    }


def _own_prefix() -> Path:
    return Path(sys.prefix) / "vulkan"
