"""`lower=`: the user's own export function in place of the recipe."""

import shutil
import subprocess
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from torch import nn

import plain_recipe
from pytest_delegation import DelegationSetupError, EthosU
from support import describe_failure, flatc_found, only_on, ops, serialized
from tiny_models import Conv, CrashesVela, Split, image, nicked

U55 = "ethos-u55-128"
plain = partial(plain_recipe.lower, target=U55)


def for_xnnpack(model, inputs, kwargs=None):
    program = torch.export.export(model, inputs, kwargs)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])


def findings(result):
    return asdict(result) | {"reused": None, "artifacts": None, "has_own_lowering": None}


@pytest.mark.parametrize(
    ("build", "status"),
    [
        (lambda: (Conv(), image()), "delegated"),
        (lambda: (Split(), image()), "fallback"),
        (nicked, "mismatch"),
    ],
    ids=["pass", "fallback", "mismatch"],
)
@pytest.mark.essential
def test_findings_equal_the_recipes(check, build, status):
    model, x = build()
    own = check(model.eval(), x, lower=plain)
    assert own.status == status
    assert findings(own) == findings(check(model, x))


def test_its_calibration_data_and_integer_boundary_are_seen(check, tmp_path):
    model, x, data = Conv(), image(), [40 * image() for _ in range(3)]

    def lower(model, x):
        return plain(model, x, calibration=data, quantized_io=True).to_executorch()

    own = check(model, x, lower=lower, artifacts=tmp_path / "own")
    assert (own.accuracy.data, own.accuracy.samples) == ("calibration", 3)
    recipes = check(model, x, calibration=data, quantized_io=True, artifacts=tmp_path / "recipe")
    assert findings(own) == findings(recipes)
    ours, theirs = (tmp_path / name / "model.pte" for name in ("recipe", "own"))
    assert ours.read_bytes() == theirs.read_bytes()


@only_on((1, 6))
def test_a_wrong_program_of_the_users_script_fails(check):
    class Dense(Conv):
        def forward(self, x):
            return torch.cat([x, torch.relu(self.conv(x))], 1)

    result = check(Dense(), image(), lower=plain)
    assert result.status == "mismatch"
    assert "relu" in result.numerics.first_divergence.op


def test_it_gets_copies_in_the_layout_and_may_change_them(check):
    class Flattens(Conv):
        def forward(self, x):
            return self.conv(x).view(1, -1)

    model, x, strides = Flattens().train(), image(), []
    weight, values = model.conv.weight.clone(), x.clone()

    def lower(model, x):
        strides.append(x.stride())
        edge = plain(model.eval(), x.contiguous())
        edge.to_executorch()
        model.conv.weight.data.zero_(), x.zero_()
        return edge

    result = check(model, x, layout="channels_last", lower=lower)
    assert (result.status, strides) == ("delegated", [(144, 1, 24, 3)])
    assert model.training
    assert torch.equal(model.conv.weight, weight)
    assert torch.equal(x, values)

    failed = check(model.eval(), x, layout="channels_last", lower=plain, numerics="off")
    assert (failed.error.stage, failed.layout_is_cause) == ("eager", True)


def test_to_edge_with_evaluation_metric_and_budget(check):
    def lower(model, inputs):
        spec = EthosUCompileSpec(U55)
        program = torch.export.export(plain_recipe.quantize(model, *inputs, spec), inputs)
        edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
        return edge.to_backend(EthosUPartitioner(spec))

    x, data = image(), image(batch=4)
    options = {"evaluation": data, "metric": lambda model: model(data).mean(), "max_cycles": 1}
    result = check(Conv(), (x,), lower=lower, **options)
    assert (result.status, result.accuracy.samples) == ("over_budget", 4)
    assert result.accuracy.metric_quantized == pytest.approx(result.accuracy.metric_float, abs=0.1)
    assert "conv2d in conv (Conv2d)" in describe_failure(result)


def test_a_function_that_lowers_other_weights_does_not_pass(check):
    model, other, x = Conv(), Conv(), image()
    assert check(model, x, lower=lambda _, x: plain(other, x)).status == "degraded"
    in_float = check(model, x, target="xnnpack", lower=lambda _, x: for_xnnpack(other, (x,)))
    assert in_float.status == "mismatch"


def test_float_program_with_keyword_arguments(check):
    options = {"kwargs": {"x": image()}, "target": "xnnpack", "lower": for_xnnpack}
    assert check(Conv(), (), **options).numerics.matches
    assert "floats" in check(Conv(), (), quantized_io=True, **options).error.message


def test_its_error_names_its_line_and_velas_crash_is_contained(check):
    def lower(model, x):
        return {}["spec"]

    error = check(Conv(), image(), lower=lower).error
    assert (error.stage, error.source_line) == ("lower", 'return {}["spec"]')
    crash = check(CrashesVela(), image(), lower=plain, numerics="off")
    recipes = check(CrashesVela(), image(), numerics="off")
    assert crash.error.message.splitlines()[0] == recipes.error.message.splitlines()[0]


def test_a_failure_has_artifacts(check, tmp_path):
    assert ops(check(Split(), image(), lower=plain, artifacts=tmp_path)) == ["aten.cumprod.default"]
    assert "lower function could not be saved" in (tmp_path / "repro.py").read_text()
    assert {"program.pt2", "model.pte", "vela.log"} <= {file.name for file in tmp_path.iterdir()}


def twice(model, inputs):
    for_xnnpack(model, inputs)
    return for_xnnpack(model, inputs)


@pytest.mark.parametrize(
    ("lower", "options", "message"),
    [
        (for_xnnpack, {}, "another target than ethos-u55-128: .*XnnpackBackend"),
        (
            lambda model, inputs: plain(model, *inputs),
            {"target": EthosU(U55, memory_mode="Sram_Only")},
            "another target .*with --memory-mode=Shared_Sram",
        ),
        (lambda model, inputs: None, {}, "must return an EdgeProgramManager.* not NoneType"),
        (twice, {"target": "xnnpack"}, "lowered 2 programs"),
        (
            lambda model, inputs: for_xnnpack(nn.Sequential(model, nn.Flatten()), inputs),
            {"target": "xnnpack"},
            r"returns float32 \(1, 192\), and the model returns float32 \(1, 4, 6, 8\)",
        ),
        (
            lambda model, inputs: for_xnnpack(model, (image(batch=2),)),
            {"target": "xnnpack"},
            r"takes float32 \(2, 3, 6, 8\)",
        ),
        (for_xnnpack, {"target": "xnnpack", "evaluation": [image()]}, "not quantize leaves eval"),
    ],
    ids=["backend", "board", "nothing", "twice", "outputs", "inputs", "float"],
)
def test_misuse_that_shows_in_its_result(check, lower, options, message):
    with pytest.raises(DelegationSetupError, match=message):
        check(Conv(), (image(),), lower=lower, **options)


def test_a_program_from_before_the_call_is_refused(check):
    with flatc_found():
        earlier = for_xnnpack(Conv(), (image(),))
    with pytest.raises(DelegationSetupError, match="did not lower in this call"):
        check(Conv(), image(), target="xnnpack", lower=lambda model, x: earlier)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": "model.pte"}, "lower must be a function"),
        ({"lower": plain_recipe.lower}, "missing a required argument: 'target'"),
        ({"calibration": [image()]}, "calibration would go unused.*as evaluation"),
        ({"quantizer": print}, "quantizer would go unused"),
        ({"quantize": False}, "quantize=False would go unused"),
        ({"transform_passes": [print]}, "transform_passes would go unused"),
        ({"strict": False}, "strict=False would go unused"),
    ],
)
def test_misuse_is_refused_before_the_call(start_check, options, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(Conv(), image(), **{"lower": plain} | options)


class Enlarges(nn.Module):
    """A U55 leaves this upsampling on the CPU, and a rewrite mends that."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.eval()

    def forward(self, x):
        return nn.functional.interpolate(self.conv(x), scale_factor=3)


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.plumbing
@only_on((1, 6))
def test_what_it_writes_for_a_variant_never_reaches_the_users_files(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    after_each_call = []

    def spec_with_intermediates(*arguments):
        return EthosUCompileSpec(*arguments).dump_intermediate_artifacts_to(str(tmp_path / "dump"))

    def lower(model, example):
        after_each_call.append(contents(tmp_path))
        torch.save(model.state_dict(), "weights.pt")
        with Path("log.txt").open("a") as log:
            log.write(type(model).__name__)
        edge = plain_recipe.lower(model, example, "ethos-u55-128")
        with open("draft.pte", "wb") as file:  # noqa: PTH123
            (program := edge.to_executorch()).write_to_file(file)
        Path("draft.pte").replace("model.pte")
        subprocess.run(["cp", "model.pte", "copy.pte"], check=True)
        return program

    monkeypatch.setattr(plain_recipe, "EthosUCompileSpec", spec_with_intermediates)
    result = check(Enlarges(), image(), lower=lower, fixes=True, layout="channels_last")
    assert (result.status, result.fixes[0].status) == ("fallback", "delegated")
    _, *seen_by_variants = after_each_call
    assert len(seen_by_variants) > 1
    assert all(each == contents(tmp_path) for each in seen_by_variants)
    assert {"model.pte", "copy.pte", "weights.pt", "log.txt", "out.tosa"} <= {*contents(tmp_path)}
    assert len(contents(tmp_path)["model.pte"]) == result.memory.pte_bytes


@pytest.mark.plumbing
def test_one_that_must_touch_files_first_keeps_its_verdict_and_gets_no_trials(check, tmp_path):
    def lower(model, example):
        (tmp_path / "model.pte").unlink(missing_ok=True)
        program = serialized(plain_recipe.lower(model, example, "ethos-u55-128"))
        program.save(str(tmp_path / "model.pte"))
        return program

    result = check(Conv(), image(), lower=lower, fixes=True, min_sqnr=90)
    assert (result.status, result.fixes, result.quick_trials) == ("degraded", (), ())
    assert (tmp_path / "model.pte").stat().st_size == result.memory.pte_bytes


@pytest.mark.plumbing
@pytest.mark.parametrize("cleans_first", [False, True])
def test_it_does_not_write_over_the_file_that_it_is_checked_with(check, tmp_path, cleans_first):
    def lower(model, example):
        if cleans_first:
            shutil.rmtree(tmp_path)
        program = serialized(plain_recipe.lower(model, example, "ethos-u55-128"))
        program.save(str(tmp_path / "model.pte"))
        return program

    model, x, file = Conv(), image(), tmp_path / "model.pte"
    file.write_bytes(stored := serialized(plain_recipe.lower(model, x, "ethos-u55-128")).buffer)
    assert check(model, x, lower=lower, program=file).passed
    model.conv.weight.data *= -1
    assert check(model, x, lower=lower, program=file).is_of_another_model
    assert file.read_bytes() == stored
