"""Hold a program's figures against its budgets."""

from collections.abc import Mapping

from ..errors import DelegationSetupError
from ..figures import BUDGET_FIGURES, FIGURES
from ..findings import Findings
from ..options import BUDGETS
from ..result import Budget, Result

USE_LOWER = "Check the model with delegation.check(model, inputs, lower=your_export_function)"
# The budgets that a finished program can be held to. Only compiling it tells how long it takes.
PROGRAM_BUDGETS = [
    name for name in BUDGETS if FIGURES[BUDGET_FIGURES[name]].unit in ("bytes", "count")
]


def measured_budgets(findings: Findings, limits: Mapping[str, float]) -> tuple[Budget, ...]:
    figures = _figures(findings)
    # Methods are called at different times, so a limit on time holds for each.
    slowest = max(findings.methods, key=lambda method: method.cycles or 0, default=None)
    methods = {}
    if slowest and slowest.cycles and findings.estimates and findings.estimates.clock_mhz:
        milliseconds = slowest.cycles / (findings.estimates.clock_mhz * 1000)
        figures |= {"cycles": slowest.cycles, "milliseconds": milliseconds}
        methods = dict.fromkeys(("cycles", "milliseconds"), slowest.name)
    return tuple(
        Budget(name=name, limit=limit, figure=figure, method=methods.get(key))
        for name, limit in limits.items()
        if (figure := figures.get(key := BUDGET_FIGURES[name])) is not None
    )


def _figures(findings: Findings) -> dict[str, float | None]:
    figures: dict[str, float | None] = {"delegates": findings.delegates}
    if memory := findings.memory:
        figures |= {**vars(memory), "flash_bytes": memory.weight_bytes}
        # Without a cache, all that the NPU writes to is in SRAM.
        if memory.cache_bytes == 0 and memory.sram_weight_bytes is not None:
            working = memory.scratch_bytes + memory.state_bytes
            figures["sram_bytes"] = working + memory.sram_weight_bytes
    if findings.estimates:
        figures |= vars(findings.estimates)
    return figures


def require_measured_budgets(result: Result, limits: Mapping[str, float]) -> None:
    """A program must not pass a budget for lack of a figure."""
    measured = {budget.name for budget in result.budgets}
    for name in limits:
        if result.passed and name not in measured:
            raise DelegationSetupError(f"{name} cannot be checked: {_why_unknown(result)}")


def _why_unknown(result: Result) -> str:
    assert result.memory is not None
    if result.memory.weight_bytes is None:
        return "the NPU's weights are stored outside the .pte. Drop this budget."
    if result.memory.sram_weight_bytes is None:
        return (
            "the program was compiled with a Vela ini file that is not here, and that file says "
            "which memory holds what. Give it as EthosU(..., config_ini=...), or --config-ini."
        )
    return (
        "in this memory mode the NPU uses SRAM as a cache, and a finished program does not say "
        f"how much of it. {USE_LOWER}, or limit its DRAM with EthosU(..., max_scratch_size=...)."
    )
