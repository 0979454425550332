"""Make a call that does not fit a public function a setup error.

Python's own `TypeError` would count as the failure that `xfail` expects, with nothing checked.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from .errors import DelegationSetupError, require_known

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
        hint = " Give the others by name." if "too many" in str(error) else ""
        raise DelegationSetupError(f"The call of {name} does not fit: {error}.{hint}") from None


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
