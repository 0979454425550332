"""When a pytest run tries fixes, and how its reports show them. The findings are ready-made."""

from dataclasses import replace

import pytest
from bs4 import BeautifulSoup

from pytest_delegation.diagnose import FoundFixes
from pytest_delegation.diagnose.search import deciding_figure
from records import (
    Budget,
    CpuOp,
    ExampleTensor,
    Fix,
    Result,
    Shortfall,
    StageError,
    Status,
    accuracy,
    costing,
    entry,
    fallback,
)
from support import describe_failure

LONG = "+ return torch.cat([features, self.a_layer_with_a_long_name(x).clamp(min=0)], dim=1) <b>"
FIX = Fix(
    kind="rewrite",
    summary="relu as a clamp",
    code=LONG[2:],
    replaces="return before",
    helps=True,
    status="delegated",
    layout="given",
    cycles=41200,
    ram_bytes=18944,
)
FAILS = """
    @once
    def test_it(delegation):
        delegation.check(Sorts(), image())
"""


@pytest.fixture(autouse=True)
def ready_fix(monkeypatch):
    monkeypatch.setattr("pytest_delegation.diagnose.failure.FailedCase.exported", True)
    monkeypatch.setattr(
        "pytest_delegation.diagnose.find_fixes", lambda failed, budget: FoundFixes((FIX,))
    )


@pytest.mark.parametrize(
    ("options", "is_tried"),
    [
        (["-odelegation_fixes="], True),
        (["-odelegation_fixes=off"], False),
        (["-odelegation_fixes=off", "--delegation-fixes=on"], True),
        (["-odelegation_fixes=on", "--delegation-fixes=off"], False),
    ],
)
def test_fixes_are_on_unless_switched_off_and_the_test_fails_either_way(run, options, is_tried):
    (case,) = run(FAILS, *options).cases
    assert (case["outcome"], bool(case["fixes"])) == ("failed", is_tried)


def test_an_unknown_value_stops_the_run(run):
    finished = run(FAILS, "-odelegation_fixes=no")
    assert finished.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "Choices: on, off." in finished.output


@pytest.mark.parametrize("runxfail", [False, True])
def test_nothing_is_tried_under_xfail(run, runxfail):
    code = """
        import contextlib
        pytestmark = once

        def check(delegation):
            delegation.check(Sorts(), image())

        @pytest.mark.xfail(raises=DelegationError)
        def test_xfail(delegation):
            check(delegation)

        @pytest.mark.xfail
        def test_xfail_without_fixture():
            Sorts()(image())

        def test_wanted_under_raises(delegation):
            with pytest.raises(DelegationError):
                check(delegation)

        def test_wanted_if_suppressed(delegation):
            with contextlib.suppress(AssertionError):
                check(delegation)

        def test_wanted_if_caught(delegation):
            try:
                check(delegation)
            except (KeyError, DelegationError):
                pass

        @pytest.mark.xfail(False, reason="")
        def test_wanted_if_condition_is_false(delegation):
            check(delegation)

        @pytest.mark.xfail(raises=KeyError)
        def test_wanted_if_another_error_is_expected(delegation):
            with pytest.raises(KeyError):
                check(delegation)

        def test_wanted_if_raised_again(delegation):
            try:
                check(delegation)
            except DelegationError:
                raise
    """
    cases = run(code, "--delegation-fixes=on", *["--runxfail"] * runxfail).cases
    assert len(cases) == 8
    for case in cases:
        is_wanted = "wanted" in case["test"] or (runxfail and "xfail" in case["test"])
        assert bool(case["fixes"]) == is_wanted, case["test"]


def test_every_report_shows_the_code_whole(run, pytester):
    files = ("--delegation-html=r.html", "--delegation-markdown=r.md")
    finished = run(FAILS, "--delegation-fixes=on", "--delegation-report", "--tb=no", *files)
    assert LONG in finished.output
    assert "The float model's outputs are unchanged. 41,200 cycles, 18,944" in finished.output
    page = BeautifulSoup((pytester.path / "r.html").read_text(), "html.parser")
    assert [block.get_text() for block in page.select("pre.code")] == [FIX.code]
    assert f"```python\n{FIX.code}\n```" in (pytester.path / "r.md").read_text()


def test_a_test_that_fails_in_its_own_words_still_shows_the_fix(run):
    code = """
        @once
        def test_it(delegation):
            try:
                delegation.check(Sorts(), image())
            except Exception:
                pytest.fail("It cannot ship.", pytrace=False)
    """
    assert LONG in run(code, "--delegation-fixes=on").output


MASK = ExampleTensor(
    shape=(4,),
    dtype="bool",
    strides=(1,),
    canonical_strides=(1,),
    storage_offset=0,
    is_contiguous=True,
)


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        (CpuOp(op="aten.argmax.default"), "Return the scores"),
        (CpuOp(op="aten.index_select.default", decomposed_from="embedding"), "one-hot rows"),
        (CpuOp(op="aten.where.self"), "Take the mask as floats"),
    ],
)
def test_advice_that_changes_the_interface_says_that_it_was_not_tried(op, advice):
    result = Result(
        target="t", layout="given", status=Status.FALLBACK, cpu_ops=(op,), inputs=(MASK,)
    )
    assert advice in describe_failure(result).partition("Not tried")[2]
    assert "Not tried" not in describe_failure(replace(result, fixes=(FIX,)))
    allowed = (replace(op, allowed=True), CpuOp(op="aten.sort.default"))
    assert "Not tried" not in describe_failure(replace(result, cpu_ops=allowed))


LOSSY = {"status": "degraded", "shortfalls": (Shortfall(name="min_sqnr", limit=20, figure=9),)}
LARGE = {"status": "over_budget", "budgets": (Budget(name="max_ram", limit=1, figure=4000),)}


@pytest.mark.parametrize(
    ("failure", "tried", "figure"),
    [
        (costing(**LOSSY), costing(**LOSSY, accuracy=accuracy(11.2)), "SQNR 11.2 dB"),
        (costing(**LARGE), costing(**LARGE), "RAM 4,000"),
        (fallback(), fallback(), "1 CPU op"),
        (
            fallback(),
            entry(status="error", error=StageError(stage="lower", message="")),
            "error in stage lower",
        ),
    ],
)
def test_a_fix_that_is_no_help_has_the_figure_by_which_the_model_fails(failure, tried, figure):
    fix = replace(FIX, helps=False, figure=deciding_figure(failure, tried))
    assert f"no help: relu as a clamp ({figure})." in describe_failure(
        replace(failure, fixes=(fix,))
    )
