"""What the rest of the plugin needs from a backend. Nothing here is public."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..records.errors import DelegationSetupError

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import Node

    from ..graphs.pte_memory import Delegate
    from ..isolation.child import Child
    from ..numerics.calls import Call
    from ..records.recipe import Recipe
    from ..records.result import CpuOp, DelegateMemory, Estimates, ProgramTensor
    from ..records.settings import Settings


@dataclass(frozen=True)
class Serialized:
    pte: bytes
    inputs: tuple[ProgramTensor | None, ...]
    outputs: tuple[ProgramTensor | None, ...]


# Loads a lowered program once, and calls it on each flat list of inputs in turn.
Runner = Callable[[Serialized, list[list[Any]]], "list[Call]"]


@dataclass(frozen=True, kw_only=True)
class OpCost:
    """One operation of the device, and the node that it was compiled from, if that is known."""

    name: str
    node: Node | None
    cycles: int
    sram_bytes: int
    weight_bytes: int


@dataclass(frozen=True, kw_only=True)
class Lowered:
    """What a backend made of a program. With an `error`, as much as it had made by then."""

    # An `EdgeProgramManager`.
    edge: Any = None
    # Its `ExecutorchProgramManager`, if the user's own function has made that too.
    manager: Any = None
    estimates: Estimates | None = None
    # In the order in which they run.
    costs: Sequence[OpCost] = ()
    run_on_host: Runner | None = None
    # The tools' inputs and logs, by the names that they get among the artifacts.
    files: Mapping[str, bytes] = field(default_factory=dict)
    error: BaseException | None = None


class Simulator(Protocol):
    """Models the device itself. Each call starts it anew, and returns the flat outputs."""

    # What all its runs have printed.
    log: str

    def __call__(self, program: Serialized, inputs: list[Any]) -> list[Any]: ...


class Target(Protocol):
    name: str
    # Tells boards with the same NPU apart.
    id: str
    # What a report calls the place where delegates run.
    device: str
    host_runner: str
    default_layouts: tuple[str, ...]
    has_estimates: bool
    has_simulator: bool
    # Limits that the board itself sets, by the names that a failure gives them.
    budgets: dict[str, int]
    # Far beyond any real device. They keep a slip from using up the host's memory.
    most_input_elements: int
    most_weights: int
    # Distribution name to top-level module, for each tool whose version can change a finding.
    tools: dict[str, str]
    # The path in the package of the template for `repro.py`.
    repro_template: str
    # The name of a target that takes more ops, which is tried for a model that fails on this one.
    other_family: str | None
    # Code that defines `sixteen_bits`, a `quantizer` function for activations of that width.
    sixteen_bits: tuple[str, ...]

    def require_ready(self, child: Child) -> None:
        """Raise a setup error for a missing tool or a bad setting. Called for cached cases too."""

    def find_simulator(self, settings: Settings) -> Simulator:
        """The runner for `numerics="fvp"`. Raises a setup error if a part of it is missing."""

    def fingerprint(self) -> str:
        """Every setting that can change a finding, for the cache's keys."""

    def compile_spec(self) -> Any: ...

    def default_quantizer(self, compile_spec: Any) -> Any: ...

    def lower(self, program: ExportedProgram, spec: Any, recipe: Recipe, child: Child) -> Lowered:
        """Raise on failure, or return the error if there is anything to show with it."""

    def lower_by(self, make_edge: Callable[[], Any], child: Child) -> Lowered:
        """Like `lower`, around the user's own lowering, which gives an `EdgeProgramManager`."""

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        """Why a delegate would not run on this target, or None if it would."""

    def in_plain_words(
        self, ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
    ) -> tuple[CpuOp, ...]:
        """The same ops, with better reasons and places where the backend's own would mislead."""

    def delegate_memory(
        self, delegates: Sequence[Delegate], estimates: Estimates | None
    ) -> tuple[DelegateMemory, list[str]]:
        """What the delegates of a `.pte` need beyond its planned buffers, and warnings of it."""

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        """Write what `repro_template` needs beside it, and return the template's variables."""


def require_module(module: str, tool: str, install: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        raise DelegationSetupError(
            f"{tool} is missing ({error}). Install it with: pip install {install}"
        ) from None
