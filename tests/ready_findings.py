"""Findings as if the cache had them, for tests of what happens next. It is a pytest plugin too.

A model's class chooses the findings, which are those that a real lowering of it gives in outline.

PYTEST_DONT_REWRITE, because the outer test run has imported it already.
"""

import os
from dataclasses import replace
from unittest.mock import patch

import pytest

from pytest_delegation.core.findings import (
    Comparison,
    CpuOp,
    Estimates,
    Findings,
    Numerics,
    ProgramRun,
    StageError,
)
from records import accuracy

SEAM = "pytest_delegation.build.case_cache.CaseCache.before_export"


def as_lookup(find):
    """What to put at `SEAM`, so that `find(model, case)` gives the findings."""
    return lambda cache: find(cache._model, cache._case)


def findings_for(model, case):
    # Channels-last is cheaper, so that figures differ between layouts.
    usual = int(os.environ.get("CYCLES", 2000)) if model.name == "Costly" else 2000
    cycles = usual - 500 * (case.layout == "channels_last")
    passing = Findings(
        delegates=1,
        numerics=numerics(case, steps_off=0),
        estimates=Estimates(
            sram_bytes=1024, flash_bytes=512, dram_bytes=0, cycles=cycles, per_delegate=()
        )
        if case.target.name.startswith("ethos-u")
        else None,
    )
    ran = ProgramRun(runner="commands", matches=True)
    return {
        "Captioner": passing,
        "Complete": replace(passing, accuracy=accuracy(40.0), program_run=ran),
        "Conv": passing,
        "Costly": passing,
        "TwoInTwoOut": passing,
        "Identity": passing,
        "Unfollowed": replace(passing, not_cached=os.environ.get("NOT_CACHED")),
        "Sorts": replace(passing, cpu_ops=(CpuOp(op="aten.sort.default"),)),
        "Miscompiled": replace(passing, numerics=numerics(case, steps_off=90)),
        "Coarse": replace(passing, accuracy=accuracy(6.0)),
        "FlattensWithView": Findings(error=StageError(stage="eager", message="No view.")),
    }[model.name]


def numerics(case, steps_off):
    if case.options.numerics == "off":
        return None
    limit = 2.0 if case.options.tolerance is None else case.options.tolerance
    figures = {"matches": steps_off <= limit, "max_steps": steps_off, "limit_steps": limit}
    comparison = Comparison(
        **figures,
        output=0,
        sample="the example input",
        step_size=0.1,
        elements=4,
        elements_off=int(steps_off > limit),
        worst_index=(0, 0),
        expected="0",
        actual=str(steps_off / 10),
        channels_off=(),
    )
    return Numerics(**figures, runner="tosa", sqnr_db=40.0, comparisons=(comparison,))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    # Patching imports torch, which an unmarked test must be able to do without.
    if item.get_closest_marker("fully_delegated") is None:
        return (yield)
    with patch(SEAM, as_lookup(findings_for)):
        return (yield)
