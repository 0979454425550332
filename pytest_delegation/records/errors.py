"""The exceptions, and the wording that all misuse errors share."""

from collections.abc import Collection
from difflib import get_close_matches

from .result import Result, Stage, StageError


class DelegationError(AssertionError):
    """The model was checked and did not pass. `result` holds the findings."""

    # Tracebacks then show the public name, wherever the class lives.
    __module__ = "pytest_delegation"

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class DelegationSetupError(Exception):
    """The check could not be made: misuse or a missing tool. `xfail` does not excuse it."""

    __module__ = "pytest_delegation"


class InternalError(DelegationSetupError):
    """A bug of this package. Its message holds the traceback."""


def unchecked_result(
    error: DelegationSetupError, *, target: str | None, layout: str | None, model: str
) -> Result:
    """What the reports list for a check that raised `error`."""
    stage: Stage = "internal" if isinstance(error, InternalError) else "setup"
    described = StageError(stage=stage, message=str(error), inconclusive=True)
    return Result(target=target, layout=layout, status="error", model=model, error=described)


class StageFailure(Exception):
    """A stage failed. It is `transient` when a second try might end otherwise."""

    def __init__(self, error: StageError, *, transient: bool) -> None:
        super().__init__(error.message)
        self.error = error
        self.transient = transient


class ToolError(Exception):
    """A native tool or the simulator failed; the message is ready for the user."""

    def __init__(self, message: str, *, transient: bool = True, inconclusive: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
        self.inconclusive = inconclusive


class DamagedProgram(ToolError):
    """A `.pte` does not hold what its format promises."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, transient=False)


def require_known(kind: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`, else name the nearest spelling."""
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(choices) or "none"
    hint = did_you_mean(str(value), choices)
    raise DelegationSetupError(f"Unknown {kind} {value!r}.{hint} Choices: {listed}.")


def require_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise DelegationSetupError(f"{name} must be True or False, not {value!r}.")
    return value


def did_you_mean(value: str, choices: Collection[str]) -> str:
    """A sentence that begins with a space, or nothing if no choice is near."""
    nearest = nearest_of(value, choices)
    return f" Did you mean {nearest!r}?" if nearest else ""


def nearest_of(value: str, choices: Collection[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    typed = value.lower()
    completions = [choice for choice in by_lower_case if choice.startswith(typed)]
    nearest = completions or get_close_matches(typed, by_lower_case, n=1, cutoff=0.5)
    return by_lower_case[nearest[0]] if nearest else None
