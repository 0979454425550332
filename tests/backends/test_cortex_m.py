"""The Cortex-M targets, which have optimized kernels in place of a delegate."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import injected_fault
from installed import EXECUTORCH
from pytest_delegation import DelegationError, DelegationSetupError, assert_fully_delegated, load
from pytest_delegation.backends import resolve_target
from pytest_delegation.backends.cortex_m.roles import MOVES, role_of
from pytest_delegation.backends.roles import Role, Step, role_on
from pytest_delegation.checks.placement.dataflow import FlowNode, find_fallbacks, op_node
from pytest_delegation.upstream.global_state import global_state_restored
from records import CpuOp, ProgramTensor
from small_models import KeywordSpotter
from support import describe_failure, ops, replay
from tiny_models import Conv, Nicked, image

M55 = "cortex-m55"
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)
supported = pytest.mark.skipif(EXECUTORCH < (1, 6), reason="Cortex-M needs ExecuTorch 1.6")


@pytest.fixture
def on_m55(check):
    def on_m55(model, inputs, layout="channels_last", **options):
        return check(model.eval(), inputs, target=M55, layout=layout, **options)

    return on_m55


@pytest.mark.real
@pytest.mark.skipif(EXECUTORCH >= (1, 6), reason="this release has both")
@pytest.mark.parametrize("target", [M55, "vgf"])
def test_an_older_release_says_which_it_needs(start_check, target):
    with pytest.raises(DelegationSetupError, match=f"{target} needs ExecuTorch 1.6 or later"):
        start_check(Conv(), image(), target=target)


@supported
@pytest.mark.real
@pytest.mark.essential
def test_the_keyword_spotter_needs_channels_last(run, pytester):
    code = """
        from small_models import KeywordSpotter
        @marked("cortex-m55")
        def test_default(delegation):
            delegation.check(KeywordSpotter().eval(), torch.randn(1, 1, 49, 10))
        @marked("cortex-m55", layouts="contiguous")
        def test_other(delegation): test_default(delegation)
    """
    done = run(code, "--delegation-artifacts=kept", "--delegation-html=report.html")
    passed, failed = done.cases
    assert (passed["layout"], passed["status"]) == ("channels_last", "delegated")
    assert (passed["delegates"], passed["optimized_ops"], passed["warnings"]) == (0, 3, [])
    assert passed["numerics"]["layers_compared"] == passed["numerics"]["layers_total"] > 0
    assert passed["accuracy"]["sqnr_db"] > 30
    assert passed["memory"]["ram_bytes"] > 49 * 10 * 8
    assert "cortex_m.quantized_linear" in (pytester.path / "report.html").read_text()

    assert (failed["status"], failed["layout_is_cause"]) == ("fallback", True)
    for text in (
        "KeywordSpotter is not fully optimized for cortex-m55 (layout: contiguous)",
        "aten.convolution.default  in conv (Conv2d)",
        "its kernel needs a channels-last input",
        "The input's layout causes this: in channels_last the model passes.",
        "Export with x.to(memory_format=torch.channels_last).",
    ):
        assert text in done.output
    replayed = replay(pytester.path / "kept" / failed["artifacts"])
    assert "on the CPU: aten.clamp.default, aten.convolution.default" in replayed.stderr


@supported
def test_the_program_is_that_of_arms_compiler(on_m55, tmp_path, monkeypatch):
    """Its input has three dims, so only the weights can make the convolution channels-last."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(
        "import torch\n"
        "torch.manual_seed(0)\n"
        "ModelUnderTest = torch.nn.Sequential(\n"
        "    torch.nn.Unflatten(1, (1, 6)), torch.nn.Conv2d(1, 4, 3), torch.nn.MaxPool2d(2))\n"
        "ModelInputs = (torch.randn(1, 6, 8),)\n"
    )
    monkeypatch.setattr(sys, "argv", ["", "-m", "net.py", "--quantize", "-t", M55, "-o", "arm.pte"])
    with global_state_restored():
        runpy.run_module("executorch.backends.arm.scripts.aot_arm_compiler", run_name="__main__")
    net = runpy.run_path("net.py")
    ours = on_m55(net["ModelUnderTest"], net["ModelInputs"], artifacts=tmp_path / "ours")
    assert ours.status == "delegated"
    assert Path("ours/model.pte").read_bytes() == Path("arm.pte").read_bytes()
    assert assert_fully_delegated("arm.pte", target=M55).optimized_ops == ours.optimized_ops == 2
    with pytest.raises(DelegationError):
        assert_fully_delegated("arm.pte", target="ethos-u55-128")


@supported
def test_a_wrong_layer_is_named(on_m55, tmp_path):
    injected_fault.inject_into_cortex_m()
    result = on_m55(Nicked(), image(), artifacts=tmp_path)
    assert (result.status, result.numerics.first_divergence.module) == ("mismatch", "nicked")
    assert "mismatch:" in replay(tmp_path, "inject_into_cortex_m").stderr


@supported
def test_integer_inputs_and_a_dilated_convolution(on_m55):
    result = on_m55(nn.Conv2d(3, 4, 2, dilation=2), image(), quantized_io=True)
    assert (result.status, result.program_inputs[0].dtype) == ("delegated", "int8")
    assert result.numerics.layers_compared == 1


@supported
def test_a_max_pool_with_ceil_mode_is_named_and_can_be_allowed(on_m55):
    # PyTorch's int8 kernel refuses a channels-last image of over 127 pixels.
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, ceil_mode=True)).eval()
    result = on_m55(model, torch.randn(1, 3, 16, 16), allow={"aten.max_pool2d_with_indices": 1})
    assert (result.status, result.numerics.matches) == ("delegated", True)
    assert "does not take ceil_mode=True" in result.cpu_ops[0].reason


@supported
def test_a_float_model_is_told_to_be_quantized(on_m55):
    result = on_m55(Conv(), image(), quantize=False, fixes=True)
    assert "The program has no optimized kernel" in describe_failure(result)
    assert [(fix.code, fix.status) for fix in result.fixes] == [("quantize=True", "delegated")]


class Crops(Conv):
    def __init__(self, copies):
        super().__init__()
        self.copies = copies

    def forward(self, x):
        y = self.conv(x)
        return (y.clone(memory_format=torch.contiguous_format) if self.copies else y)[:, :2]


@supported
def test_a_move_must_be_one_that_the_runtime_can_make(on_m55, tmp_path):
    assert on_m55(Crops(copies=True), image()).status == "delegated"
    result = on_m55(Crops(copies=False), image(), artifacts=tmp_path)
    assert ops(result) == ["aten.slice_copy.Tensor"]
    with pytest.raises(DelegationError) as caught:
        assert_fully_delegated(tmp_path / "model.pte", target=M55)
    assert [op.reason for op in caught.value.result.cpu_ops] == [result.cpu_ops[0].reason]


@supported
@pytest.mark.real
@pytest.mark.parametrize(
    "move", [lambda x: x[:, :2], lambda x: torch.cat([x, x], 1), lambda x: x.flatten(2)]
)
def test_the_runtime_refuses_such_moves(move):
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    module = nn.Module()
    module.forward = move
    x = image().to(memory_format=torch.channels_last)
    pte = to_edge(torch.export.export(module, (x,))).to_executorch().buffer
    program = Runtime.get().load_program(pte)
    with pytest.raises(RuntimeError, match="dim order"):
        program.load_method("forward").execute([x])


@supported
@pytest.mark.real
def test_the_names_and_the_moves_are_the_backends():
    from executorch.backends.arm.quantizer.arm_quantizer_utils import SharedQspecQuantizer
    from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig

    names = {CortexMTargetConfig(cpu).target_string for cpu in CortexM}
    assert set(resolve_target(M55).names) == names
    shared = (op.__name__.split(".")[0] for op in SharedQspecQuantizer.SHARED_QSPEC_OPS_DEFAULT)
    assert set(MOVES) <= {name.removesuffix("_copy").rstrip("_") for name in shared}


def tensor(dim_order, shape=(1, 4, 6, 8), dtype="int8"):
    return ProgramTensor(shape=shape, dtype=dtype, dim_order=dim_order)


POOLED, FLAT = tensor(NHWC, (1, 4, 1, 1)), tensor((0, 1), (1, 4))


@pytest.mark.parametrize(
    ("op", "tensors", "kind", "has_remark"),
    [
        ("cortex_m.quantized_conv2d", [tensor(NHWC)] * 2, "kernel", False),
        ("cortex_m.quantized_conv2d", [tensor(NCHW, (1, 1, 6, 8)), tensor(NHWC)], "kernel", False),
        ("cortex_m.quantized_max_pool2d", [tensor(NCHW), tensor(NHWC)], "op", True),
        ("cortex_m.quantized_conv2d_nhwc", [tensor(NCHW)] * 2, "kernel", False),
        ("cortex_m.quantized_add", [tensor(NHWC), POOLED, tensor(NHWC)], "kernel", False),
        ("cortex_m.quantized_add", [tensor(NHWC), tensor(NCHW), tensor(NHWC)], "kernel", True),
        ("cortex_m.quantized_linear", [tensor(NHWC), tensor(NCHW)], "kernel", True),
        ("aten.cat", [tensor(NCHW)] * 3, "move", False),
        ("aten.cat", [tensor(NHWC)] * 3, "op", True),
        ("aten.view_copy", [POOLED, FLAT], "op", True),
        ("aten.constant_pad_nd", [tensor(NHWC)] * 2, "move", False),
        ("aten.clamp", [tensor(NCHW)] * 2, "op", True),
        ("dim_order_ops._clone_dim_order", [tensor(NHWC), tensor(NCHW)], "move", False),
        ("dim_order_ops._to_dim_order_copy", [FLAT, tensor((0, 1), dtype="int32")], "op", True),
    ],
)
def test_roles(op, tensors, kind, has_remark):
    role = role_of(Step(f"{op}.default", tensors))
    assert (role.kind, bool(role.remark)) == (kind, has_remark)


@pytest.mark.parametrize(
    ("source", "result", "kind"),
    [
        (POOLED, FLAT, "move"),
        (tensor(NHWC), tensor(NHWC, (1, 4, 48, 1)), "move"),
        (tensor(NHWC), tensor((0, 1, 2), (1, 4, 48)), "op"),
    ],
)
def test_an_alias_must_read_its_memory_in_the_same_order(source, result, kind):
    assert role_of(Step("aten.view_copy.default", [source, result], is_alias=True)).kind == kind


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ("move q kernel move dq move", []),
        ("q kernel dq move q kernel dq", ["dq", "q"]),
        ("q kernel dq move sort move q kernel dq", ["sort"]),
    ],
)
def test_a_move_hides_no_conversion(chain, expected):
    names = {"q": "cortex_m.quantize_per_tensor", "dq": "cortex_m.dequantize_per_tensor"}
    flow = [FlowNode("input")]
    for name in chain.split():
        role = Role(name if name in ("kernel", "move") else "op")
        flow.append(op_node(CpuOp(op=names.get(name, name), module=name), flow[-1:], role))
    flow.append(FlowNode("output", flow[-1:]))
    found = find_fallbacks({"forward": flow}, quantized_io=False, has_delegates=False)
    assert [op.module for op in found.cpu_ops] == expected
    assert found.optimized_ops == chain.count("kernel")


class Misread(Conv):
    def __init__(self):
        super().__init__()
        self.other, self.head = nn.Conv2d(3, 4, 1), nn.Linear(8, 2)
        self.second, self.third, self.fourth = (nn.Conv2d(3, 4, 1) for _ in range(3))

    def forward(self, x):
        scores = self.conv(x).softmax(-1)
        rows = self.head(self.second(x))
        turned = self.third(x).permute(0, 2, 3, 1)
        larger = torch.maximum(self.fourth(x), self.other(x))
        return scores, rows, turned, larger


@supported
def test_kernels_that_misread_an_image_fail_and_a_copy_mends_them(on_m55, tmp_path):
    allow = {"cortex_m.softmax": 1}
    result = on_m55(Misread(), image(), allow=allow, fixes=True, artifacts=tmp_path)
    assert (result.status, result.numerics.matches) == ("mismatch", True)
    kernels = ["softmax", "quantized_linear", "transpose", "maximum"]
    assert [fault.op.split(".")[1] for fault in result.device_faults] == kernels
    assert result.device_faults[1].source_line == "rows = self.head(self.second(x))"
    assert [(fix.summary, fix.status) for fix in result.fixes] == [
        (f"{op} on a row-major copy", "delegated")
        for op in ("softmax", "linear", "permute", "maximum")
    ]
    with pytest.raises(DelegationError) as caught:
        assert_fully_delegated(tmp_path / "model.pte", target=M55)
    problems = [[f.problem for f in each.device_faults] for each in (result, caught.value.result)]
    assert problems[0] == problems[1]


class Pooled(Conv):
    def __init__(self, then):
        super().__init__()
        self.then = then

    def forward(self, x):
        return self.then(F.adaptive_avg_pool2d(F.pad(self.conv(x), (1, 2, 0, 1)), 1))


@supported
def test_a_softmax_over_channels_is_refused_and_mended(on_m55):
    result = on_m55(Pooled(nn.Softmax(1)), image(), fixes=True)
    assert result.status == "mismatch"
    assert "The kernel refuses any dim but the last, and this is dim 1." in describe_failure(result)
    assert [(fix.summary, fix.status) for fix in result.fixes] == [
        ("softmax over the rows of a row-major copy", "delegated")
    ]


@supported
def test_dims_of_size_one_padding_and_an_added_copy_are_sound(on_m55):
    result = on_m55(Pooled(lambda y: (y.permute(0, 2, 3, 1), y.expand(1, 4, 2, 2))), image())
    assert result.status == "delegated"
    assert {"cortex_m::pad.out", "dim_order_ops::_to_dim_order_copy.out"} <= {*result.kernels}


@supported
def test_padding_of_a_transposed_input(on_m55):
    result = on_m55(nn.ZeroPad2d((1, 2, 0, 1)), image(), layout="transpose")
    assert (result.status, result.layout_is_cause) == ("mismatch", True)
    assert "reads memory as row-major" in result.device_faults[0].problem


@pytest.mark.parametrize(
    ("kernel", "tensors", "is_sound"),
    [
        ("softmax", [tensor((1, 0, 2, 3))] * 2, True),
        ("softmax", [tensor((1, 0, 2, 3), (2, 4, 6, 8)), tensor(NCHW, (2, 4, 6, 8))], False),
        ("softmax", [tensor(NHWC, (1, 1, 6, 8)), tensor(NCHW, (1, 1, 6, 8))], True),
        ("quantized_linear", [FLAT, tensor((1, 0), (3, 4)), tensor((0, 1), (1, 3))], False),
        ("quantized_batch_matmul", [tensor((0, 2, 1), (1, 4, 4))] * 3, False),
        ("minimum", [tensor(NHWC), tensor((), ()), tensor(NHWC)], True),
        ("minimum", [tensor(NHWC), POOLED, tensor(NHWC)], False),
        ("maximum", [tensor(NCHW), POOLED, tensor(NCHW)], True),
        ("quantized_mul", [tensor(NCHW), POOLED, tensor(NCHW)], False),
        ("quantized_activation", [tensor(NHWC), tensor((0,), (256,)), tensor(NHWC)], True),
        ("quantized_max_pool2d", [tensor(NHWC), tensor(NCHW)], False),
        ("quantized_conv2d_nhwc", [tensor(NHWC)] * 2, False),
        ("quantize_per_tensor", [tensor(NHWC), tensor(NCHW)], False),
    ],
)
@pytest.mark.parametrize("target", [M55, "ethos-u55-128"])
def test_the_dim_orders_that_a_kernel_takes(target, kernel, tensors, is_sound):
    role = role_on(resolve_target(target), Step(f"cortex_m.{kernel}.out", tensors))
    assert role.fault == (None if is_sound else "layout")


def cores_that_run(file):
    def problems_on(core):
        try:
            assert_fully_delegated(file, target=core)
        except DelegationError as error:
            return {(f.kind, f.op.split(".")[1]) for f in error.result.device_faults}
        return set()

    return [problems_on(f"cortex-m{core}") for core in (3, 7, 85)]


@supported
def test_a_program_runs_only_on_cores_with_its_version_of_the_kernels(check, tmp_path):
    def made_for(core, *layers):
        model, x = nn.Sequential(*layers).eval(), torch.randn(1, 4, 2, 2)
        result = check(model, x, target=core, layout="channels_last", artifacts=tmp_path)
        assert result.status == "delegated"
        return cores_that_run(tmp_path / "model.pte")

    linear, pool = ("core", "quantized_linear"), ("core", "quantized_avg_pool2d")
    classifier = (nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4, 2))
    assert made_for(M55, *classifier) == [{linear}, {linear, pool}, set()]
    with pytest.raises(DelegationError, match=r"can run on cortex-m55, cortex-m85\."):
        assert_fully_delegated(tmp_path / "model.pte", target="cortex-m4")
    assert made_for("cortex-m4", *classifier) == [set(), set(), {linear}]
    assert made_for(M55, nn.Flatten(), nn.Linear(16, 2, bias=False)) == [set()] * 3


@supported
def test_pooling_that_is_fed_row_major_memory_does_not_pass(on_m55):
    result = on_m55(nn.AvgPool2d(2), image(), layout="contiguous")
    assert (ops(result), result.layout_is_cause) == (
        ["cortex_m.quantized_avg_pool2d.default"],
        True,
    )
    assert [fault.kind for fault in result.device_faults] == ["layout"]


@supported
def test_a_users_own_lowering(on_m55):
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def lower(model, x):
        prepared = prepare_pt2e(
            torch.export.export(model, (x,)).module(check_guards=False), CortexMQuantizer()
        )
        prepared(x)
        return to_edge_transform_and_lower(
            torch.export.export(convert_pt2e(prepared), (x,)),
            transform_passes=CortexMPassManager(),
            compile_config=cortex_m_edge_compile_config(),
        ).to_executorch()

    result = on_m55(KeywordSpotter(3), image(), lower=lower)
    assert (result.status, result.numerics.layers_compared) == ("delegated", 4)


class Brighter(nn.Module):
    def forward(self, a, b):
        return torch.maximum(a, b), torch.minimum(a, b)


class Delayed(nn.Linear):
    def forward(self, x):
        return F.pad(super().forward(x), (2, -2))


def faults(result):
    return [(fault.kind, fault.problem.splitlines()[0]) for fault in result.device_faults]


@supported
def test_maximum_and_minimum_keep_only_four_dims(on_m55):
    a, b = torch.randn(2, 2, 2, 3, 4, 5)
    result = on_m55(Brighter(), (a, b), layout="given")
    assert (result.status, len(result.device_faults)) == ("mismatch", 2)
    assert all("only the last four dims" in problem for _, problem in faults(result))
    assert on_m55(Brighter(), (a[:1], b[:1]), layout="given").passed


@supported
def test_negative_padding(on_m55):
    result = on_m55(Delayed(12, 12), torch.randn(1, 4, 12), layout="given")
    ((kind, problem),) = faults(result)
    assert (result.status, kind, "negative amount" in problem) == ("mismatch", "kernel", True)


class OneRow(nn.Conv2d):
    def __init__(self, padding=1):
        super().__init__(4, 8, (1, 3), stride=(1, 2), padding=(0, padding))


class OneRowAsAdvised(OneRow):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0)))


@supported
def test_a_strided_one_row_convolution_fails_only_with_mve(check, on_m55, tmp_path):
    x = torch.randn(1, 4, 1, 32)
    result = on_m55(OneRow(), x, artifacts=tmp_path)
    ((_, problem),) = faults(result)
    assert (result.status, "refuses a width of 32" in problem) == ("mismatch", True)
    with pytest.raises(DelegationSetupError, match="refuses a width of 32"):
        load(tmp_path / "model.pte")(x)
    assert on_m55(OneRowAsAdvised(padding=0), x).passed
    assert check(OneRow().eval(), x, target="cortex-m4", layout="channels_last").passed


def nhwc(channels, height, width):
    return ProgramTensor(shape=(1, channels, height, width), dtype="int8", dim_order=NHWC)


def row_major(*shape):
    return ProgramTensor(shape=shape, dtype="int8", dim_order=tuple(range(len(shape))))


# What CMSIS-NN's own C did with each, compiled for a Cortex-M55 and run on QEMU.
@pytest.mark.parametrize(
    ("channels", "width", "kernel", "stride", "padding", "outcome"),
    [
        (4, 32, 3, 2, 1, "refuses"),
        (4, 33, 3, 2, 1, None),
        (4, 32, 3, 1, 1, None),
        (3, 32, 3, 2, 1, None),
        (4, 20, 5, 2, 0, "wrong numbers"),
        (4, 21, 5, 2, 0, None),
        (4, 20, 5, 1, 2, None),
        (8, 19, 7, 4, 2, "wrong numbers"),
        (4, 18, 1, 4, 0, None),
    ],
)
def test_the_rule_for_one_row(channels, width, kernel, stride, padding, outcome):
    given = nhwc(channels, 1, width)
    result = nhwc(8, 1, (width + 2 * padding - kernel) // stride + 1)
    arguments = [given, row_major(8, 1, kernel, channels), None, [1, stride], [0, padding], [1, 1]]
    step = Step("cortex_m.quantized_conv2d.out", [given, result], arguments=arguments)
    role = role_of(step, has_mve=True)
    assert outcome in role.remark if outcome else role.fault is None
    assert role_of(step, has_mve=False).fault is None


@supported
def test_a_transposed_convolution_that_writes_past_its_result(on_m55):
    assert on_m55(nn.ConvTranspose2d(3, 4, 4, stride=2, padding=1), image()).passed
    ((_, problem),) = faults(on_m55(nn.ConvTranspose2d(3, 4, 2, stride=2, padding=1), image()))
    assert "writes rows past the end of its result" in problem
