"""Turn parsed keys into the cases to run and the policy to hold them against."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..backends.protocol import Target
from ..engine.case import Case
from ..records.errors import DelegationSetupError
from ..records.policy import (
    ACCURACY_LIMITS,
    BUDGETS,
    DEFAULT_MAX_REGRESSION,
    ESTIMATE_BUDGETS,
    Policy,
)


@dataclass(frozen=True)
class Plan:
    cases: tuple[Case, ...]
    policy: Policy


def build_plan(keys: Mapping[str, Any], default_numerics: str = "host") -> Plan:
    """For a target without a simulator, "fvp" means "host" as a default, and an error as a key."""
    policy = build_policy(keys)
    numerics = keys.get("numerics", default_numerics)
    for target in keys["target"]:
        require_measurable(target, policy.budgets, keys.get("numerics"))
    cases = tuple(
        Case(
            target=target,
            layout=layout,
            numerics="host" if numerics == "fvp" and not target.has_simulator else numerics,
            tolerance=keys.get("tolerance"),
            accuracy_limits=tuple(k for k, v in policy.accuracy_limits.items() if v > -math.inf),
        )
        for target in keys["target"]
        for layout in keys.get("layouts", target.default_layouts)
    )
    return Plan(cases, policy)


def build_policy(keys: Mapping[str, Any]) -> Policy:
    budgets = {name: keys[name] for name in BUDGETS if keys.get(name) is not None}
    limits = {name: keys[name] for name in ACCURACY_LIMITS if keys.get(name) is not None}
    percent = keys.get("max_regression")
    return Policy(
        allow=keys.get("allow", {}),
        budgets=budgets,
        accuracy_limits=limits,
        max_regression=DEFAULT_MAX_REGRESSION if percent is None else percent,
    )


def require_measurable(
    target: Target, budgets: Mapping[str, int], numerics: str | None = None
) -> None:
    for name in budgets:
        if name in ESTIMATE_BUDGETS and not target.has_estimates:
            raise DelegationSetupError(
                f"{name} cannot be measured on {target.id}, which gives no estimates. "
                "Check that target apart, without this budget."
            )
    if numerics == "fvp" and not target.has_simulator:
        raise DelegationSetupError(
            f'There is no FVP for {target.id}. Use numerics="host" for it. Under pytest, '
            "--delegation-numerics=fvp leaves such targets on the host."
        )
