"""The verdict on one case, with all that was found out about it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Self

from .findings import Accuracy, Facts, Place
from .wording import of_method


class Status(StrEnum):
    """How a case ended. Each member equals its value, which is the string in the JSON report."""

    # The value, its mark in the matrix, the mark's legend, and the middle of a failure's headline.
    DELEGATED = "delegated", "ok", "passed"
    REGRESSED = "regressed", "WORSE", "worse than the baseline", "is worse than its baseline on"
    OVER_BUDGET = "over_budget", "OVER", "needs more than a budget allows", "is over budget on"
    DEGRADED = (
        "degraded",
        "LOSSY",
        "loses too much to quantization",
        "loses too much to quantization for",
    )
    MISMATCH = (
        "mismatch",
        "WRONG",
        "computes wrong numbers, or would not run",
        "computes wrong numbers on",
    )
    FALLBACK = "fallback", "CPU", "an operation fell back to the CPU", "is not fully delegated to"
    ERROR = "error", "ERROR", "could not be converted or checked"
    NOT_CHECKED = "not_checked"

    mark: str
    legend: str
    headline: str

    def __new__(cls, value: str, mark: str = "", legend: str = "", headline: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.mark, member.legend, member.headline = mark, legend, headline
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def is_broken(self) -> bool:
        """Whether some ops are to blame. Accuracy and budgets belong to the whole model."""
        return self in (Status.FALLBACK, Status.MISMATCH, Status.ERROR)


@dataclass(frozen=True, kw_only=True)
class Shortfall:
    """A limit on accuracy that was missed."""

    name: str
    limit: float
    figure: float
    method: str | None = None


@dataclass(frozen=True, kw_only=True)
class Budget:
    name: str
    limit: int | float
    figure: int | float
    # A budget of time holds for each method. This is the slowest.
    method: str | None = None

    @property
    def excess(self) -> float:
        return max(0, self.figure - self.limit)


@dataclass(frozen=True, kw_only=True)
class Change:
    """A figure that is not what it was."""

    figure: str
    before: int | float
    after: int | float
    # The method whose cycles these are, if they are not the whole program's.
    method: str | None = None

    @property
    def key(self) -> str:
        """What `worse` and `better` call it: `cycles`, or `cycles of decode`."""
        return of_method(self.figure, self.method)


@dataclass(frozen=True, kw_only=True)
class LayerChange(Change):
    layer: str


@dataclass(frozen=True, kw_only=True)
class VersionChange:
    package: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class AgainstBaseline:
    has_entry: bool
    max_regression: float
    # The command that records this test in the baseline.
    command: str
    # The figures that have moved by more than `max_regression`.
    worse: tuple[str, ...] = ()
    better: tuple[str, ...] = ()
    # The figures that only one of the run and the baseline has.
    uncompared: tuple[str, ...] = ()
    grown_layers: tuple[LayerChange, ...] = ()
    changed_versions: tuple[VersionChange, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ExampleTensor:
    """An input as the model was exported with it."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    canonical_strides: tuple[int, ...]
    storage_offset: int
    is_contiguous: bool

    @property
    def is_canonical(self) -> bool:
        return self.strides == self.canonical_strides and not self.storage_offset


@dataclass(frozen=True, kw_only=True)
class Fix:
    """A change that was put through the whole check. The rewrites that help went together."""

    kind: Literal["rewrite", "setting"]
    summary: str
    code: str
    # The user's lines that `code` takes the place of.
    replaces: str | None = None
    # If it replaces no lines, a sentence on where it goes.
    goes: str | None = None
    # What `code` needs above it: imports, functions and constants.
    definitions: tuple[str, ...] = ()
    module: str | None = None
    source: str | None = None
    helps: bool
    # From here on, the fields are what the check found with the change.
    status: Status
    layout: str
    remaining: tuple[str, ...] = ()
    cycles: int | None = None
    ram_bytes: int | None = None
    # The figure by which the failure is judged, as it came out with this change: "SQNR 11.2 dB".
    figure: str | None = None
    # Whether the search for accuracy found it, and the accuracy with it, without the layers.
    changes_quantizer: bool = False
    accuracy: Accuracy | None = None


@dataclass(frozen=True)
class QuickTrial:
    """A change to the quantizer that was tried on the PyTorch model alone."""

    summary: str
    sqnr_db: float | None


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    """The fewest ops that were found to fail as the model does."""

    ops: tuple[str, ...]
    # The source line of the first op that has one.
    source: str | None
    places: tuple[Place, ...]
    ops_before: int
    cut_short: bool


@dataclass(frozen=True, kw_only=True)
class Result(Facts):
    """The findings and the verdict of one check. The attributes are the JSON report's keys."""

    target: str | None
    layout: str | None
    status: Status
    device: str | None = None
    model: str | None = None
    inputs: tuple[ExampleTensor, ...] = ()
    allow: dict[str, int] = field(default_factory=dict, hash=False)
    budgets: tuple[Budget, ...] = ()
    shortfalls: tuple[Shortfall, ...] = ()
    changes: tuple[Change, ...] = ()
    baseline: AgainstBaseline | None = None
    layout_is_cause: bool | None = None
    # The layout that suits the target best, in which a failure is checked again to decide that.
    best_layout: str = "contiguous"
    batch_one_passes: bool | None = None
    artifacts: str | None = None
    bundle: str | None = None
    fixes: tuple[Fix, ...] = ()
    # There was more to try than the limits on number and time allowed.
    fixes_cut_short: bool = False
    quick_trials: tuple[QuickTrial, ...] = ()
    shrunk: Shrunk | None = None

    @property
    def passed(self) -> bool:
        return self.status == Status.DELEGATED

    @property
    def is_broken(self) -> bool:
        return self.status.is_broken

    @property
    def lacks_entry(self) -> bool:
        """Whether it fails for no other reason than that the baseline does not know it."""
        return self.status == Status.ERROR and bool(self.baseline and not self.baseline.has_entry)

    @property
    def own_status(self) -> Status:
        """The status that it would have without a baseline."""
        is_baselines_verdict = self.status == Status.REGRESSED or self.lacks_entry
        return Status.DELEGATED if is_baselines_verdict else self.status


def failure_identity(result: Result) -> object:
    """Equal for failures that need to be read only once, whatever their layouts."""
    layer = result.wrong_layer
    against = result.baseline if result.status == Status.REGRESSED else None
    return (
        (result.model, result.target, result.status, result.error, result.layout_is_cause),
        result.unwanted_ops,
        result.faults_to_mend,
        frozenset(comparison.output for comparison in result.wrong_outputs),
        layer and (layer.op, layer.module, layer.source),
        (result.wrong_run and result.wrong_run.at_fault, result.compiler_fault),
        result.against_model if result.is_of_another_model else None,
        tuple(budget for budget in result.budgets if budget.excess),
        tuple((missed.name, missed.method) for missed in result.shortfalls),
        (result.lost_buffer_updates, result.lost_initial_values, result.unshared_buffers),
        tuple((s.method, s.input, s.changes_scale, s.changes_order) for s in result.spoilt_state),
        against and (against.command, against.worse),
    )
