"""How the engine runs its tools. The same for all cases of a run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .errors import DelegationSetupError

DEFAULT_TIMEOUT = 600.0
# What a message about a time-out tells the user to raise.
TIMEOUT_SETTING = "the ini key delegation_timeout (without pytest, the option timeout)"


@dataclass(frozen=True, kw_only=True)
class Settings:
    timeout: float = DEFAULT_TIMEOUT
    fvp: Path | None = None
    fvp_runners: Mapping[str, Path] = field(default_factory=dict)
    fvp_runner_override: Path | None = None
    use_cache: bool = True

    def runner_for(self, target_id: str, target_name: str) -> Path | None:
        runners = self.fvp_runners
        return self.fvp_runner_override or runners.get(target_id) or runners.get(target_name)


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    """What to find out about the failure of one check."""

    fixes: bool = False
    shrink: bool = False
    # Asked only after a failure. Nobody reads the fixes of one that is expected.
    is_expected: Callable[[], bool] = lambda: False
    # Equal for the checks of a run that differ only in target and layout.
    scope: str = ""


def valid_timeout(name: str, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise DelegationSetupError(f"{name} must be above 0 seconds, not {seconds!r}.")
    return float(seconds)
