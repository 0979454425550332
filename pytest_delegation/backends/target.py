"""What a backend implements: a `Target`, and any of the capabilities below it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

from ..core.errors import DelegationSetupError
from ..core.findings import CompilerFault, DelegateMemory, LayerCost, ProgramRun
from ..core.options import LAYOUT_NAMES
from ..core.warning_codes import CaseWarning
from .roles import Delegate

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

    from ..core.findings import CpuOp, Estimates
    from ..execute.child import Child
    from ..execute.program import Program
    from ..execute.runner import Runner
    from ..model.example import Inputs
    from ..model.model import Recipe

# The methods of one program, by their names. Most programs have only `forward`.
Programs = Mapping[str, "ExportedProgram"]


T = TypeVar("T")


class Memo(Protocol):
    """Keeps what a function makes of a graph, from run to run."""

    def __call__(
        self,
        program: ExportedProgram,
        arguments: object,
        kind: type[T],
        compute: Callable[[], T | None],
    ) -> T | None:
        """What `compute` gave for an equal program and equal arguments. None is never kept."""


@dataclass(frozen=True)
class Workspace:
    """What a backend works with while it lowers."""

    child: Child
    # Source files are named relative to this folder.
    root: Path
    memo: Memo | None = None


@dataclass(frozen=True)
class Call:
    """One call of a method, with its flat inputs."""

    method: str
    # What a report calls its sample.
    name: str
    inputs: Sequence[Any]
    # The model has not run on these inputs, so they may be invalid.
    is_made_up: bool = False


@dataclass(frozen=True)
class CheckedCommands:
    """What running the `.pte` itself has shown of its delegates."""

    run: ProgramRun
    # By the names of the calls that got to their end.
    outputs: Mapping[str, list[Any]] = field(default_factory=dict)
    compiler_fault: CompilerFault | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Lowered:
    """What a backend made of a program. With an `error`, as much as it had made by then."""

    # An `EdgeProgramManager`.
    edge: Any = None
    # The `ExecutorchProgramManager`, if the user's own function has made that too.
    manager: Any = None
    estimates: Estimates | None = None
    cycles_by_method: Mapping[str, int] = field(default_factory=dict)
    # The device's operations, in the order in which they run.
    costs: Sequence[LayerCost] = ()
    # The runner of `numerics="host"`. Raises `NotRunnable` for what the host lacks.
    host_runner: Callable[[Program], Runner] | None = None
    # For a backend whose `host_runner` runs a graph in the place of the compiled delegates.
    check_commands: Callable[[Program, Sequence[Call]], CheckedCommands] | None = None
    # A fault of the compiler that shows without running anything.
    compiler_fault: CompilerFault | None = None
    # The tools' inputs and logs, by the names that they get among the artifacts.
    files: Mapping[str, bytes] = field(default_factory=dict)
    error: BaseException | None = None
    # What a target that `HasSchedules` needs to compile it again.
    compiled: Any = None


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Plain facts about a target. The defaults suit a delegate in ExecuTorch's runtime."""

    # What a report calls the place where delegates run.
    device: str
    # The path in the package of the template for `repro.py`.
    repro_template: str
    # The same for the export script that mending writes. A target without one gets no script.
    script_template: str | None = None
    # What a report calls the runner of `numerics="host"`.
    host_runner: str = "runtime"
    # False if that runner runs the lowered graph, and not the `.pte`.
    host_runs_the_file: bool = True
    # The user has described the backend, so a wrong lowering need not be ExecuTorch's.
    is_users: bool = False
    default_layouts: tuple[str, ...] = LAYOUT_NAMES
    # A failure in any other layout is checked again in this one.
    best_layout: str = "contiguous"
    # Without delegates, `ChecksSteps.role_of` says which ops are the optimized ones.
    has_delegates: bool = True
    has_quantizer: bool = True
    # An import, and statements that make that `quantizer` from `spec`, for a fix to start from.
    quantizer_code: tuple[str, str] | None = None
    # A statement that gives the `quantizer` a scale for each channel of the weights.
    per_channel_code: str | None = None
    # The backend takes no convolution whose bias is still a float.
    needs_integer_bias: bool = False
    # The default quantizer treats a slice like a dense input, and no float layer is delegated.
    quantizer_ignores_gaps: bool = False
    takes_dynamic_shapes: bool = False
    takes_int64: bool = True
    # Integer I/O then takes a change of the graph before lowering, which a script cannot make.
    delegates_conversions: bool = False
    # The argument of that name for `convert_pt2e`.
    fold_quantize: bool = True
    # Limits far beyond any real device, which keep a slip from using up the host's memory.
    most_input_elements: int = 250_000_000
    most_weights: int = 4_000_000_000


class Target(ABC):
    """One backend on one device. It needs `traits` and the four abstract methods."""

    # What `target=` takes for it: these names, or an instance of this public class.
    names: ClassVar[tuple[str, ...]] = ()
    described_by: ClassVar[type | None] = None
    # Distribution name to top-level module, for each tool whose version can change a finding.
    tools: ClassVar[Mapping[str, str]] = {}
    traits: Traits

    def __init__(self, name: str) -> None:
        self.name = name
        # The id tells boards with the same NPU apart.
        self.id = name
        # Limits that the board itself sets, by the names that a failure gives them.
        self.budgets: dict[str, int] = {}
        # Targets that have one can be ranked by it, from the smallest to the largest.
        self.size: tuple[int, ...] | None = None
        # Where firmware can run its programs: on "qemu", on the "fvp", or on the user's "device".
        self.firmware_runners: tuple[str, ...] = ()

    @abstractmethod
    def default_quantizer(self, compile_spec: Any) -> Any: ...

    @abstractmethod
    def lower(self, programs: Programs, spec: Any, recipe: Recipe, workspace: Workspace) -> Lowered:
        """Raise on failure, or return the error if there is anything to show with it."""

    @abstractmethod
    def lower_by(self, make_edge: Callable[[], Any], workspace: Workspace) -> Lowered:
        """Like `lower`, around the user's own lowering, which gives an `EdgeProgramManager`."""

    @abstractmethod
    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        """Why a delegate would not run on this target, or None if it would."""

    def require_ready(self, child: Child, *, runs_on_host: bool = False) -> None:  # noqa: B027
        """Raise a setup error for a missing tool or a bad setting. Called for cached cases too."""

    def fingerprint(self) -> str | None:
        """Every setting that can change a finding, for the cache's keys. None if it cannot tell."""
        return self.name

    def compile_spec(self, *, quantized: bool = True) -> Any:
        """What the quantizer is made from, and `lower` gets."""
        return None

    def board(self, delegates: Sequence[Delegate]) -> dict[str, Any]:
        """What the firmware team needs to know of the board that these delegates are for."""
        return {"name": self.name}

    def script_variables(self) -> dict[str, Any]:
        """What `script_template` needs to know of this target."""
        return {"name": self.name}

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        """Write what `repro_template` needs beside it, and return the template's variables."""
        return {}


# A target has a capability if it inherits from its class. `ChecksSteps` in placement/ is one more.


class HasCosts(ABC):
    """A target whose `Lowered` has estimates, and that knows what memory its delegates need."""

    @abstractmethod
    def delegate_memory(
        self, delegates: Sequence[Delegate], estimates: Estimates | None
    ) -> tuple[DelegateMemory, list[CaseWarning]]:
        """What the delegates of a `.pte` need beyond its planned buffers, and warnings of it."""


class SuggestsSettings(ABC):
    """A target with settings that are tried as fixes."""

    # The name of a target that takes more ops, which is tried for a model that fails on this one.
    other_family: str | None
    # An import, and an expression for the quantizer's config with 16-bit activations.
    sixteen_bits: tuple[str, str]

    @abstractmethod
    def can_name_nodes(self) -> bool:
        """Whether its quantizer has `set_node_name`, besides `set_module_name` and `set_io`."""

    @abstractmethod
    def uint8_io(self) -> tuple[tuple[str, ...], str] | None:
        """Imports, and statements that make `quantizer` take each input as plain uint8."""


# What a compiler aims at: the fewest cycles, the least SRAM, or speed within so many bytes of it.
Schedule = Literal["speed", "size"] | int


@dataclass(frozen=True)
class ChangedTarget:
    target: Target
    summary: str
    # What `target=` takes for it, and what that needs.
    code: str
    imports: tuple[str, ...]
    # Whether a check for the board as it was accepts a program that was compiled like this.
    suits_the_board: bool


class HasSchedules(ABC):
    """A target whose compiler trades cycles for memory, in a family of devices of several sizes."""

    @abstractmethod
    def with_schedule(
        self, schedule: Schedule | None, device: str | None = None
    ) -> ChangedTarget | None:
        """None if that changes nothing."""

    @abstractmethod
    def larger_devices(self) -> list[str]:
        """The names of those that take the same lowered graph, from the smallest on."""

    @abstractmethod
    def can_recompile(self, other: Target) -> bool:
        """Whether the two lower a model alike, up to their compiler."""

    @abstractmethod
    def recompile(self, lowered: Lowered, workspace: Workspace, *, to_integers: bool) -> Lowered:
        """What `lower` would give, from what it gave for such another target."""


class RoundsWeightsTwoWays(ABC):
    """A target whose users give their weights one scale per channel, or one per tensor."""

    @abstractmethod
    def per_tensor_quantizer(self, compile_spec: Any) -> Any:
        """Like `default_quantizer`, which has one per channel."""


class PreparesForQuantizing(ABC):
    @abstractmethod
    def before_quantizing(
        self,
        exported: ExportedProgram,
        example: Inputs,
        export: Callable[[GraphModule], ExportedProgram],
    ) -> ExportedProgram:
        """The program that the quantizer gets."""


class ExplainsFallbacks(ABC):
    @abstractmethod
    def in_plain_words(
        self, ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
    ) -> tuple[CpuOp, ...]:
        """The same ops, with better reasons and places where the backend's own would mislead."""


def of_another_backend(backend_id: str, own_name: str) -> str:
    """The usual answer of `Target.why_foreign`."""
    return f"this delegate belongs to {backend_id}, not to the {own_name} backend"


# Setup errors for a package that is missing or too old.


def executorch_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version("executorch"))[:2]))


def require_release(target: str, least: tuple[int, int]) -> None:
    if executorch_release() < least:
        wanted = ".".join(map(str, least))
        raise DelegationSetupError(
            f"{target} needs ExecuTorch {wanted} or later, and this is {version('executorch')}. "
            f'Upgrade with: pip install -U "executorch[ethos-u]>={wanted}"'
        )


def require_module(module: str, tool: str, install: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        raise DelegationSetupError(
            f"{tool} is missing ({error}). Install it with: pip install {install}"
        ) from None
