"""Each argument of `delegation.check` changes the outcome."""

import threading

import pytest
import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.pass_base import ExportPass
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import plain_recipe
import production
from pytest_delegation import DelegationSetupError
from support import ROOT, flatc_found, ops
from tiny_models import Conv, Split, image, sixteen_bits


def test_sixteen_bit_activations(check):
    model, x = nn.Linear(8, 8), torch.randn(1, 8)
    result = check(model, x, quantizer=sixteen_bits, quantized_io=True)
    assert (result.status, result.program_inputs[0].dtype) == ("delegated", "int16")
    assert result.numerics.comparisons[0].step_size < 1e-3


def only_convolutions(spec):
    quantizer = arm.EthosUQuantizer(spec)
    return quantizer.set_module_type(nn.Conv2d, arm.get_symmetric_quantization_config())


def test_per_module_settings(check):
    model = nn.Sequential(Conv(), nn.Tanh())
    assert check(model, image()).status == "delegated"
    assert ops(check(model, image(), quantizer=only_convolutions)) == ["aten.tanh.default"]


def test_converted_model_is_not_quantized_again(check):
    quantizer = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u55-128"))
    quantizer.set_global(arm.get_symmetric_quantization_config(is_qat=True))
    x = image()
    exported = torch.export.export(Conv(), (x,), strict=True)
    prepared = prepare_qat_pt2e(exported.module(check_guards=False), quantizer)
    prepared(x)
    converted = move_exported_model_to_eval(convert_pt2e(prepared))

    result = check(converted, x)
    assert result.status == "delegated"
    assert (result.numerics.limit_steps, result.numerics.sqnr_db) == (26.5, None)
    with pytest.raises(DelegationSetupError, match="already quantized"):
        check(converted, x, quantizer=print)


def test_float_model_does_not_reach_the_npu(check):
    result = check(Conv(), image(), quantize=False)
    assert (result.status, result.delegates) == ("fallback", 0)
    with pytest.raises(DelegationSetupError, match="needs a quantized model"):
        check(Conv(), image(), quantize=False, quantized_io=True)
    with pytest.raises(DelegationSetupError, match="leaves metric unused"):
        check(Conv(), image(), quantize=False, metric=id)


def test_transform_passes_run_and_are_held_to_the_numbers(check):
    class ReplaceCumprod(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            if op == edge_ops.edge.aten.cumprod.default:
                op, args = edge_ops.edge.aten.neg.default, args[:1]
            return super().call_operator(op, args, kwargs, meta)

    result = check(Split(), image(), transform_passes=[ReplaceCumprod()], allow={"aten.neg": 1})
    assert result.status == "mismatch"


def test_strict(check):
    class Locks(Conv):
        def forward(self, x):
            with threading.Lock():
                return self.conv(x)

    assert check(Locks(), image()).error.stage == "export"
    assert check(Locks(), image(), strict=False).status == "delegated"


def test_kwargs_and_nested_inputs(check):
    class Options(Conv):
        def forward(self, parts, *, sort, bias):
            y = self.conv(parts["images"][0]) + bias
            return {"y": y.sort().values if sort else y}

    inputs, bias = ({"images": [image().numpy()]},), image(channels=4)
    plain = check(Options(), inputs, kwargs={"sort": False, "bias": bias}, layout="crop_slice")
    assert plain.status == "delegated"
    assert [tensor.storage_offset for tensor in plain.inputs] == [11, 11]
    assert ops(check(Options(), inputs, kwargs={"bias": bias, "sort": True})) == [
        "aten.sort.default"
    ]


def test_quantized_io(check):
    model, x = Conv(), image()
    floats, integers = check(model, x), check(model, x, quantized_io=True)
    assert floats.kernels == (
        "quantized_decomposed::dequantize_per_tensor.out",
        "quantized_decomposed::quantize_per_tensor.out",
    )
    assert (integers.status, integers.kernels) == ("delegated", ())
    assert [t.dtype for t in integers.program_inputs + integers.program_outputs] == ["int8"] * 2


def test_quantized_io_fails_when_an_output_stays_float(check):
    model, allow = nn.Sequential(Conv(), nn.Tanh()), {"aten.tanh": 1}
    result = check(model, image(), quantizer=only_convolutions, quantized_io=True, allow=allow)
    assert (result.status, ops(result)) == ("error", ["aten.tanh.default"])
    assert "output 0 stays float" in result.error.message


def test_model_that_deepcopy_refuses(check):
    model = Conv()
    # Pruning and weight norm leave such computed tensors behind.
    model.computed = model.conv.weight * 2
    model.lock = threading.Lock()
    assert check(model, image(), strict=False).status == "delegated"


@pytest.mark.real
@pytest.mark.plumbing
def test_production_example_is_byte_for_byte_the_plain_recipe(run, pytester):
    example = ROOT / "example_models" / "test_production.py"
    pytester.makepyfile(test_copied=example.read_text())
    run(None, "--delegation-artifacts=kept").result.assert_outcomes(passed=1)
    (ours,) = pytester.path.glob("kept/*/model.pte")

    frames = torch.from_numpy(production.load_frames()).permute(0, 3, 1, 2)
    samples = [frame.clone(memory_format=torch.contiguous_format) for frame in frames.split(1)]
    edge = plain_recipe.lower(
        production.load_model(),
        samples[0],
        production.TARGET,
        calibration=samples,
        quantized_io=True,
        **production.BOARD,
    )
    with flatc_found():
        assert ours.read_bytes() == edge.to_executorch().buffer
