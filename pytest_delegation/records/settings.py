"""What the ini file and the command line say, for the whole run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Marker keys with their values from the ini file, parsed.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    numerics_override: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    fvp: Path | None = None
    fvp_runners: Mapping[str, Path] = field(default_factory=dict)
    fvp_runner_override: Path | None = None
    use_cache: bool = True
    artifacts: Path | None = None
    terminal_report: bool = False
    report_files: Mapping[str, Path] = field(default_factory=dict)

    def runner_for(self, target_id: str, target_name: str) -> Path | None:
        runners = self.fvp_runners
        return self.fvp_runner_override or runners.get(target_id) or runners.get(target_name)
