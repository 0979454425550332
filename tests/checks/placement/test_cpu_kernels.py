"""The ops of the serialized program are judged, and each must work on its real kernel."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.config.gemm_configs import ConvolutionConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from pytest_delegation import DelegationError, assert_fully_delegated
from support import describe_failure, flatc_found, only_on, op_family, ops
from tiny_models import Classifies, Conv, image

pytestmark = pytest.mark.real

U55 = "ethos-u55-128"


def judged(program, **options):
    try:
        return assert_fully_delegated(program, **options)
    except DelegationError as error:
        return error.result


@pytest.mark.essential
def test_an_allowed_op_that_its_kernel_refuses(check, tmp_path):
    # ExecuTorch 1.1 adds a cast.
    allow = {"aten.argmax": 1, "dim_order_ops._to_dim_order_copy": 1}
    result = check(Classifies(), image(), layout="channels_last", allow=allow, artifacts=tmp_path)
    (fault,) = result.device_faults
    assert (result.status, result.layout_is_cause) == ("mismatch", True)
    assert (fault.op, fault.kind) == ("aten.argmax.default", "layout")
    assert fault.source_line == "return self.conv(x).argmax(1)"
    assert "refuses a tensor in dim order (0, 2, 3, 1): error 0x12" in fault.problem
    assert "allow accepts an op on the CPU, but not one" in describe_failure(result)
    of_file = judged(tmp_path / "model.pte", target=U55, allow=allow)
    assert (of_file.status, of_file.device_faults[0].problem) == ("mismatch", fault.problem)


class Pools(Conv):
    def forward(self, x):
        return F.avg_pool2d(self.conv(x), 6)


@only_on((1, 6))
def test_a_copy_that_serializing_adds_is_on_the_cpu(check, tmp_path):
    allow = {"aten.avg_pool2d": 1}
    result = check(Pools(), image(), layout="channels_last", allow=allow, artifacts=tmp_path)
    copy, pool = result.cpu_ops
    assert (result.status, copy.allowed, pool.allowed) == ("fallback", False, True)
    assert "adds this copy while serializing" in copy.reason
    assert copy.source == pool.source
    of_file = judged(tmp_path / "model.pte", target=U55, allow=allow | {copy.op: 1})
    assert of_file.status == "delegated"
    assert [*map(op_family, ops(of_file))] == [*map(op_family, ops(result))]


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


def after_a_delegate(function, x, dynamic_shapes=None):
    """The serialized program, with all that `function` does on the CPU."""
    program = torch.export.export(Then(function).eval(), (x,), dynamic_shapes=dynamic_shapes)
    with flatc_found():
        partitioner = XnnpackPartitioner(configs=[ConvolutionConfig])
        return to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch()


def kinds_by_op(result):
    return {op_family(fault.op): fault.kind for fault in result.device_faults}


def test_kernels_that_scramble_or_refuse():
    def tail(y):
        return y.flip(1), y.flatten(2).sin(), y.cos()

    x = image().to(memory_format=torch.channels_last)
    faults = kinds_by_op(judged(after_a_delegate(tail, x), target="xnnpack"))
    assert faults == {"aten.flip": "layout", "aten.view_copy": "layout"}


@pytest.mark.plumbing
def test_a_kernel_that_refuses_in_any_dim_order():
    """PyTorch takes int32 indices here, and the runtime only int64."""
    program = after_a_delegate(lambda y: y.gather(1, y.argmax(1, True).int()), image())
    assert kinds_by_op(judged(program, target="xnnpack")) == {"aten.gather": "kernel"}


@pytest.mark.plumbing
def test_made_up_values_raise_no_false_alarm():
    def tail(y):
        indices = y[:, :1].argmax(1)
        return y[indices], indices // (indices + 1), y[y > 0], y.expand(2, -1, -1, -1, -1)

    result = judged(after_a_delegate(tail, image()), target="xnnpack")
    assert {"aten.index", "aten.argmax", "aten.expand_copy"} <= {*map(op_family, ops(result))}
    assert result.device_faults == ()


@pytest.mark.plumbing
def test_a_kernel_is_given_the_sizes_that_the_program_computes():
    shapes = ({0: torch.export.Dim("batch", max=4)},)
    x = image(2).to(memory_format=torch.channels_last)
    program = after_a_delegate(lambda y: y[:, :, : y.shape[0]], x, shapes)
    assert kinds_by_op(judged(program, target="xnnpack")) == {"aten.slice_copy": "layout"}


@pytest.mark.plumbing
def test_an_allowed_op_without_a_kernel_is_named():
    program = after_a_delegate(lambda y: y.sort().values, image())
    result = judged(program, target="xnnpack", allow={"aten.sort": 1}, numerics="off")
    assert (result.status, result.missing_kernels) == ("delegated", ("aten::sort.values",))


def test_a_view_that_needs_no_instruction_is_no_fallback(tmp_path):
    program = after_a_delegate(lambda y: y.flatten(1).sin(), image())
    (tmp_path / "model.pte").write_bytes(program.buffer)
    for form in (program, tmp_path / "model.pte"):
        assert [*map(op_family, ops(judged(form, target="xnnpack")))] == ["aten.sin"]
