"""Which ops count as fallbacks, `allow`, budgets, and what the failure text says."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from pytest_delegation.backends.roles import Role
from pytest_delegation.checks.placement.dataflow import FlowNode, find_fallbacks, op_node
from pytest_delegation.checks.verdict import judge
from pytest_delegation.core.options import Options, checked_keys
from records import U55, CpuOp, Findings, Numerics, StageError, accuracy
from support import describe_failure, ops
from tiny_models import Conv, Sorts, Split, image

pytestmark = pytest.mark.plumbing

NAMES = {
    "q": "quantized_decomposed.quantize_per_tensor.default",
    "dq": "quantized_decomposed.dequantize_per_tensor.default",
    "sort": "aten.sort.default",
}
WRONG = Numerics(
    runner="tosa", matches=False, max_steps=9, limit_steps=1, sqnr_db=None, comparisons=()
)


def verdict(findings, allow=(), **budgets):
    options = Options(**checked_keys({"allow": dict(allow)}), budgets=budgets)
    return replace(judge(findings, options, U55), layout="given")


@pytest.mark.parametrize(
    ("chain", "quantized_io", "expected"),
    [
        ("q delegate dq", False, ""),
        ("q delegate dq", True, "q dq"),
        ("delegate", True, ""),
        ("q delegate dq sort q delegate dq", False, "sort"),
        ("q dq sort q delegate dq", False, "sort"),
        ("q delegate dq q delegate dq", False, "dq q"),
    ],
)
def test_which_conversions_fall_back(chain, quantized_io, expected):
    steps = [FlowNode("input")]
    for name in [*chain.split(), "output"]:
        before = steps[-1:]
        steps.append(
            op_node(CpuOp(op=NAMES[name]), before, Role())
            if name in NAMES
            else FlowNode(name, before)
        )
    found = find_fallbacks({"forward": steps}, quantized_io=quantized_io)
    assert ops(found) == [NAMES[name] for name in expected.split()]


@pytest.mark.parametrize(
    ("allow", "status"),
    [
        ({"aten.sort": 2}, "delegated"),
        ({"aten.sort.stable": 1, "aten::sort.values": 1}, "delegated"),
        ({"aten.sort": 1}, "fallback"),
        ({"aten.sor": 2}, "fallback"),
    ],
)
def test_allow_counts_ops_of_any_overload(allow, status):
    findings = Findings(delegates=1, cpu_ops=(CpuOp(op=NAMES["sort"]),) * 2)
    assert verdict(findings, allow).status == status


def test_the_first_status_that_applies_wins():
    found = {"delegates": 2}
    for status, more in [
        ("over_budget", {}),
        ("degraded", {"accuracy": accuracy(0.0)}),
        ("mismatch", {"numerics": WRONG}),
        ("fallback", {"cpu_ops": (CpuOp(op="aten.sort"),)}),
        ("error", {"error": StageError(stage="serialize", message="no")}),
    ]:
        found |= more
        assert verdict(Findings(**found), max_delegates=1).status == status


def test_a_runner_error_hides_no_fallback_and_no_allowance_hides_it():
    error = StageError(stage="numerics", message="Missing kernel")
    findings = Findings(delegates=1, cpu_ops=(CpuOp(op="aten.sort"),), error=error)
    assert verdict(findings).status == "fallback"
    assert verdict(findings, {"aten.sort": 1}).status == "error"


def test_allowing_every_op_does_not_pass_a_program_without_a_delegate():
    findings = Findings(delegates=0, cpu_ops=(CpuOp(op="aten.sort"),))
    assert verdict(findings, {"aten.sort": 1}).status == "fallback"


def test_many_cpu_ops_fit_on_one_screen():
    many = [CpuOp(op="aten.sort.default", module=f"block.{n}", reason="no") for n in range(200)]
    text = describe_failure(verdict(Findings(delegates=1, cpu_ops=tuple(many))))
    assert "aten.sort.default x200" in text
    assert len(text.splitlines()) < 15


@pytest.mark.essential
def test_diagnosis_of_a_real_fallback(check):
    result = check(nn.Sequential(Split()), image(batch=2), layout="step_slice")
    (op,) = result.cpu_ops
    assert (op.op, op.module, op.module_class) == ("aten.cumprod.default", "0", "Split")
    assert op.source.startswith("tests/tiny_models.py:")
    assert "torch.cumprod" in op.source_line
    assert op.reason
    text = describe_failure(result)
    assert "NPU -> CPU (1 op) -> NPU" in text
    assert "fails with canonical strides too" in text
    assert "fails with batch 1 too" in text


def test_batch_size_is_not_judged_for_an_unbatched_input(check):
    result = check(Sorts(), image()[0])
    assert (result.status, result.batch_one_passes) == ("fallback", None)


@pytest.mark.essential
def test_allowed_op_passes_and_is_listed(check):
    result = check(Sorts(), image(), allow={"aten.sort": 1})
    assert (result.status, result.cpu_ops[0].allowed) == ("delegated", True)


@pytest.mark.essential
def test_export_failure_names_the_users_line(check):
    class DataDependent(Conv):
        def forward(self, x):
            return self.conv(x) if x.sum() > 0 else x

    result = check(DataDependent(), image())
    assert result.error.stage == "export"
    assert "x.sum() > 0" in result.error.source_line
    assert len(describe_failure(result).splitlines()) < 24


def test_failed_pass_shows_the_root_cause(check):
    def broken_pass(graph_module):
        raise KeyError("the real reason")

    result = check(Conv(), image(), transform_passes=[broken_pass])
    assert result.error.stage == "lower"
    assert result.error.message.startswith("KeyError: 'the real reason'")
    assert len(result.error.message) < 200


def test_exit_inside_a_stage_is_an_error(check):
    def exits(spec):
        raise SystemExit(0)

    assert check(Conv(), torch.randn(1, 3, 6, 8), quantizer=exits).error.stage == "quantize"
