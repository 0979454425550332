"""A case is one target and one layout, with the options that hold for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from ..backends import resolve_targets
from ..backends.target import HasCosts, Target
from ..core.errors import DelegationSetupError
from ..core.figures import BUDGET_FIGURES, FIGURES
from ..core.options import SIMULATORS, Options

if TYPE_CHECKING:
    from ..execute.firmware.base import Firmware
    from ..model.model import Model
    from .session import Session


@dataclass(frozen=True, kw_only=True)
class Case:
    target: Target
    layout: str
    options: Options
    # Equal for the cases of a run that differ only in target and layout.
    check_name: str = ""
    # Who gets the result: a "search" reads its figures, a "user" its text, and a "program" all.
    reader: Literal["search", "user", "program"] = "user"

    @property
    def id(self) -> str:
        return f"{self.target.id}-{self.layout}"

    @property
    def accuracy_limits(self) -> list[str]:
        """The names of the limits that the user has set, for which accuracy must be measured."""
        return [name for name, limit in self.options.accuracy_limits.items() if limit > -math.inf]

    def measures_accuracy(self, model: Model) -> bool:
        is_asked_for = self.accuracy_limits or model.accuracy_arguments
        return self.options.numerics != "off" or bool(is_asked_for) or model.program is not None

    def simulator(self, session: Session) -> Firmware | None:
        """The firmware that `numerics` asks for. A missing part is a setup error."""
        if self.options.numerics == "qemu":
            from ..execute.firmware.qemu import Qemu

            return Qemu(self.target.name, session.child)
        if self.options.numerics == "fvp":
            from ..execute.firmware.fvp import find_fvp

            return find_fvp(self.target.name, self.target.id, session.options)
        return None

    def suited(self, model: Model) -> Model:
        """The model without quantizing or dynamic shapes, if the target has no use for them."""
        traits, quantizers = self.target.traits, (m.quantizer for m in model.methods.values())
        if not (traits.has_quantizer or model.recipe.lower or any(quantizers)):
            model = model.with_recipe(quantize=False)
        if traits.takes_dynamic_shapes:
            return model
        return model.with_each_method(lambda method: replace(method, dynamic_dims=()))

    def laid_out(self, model: Model) -> Model:
        """The model as this case exports it."""
        return self.suited(model).in_layout(self.layout)


def cases_of(options: Options, *, host_if_need_be: bool = False) -> list[Case]:
    """A case for each target and layout.

    With `host_if_need_be`, a target without a simulator is compared on the host instead.
    """
    cases = []
    for target in resolve_targets(options.target):
        require_estimates(target, options.budgets)
        own = options
        if host_if_need_be and _lacks_simulator(target, options.numerics):
            own = replace(options, numerics="host")
        require_simulator(target, own.numerics)
        for layout in options.layouts or target.traits.default_layouts:
            cases.append(Case(target=target, layout=layout, options=own))
    return cases


def _lacks_simulator(target: Target, numerics: str) -> bool:
    return numerics in SIMULATORS and numerics not in target.firmware_runners


def require_simulator(target: Target, numerics: str) -> None:
    if _lacks_simulator(target, numerics):
        raise DelegationSetupError(
            f'There is no {SIMULATORS[numerics]} for {target.id}. Use numerics="host" for it. '
            f"Under pytest, --delegation-numerics={numerics} leaves such targets on the host."
        )


def require_estimates(target: Target, budgets: Mapping[str, float]) -> None:
    for name in budgets:
        if FIGURES[BUDGET_FIGURES[name]].is_estimated and not isinstance(target, HasCosts):
            raise DelegationSetupError(
                f"{name} cannot be measured on {target.id}, which gives no estimates. "
                "Check that target apart, without this budget."
            )
