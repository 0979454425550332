"""Arm Ethos-U55, U65 and U85: boards, Vela and the TOSA reference model."""

from __future__ import annotations

import inspect
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ...core.errors import DelegationSetupError, ToolError, require_known
from ...core.findings import CpuOp, DelegateMemory, DeviceFault, Estimates
from ...core.warning_codes import CaseWarning
from ...execute.child import Child
from ...upstream.blame import call_out
from ...upstream.opened_files import note_read
from ..cortex_m.roles import role_on_unknown_core
from ..roles import ChecksSteps, Delegate, Operand, Role, Step
from ..target import (
    ChangedTarget,
    ExplainsFallbacks,
    HasCosts,
    HasSchedules,
    Lowered,
    Programs,
    RoundsWeightsTwoWays,
    Schedule,
    SuggestsSettings,
    Target,
    Traits,
    Workspace,
    executorch_release,
    of_another_backend,
    require_module,
    require_release,
)
from . import vela, vela_config
from .board import ACCELERATORS, EthosU, Flags, as_code, flags_for, flags_of, why_not_for
from .vela_config import misleading_name_warning

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from ...model.model import Recipe

BACKEND_ID = "EthosUBackend"
_IMPORT = "from executorch.backends.arm.quantizer import arm_quantizer"
_UINT8_IMPORTS = (
    _IMPORT,
    "from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec",
)
# An observer would fit the scale to the data, and the firmware's bytes would then be misread.
_UINT8_IO = """\
io = arm_quantizer.get_uint8_io_quantization_config()
as_is = FixedQParamsQuantizationSpec(torch.uint8, 1.0, 0, 0, 255, torch.per_tensor_affine)
quantizer.set_io(dataclasses.replace(io, output_activation=as_is))"""


class EthosUTarget(
    Target,
    HasCosts,
    HasSchedules,
    RoundsWeightsTwoWays,
    SuggestsSettings,
    ChecksSteps,
    ExplainsFallbacks,
):
    names = ACCELERATORS
    described_by = EthosU
    tools: ClassVar = {"ethos-u-vela": "ethosu.vela", "tosa-tools": "tosa_reference_model"}
    traits = Traits(
        device="NPU",
        host_runner="tosa",
        host_runs_the_file=False,
        quantizer_code=(
            _IMPORT,
            "quantizer = arm_quantizer.EthosUQuantizer(spec)\n"
            "quantizer.set_global(arm_quantizer.get_symmetric_quantization_config())",
        ),
        per_channel_code="quantizer.set_global(arm_quantizer.get_symmetric_quantization_config())",
        needs_integer_bias=True,
        quantizer_ignores_gaps=True,
        takes_int64=False,
        most_input_elements=30_000_000,
        most_weights=250_000_000,
        repro_template="backends/ethos_u/repro.py.jinja",
        script_template="backends/ethos_u/script.py.jinja",
    )
    sixteen_bits = (_IMPORT, "arm_quantizer.get_symmetric_a16w8_quantization_config()")

    def __init__(self, board: EthosU | str) -> None:
        board = EthosU(board) if isinstance(board, str) else board
        super().__init__(require_known("target", board.name, self.names))
        family, macs = map(int, re.findall(r"\d+", board.name))
        self.size = macs, family
        self.firmware_runners = ("qemu", "fvp", "device")
        self._family = board.name.rpartition("-")[0]
        self.id = _board_id(board)
        self.other_family = None if "u85" in board.name else "ethos-u85-256"
        size = board.max_scratch_size
        self.budgets = {"max_scratch_size": size} if size else {}
        self._board = board
        self._flags = list(board.extra_flags or ())
        # A relative config_ini is found from here, even if a test changes the folder later.
        self._working_folder = Path.cwd()

    @property
    def _ini(self) -> Path:
        return vela_config.find_ini(self._board, self._working_folder)

    def _locate_ini(self, given: str) -> Path:
        is_boards = given == vela_config.given_ini(self._board)
        ini = vela_config.locate_ini(given, self._working_folder if is_boards else Path.cwd())
        # A `lower` function or a finished program may name another than the board's.
        note_read(ini)
        return ini

    def require_ready(self, child: Child, *, runs_on_host: bool = False) -> None:
        if "u65" in self.name:
            require_release(self.name, (1, 2))
        release = executorch_release()
        if "u65" in self.name and release == (1, 2) and not self._board.system_config:
            raise DelegationSetupError(
                "ExecuTorch 1.2's default system config for the Ethos-U65 is unknown to Vela. "
                f'Write target=EthosU("{self.name}", system_config="Ethos_U65_High_End").'
            )
        install = f'"executorch[ethos-u]=={version("executorch")}"'
        # Before 1.3 there is no ethos-u extra, and that of 1.3 cannot be installed.
        if release < (1, 4):
            install = "ethos-u-vela==5.1.0 tosa-tools==2026.2.1"
        require_module("ethosu.vela.vela", "Vela (ethos-u-vela)", install)
        for module in ("tosa_serializer", "tosa_reference_model"):
            require_module(module, "tosa-tools", install)
        vela_config.require_usable(self._board, self._ini)
        if self._flags:
            self._require_known_flags(child)

    def _require_known_flags(self, child: Child) -> None:
        try:
            # Vela parses all its arguments, then lists its files and stops.
            child.call(
                "Vela", vela.run_vela, [*" ".join(self._flags).split(), "--list-config-files"]
            )
        except ToolError as error:
            reason = child.output.strip().rpartition("\n")[2] or error
            raise DelegationSetupError(
                f"Vela refuses extra_flags={self._flags}: {reason}"
            ) from None

    def fingerprint(self) -> str:
        board = self._board
        settings = (board.name, board.system_config, board.memory_mode, self._flags, self.budgets)
        # The path goes into the `.pte` as it was given, and so changes its size.
        ini = vela_config.given_ini(board), self._ini.read_bytes()
        return repr((*settings, board.clock_mhz, *ini))

    def compile_spec(self, *, quantized: bool = True) -> Any:
        from executorch.backends.arm.ethosu import EthosUCompileSpec

        settings = self._settings(vela_config.given_ini(self._board))
        return call_out(EthosUCompileSpec, self.name, **settings)

    def _settings(self, config_ini: str) -> dict[str, Any]:
        from executorch.backends.arm.ethosu import EthosUCompileSpec

        # The limit goes into the `.pte`, in the releases that know it.
        takes_limit = "max_scratch_size" in inspect.signature(EthosUCompileSpec).parameters
        return {
            **(self.budgets if takes_limit else {}),
            "system_config": self._board.system_config,
            "memory_mode": self._board.memory_mode,
            # ExecuTorch 1.1 appends to the list that it is given.
            "extra_flags": list(self._flags),
            "config_ini": config_ini,
        }

    def default_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.arm import quantizer as arm

        quantizer = arm.EthosUQuantizer(compile_spec)
        quantizer.set_global(arm.get_symmetric_quantization_config())
        return quantizer

    def uint8_io(self) -> tuple[tuple[str, ...], str] | None:
        from executorch.backends.arm.quantizer import arm_quantizer

        is_there = hasattr(arm_quantizer, "get_uint8_io_quantization_config")
        return (_UINT8_IMPORTS, _UINT8_IO) if is_there else None

    def can_name_nodes(self) -> bool:
        # Earlier releases lack the method, or have it only in a quantizer that is not the default.
        from executorch.backends.arm.quantizer import EthosUQuantizer

        return bool(
            getattr(EthosUQuantizer(self.compile_spec()), "use_composable_quantizer", False)
        )

    def per_tensor_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.arm import quantizer as arm

        config = arm.get_symmetric_quantization_config(is_per_channel=False)
        return arm.EthosUQuantizer(compile_spec).set_global(config)

    def lower(self, programs: Programs, spec: Any, recipe: Recipe, workspace: Workspace) -> Lowered:
        from executorch.backends.arm.ethosu import EthosUPartitioner

        from ..edge import to_edge

        def make_edge() -> Any:
            return to_edge(programs, [EthosUPartitioner(spec)], recipe.transform_passes)

        return self.lower_by(make_edge, workspace, quantized_io=recipe.quantized_io)

    def lower_by(
        self, make_edge: Callable[[], Any], workspace: Workspace, *, quantized_io: bool = False
    ) -> Lowered:
        return self._with_vela(lambda session: make_edge(), workspace, quantized_io)

    def recompile(self, lowered: Lowered, workspace: Workspace, *, to_integers: bool) -> Lowered:
        from .lowering import recompiled_edge

        make_edge = partial(recompiled_edge, lowered, self.compile_spec())
        return self._with_vela(make_edge, workspace, to_integers, earlier=lowered)

    def _with_vela(
        self,
        make_edge: Callable[[vela.VelaSession], Any],
        workspace: Workspace,
        quantized_io: bool,
        earlier: Lowered | None = None,
    ) -> Lowered:
        from .lowering import lower_with_vela

        session = vela.VelaSession(workspace.child, workspace.root, self._locate_ini)
        return lower_with_vela(
            partial(make_edge, session),
            session,
            workspace,
            scratch_budget=self._board.max_scratch_size,
            clock_mhz=self._board.clock_mhz,
            quantized_io=quantized_io,
            earlier=earlier,
        )

    def can_recompile(self, other: Target) -> bool:
        return isinstance(other, EthosUTarget) and other._family == self._family

    def larger_devices(self) -> list[str]:
        family = [name for name in self.names if name.startswith(self._family)]
        return family[family.index(self.name) + 1 :]

    def with_schedule(
        self, schedule: Schedule | None, device: str | None = None
    ) -> ChangedTarget | None:
        board = replace(self._board, name=device or self.name)
        summaries = [device] if device else []
        if schedule and (flags := flags_for(schedule, self._flags)) is not None:
            board = replace(board, extra_flags=flags)
            summaries.append(f"Vela's {flags[-1]}")
        if not summaries:
            return None
        target = EthosUTarget(board)
        target._working_folder = self._working_folder
        suits = not device and {*" ".join(self._flags).split()} <= {
            *" ".join(target._flags).split()
        }
        imports = () if board == EthosU(board.name) else ("from pytest_delegation import EthosU",)
        return ChangedTarget(target, ", ".join(summaries), as_code(board), imports, suits)

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        if backend_id != BACKEND_ID:
            return of_another_backend(backend_id, "Ethos-U")
        return why_not_for(self._board, flags_of(compile_specs), self._locate_ini)

    def role_of(self, step: Step) -> Role:
        return role_on_unknown_core(step)

    def faults_of_call(
        self,
        delegate: Delegate,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        named_data: Mapping[str, bytes],
    ) -> list[DeviceFault]:
        from .payload import faults_of_call, faults_of_header

        return [
            *faults_of_header(delegate.payload, named_data, self.name),
            *faults_of_call(delegate.payload, inputs, outputs, self.name),
        ]

    def in_plain_words(
        self, ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
    ) -> tuple[CpuOp, ...]:
        from ..tosa_reasons import in_plain_words

        plain = in_plain_words(ops, exported, root, self.traits.device)
        return tuple(map(_with_later_release if quantized else _as_unquantized, plain))

    def delegate_memory(
        self, delegates: Sequence[Delegate], estimates: Estimates | None
    ) -> tuple[DelegateMemory, list[CaseWarning]]:
        from .payload import default_limit_warnings, memory_of

        def ini_of(flags: Flags) -> Path:
            return self._locate_ini(str(self._board.config_ini or flags.get("--config", "")))

        own = [each for each in delegates if each.backend_id == BACKEND_ID]
        warnings = [] if self._board.max_scratch_size else default_limit_warnings(own)
        names = (misleading_name_warning(flags_of(each.compile_specs)) for each in own)
        warnings += filter(None, names)
        return memory_of(own, estimates, ini_of), warnings

    def board(self, delegates: Sequence[Delegate]) -> dict[str, Any]:
        own = (each for each in delegates if each.backend_id == BACKEND_ID)
        flags = next((flags_of(each.compile_specs) for each in own), {})
        # Only its name, since the path is one of the machine that made the program.
        ini = Path(flags.pop("--config", "")).name
        return {
            "name": flags.pop("--accelerator-config", self.name),
            "system_config": flags.pop("--system-config", None),
            "memory_mode": flags.pop("--memory-mode", None),
            "config_ini": ini,
            "vela_flags": [f"{name}={value}".rstrip("=") for name, value in flags.items()],
        }

    def script_variables(self) -> dict[str, Any]:
        settings = self._settings(vela_config.given_ini(self._board))
        return {"name": self.name, "settings": {key: v for key, v in settings.items() if v}}

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        ini = vela_config.given_ini(self._board)
        if self._board.config_ini is not None:
            ini = shutil.copyfile(self._ini, folder / "vela.ini").name
        settings = {key: value for key, value in self._settings(ini).items() if value}
        return {"name": self.name, "settings": settings, "vela_error": vela.PRINTED_ERROR.pattern}


def _with_later_release(op: CpuOp) -> CpuOp:
    """Earlier releases leave this behind a global pool, for some strides of its input."""
    is_of_a_pool = op.op.startswith("aten.as_strided") and "pool" in str(op.decomposed_from)
    if not is_of_a_pool or executorch_release() >= (1, 6):
        return op
    return replace(op, reason=f"{op.reason}. ExecuTorch 1.6 delegates this pool in every layout")


def _as_unquantized(op: CpuOp) -> CpuOp:
    reason = "the NPU computes in integers only, so it needs a quantized model"
    return replace(op, reason=reason) if op.op.startswith(("aten.", "dim_order_ops.")) else op


def _board_id(board: EthosU) -> str:
    ini = Path(board.config_ini).stem if board.config_ini else None
    parts = [board.name, ini, board.system_config, board.memory_mode, *(board.extra_flags or ())]
    parts.append(f"scratch_{board.max_scratch_size}" if board.max_scratch_size else None)
    parts.append(f"{board.clock_mhz:g}MHz" if board.clock_mhz else None)
    # An id has only characters that pytest's `-k` accepts.
    return "-".join(
        re.sub(r"[^\w-]+", "_", part, flags=re.ASCII).strip("-") for part in parts if part
    )
