"""`Backend`, for the user's own partitioner."""

import json

import pytest
import torch
from torch import nn

from other_backends import CORE_ML, OPENVINO, OPENVINO_INT8
from pytest_delegation import Backend, DelegationError, DelegationSetupError, assert_fully_delegated
from small_models import KeywordSpotter
from support import ROOT, main, only_on, ops, replay
from tiny_models import Conv, Sorts, image


def xnnpack_partitioner(**options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner(**options)


def xnnpack_quantizer():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())


FLOAT = Backend("mine", partitioner=xnnpack_partitioner)
INT8 = Backend("mine", partitioner=lambda: [xnnpack_partitioner()], quantizer=xnnpack_quantizer)


class Partitioner:
    def partition(self, program): ...

    __call__ = partition


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Core ML", {}, 'only ASCII letters.*"core-ml"'),
        ("../up", {}, "only ASCII letters"),
        ("a", {"partitioner": Partitioner()}, "function without arguments.*not Partitioner"),
        ("a", {"partitioner": None}, "not NoneType"),
        ("a", {"quantizer": lambda spec: spec}, "quantizer must be a function without.*'spec'"),
        ("a", {"fold_quantize": "no"}, "True or False"),
    ],
)
def test_misuse_is_refused_at_once(name, options, message):
    with pytest.raises(DelegationSetupError, match=message):
        Backend(name, **{"partitioner": Partitioner, **options})


@pytest.mark.parametrize(
    ("partitioner", "message"),
    [
        (lambda: __import__("no_such_sdk"), "function of a raised ModuleNotFoundError"),
        (lambda: Partitioner, "must return a partitioner"),
        (list, "must return a partitioner"),
    ],
)
def test_a_function_that_gives_no_partitioner_is_a_setup_error(start_check, partitioner, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(Conv(), image(), target=Backend("a", partitioner=partitioner))


def test_its_name_is_in_the_ids_and_the_baseline(run, pytester):
    code = """
        class Mine:
            def partition(self, program): ...
        @marked(Backend("my.npu", partitioner=Mine))
        def test_a(delegation): delegation.check(Conv(), image())
    """
    baseline = "--delegation-baseline=baseline.json"
    cases = run(code, baseline, "--delegation-update-baseline").cases
    ids = ["my.npu-given", "my.npu-contiguous"]
    assert [case["nodeid"] for case in cases] == [f"test_user.py::test_a[{each}]" for each in ids]
    assert [case["baseline"]["has_entry"] for case in run(None, baseline).cases] == [True] * 2


@pytest.mark.essential
def test_it_is_quantized_only_with_a_quantizer(check):
    left, quantized = (check(Conv(), image(), target=target) for target in (FLOAT, INT8))
    assert [r.status for r in (left, quantized)] == ["delegated"] * 2
    assert [r.numerics.runner for r in (left, quantized)] == ["runtime"] * 2
    assert left.accuracy is None
    assert quantized.accuracy.sqnr_db > 30
    with pytest.raises(DelegationSetupError, match="without a quantizer leaves evaluation unused"):
        check(Conv(), image(), target=FLOAT, evaluation=[image()])


@pytest.mark.plumbing
def test_a_changed_partitioner_is_never_served_from_the_cache(check):
    options = {}
    target = Backend("mine", partitioner=lambda: xnnpack_partitioner(**options))
    model, x = nn.Sequential(Conv(), nn.Sigmoid()).eval(), image()
    assert check(model, x, target=target, numerics="off").delegates == 1
    options["per_op_mode"] = True
    assert check(model, x, target=target, numerics="off").delegates == 2


@only_on((1, 6))
def test_where_the_runtime_lacks_it_there_is_no_verdict(check, tmp_path):
    result = check(Conv(), image(), target=CORE_ML, artifacts=tmp_path)
    assert (result.status, result.error.inconclusive, result.numerics) == ("error", True, None)
    assert "CoreMLBackend, which the runtime here cannot run" in result.error.message
    assert check(Conv(), image(), target=CORE_ML, numerics="off").passed
    with pytest.raises(DelegationSetupError, match=r'(?s)was not run.*numerics="off"'):
        assert_fully_delegated(tmp_path / "model.pte", target=CORE_ML)
    result = assert_fully_delegated(tmp_path / "model.pte", target=CORE_ML, numerics="off")
    assert result.delegates == 1
    with pytest.raises(DelegationError, match="belongs to CoreMLBackend, not to the mine backend"):
        assert_fully_delegated(tmp_path / "model.pte", target=FLOAT)


@pytest.mark.plumbing
def test_the_repro_brings_the_partitioner(check, tmp_path):
    result = check(Sorts(), image(), target=INT8, numerics="off", artifacts=tmp_path)
    assert ops(result) == ["aten.sort.default"]
    assert "fallback: on the CPU: aten.sort.default" in replay(tmp_path).stderr


def test_the_command_names_the_variables_of_a_file(tmp_path, capsys):
    (tmp_path / "net.py").write_text("def build(): ...")
    target = f"{ROOT}/example_models/other_backends.py:OPENVIN"
    assert main(["check", f"{tmp_path}/net.py:build", "--target", target]) == 2
    assert "Did you mean 'OPENVINO'?" in capsys.readouterr().err


@pytest.mark.system
@pytest.mark.vgf
class TestOpenVino:
    @pytest.fixture(autouse=True)
    def no_telemetry(self, monkeypatch):
        monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
        monkeypatch.setenv("NNCF_CI", "1")

    @pytest.mark.real
    def test_from_the_command(self, tmp_path):
        (tmp_path / "net.py").write_text(
            "from tiny_models import *\ndef build(): return Conv(), image()"
        )
        target = f"--target={ROOT}/example_models/other_backends.py:OPENVINO"
        assert main(["check", f"{tmp_path}/net.py:build", target, f"--json={tmp_path}/r.json"]) == 0
        cases = json.loads((tmp_path / "r.json").read_text())["cases"]
        assert [(c["target"], c["numerics"]["matches"]) for c in cases] == [("openvino", True)] * 2

    def test_it_ignores_the_dim_order_of_its_input(self, check):
        result = check(KeywordSpotter(3).eval(), image(), target=OPENVINO, layout="channels_last")
        assert (result.status, result.layout_is_cause) == ("mismatch", True)

    def test_quantized(self, check):
        # One product to an output. Without VNNI, the CPU adds two in 16 bits, which can saturate.
        result = check(nn.Conv2d(1, 4, 1).eval(), torch.randn(1, 1, 6, 8), target=OPENVINO_INT8)
        assert (result.status, result.numerics.matches) == ("delegated", True)
        assert result.accuracy.sqnr_db > 30
