"""A `lower` function is skipped, or only its backend's work is, and neither may change a finding.

benchmarks/agreement.py makes more such changes, from one run of pytest to the next.
"""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs
from torch.fx.passes.infra.pass_base import PassResult
from torch.nn import ReLU, Sequential, Tanh

import plain_recipe
from pytest_delegation.backends.ethos_u.vela import VelaSession
from pytest_delegation.build import producers
from pytest_delegation.build.cache.dependencies import Dependencies
from pytest_delegation.build.cache.eager_run import describe_model
from pytest_delegation.build.cache.trusted import EXPORT_FUNCTION
from pytest_delegation.core.errors import Uncacheable
from pytest_delegation.model.example import Inputs
from support import ROOT, only_on, serialized
from tiny_models import Conv, Sorts, image

TARGET = "ethos-u55-128"
ALIGNMENT = 128
plumbing = pytest.mark.plumbing


@pytest.fixture
def again(check, make_session, monkeypatch):
    """Checks on one cache. Each result says how often the function and Vela were called for it."""
    session, x = make_session(), image()
    calls = Mock(wraps=producers.call_lower)
    monkeypatch.setattr(producers, "call_lower", calls)
    monkeypatch.setattr(VelaSession, "note_delegate", counted(VelaSession.note_delegate))

    def again(lower, model=None, **options):
        calls.reset_mock()
        COMPILED.clear()
        torch.manual_seed(0)
        options.setdefault("session", session)
        result = check(model or Conv(), x, lower=lower, **options)
        return SimpleNamespace(
            result=result,
            work=(calls.call_count, len(COMPILED)),
            found=replace(result, reused=False, not_cached=None),
        )

    return again


COMPILED = []
# How often the function was called, and how many delegates were compiled.
NONE, CALLED, LOWERED = (0, 0), (1, 0), (1, 1)


def counted(function):
    return lambda *arguments: (COMPILED.append(1), function(*arguments))[1]


def plain(model, example, **options):
    edge = plain_recipe.lower(model, example, TARGET, **options)
    return edge.to_executorch(ExecutorchBackendConfig(segment_alignment=ALIGNMENT))


def unfollowed(model, example, **options):
    return plain(model, example, **options) if not os.getenv("NEVER_SET") else None


def test_a_function_is_not_called_until_what_it_reaches_changes(again, monkeypatch):
    first, second = again(plain), again(plain)
    assert (first.work, second.work, second.found) == (LOWERED, NONE, first.found)
    assert (first.result.status, first.result.not_cached) == ("delegated", None)
    monkeypatch.setitem(globals(), "ALIGNMENT", 4096)
    changed = again(plain)
    assert changed.work == CALLED
    assert changed.result.memory.pte_bytes > first.result.memory.pte_bytes


@pytest.mark.essential
def test_a_function_that_cannot_be_followed_is_called_and_does_not_lower(again, make_session):
    lower = partial(unfollowed, quantized_io=True)
    first, second, sliced = again(lower), again(lower), again(lower, layout="step_slice")
    assert (first.work, second.work, sliced.work) == (LOWERED, CALLED, CALLED)
    assert second.result.reused
    assert second.result.not_cached.startswith("unfollowed reads the environment, at tests/")
    uncached = again(lower, layout="step_slice", session=make_session(no_cache=True))
    assert (second.found, sliced.found) == (first.found, uncached.result)
    assert again(lower, layout="channels_last").work == LOWERED


@plumbing
@pytest.mark.parametrize("function", [plain, unfollowed])
def test_the_files_that_a_function_reads_count(again, tmp_path, function):
    """The target names no ini file, so no key knows of this one."""
    ini, frames = Path(shutil.copy(ROOT / "example_models/board.ini", tmp_path)), tmp_path / "x.npy"
    np.save(frames, image().numpy())

    def lower(model, example):
        board = {"config_ini": str(ini), "system_config": "Doorbell_U55"}
        return function(model, example, calibration=[torch.from_numpy(np.load(frames))], **board)

    first = again(lower)
    assert again(lower).work == (NONE if function is plain else CALLED)
    ini.write_text(ini.read_text().replace("core_clock=", "core_clock=1"))
    faster = again(lower)
    assert faster.result.estimates.clock_mhz > first.result.estimates.clock_mhz
    np.save(frames, 2 * np.load(frames))
    assert again(lower).result.accuracy != faster.result.accuracy


@plumbing
def test_a_file_counts_although_the_lowering_was_skipped(again, tmp_path):
    ini = Path(shutil.copy(ROOT / "example_models/board.ini", tmp_path))
    lower = partial(plain, config_ini=str(ini), system_config="Doorbell_U55")
    assert (again(lower).work, again(lower, layout="step_slice").work) == (LOWERED, CALLED)
    ini.write_text(ini.read_text().replace("core_clock=", "core_clock=1"))
    assert again(lower, layout="step_slice").work == LOWERED


@plumbing
def test_a_method_that_only_the_function_calls_counts(again, monkeypatch):
    class Deployable(Conv):
        def deploy(self):
            return self

    def lower(model, example):
        return plain(model.deploy(), example)

    model = Deployable().train()
    assert [again(lower, model).work for _ in range(2)] == [LOWERED, NONE]
    monkeypatch.setattr(Deployable, "deploy", lambda self: Sorts())
    assert again(lower, model).result.status == "fallback"


@plumbing
def test_a_function_that_writes_its_file_does_so_each_time(again, tmp_path):
    file = tmp_path / "model.pte"

    def lower(model, example):
        program = plain(model, example)
        program.save(str(file))
        return program

    for work in (LOWERED, CALLED):
        file.unlink(missing_ok=True)
        done = again(lower)
        assert (done.work, file.stat().st_size) == (work, done.result.memory.pte_bytes)
    assert done.result.not_cached == "lower writes model.pte"


@plumbing
def test_a_program_that_the_function_keeps_is_the_real_one(again):
    kept = []

    def lower(model, example):
        kept.append(plain(model, example, quantized_io=True))
        return kept[-1]

    assert again(lower).result.not_cached.startswith("lower changes an object outside itself")
    real = kept.pop()
    assert again(lower).work == CALLED
    assert (kept[0].buffer, type(kept[0])) == (real.buffer, type(real))


@plumbing
def test_a_function_that_begins_to_read_a_pass_gets_its_scales(again, monkeypatch):
    scales = []

    def lower(model, example):
        edge = plain_recipe.lower(model, example, TARGET)
        edge = edge.transform([to_integers := QuantizeInputs(edge, [0])])
        if os.getenv("READS"):
            scales.append(to_integers.quant_args[0][0])
        return edge

    first = again(lower)
    monkeypatch.setenv("READS", "1")
    assert again(lower).found == first.found
    assert scales == [pytest.approx(first.result.program_inputs[0].scale)] * 1
    assert again(lower).work == CALLED


@plumbing
def test_an_edit_of_the_lowered_program_is_never_taken_for_none(again, monkeypatch):
    def lower(model, example):
        edge = plain_recipe.lower(model, example, TARGET)
        if os.getenv("EDITS"):
            edge._config_methods = {"padding": torch.ones(1000)}
        return edge

    monkeypatch.setenv("EDITS", "1")
    edited = again(lower).result.memory.pte_bytes
    monkeypatch.delenv("EDITS")
    assert again(lower).result.memory.pte_bytes < edited
    monkeypatch.setenv("EDITS", "1")
    assert again(lower).result.memory.pte_bytes == edited


def in_two_steps(model, example, passes=()):
    spec = EthosUCompileSpec(TARGET)
    program = torch.export.export(plain_recipe.quantize(model, example, spec), (example,))
    edge = to_edge(program) if not os.getenv("NEVER_SET") else to_edge_transform_and_lower(program)
    return edge.transform(list(passes)).to_backend(EthosUPartitioner(spec))


def test_to_backend_is_memoized_too_and_a_pass_of_the_users_always_runs(again):
    assert [again(in_two_steps).work for _ in range(2)] == [LOWERED, CALLED]
    ran = []
    lower = partial(
        in_two_steps, passes=[lambda graph: (ran.append(1), PassResult(graph, False))[1]]
    )
    for count in (1, 2):
        assert (again(lower).work, len(ran)) == (CALLED, count)


@plumbing
def test_a_pass_of_the_users_that_changes_the_graph_is_compiled_and_judged_anew(again):
    def without_relu(module):
        for node in module.graph.nodes:
            if "relu" in node.name:
                node.replace_all_uses_with(node.args[0])
        module.graph.eliminate_dead_code()
        return PassResult(module, True)

    model = Sequential(Conv(), Tanh(), ReLU())
    assert again(in_two_steps, model).result.status == "delegated"
    changed = again(partial(in_two_steps, passes=[without_relu]), model)
    assert (changed.work, changed.result.status) == (LOWERED, "mismatch")


@plumbing
def test_a_patch_of_executorch_turns_the_cache_off(again, monkeypatch):
    assert again(plain).result.status == "delegated"
    monkeypatch.setattr(EthosUPartitioner, "partition", lambda self, program: 1 / 0, raising=False)
    patched = again(plain).result
    assert patched.status == "error"
    assert patched.not_cached.startswith("EthosUPartitioner.partition is patched, at tests/")


class Settings:
    pass


@plumbing
def test_an_object_of_the_users_in_a_checkpoint_is_not_followed(again, tmp_path):
    torch.save(Settings(), file := tmp_path / "settings.pt")

    def lower(model, example):
        torch.load(file, weights_only=False)
        return plain(model, example)

    assert again(lower).result.not_cached == "lower unpickles a test_cache_lower.Settings"
    assert again(lower).work == CALLED


@dataclass(frozen=True)
class Options:
    sizes: list = field(default_factory=list)

    def __contains__(self, name):
        return False


class Fused(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


class Fuses(Conv):
    def __init__(self):
        super().__init__()
        self.options, self.level = Options(), os.getenv("LEVEL")

    def fused(self):
        return self if "plain" in self.options else Fused(self)


@pytest.mark.parametrize(
    ("owner", "name"), [(Fused, "__init__"), (Options, "__contains__"), (Fuses, "fused")]
)
def test_code_that_only_the_function_sets_off_is_in_the_key(monkeypatch, owner, name):
    """No eager run shows it. The model's own constructor has done its work, and may do anything."""
    function = Dependencies(lambda model: (model.fused(), Options([1])), trust=EXPORT_FUNCTION)
    model = Fuses()
    before = describe_model(model, Inputs.of(x := image()), ROOT, function)
    monkeypatch.setattr(owner, name, lambda self, other=None: None)
    assert describe_model(model, Inputs.of(x), ROOT, function) != before


def test_a_method_that_only_the_function_calls_may_do_no_more_than_the_function():
    class Loads(Conv):
        def load(self):
            return np.fromfile("weights.bin")

    def key(lower):
        function = Dependencies(lower, trust=EXPORT_FUNCTION)
        return describe_model(Loads(), Inputs.of(image()), ROOT, function)

    assert key(lambda model: model.eval())
    with pytest.raises(Uncacheable, match=r"Loads\.load uses np\.fromfile"):
        key(lambda model: model.load())


def imports_its_tools(model, example):
    from executorch.exir import to_edge_transform_and_lower

    with Path("options.json").open() as file:
        return to_edge_transform_and_lower(torch.export.export(model, example), **json.load(file))


@pytest.mark.parametrize(
    ("function", "is_followed"),
    [
        (imports_its_tools, True),
        (lambda: Path("frames").glob("*.npy"), False),
        (lambda: os.listdir("frames"), False),  # noqa: PTH208
        (lambda: torch.export.load("model.pt2"), False),
        (lambda: torch.from_file("frames.bin"), False),
        (lambda: np.fromfile("frames.bin"), False),
        (lambda: np.random.rand(1), False),
    ],
)
def test_only_what_reads_files_in_plain_sight_is_followed(function, is_followed):
    try:
        key = Dependencies(function, trust=EXPORT_FUNCTION).digest
    except Uncacheable:
        key = None
    assert bool(key) == is_followed


@plumbing
def test_a_finished_program_is_reused_until_it_or_its_ini_file_changes(
    check, make_session, tmp_path
):
    ini, file = Path(shutil.copy(ROOT / "example_models/board.ini", tmp_path)), tmp_path / "m.pte"
    model, x = Conv(), image()

    def export(model):
        board = {"config_ini": str(ini), "system_config": "Doorbell_U55"}
        file.write_bytes(serialized(plain_recipe.lower(model, x, TARGET, **board)).buffer)

    def in_a_new_run():
        return check(model, x, program=file, session=make_session(tmp_path))

    export(model)
    first, second = in_a_new_run(), in_a_new_run()
    assert (first.status, first.reused, second) == ("delegated", False, replace(first, reused=True))
    moved = ini.rename(tmp_path / "moved.ini")
    assert in_a_new_run().memory != first.memory
    moved.rename(ini)
    assert in_a_new_run().memory == first.memory
    export(Conv())
    assert in_a_new_run().status == "mismatch"


def with_weights_from(file, read):
    def lower(model, example):
        model.load_state_dict(read(file))
        return plain(model, example)

    return lower


def other_weights():
    return {name: -value for name, value in Conv().state_dict().items()}


@plumbing
@only_on((1, 6))
def test_a_safetensors_file_that_torch_load_reads_counts(again, tmp_path):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(Conv().state_dict(), file := tmp_path / "x.safetensors")
    lower = with_weights_from(file, torch.load)
    assert [again(lower).work for _ in range(2)] == [LOWERED, NONE]
    save_file(other_weights(), file)
    assert again(lower).result.status == "degraded"


@plumbing
def test_a_project_folder_that_is_named_like_a_tool_counts(again, tmp_path, monkeypatch):
    import ethosu

    (file := tmp_path / "ethosu" / "weights.pt").parent.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert str(file.parent) in ethosu.__path__
    torch.manual_seed(0)
    torch.save(Conv().state_dict(), file)
    lower = with_weights_from(file, torch.load)
    assert [again(lower).work for _ in range(2)] == [LOWERED, NONE]
    torch.save(other_weights(), file)
    assert again(lower).result.status == "degraded"


class Checkpoint:
    def __init__(self, weights):
        self.stored = weights

    def weights(self):
        return self.stored


@plumbing
def test_a_class_that_torch_load_is_allowed_to_make_counts(again, tmp_path, monkeypatch):
    torch.manual_seed(0)
    torch.save(Checkpoint(Conv().state_dict()), file := tmp_path / "x.pt")
    lower = with_weights_from(file, lambda file: torch.load(file).weights())
    with torch.serialization.safe_globals([Checkpoint]):
        assert [again(lower).work for _ in range(2)] == [LOWERED, NONE]
        negated = lambda self: {name: -value for name, value in self.stored.items()}  # noqa: E731
        monkeypatch.setattr(Checkpoint, "weights", negated)
        assert again(lower).result.status == "degraded"


@plumbing
@only_on((1, 6))
def test_a_pass_that_is_registered_with_arms_pass_manager_counts(again):
    from executorch.backends.arm._passes import RewriteConvPass, arm_pass_manager
    from executorch.exir.pass_base import ExportPass

    class Refuses(ExportPass):
        def call(self, graph_module):
            raise ValueError("not this one")

    assert [again(None).result.reused for _ in range(2)] == [False, True]
    try:
        for added, status in ((ExportPass(), "delegated"), (Refuses(), "error")):
            arm_pass_manager.register_pass_insertions_before(RewriteConvPass, [added])
            result = again(None).result
            assert (result.status, result.reused) == (status, False)
            assert result.not_cached == "A pass is registered with Arm's pass manager"
    finally:
        arm_pass_manager.clear_registered_pass_insertions()
    assert again(None).result.reused


@plumbing
@only_on((1, 6))
def test_a_class_of_the_users_in_a_table_of_upstreams_counts(again, monkeypatch):
    from executorch.backends.arm.operator_support import tosa_supported_operators as support

    class Refuses(support.SupportedTOSAOperatorCheck):
        targets = ()

    assert again(None).result.passed
    table = support._tosa_spec_support._mapping
    spec, checks = next(iter(table.items()))
    monkeypatch.setitem(table, spec, [*checks, Refuses])
    result = again(None).result
    assert (result.reused, "_tosa_spec_support is patched" in result.not_cached) == (False, True)
