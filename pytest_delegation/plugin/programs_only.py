"""A marked test whose only checks are calls of `assert_fully_delegated`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..gate.budgets import USE_LOWER
from ..records.errors import DelegationSetupError
from ..records.policy import ACCURACY_LIMITS, BUDGETS
from ..records.result import Result

# The values with which a key asks for nothing.
_OFF = (None, "off", -math.inf)


def require_marker_covered(keys: Mapping[str, Any], results: Sequence[Result]) -> None:
    """Refuse a pass if the marker asks for more than a finished program has shown."""
    for result in results:
        if result.error and result.error.inconclusive:
            raise DelegationSetupError(f"The test hid a setup error: {result.error.message}")
    measured = set.intersection(*({budget.name for budget in r.budgets} for r in results))
    for key in ("numerics", "tolerance", *ACCURACY_LIMITS, *BUDGETS):
        if keys.get(key) not in _OFF and key not in measured:
            raise DelegationSetupError(
                f"The marker's {key} was not checked, because the finished program does not show "
                f"it. {USE_LOWER}, or drop {key} for this test."
            )
