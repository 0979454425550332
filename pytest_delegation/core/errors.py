"""The exceptions, and the wording that all misuse errors share."""

import fnmatch
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from .faults import Status
from .findings import Stage, StageError
from .result import Result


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
    return Result(target=target, layout=layout, status=Status.ERROR, model=model, error=described)


class SearchStopped(BaseException):
    """Ctrl-C or pytest-timeout struck after the verdict. `result` lacks only its fixes."""

    def __init__(self, result: Result, cause: BaseException) -> None:
        super().__init__(result, cause)
        self.result, self.cause = result, cause


class Uncacheable(Exception):
    """No key of the cache can cover a value. `line` says where, as a file and a number."""

    def __init__(self, reason: str, line: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.line = line


class StageFailure(Exception):
    """A stage has failed on the model. That is a finding like any other."""

    def __init__(self, error: StageError) -> None:
        super().__init__(error.message)
        self.error = error


class ToolError(Exception):
    """A native tool or the simulator failed. The message is ready for the user.

    It is `transient` if a second try might end otherwise, and `inconclusive` if it says nothing
    about the model.
    """

    def __init__(self, message: str, *, transient: bool = True, inconclusive: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
        self.inconclusive = inconclusive


class DamagedProgram(ToolError):
    """A `.pte` does not hold what its format promises."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, transient=False)


class MissingData(DamagedProgram):
    """A `.pte` refers to weights in a `.ptd` file that was not read with it."""


def require_known(kind: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`, else name the nearest spelling."""
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(choices) or "none"
    hint = did_you_mean(str(value), choices)
    raise DelegationSetupError(f"Unknown {kind} {value!r}.{hint} Choices: {listed}.")


def require_matching(kind: str, value: object, choices: Collection[str]) -> list[str]:
    """The choices that `value` stands for. It is one of them, or a pattern as a shell has them."""
    matching = fnmatch.filter(choices, value) if isinstance(value, str) else []
    return matching or [require_known(kind, value, choices)]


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


# Make a call that does not fit a public function a setup error.
# Python's own `TypeError` would count as the failure that `xfail` expects, with nothing checked.

P = ParamSpec("P")
T = TypeVar("T")


def require_fitting_call(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    signature = inspect.signature(function)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        for keyword in kwargs:
            require_known("argument", keyword, [n for n in signature.parameters if n != "self"])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        positional = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())
        hint = " Give the others by name." if len(args) > positional else ""
        raise DelegationSetupError(f"The call of {name} does not fit: {error}.{hint}") from None


def why_not_callable_with(function: Any, /, *args: Any, **kwargs: Any) -> str | None:
    """Python's words on why a function of the user's would refuse this call. It is not called."""
    try:
        # Not every callable has a signature.
        with suppress(ValueError):
            inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def with_arguments_checked(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        require_fitting_call(function.__qualname__.partition(".")[0], function, args, kwargs)
        return function(*args, **kwargs)

    return checked


def with_constructor_checked(cls: type[T]) -> type[T]:
    cls.__init__ = with_arguments_checked(cls.__init__)  # type: ignore[method-assign]
    return cls
