"""Which changes against the baseline fail a case, and what its failure says."""

import math
from dataclasses import replace

import pytest

from pytest_delegation.core.figures import FIGURES, NOT_IN_A_BASELINE, figures_of
from records import (
    Change,
    CpuOp,
    LayerCost,
    StageError,
    accuracy,
    against,
    costing,
    entry,
    fallback,
)
from support import describe_failure

ARGMAX = CpuOp(op="aten.argmax.default", module="top", module_class="Top", allowed=True)


def with_figure(name, value, samples=100):
    """A case that differs from others in this figure alone."""
    case = costing(accuracy=accuracy(40.0, samples=samples, metric_float=1, metric_quantized=0.8))
    if name == "delegates":
        return replace(case, delegates=value)
    if name == "cpu_ops":
        return replace(case, cpu_ops=(ARGMAX,) * value)
    if name == "sqnr_db":
        return replace(case, accuracy=replace(case.accuracy, outputs=accuracy(value).outputs))
    field = {"metric": "metric_quantized"}.get(name, name)
    part = next(p for p in ("estimates", "memory", "accuracy") if hasattr(getattr(case, p), field))
    return replace(case, **{part: replace(getattr(case, part), **{field: value})})


RECORDED = {name: figure for name, figure in FIGURES.items() if name not in NOT_IN_A_BASELINE}
AMOUNTS = [name for name, figure in RECORDED.items() if figure.unit in ("cycles", "bytes")]


@pytest.mark.parametrize(
    ("name", "before", "worst_that_passes", "fails"),
    [
        *((name, 2000, 2100, 2101) for name in AMOUNTS),
        ("dram_bytes", 0, 0, 16),
        ("delegates", 100, 100, 101),
        ("cpu_ops", 30, 30, 31),
        ("sqnr_db", 40.0, 38.0, 37.9),
        ("sqnr_db", 6.0, 5.0, 4.9),
        ("sqnr_db", -3.0, -4.0, -4.1),
        ("agreement", 0.95, 0.90, 0.89),
        ("metric", 0.8, 0.76, 0.759),
        ("metric", -2.0, -2.1, -2.11),
    ],
)
def test_the_limit_of_each_figure(name, before, worst_that_passes, fails):
    old = with_figure(name, before)
    assert against(old, with_figure(name, worst_that_passes)).status == "delegated"
    worse = against(old, with_figure(name, fails))
    assert (worse.status, worse.baseline.worse) == ("regressed", (name,))
    assert worse.changes == (Change(figure=name, before=before, after=fails),)
    assert against(with_figure(name, fails), old).status == "delegated"


@pytest.mark.parametrize("samples", [1, 3, 7, 16])
def test_one_sample_may_change_its_class_and_two_may_not(samples):
    def status(flipped):
        share = 1 - flipped / samples
        return against(*(with_figure("agreement", s, samples) for s in (1.0, share))).status

    assert (status(1), status(2)) == ("delegated", "regressed")


@pytest.mark.parametrize(("values", "passes"), [(1, 25.0), (9, 30.0), (100, 37.0), (900, 38.0)])
def test_sqnr_of_few_values_may_fall_by_chance(values, passes):
    def status(sqnr):
        return against(*(costing(accuracy=accuracy(db, values=values)) for db in (40, sqnr))).status

    assert (status(passes), status(passes - 0.1)) == ("delegated", "regressed")


def test_max_regression_moves_the_limit_but_not_for_counts():
    assert against(costing(), costing(cycles=2001), max_regression=0).status == "regressed"
    assert against(costing(), costing(cycles=3000), max_regression=50).status == "delegated"
    assert against(costing(), costing(delegates=2), max_regression=500).status == "regressed"


def test_an_improvement_passes_and_is_named():
    result = against(costing(), costing(cycles=1000, ram=3999))
    assert (result.status, result.baseline.better) == ("delegated", ("cycles",))
    assert [change.figure for change in result.changes] == ["cycles", "ram_bytes"]


def test_sqnr_that_means_nothing_is_not_held_to_the_baseline():
    off = {"min_sqnr": -math.inf}
    assert against(costing(), costing(accuracy=accuracy(9.0)), **off).status == "delegated"
    vanished = (costing(accuracy=accuracy(db, proves_little=True)) for db in (9.0, 0.0))
    assert against(*vanished).status == "delegated"


def test_a_figure_that_only_one_side_has_is_a_warning():
    for pair in ((costing(), costing(accuracy=None)), (costing(accuracy=None), costing())):
        result = against(*pair)
        assert result.status == "delegated"
        assert "Not compared" in result.warnings[0]
        assert "agreement, sqnr_db" in result.warnings[0]


def test_the_failure_shows_before_and_after_and_the_layers_that_grew():
    added = LayerCost(op="tanh", source="m.py:9", cycles=50, sram_bytes=9, weight_bytes=0)
    after = costing(cycles=3000, ram=4001)
    text = describe_failure(against(costing(), replace(after, layers=(added, *after.layers))))
    assert text.splitlines() == [
        "Net is worse than its baseline on ethos-u55-128 (layout: given)",
        "",
        "  Worse than the baseline (max_regression: 5 %):",
        "      Cycles  2,000 -> 3,000  +50 %",
        "",
        "  The layers that grew the most:",
        "  conv2d in stem (Conv2d), m.py:7",
        "      stem",
        "      cycles 1,900 -> 2,900",
        "  tanh m.py:9",
        "      cycles 0 -> 50",
        "",
        "  The tools have changed since: executorch 1.1.0 -> 1.6.0.",
        "",
        "  If this is intended, record it, and commit the file:",
        "      pytest test_m.py::test_a --delegation-update-baseline",
    ]


def test_more_cpu_ops_and_less_accuracy_say_where():
    after = costing(cpu_ops=(ARGMAX,), accuracy=accuracy(20.0))
    text = describe_failure(against(costing(), after))
    assert "aten.argmax.default in top (Top)" in text
    assert "40.0 dB -> 20.0 dB  -20.0 dB" in text
    assert "aten.cat.default in head (Head)" in text


def test_another_fault_keeps_its_status_and_is_not_offered_for_recording():
    result = against(entry(), fallback())
    text = describe_failure(result)
    assert result.status == "fallback"
    assert "CPU ops  0 -> 1  +1" in text
    assert "update-baseline" not in text
    assert against(None, fallback()).status == "fallback"
    broken = entry(status="error", error=StageError(stage="lower", message="No."))
    assert describe_failure(against(entry(), broken)) == describe_failure(broken)


def test_figures_do_not_change_when_source_lines_move():
    case = costing()
    moved = tuple(replace(layer, source="/elsewhere/m.py:99") for layer in case.layers)
    assert figures_of(replace(case, layers=moved)) == figures_of(case)
