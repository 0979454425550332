"""The verdict on one case, with all that was found out about it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from .faults import Fault, FaultCode, Status, faults_in
from .findings import Accuracy, Budget, Cause, Culprit, Facts, Place, Shortfall
from .warning_codes import CaseWarning
from .wording import of_method

_WORTH_ITS_CODE_DB = 3.0
# The checks that need no limit from the user: their names in `not_checked`, and in a report's text.
CHECKS = {
    "placement": "placement",
    "numerics": "numerics",
    "program_run": ".pte run",
    "accuracy": "accuracy",
}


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


# The part of the search that has proposed a change. "option" is one key of the check or the marker.
Strategy = Literal[
    "rewrite",
    "option",
    "accuracy",
    "share_scales",
    "script",
    "write_back",
    "buffers_as_state",
    "uint8_io",
    "inputs",
    "lookup",
    "outputs",
    "constants",
    "cost",
]


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A change to the model or its recipe, as the user would paste it."""

    kind: Literal["rewrite", "setting"] = "setting"
    # Reports of earlier releases have none.
    strategy: Strategy | None = None
    summary: str
    code: str
    # The user's lines that `code` takes the place of.
    replaces: str | None = None
    # If `code` replaces no lines, a sentence on where it goes.
    goes: str | None = None
    # What `code` needs above it: imports, functions and constants.
    definitions: tuple[str, ...] = ()
    module: str | None = None
    source: str | None = None


@dataclass(frozen=True, kw_only=True)
class Fix(Proposal):
    """A proposal that was put through the whole check. The rewrites that help went together."""

    helps: bool
    # From here on, the fields are what the check found with the change.
    status: Status
    layout: str
    remaining: tuple[str, ...] = ()
    cycles: int | None = None
    ram_bytes: int | None = None
    # Each figure that the check has measured, by its key in a baseline.
    figures: dict[str, int | float] = field(default_factory=dict, hash=False)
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
class ScriptChange:
    """One round of mending."""

    summary: str
    # The faults that were there before it.
    mends: str
    # The figures with it, against those before.
    costs: str


@dataclass(frozen=True, kw_only=True)
class Script:
    """The export script that mending wrote for a case."""

    # None if there is no script, for the reason in `problem`.
    path: str | None = None
    problem: str | None = None
    # What the check of the script gave, in a fresh process.
    status: Status | None = None
    remaining: tuple[str, ...] = ()
    changes: tuple[ScriptChange, ...] = ()
    # How the program's inputs and outputs differ from the model's.
    interface: tuple[str, ...] = ()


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
    ignore_warnings: tuple[str, ...] = ()
    # The limits on accuracy that were in force, the default `min_sqnr` included.
    accuracy_limits: dict[str, float] = field(default_factory=dict, hash=False)
    # For each of `CHECKS` that has no part in the verdict, the reason.
    why_not_checked: dict[str, str] = field(
        default_factory=lambda: dict.fromkeys(CHECKS, "the case did not run"), hash=False
    )
    # The user's own passes, function or backend took part in lowering.
    has_own_lowering: bool = False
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
    script: Script | None = None

    @property
    def passed(self) -> bool:
        return self.status == Status.DELEGATED

    @property
    def faults(self) -> tuple[Fault, ...]:
        """Why the case fails. The first fault decides the status."""
        faults = tuple(faults_in(self, self.shortfalls, self.budgets, self.device))
        if self.has_own_lowering:
            faults = tuple(map(_with_own_lowering, faults))
        if self.lacks_entry:
            return (*faults, Fault(FaultCode.NO_BASELINE_ENTRY, "no entry in the baseline"))
        if self.baseline and self.status == Status.REGRESSED:
            summary = f"worse than the baseline: {', '.join(self.baseline.worse)}"
            return (*faults, Fault(FaultCode.REGRESSION, summary))
        return faults

    @property
    def fault_summaries(self) -> tuple[str, ...]:
        """What remains to be mended, with a line for each distinct fault."""
        return tuple(dict.fromkeys(fault.summary for fault in self.faults))

    @property
    def not_checked(self) -> tuple[str, ...]:
        """The checks that have no part in the verdict, such as "accuracy"."""
        return tuple(self.why_not_checked)

    @property
    def mismatch(self) -> Fault | None:
        """The first fault for which the program computes wrong numbers, or would not run."""
        return next((each for each in self.faults if each.code.status == Status.MISMATCH), None)

    @property
    def culprit(self) -> Culprit | None:
        """Whose fault it is, if the case is a `mismatch`."""
        fault = self.mismatch if self.status == Status.MISMATCH else None
        return fault.culprit if fault else None

    @property
    def unaccepted_warnings(self) -> list[CaseWarning]:
        """The warnings that fail a strict run."""
        return [each for each in self.coded_warnings if each.code not in self.ignore_warnings]

    @property
    def method_at_fault(self) -> str | None:
        """An unshared buffer goes first: until it is shared, its method has other ops."""
        first = (FaultCode.STAGE_ERROR, FaultCode.UNSHARED_BUFFER)
        faults = sorted(self.faults, key=lambda fault: fault.code not in first)
        return next((fault.method for fault in faults if fault.method), None)

    def fails_like(self, other: "Result") -> bool:
        """Whether this part or variant of a model has the fault that decides `other`."""
        return any(first.is_like(own) for first in other.faults[:1] for own in self.faults)

    def is_more_accurate_than(self, failure: "Result") -> bool:
        """Whether it mends the failure's loss to quantization, or a good part of it."""
        if failure.status != Status.DEGRADED or not self.shortfalls:
            return failure.status == Status.DEGRADED and self.accuracy is not None
        return gains_accuracy(failure.accuracy, self.accuracy)

    @property
    def casts_uint8_input(self) -> bool:
        takes_uint8 = any(tensor.dtype == "uint8" for tensor in self.inputs)
        return takes_uint8 and self.has_cause(Cause.UINT8_CAST)

    @property
    def is_broken(self) -> bool:
        return self.status.is_broken

    @property
    def is_wrong_on_board(self) -> bool:
        """Whether the host has passed the program, and the user's `device` disagrees."""
        return self.wrong_firmware is not None and self.wrong_firmware.runner == "device"

    @property
    def lacks_entry(self) -> bool:
        """Whether the case fails for no other reason than that the baseline does not know it."""
        return self.status == Status.ERROR and bool(self.baseline and not self.baseline.has_entry)

    @property
    def own_status(self) -> Status:
        """The status that it would have without a baseline."""
        is_baselines_verdict = self.status == Status.REGRESSED or self.lacks_entry
        return Status.DELEGATED if is_baselines_verdict else self.status


def _with_own_lowering(fault: Fault) -> Fault:
    """A kernel that refuses its operands is ExecuTorch's, whoever has lowered the model."""
    is_open = fault.culprit == "executorch" and fault.code != FaultCode.DEVICE_FAULT
    return replace(fault, culprit="lowering") if is_open else fault


def gains_accuracy(before: Accuracy | None, after: Accuracy | None) -> bool:
    """Whether a change that does not pass is still worth its code."""
    old, new = (each.sqnr_db if each else None for each in (before, after))
    return old is not None and new is not None and new >= old + _WORTH_ITS_CODE_DB


def failure_identity(result: Result) -> object:
    """Equal for failures that need to be read only once, whatever their layouts."""
    command = (
        result.baseline.command if result.baseline and result.status == Status.REGRESSED else None
    )
    case = result.model, result.target, result.status, result.layout_is_cause
    return case, result.faults, result.error, result.compiler_fault, command
