"""What pytest and the reports make of a call of `assert_fully_delegated`."""

import pytest

from pytest_delegation.core.warning_codes import WarningCode
from records import CpuOp, Findings, Memory

FITS = Findings(delegates=1, memory=Memory(ram_bytes=500, pte_bytes=90, planned_bytes=400))
FILES = {
    "good.pte": FITS,
    "warns.pte": Findings(delegates=1).with_warnings(WarningCode.LARGE_SCRATCH.saying("Too much.")),
    "sorts.pte": Findings(delegates=1, cpu_ops=(CpuOp(op="aten.sort.values"),)),
}
U55 = 'target="ethos-u55-128"'


@pytest.fixture(autouse=True)
def asked_for(monkeypatch):
    """Ready findings by a file's name. The list holds the targets that were asked for."""
    targets = []

    def read(build):
        targets.append(build.case.target.id)
        return FILES[build.source]

    monkeypatch.setattr("pytest_delegation.run._measured", read)
    return targets


def test_an_unmarked_test_is_in_the_reports(run):
    done = run(
        f"""
        @pytest.fixture
        def late():
            yield
            assert_fully_delegated("good.pte", {U55})
        def test_good(): assert_fully_delegated("good.pte", {U55}, max_ram=500)
        def test_bad(): assert_fully_delegated("sorts.pte", {U55})
        def test_misuse(): assert_fully_delegated("good.pte")
        def test_late(late): pass
        def test_other(): pass
        """,
        *("--delegation-report", "-v"),
        "--delegation-html=r.html",
        "--delegation-markdown=r.md",
    )
    found = [(c["test"].partition("::")[2], c["status"], c["outcome"]) for c in done.cases]
    assert found == [
        ("test_good", "delegated", "passed"),
        ("test_bad", "fallback", "failed"),
        ("test_misuse", "error", "failed"),
        ("test_late", "delegated", "passed"),
    ]
    assert done.report["verdict"] == "failed"
    assert done.case("good")["memory"]["ram_bytes"] == 500
    assert "ethos-u55-128  CPU    (no layout)" in done.output
    assert "needs a target" in done.case("misuse")["diagnosis"]


def test_a_call_is_the_check_of_a_marked_test(run, asked_for):
    done = run(f"""
        board = marked(EthosU("ethos-u55-128", memory_mode="Sram_Only"), layouts="given")
        @once
        def test_plain(): assert_fully_delegated("good.pte", {U55})
        @once
        def test_export_runs_modules():
            torch.fx.symbolic_trace(Sorts())(image())
            assert_fully_delegated("good.pte")
        @board
        def test_by_name(): assert_fully_delegated("good.pte", {U55})
        @board
        def test_by_id(delegation): assert_fully_delegated("good.pte", target=delegation.target)
        @once
        @marked(allow={{"aten.sort": 1}}, min_sqnr="off")
        def test_allowed(): assert_fully_delegated("sorts.pte")
        @once
        @marked(max_cycles=5000)
        def test_beside_a_model(delegation):
            delegation.check(Conv(), image())
            assert_fully_delegated("good.pte")
    """)
    done.result.assert_outcomes(passed=6)
    assert asked_for[2:4] == ["ethos-u55-128-Sram_Only"] * 2
    assert [case["layout"] for case in done.cases[-2:]] == ["given", None]


@pytest.mark.parametrize(
    ("keys", "body", "message"),
    [
        ("max_ram=499", 'check("good.pte")', "max_ram: limit 499, needs 500"),
        ("max_cycles=9", 'check("good.pte")', "The marker's max_cycles was not checked"),
        ("min_sqnr=20", 'check("good.pte")', "The marker's min_sqnr was not checked"),
        ("", 'check("good.pte", target="xnnpack")', "Nothing was checked"),
        ("", 'pytest.raises(Exception, check, "good.pte", max_rum=1)', "hid a setup error"),
    ],
)
def test_a_marked_test_does_not_pass_on_less_than_it_asks_for(run, keys, body, message):
    done = run(f"""
        check = assert_fully_delegated
        @once
        @marked({keys})
        def test_a(): {body}
    """)
    done.result.assert_outcomes(failed=1)
    assert message in done.output


def test_a_call_in_a_fixture_does_not_replace_the_models_check(run):
    done = run(f"""
        @pytest.fixture
        def shipped(): assert_fully_delegated("good.pte", {U55})
        @once
        def test_a(shipped): Sorts()(image())
    """)
    assert [case["status"] for case in done.cases] == ["delegated", "fallback"]


def test_the_one_model_that_the_body_calls_is_still_checked(run):
    done = run("""
        @once
        def test_a():
            assert_fully_delegated("good.pte")
            Sorts()(image())
    """)
    assert [case["status"] for case in done.cases] == ["delegated", "fallback"]


def test_strict_applies(run):
    code = f'def test_a(): assert_fully_delegated("warns.pte", {U55})'
    run(code).result.assert_outcomes(passed=1)
    done = run(code, "--delegation-strict")
    done.result.assert_outcomes(failed=1)
    assert "warns.pte has warnings on ethos-u55-128" in done.output
    accepting = code.replace('.pte", ', '.pte", ignore_warnings="large-scratch", ')
    run(accepting, "--delegation-strict").result.assert_outcomes(passed=1)
    ini = "-odelegation_ignore_warnings=large-scratch"
    run(code, "--delegation-strict", ini).result.assert_outcomes(passed=1)
