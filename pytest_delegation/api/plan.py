"""Merge markers, ini keys and flags into one frozen `Policy` for a test."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from ..backends import resolve_target
from ..backends.protocol import Target
from ..gate.verdict import BUDGETS, ESTIMATE_BUDGETS, parse_allow
from ..records.errors import DelegationSetupError, require_known
from ..records.layout_names import LAYOUT_NAMES
from ..records.settings import Settings

MARKER = "fully_delegated"
NUMERICS = ("host", "fvp", "off")


@dataclass(frozen=True)
class Case:
    target: Target
    layout: str

    @property
    def id(self) -> str:
        return f"{self.target.id}-{self.layout}"


@dataclass(frozen=True, kw_only=True)
class Policy:
    cases: tuple[Case, ...]
    allow: Mapping[str, int]
    numerics: str
    tolerance: float | None
    budgets: Mapping[str, int]

    def numerics_for(self, target: Target) -> str:
        return "host" if self.numerics == "fvp" and not target.has_simulator else self.numerics


def build_policy(marks: Iterable[pytest.Mark], settings: Settings) -> Policy | None:
    """`marks` go from the nearest to the outermost. None means: do not check this test."""
    layers = [parse_keys(_keys_of(mark)) for mark in marks]
    marked = {key: value for layer in reversed(layers) for key, value in layer.items()}
    if not layers or not marked.get("enabled", True):
        return None
    keys = {**settings.defaults, **marked}
    if "target" not in keys:
        raise DelegationSetupError(
            f'{MARKER} needs a target: write target="ethos-u55-128", '
            "or set delegation_target in the ini file."
        )
    budgets = {name: keys[name] for name in BUDGETS if keys.get(name) is not None}
    insisted_numerics = None if settings.numerics_override else marked.get("numerics")
    for target in keys["target"]:
        _require_measurable(target, budgets, insisted_numerics)
    return Policy(
        cases=tuple(
            Case(target, layout)
            for target in keys["target"]
            for layout in keys.get("layouts", target.default_layouts)
        ),
        allow=keys.get("allow", {}),
        numerics=settings.numerics_override or keys.get("numerics", "host"),
        tolerance=keys.get("tolerance"),
        budgets=budgets,
    )


def parse_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _PARSERS[require_known("marker key", key, _PARSERS)](v) for key, v in keys.items()}


def _keys_of(mark: pytest.Mark) -> Mapping[str, Any]:
    if len(mark.args) + ("target" in mark.kwargs) > 1:
        raise DelegationSetupError(f'Give {MARKER} its targets once, as a list: target=["a", "b"].')
    return {"target": mark.args[0], **mark.kwargs} if mark.args else mark.kwargs


def _require_measurable(target: Target, budgets: Mapping[str, int], numerics: str | None) -> None:
    for name in budgets:
        if name in ESTIMATE_BUDGETS and not target.has_estimates:
            raise DelegationSetupError(
                f"{name} cannot be measured on {target.id}, which gives no estimates. "
                "Check that target in a test without this budget."
            )
    if numerics == "fvp" and not target.has_simulator:
        raise DelegationSetupError(
            f'There is no FVP for {target.id}. Use numerics="host", or --delegation-numerics=fvp, '
            "which leaves such targets on the host."
        )


def _listed(key: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise DelegationSetupError(f"{key} is empty, so nothing would be checked.")
    return values


def _targets(value: Any) -> list[Target]:
    given = _listed("target", value)
    targets = [resolve_target(each) for n, each in enumerate(given) if each not in given[:n]]
    # Two boards can differ in no more than the folder of their ini files.
    seen: Counter[str] = Counter()
    for target in targets:
        seen[target.id] += 1
        if seen[target.id] > 1:
            target.id += f"-{seen[target.id]}"
    return targets


def _layouts(value: Any) -> list[str]:
    names = [require_known("layout", name, LAYOUT_NAMES) for name in _listed("layouts", value)]
    return list(dict.fromkeys(names))


def _amount(key: str, value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf):
        raise DelegationSetupError(f"{key} must be a number, 0 or more, not {value!r}.")
    return value  # type: ignore[no-any-return]


def _budget(key: str, value: Any) -> int | None:
    amount = _amount(key, value)
    return None if amount is None else int(amount)


def _enabled(value: Any) -> bool:
    if not isinstance(value, bool):
        raise DelegationSetupError(f"enabled must be True or False, not {value!r}.")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "target": _targets,
    "layouts": _layouts,
    "allow": lambda value: parse_allow({} if value is None else value),
    "numerics": lambda value: require_known("numerics", value, NUMERICS),
    "tolerance": partial(_amount, "tolerance"),
    "enabled": _enabled,
    **{name: partial(_budget, name) for name in BUDGETS},
}
