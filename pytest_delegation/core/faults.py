"""The faults that findings amount to. Statuses, headlines and "fails alike" derive from them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from typing import Self

from .findings import Budget, Culprit, Facts, Place, Shortfall, StageError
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


_WOULD_NOT_WORK, _LOSES_STATE = "would not work on", "loses its state on"
_COMPILED_WRONGLY = "is compiled wrongly for"


class FaultCode(StrEnum):
    """The value, the status that it gives, the culprit, and a headline in place of the status's."""

    STAGE_ERROR = "stage_error", Status.ERROR
    CPU_OP = "cpu_op", Status.FALLBACK, "model"
    NO_DELEGATE = "no_delegate", Status.FALLBACK, "model"
    DEVICE_FAULT = "device_fault", Status.MISMATCH, "executorch", _WOULD_NOT_WORK
    UNSHARED_BUFFER = "unshared_buffer", Status.MISMATCH, "executorch", _LOSES_STATE
    STATE_MISMATCH = "state_mismatch", Status.MISMATCH, "model", _LOSES_STATE
    LOST_BUFFER_UPDATE = "lost_buffer_update", Status.MISMATCH, "executorch"
    LOST_INITIAL_VALUE = "lost_initial_value", Status.MISMATCH, "executorch"
    WRONG_NUMBERS = "wrong_numbers", Status.MISMATCH, "executorch"
    WRONG_COMMANDS = "wrong_commands", Status.MISMATCH, "vela", _COMPILED_WRONGLY
    WRONG_FILE = "wrong_file", Status.MISMATCH, "executorch", _COMPILED_WRONGLY
    FAILED_RUN = "failed_run", Status.MISMATCH, "file", _WOULD_NOT_WORK
    WRONG_VECTORS = "wrong_vectors", Status.MISMATCH, "file", "fails its own test vectors on"
    WRONG_IN_FIRMWARE = "wrong_in_firmware", Status.MISMATCH, "firmware", "goes wrong {subject} for"
    OTHER_MODEL = "other_model", Status.MISMATCH, "file", "does not match {subject} on"
    ACCURACY = "accuracy", Status.DEGRADED, "model"
    BUDGET = "budget", Status.OVER_BUDGET, "model"
    REGRESSION = "regression", Status.REGRESSED
    NO_BASELINE_ENTRY = "no_baseline_entry", Status.ERROR

    status: Status
    culprit: Culprit | None
    headline: str

    def __new__(
        cls,
        value: str,
        status: Status = Status.ERROR,
        culprit: Culprit | None = None,
        headline: str = "",
    ) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.status, member.culprit, member.headline = status, culprit, headline
        return member


@dataclass(frozen=True)
class Fault:
    """One reason for which a case fails. It is equal in all layouts that have it."""

    code: FaultCode
    # One line, for the list of what a fix leaves.
    summary: str
    _: KW_ONLY
    place: Place | None = None
    method: str | None = None
    # What tells it from other faults of its code, in a part or a variant of the model too.
    subject: str = ""
    # None where the findings do not show it.
    culprit: Culprit | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "culprit", self.culprit or self.code.culprit)

    def is_like(self, other: "Fault") -> bool:
        return (self.code, self.subject) == (other.code, other.subject)


def faults_in(
    facts: Facts, shortfalls: Sequence[Shortfall], budgets: Sequence[Budget], device: str | None
) -> Iterator[Fault]:
    """The faults in the order of `FaultCode`, so the first decides the status."""
    if error := facts.error:
        yield _stage_fault(error)
    yield from _placement_faults(facts, device)
    yield from _state_faults(facts)
    yield from _numerics_faults(facts)
    for missed in shortfalls:
        summary = f"too much lost to quantization: {missed.name}"
        yield Fault(FaultCode.ACCURACY, summary, method=missed.method, subject=missed.name)
    for budget in (each for each in budgets if each.excess):
        summary = f"over {budget.name} by {round(budget.excess, 3):,}"
        yield Fault(FaultCode.BUDGET, summary, method=budget.method, subject=budget.name)


def _stage_fault(error: StageError) -> Fault:
    first_line, _, _ = error.message.partition("\n")
    summary = f"an error in stage {error.stage}: {first_line}"
    # Sizes, and the numbers in the names of nodes, change as ops are taken away.
    subject = re.sub(r"_?\d+", "", summary)
    return Fault(FaultCode.STAGE_ERROR, summary, method=error.method, subject=subject)


def nothing_runs(facts: Facts, device: str | None) -> str:
    return f"nothing runs on {'the ' * facts.target_has_delegates}{device}"


def _placement_faults(facts: Facts, device: str | None) -> Iterator[Fault]:
    for op in facts.unwanted_ops:
        summary, subject = f"on the CPU: {op.title}", f"{op.title}: {op.reason}"
        yield Fault(FaultCode.CPU_OP, summary, place=op, method=op.method, subject=subject)
    lacks_a_delegate = facts.methods_without_delegate or not facts.uses_the_device
    if facts.delegates is not None and lacks_a_delegate and not facts.unwanted_ops:
        method = next(iter(facts.methods_without_delegate), None)
        yield Fault(FaultCode.NO_DELEGATE, nothing_runs(facts, device), method=method)
    for step in facts.faults_to_mend:
        yield Fault(
            FaultCode.DEVICE_FAULT,
            f"would not work: {step.title}",
            place=step,
            method=step.method,
            subject=f"{step.title}: {step.kind}",
            culprit="settings" if step.kind == "core" else step.culprit,
        )


def _state_faults(facts: Facts) -> Iterator[Fault]:
    for each in facts.unshared_buffers:
        summary = f"{each.method} does not share the buffer {each.buffer}"
        yield Fault(FaultCode.UNSHARED_BUFFER, summary, method=each.method, subject=each.buffer)
    for state in facts.mismatched_state:
        output = of_method(f"output {state.output}", state.method)
        summary = f"{output} is unlike the input that it is fed to"
        yield Fault(FaultCode.STATE_MISMATCH, summary, method=state.method)
    for buffer in facts.lost_buffer_updates:
        summary = f"the update of the buffer {buffer} is lost"
        yield Fault(FaultCode.LOST_BUFFER_UPDATE, summary, subject=buffer)
    for buffer in facts.lost_initial_values:
        summary = f"the initial value of the buffer {buffer} is lost"
        yield Fault(FaultCode.LOST_INITIAL_VALUE, summary, subject=buffer)


# By `FirmwareRun.runner`.
FIRMWARE_PLACES = {"qemu": "in Arm's firmware", "fvp": "on the FVP", "device": "on the board"}
# By `ProgramRun.at_fault`.
_RUN_CODES = {
    "commands": FaultCode.WRONG_COMMANDS,
    "file": FaultCode.WRONG_FILE,
    "run": FaultCode.FAILED_RUN,
    "vectors": FaultCode.WRONG_VECTORS,
}


def _numerics_faults(facts: Facts) -> Iterator[Fault]:
    """Their subjects leave out the place, since a wrong op may show only some layers later."""
    if facts.numerics and not facts.numerics.matches:
        wrong = (m.name for m in facts.methods if m.numerics and not m.numerics.matches)
        fault = _wrong(
            FaultCode.WRONG_NUMBERS, "wrong numbers", facts.wrong_layer, next(wrong, None)
        )
        if facts.numerics.is_rounding:
            fault = replace(fault, culprit="tolerance")
        elif facts.wrong_layer and facts.wrong_layer.is_coarse_table:
            fault = replace(fault, culprit="model")
        yield fault
    if run := facts.wrong_run:
        code = _RUN_CODES[run.at_fault or "commands"]
        yield _wrong(code, "compiled wrongly", facts.compiler_fault, run.method)
    if firmware := facts.wrong_firmware:
        where = FIRMWARE_PLACES[firmware.runner]
        fault = _wrong(FaultCode.WRONG_IN_FIRMWARE, f"wrong {where}", firmware.first_wrong, None)
        yield replace(fault, subject=where)
    if (against := facts.against_model) and not against.matches:
        summary = f"{against.program} is of another model"
        yield Fault(FaultCode.OTHER_MODEL, summary, method=against.method, subject=against.program)


def _wrong(code: FaultCode, what: str, first: Place | None, method: str | None) -> Fault:
    if first is None:
        return Fault(code, what, method=method)
    # A layer's figures differ between layouts.
    place = first.bare()
    return Fault(code, f"{what}, first at {place.title}", place=place, method=method)
