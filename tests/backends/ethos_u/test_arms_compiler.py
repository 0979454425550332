"""Programs that Arm's own compiler and export recipes make."""

import runpy
import sys
from pathlib import Path

import pytest

from installed import EXECUTORCH
from pytest_delegation import DelegationError, DelegationSetupError, assert_fully_delegated
from pytest_delegation.backends.ethos_u.payload import _DEFAULT_SCRATCH_LIMIT
from pytest_delegation.execute.bpte import read_bpte
from pytest_delegation.upstream.global_state import global_state_restored
from support import main, ops
from tiny_models import Conv, image

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(EXECUTORCH < (1, 6), reason="tested with the compiler that 1.6 installs"),
]

U55 = "ethos-u55-128"
MODEL = """
import torch
torch.manual_seed(0)
ModelUnderTest = torch.nn.Conv2d(3, 16, 1)
ModelInputs = (torch.randn(1, 3, {size}, {size}),)
"""


@pytest.fixture
def arms_compiler(tmp_path, monkeypatch):
    def compile_to(output, *options, size=8):
        Path("net.py").write_text(MODEL.format(size=size))
        arguments = ["-m", "net.py", "--delegate", "--quantize", "-t", U55, "-o", output, *options]
        monkeypatch.setattr(sys, "argv", ["aot_arm_compiler", *arguments])
        with global_state_restored():
            runpy.run_module(
                "executorch.backends.arm.scripts.aot_arm_compiler", run_name="__main__"
            )
        return Path(output)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return compile_to


def test_its_files_pass(arms_compiler):
    bundled = arms_compiler("net.bpte", "--bundleio")
    Path("net.pte").write_bytes(read_bpte(bundled.read_bytes())[0])
    for file in ("net.bpte", "net.pte"):
        result = assert_fully_delegated(file, target=U55)
        assert {kernel.partition("::")[0] for kernel in result.kernels} == {"cortex_m"}
        assert result.program_run.vectors == (file == "net.bpte")
        assert main(["check", file, "--target", U55]) == 0
    assert main(["check", "net.py", "--program", "net.bpte", "--target", U55]) == 0

    with pytest.raises(DelegationError) as caught:
        assert_fully_delegated(bundled, target=U55, quantized_io=True)
    assert ops(caught.value.result) == [
        "cortex_m.quantize_per_tensor.out",
        "cortex_m.dequantize_per_tensor.out",
    ]
    bundled.write_bytes(bundled.read_bytes()[:900])
    with pytest.raises(DelegationSetupError, match="truncated or damaged"):
        assert_fully_delegated(bundled, target=U55)


def test_it_refuses_the_scratch_size_that_we_warn_of(arms_compiler):
    with pytest.raises(RuntimeError, match=f"capacity of {_DEFAULT_SCRATCH_LIMIT} bytes"):
        arms_compiler("net.pte", size=384)


def with_arms_recipe(model, x):
    from executorch.backends.arm.recipes import ArmRecipeType
    from executorch.export import ExportRecipe, export

    return export(model, [(x,)], ExportRecipe.get_recipe(ArmRecipeType.ETHOS_U55_INT8))


def test_an_export_session_passes():
    session = with_arms_recipe(Conv(), image())
    assert assert_fully_delegated(session, target=U55).delegates == 1


def test_an_export_recipe_as_lower(check):
    result = check(Conv(), image(), lower=with_arms_recipe)
    assert (result.status, result.numerics.layers_compared) == ("delegated", 1)
    assert result.accuracy.sqnr_db > 30
