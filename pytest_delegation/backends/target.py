"""What a backend implements: a `Target`, and any of the capabilities below it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from ..findings import DelegateMemory, Findings, ProgramRun
from ..options import LAYOUT_NAMES, Options
from ..placement.roles import Delegate

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule, Node

    from ..findings import CpuOp, Estimates
    from ..inputs.example import Inputs
    from ..isolation.child import Child
    from ..recipe import Recipe
    from ..runtime.calls import Runner, Serialized

# The methods of one program, by their names. Most programs have only `forward`.
Programs = Mapping[str, "ExportedProgram"]


@dataclass(frozen=True, kw_only=True)
class OpCost:
    """One operation of the device, and the node that it was compiled from, if that is known."""

    name: str
    node: Node | None
    cycles: int
    sram_bytes: int
    weight_bytes: int


@dataclass(frozen=True)
class Miscompiled:
    """The node at which the device's compiler goes wrong."""

    node: Node
    # What the compiler calls it. A report prefers the name of the function that the user called.
    name: str
    known_as: str | None


@dataclass(frozen=True)
class FileSample:
    name: str
    method: str
    inputs: list[Any]
    # The model has not run on it, so it may be invalid.
    is_made_up: bool = False


@dataclass(frozen=True)
class FileRun:
    """What running the `.pte` itself has shown of its delegates."""

    run: ProgramRun
    # By the names of the samples on which it got to its end.
    outputs: Mapping[str, list[Any]] = field(default_factory=dict)
    miscompiled: Miscompiled | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Lowered:
    """What a backend made of a program. With an `error`, as much as it had made by then."""

    # An `EdgeProgramManager`.
    edge: Any = None
    # Its `ExecutorchProgramManager`, if the user's own function has made that too.
    manager: Any = None
    estimates: Estimates | None = None
    cycles_by_method: Mapping[str, int] = field(default_factory=dict)
    # The device's operations, in the order in which they run.
    costs: Sequence[OpCost] = ()
    run_on_host: Runner | None = None
    # For a backend whose `run_on_host` runs a graph in the place of the compiled delegates.
    run_file: Callable[[Serialized, Sequence[FileSample]], FileRun] | None = None
    # A fault of the compiler that shows without running anything.
    miscompiled: Miscompiled | None = None
    # If this gives a reason, the program is not run, and gets no verdict.
    why_not_run: Callable[[], str | None] = lambda: None
    # The tools' inputs and logs, by the names that they get among the artifacts.
    files: Mapping[str, bytes] = field(default_factory=dict)
    error: BaseException | None = None
    # The lower stage fills this in, not the backend.
    findings: Findings = field(default_factory=Findings)


class Simulator(Protocol):
    """Models the device itself. Each call starts it anew, and returns the flat outputs."""

    # What all its runs have printed.
    log: str

    def __call__(self, program: Serialized, inputs: list[Any]) -> list[Any]: ...


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Plain facts about a target. The defaults suit a delegate in ExecuTorch's runtime."""

    # What a report calls the place where delegates run.
    device: str
    # The path in the package of the template for `repro.py`.
    repro_template: str
    # What a report calls the runner of `numerics="host"`.
    host_runner: str = "runtime"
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
    # It takes no convolution whose bias is still a float.
    needs_integer_bias: bool = False
    # Its default quantizer treats a slice like a dense input, and no float layer is delegated.
    quantizer_ignores_gaps: bool = False
    takes_dynamic_shapes: bool = False
    # This is passed to `convert_pt2e`.
    fold_quantize: bool = True
    # These lie far beyond any real device. They keep a slip from using up the host's memory.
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

    @abstractmethod
    def default_quantizer(self, compile_spec: Any) -> Any: ...

    @abstractmethod
    def lower(self, programs: Programs, spec: Any, recipe: Recipe, child: Child) -> Lowered:
        """Raise on failure, or return the error if there is anything to show with it."""

    @abstractmethod
    def lower_by(self, make_edge: Callable[[], Any], child: Child) -> Lowered:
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

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        """Write what `repro_template` needs beside it, and return the template's variables."""
        return {}


# A target has a capability if it inherits from its class. `ChecksSteps` in placement/ is one more.


class HasSimulator(ABC):
    @abstractmethod
    def find_simulator(self, options: Options) -> Simulator:
        """The runner for `numerics="fvp"`. Raises a setup error if a part of it is missing."""


class HasCosts(ABC):
    """A target whose `Lowered` has estimates, and that knows what memory its delegates need."""

    @abstractmethod
    def delegate_memory(
        self, delegates: Sequence[Delegate], estimates: Estimates | None
    ) -> tuple[DelegateMemory, list[str]]:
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
