"""Faults: the status, the culprit and "fails alike" that findings amount to."""

from dataclasses import replace

import pytest

from pytest_delegation.checks.verdict import judge
from pytest_delegation.core.findings import AgainstModel, CpuOp, Findings, ProgramRun, StageError
from pytest_delegation.core.options import Options
from pytest_delegation.report.failure import headline
from records import U55

SORT = CpuOp(op="aten.sort.default", source="m.py:3", reason="no", method="decode")


def judged(**findings):
    return judge(Findings(**{"delegates": 1, **findings}), Options(), U55)


def run_with(at_fault):
    return {"program_run": ProgramRun(runner="commands", matches=False, at_fault=at_fault)}


@pytest.mark.parametrize(
    ("findings", "code", "status", "culprit", "words"),
    [
        (
            {"error": StageError(stage="lower", message="No.")},
            "stage_error",
            "error",
            None,
            "stage lower",
        ),
        ({"cpu_ops": (SORT,)}, "cpu_op", "fallback", "model", "not fully delegated"),
        ({"delegates": 0}, "no_delegate", "fallback", "model", "not fully delegated"),
        (
            {"lost_buffer_updates": ("h",)},
            "lost_buffer_update",
            "mismatch",
            "executorch",
            "wrong numbers",
        ),
        (run_with("commands"), "wrong_commands", "mismatch", "vela", "compiled wrongly"),
        (run_with("vectors"), "wrong_vectors", "mismatch", "file", "its own test vectors"),
        (
            {"against_model": AgainstModel(program="{a}.pte", matches=False)},
            *("other_model", "mismatch", "file", "does not match {a}.pte on"),
        ),
    ],
)
def test_a_fault_decides_the_status_and_the_headline(findings, code, status, culprit, words):
    result = judged(**findings)
    (fault,) = result.faults
    assert (fault.code, result.status, fault.culprit) == (code, status, culprit)
    assert words in headline(result)


def test_a_pass_has_no_fault_and_the_first_of_several_decides():
    assert (judged().faults, judged().status) == ((), "delegated")
    result = judged(cpu_ops=(SORT,), **run_with("commands"))
    assert [fault.code for fault in result.faults] == ["cpu_op", "wrong_commands"]
    assert (result.status, result.method_at_fault) == ("fallback", "decode")


def test_a_part_fails_alike_if_it_has_the_deciding_fault():
    other = replace(SORT, source="m.py:9")
    whole = judged(cpu_ops=(SORT, other))
    assert judged(cpu_ops=(SORT,)).fails_like(whole)
    assert not judged(cpu_ops=(other,)).fails_like(whole)
    assert not judged().fails_like(whole)
    one, two, three = (
        judged(error=StageError(stage="lower", message=text))
        for text in ("view_12 has 64 rows", "view has 8 rows", "view_12 is empty")
    )
    assert (two.fails_like(one), three.fails_like(one)) == (True, False)
