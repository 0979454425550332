"""Split the arguments of a check with `methods=` into those of each method."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..case import Case
from ..errors import DelegationSetupError, require_known

_FORM = 'methods={"encode": x, "decode": (token, position), "reset": ()}'


def require_methods(model: object, methods: Any, cases: Sequence[Case], **unsuited: object) -> None:
    """`unsuited` are the arguments of the check that cannot go with `methods`."""
    if not isinstance(methods, Mapping) or not methods:
        raise DelegationSetupError(
            f"methods must be a dict of each method's inputs, as in {_FORM}, not {methods!r:.80}."
        )
    if not isinstance(model, nn.Module):
        raise DelegationSetupError(
            f"With methods, the model must be a torch.nn.Module, not {type(model).__name__}."
        )
    for name, value in unsuited.items():
        if value is not None:
            raise DelegationSetupError(
                f"{name} cannot go with methods. Give each method its positional inputs, at the "
                f"size that you ship: {_FORM}."
            )
    if any(case.options.numerics == "fvp" for case in cases):
        raise DelegationSetupError(
            'Arm\'s runner calls only one method, so methods needs numerics="host".'
        )
    own = [name for name in dir(model) if name == "forward" or not hasattr(nn.Module, name)]
    for name in methods:
        if not isinstance(name, str) or not callable(getattr(model, name, None)):
            known = [each for each in own if callable(getattr(model, each, None))]
            require_known("method", name, known)


def for_each_method(name: str, value: Any, methods: Mapping[str, Any]) -> dict[str, Any]:
    """The value of the argument `name` for each method, or None for one that it leaves out."""
    if value is None or (name == "quantizer" and not isinstance(value, Mapping)):
        return dict.fromkeys(methods, value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise DelegationSetupError(
            f"With methods, {name} is a dict by the methods' names, as in "
            f'{name}={{"{next(iter(methods))}": ...}}.'
        )
    for key in value:
        require_known(f"method in {name}", key, list(methods))
    if name == "state" and not value:
        return dict.fromkeys(methods, value)
    return {method: value.get(method) for method in methods}
