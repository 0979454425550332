"""Validate the marker's keys, whether they come from a marker, an ini file, `check` or a flag."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..backends import resolve_target
from ..backends.protocol import Target
from ..records.errors import DelegationSetupError, require_bool, require_known
from ..records.layout_names import LAYOUT_NAMES
from ..records.policy import BUDGETS, op_family

NUMERICS = ("host", "fvp", "off")


def parse_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _PARSERS[require_known("marker key", key, _PARSERS)](v) for key, v in keys.items()}


def parse_allow(allow: object) -> dict[str, int]:
    example = 'as in allow={"aten.argmax": 1}'
    if not isinstance(allow, Mapping):
        raise DelegationSetupError(f"allow maps each op to the most of it, {example}: {allow!r}.")
    limits: Counter[str] = Counter()
    for op, count in allow.items():
        if not isinstance(op, str) or not re.fullmatch(r"\w+(\.|::)\w+(\.\w+)?", op):
            raise DelegationSetupError(f"allow needs op names with a namespace, {example}: {op!r}.")
        if type(count) is not int or count < 0:
            raise DelegationSetupError(f"allow needs a count for {op}, {example}: {count!r}.")
        limits[op_family(op)] += count
    return dict(limits)


def _listed(key: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise DelegationSetupError(f"{key} is empty, so nothing would be checked.")
    return values


def _targets(value: Any) -> list[Target]:
    given = _listed("target", value)
    targets = [resolve_target(each) for n, each in enumerate(given) if each not in given[:n]]
    # Ids name the ini file but not its folder, so two boards can have the same id.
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


def _min_sqnr(value: Any) -> float | None:
    if value is None or value == "off":
        return value and -math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise DelegationSetupError(f'min_sqnr must be a number of dB, or "off", not {value!r}.')
    return value


def _share(value: Any) -> float | None:
    share = _amount("min_agreement", value)
    if share is not None and share > 1:
        raise DelegationSetupError(f"min_agreement is a share from 0 to 1, as in 0.95: {value!r}.")
    return share


def _enabled(value: Any) -> bool:
    return require_bool("enabled", value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "target": _targets,
    "layouts": _layouts,
    "allow": lambda value: parse_allow({} if value is None else value),
    "numerics": lambda value: require_known("numerics", value, NUMERICS),
    "tolerance": partial(_amount, "tolerance"),
    "min_sqnr": _min_sqnr,
    "min_agreement": _share,
    "max_metric_drop": partial(_amount, "max_metric_drop"),
    "max_regression": partial(_amount, "max_regression"),
    "enabled": _enabled,
    **{name: partial(_budget, name) for name in BUDGETS},
}
MARKER_KEYS = tuple(_PARSERS)
