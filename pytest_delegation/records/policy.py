"""What a user accepts of a program. It changes the verdict, and never the findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

# Each budget on an estimate, with the figure that it limits.
ESTIMATE_BUDGETS = {"max_sram": "sram_bytes", "max_flash": "flash_bytes", "max_cycles": "cycles"}
BUDGET_FIGURES = {
    "max_delegates": "delegates",
    "max_ram": "ram_bytes",
    "max_pte": "pte_bytes",
    "max_scratch_size": "scratch_bytes",
    **ESTIMATE_BUDGETS,
}
# The marker's. `max_scratch_size` belongs to a board.
BUDGETS = tuple(name for name in BUDGET_FIGURES if name != "max_scratch_size")
# Those that a finished program can show.
PROGRAM_BUDGETS = tuple(name for name in BUDGETS if name != "max_cycles")
ACCURACY_LIMITS = ("min_sqnr", "min_agreement", "max_metric_drop")

# In dB. Below the first a model is ruined, and below the second a pass proves little.
DEFAULT_MIN_SQNR = 3.0
POOR_SQNR = 10.0
# In percent.
DEFAULT_MAX_REGRESSION = 5.0


@dataclass(frozen=True, kw_only=True)
class Policy:
    # The most CPU ops of each `op_family`.
    allow: Mapping[str, int] = field(default_factory=dict)
    budgets: Mapping[str, int] = field(default_factory=dict)
    # Those that the user has set. `min_sqnr="off"` is minus infinity.
    accuracy_limits: Mapping[str, float] = field(default_factory=dict)
    max_regression: float = DEFAULT_MAX_REGRESSION

    def with_budgets(self, budgets: Mapping[str, int]) -> Self:
        return replace(self, budgets={**self.budgets, **budgets})


def op_family(op: str) -> str:
    """`aten.mean` for both `aten.mean.dim` and `aten::mean.out`."""
    return ".".join(op.replace("::", ".").split(".")[:2])
