"""A case is one target and one layout, with the options that hold for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .backends import resolve_targets
from .backends.target import HasCosts, HasSimulator, Target
from .errors import DelegationSetupError
from .figures import BUDGET_FIGURES, FIGURES
from .options import Options


@dataclass(frozen=True, kw_only=True)
class Case:
    target: Target
    layout: str
    options: Options
    # Equal for the cases of a run that differ only in target and layout.
    check_name: str = ""

    @property
    def id(self) -> str:
        return f"{self.target.id}-{self.layout}"

    @property
    def accuracy_limits(self) -> list[str]:
        """The names of the limits that the user has set, for which accuracy must be measured."""
        return [name for name, limit in self.options.accuracy_limits.items() if limit > -math.inf]


def cases_of(options: Options, *, fvp_where_possible: bool = False) -> list[Case]:
    """A case for each target and layout.

    With `fvp_where_possible`, a target without a simulator is compared on the host instead.
    """
    cases = []
    for target in resolve_targets(options.target):
        require_estimates(target, options.budgets)
        own = options
        if options.numerics == "fvp" and not isinstance(target, HasSimulator):
            if not fvp_where_possible:
                raise DelegationSetupError(
                    f'There is no FVP for {target.id}. Use numerics="host" for it. Under pytest, '
                    "--delegation-numerics=fvp leaves such targets on the host."
                )
            own = replace(options, numerics="host")
        for layout in options.layouts or target.traits.default_layouts:
            cases.append(Case(target=target, layout=layout, options=own))
    return cases


def require_estimates(target: Target, budgets: Mapping[str, float]) -> None:
    for name in budgets:
        if FIGURES[BUDGET_FIGURES[name]].is_estimated and not isinstance(target, HasCosts):
            raise DelegationSetupError(
                f"{name} cannot be measured on {target.id}, which gives no estimates. "
                "Check that target apart, without this budget."
            )
