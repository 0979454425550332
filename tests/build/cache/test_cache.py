"""Reuse must never change a finding."""

import os
import shutil
from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import injected_fault
import pytest_delegation
from pytest_delegation import EthosU
from pytest_delegation.backends import resolve_target
from pytest_delegation.build import producers
from pytest_delegation.build.cache import fingerprint
from pytest_delegation.build.cache.fingerprint import ambient_settings
from pytest_delegation.build.cache.store import Store
from pytest_delegation.core.errors import Uncacheable
from records import CpuOp, Findings
from small_models import KeywordSpotter
from support import ROOT
from tiny_models import Conv, Sorts, image, miscompiled

pytestmark = pytest.mark.plumbing

SORT = CpuOp(op="aten.sort", source="m.py:1", source_line="a")
ENTRY = Findings(delegates=1, cpu_ops=(SORT,))
SITES = [("m.py:1", "a"), ("m.py:1", "a")]


class Scales(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.factor = factor

    def forward(self, x):
        return self.linear(x) * self.factor


class Packs(nn.Module):
    def forward(self, x):
        return x.contiguous()


def passes_anew(result):
    """A check that fails early is not reused either, and would show nothing about the key."""
    return (result.status, result.reused) == ("delegated", False)


@pytest.fixture(scope="module")
def known(check, make_session, tmp_path_factory):
    """Checks a variant of one case that is in the cache, as a later run would."""
    folder = tmp_path_factory.mktemp("known")
    shutil.copy(ROOT / "example_models/board.ini", folder)

    def known(change=lambda case: None, **options):
        torch.manual_seed(0)
        board = EthosU(
            "ethos-u55-128", config_ini=folder / "board.ini", system_config="Doorbell_U55"
        )
        case = {"model": Scales(), "inputs": torch.randn(2, 4), "target": board}
        case |= {"calibration": torch.randn(4, 4), **options}
        change(case)
        session = make_session(folder)
        try:
            return check(**case, session=session)
        finally:
            session.close()

    assert passes_anew(known())
    return known


@pytest.mark.essential
def test_unchanged_case_is_reused_and_limits_apply_at_once(known):
    assert known().reused
    assert known(layout="crop_slice").reused
    over = known(max_cycles=1)
    assert (over.reused, over.status) == (True, "over_budget")
    lossy = known(min_sqnr=99)
    assert (lossy.reused, lossy.status) == (True, "degraded")
    wide = known(tolerance=7)
    assert (wide.reused, wide.numerics.limit_steps) == (True, 7)


def test_the_path_of_the_ini_file_is_in_the_key(known, tmp_path):
    """The `.pte` holds it."""
    longer = tmp_path / ("long" * 60) / "board.ini"
    longer.parent.mkdir()
    shutil.copy(ROOT / "example_models/board.ini", longer)
    result = known(target=EthosU("ethos-u55-128", config_ini=longer, system_config="Doorbell_U55"))
    assert passes_anew(result)
    assert result.memory.pte_bytes > known().memory.pte_bytes + 200


def test_a_first_limit_on_accuracy_lowers_nothing(check, make_session):
    unchecked = partial(check, Conv(), image(), numerics="off", session=make_session())
    assert unchecked().accuracy is None
    limited = unchecked(min_sqnr=99)
    assert (limited.reused, limited.status) == (True, "degraded")
    assert unchecked().accuracy is None


def test_a_wider_tolerance_finds_the_next_fault_without_lowering(check, make_session):
    injected_fault.inject()
    layers = {"nicked": nn.Conv2d(3, 8, 3, padding=1), "miscompiled": nn.Conv2d(8, 8, 1)}
    model, x, session = nn.Sequential(OrderedDict(layers)).eval(), image(), make_session()

    def under(tolerance):
        result = check(model, x, tolerance=tolerance, session=session)
        assert result.reused == (tolerance is not None)
        return result.numerics.first_divergence, result.status

    first, _ = under(None)
    nearly, _ = under(first.max_steps - 1)
    second, _ = under(first.max_steps)
    assert [fault.module for fault in (first, nearly, second)] == [
        "nicked",
        "nicked",
        "miscompiled",
    ]
    assert nearly.limit_steps == first.max_steps - 1
    assert 0 < nearly.elements_off < first.elements_off
    assert under(255) == (None, "delegated")


def test_a_metric_is_called_although_the_lowering_is_reused(known):
    for score in (0.5, 0.75):
        result = known(metric=lambda model, score=score: score)
        assert (result.reused, result.accuracy.metric_quantized) == (True, score)


def other_ini(case):
    ini = case["target"].config_ini
    edited = ini.with_name("edited.ini")
    edited.write_text(ini.read_text().replace("400e6", "300e6"))
    case["target"] = replace(case["target"], config_ini=edited)


CHANGES = {
    "a constant of forward": lambda case: setattr(case["model"], "factor", 3.0),
    "one weight": lambda case: case["model"].linear.weight.data[0, 0].add_(1e-6),
    "one input value": lambda case: case["inputs"][0, 0].add_(1e-3),
    "a late calibration value": lambda case: case["calibration"][3, 0].add_(9),
    "evaluation data": lambda case: case.update(evaluation=case["calibration"][:2]),
    "quantized_io": lambda case: case.update(quantized_io=True),
    "quantize": lambda case: case.update(quantize=False),
    "strict": lambda case: case.update(strict=False),
    "numerics": lambda case: case.update(numerics="off"),
    "the NPU": lambda case: case.update(target=replace(case["target"], name="ethos-u55-64")),
    "flags": lambda case: case.update(target=replace(case["target"], extra_flags=["--timing"])),
    "the Vela ini's content": other_ini,
}


@pytest.mark.parametrize("part", CHANGES)
def test_miss_after_a_change(known, part):
    result = known(CHANGES[part])
    assert (result.status, result.reused) == (
        "fallback" if part == "quantize" else "delegated",
        False,
    )


@contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


AMBIENT = {
    "autocast": lambda: torch.autocast("cpu"),
    "determinism": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "attention kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "mkldnn": lambda: switched(partial(setattr, torch.backends.mkldnn, "enabled"), False, True),
    "precision": lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
    "denormals": lambda: switched(torch.set_flush_denormal, True, False),
    "threads": lambda: switched(torch.set_num_threads, 7, torch.get_num_threads()),
    "dynamo": lambda: torch._dynamo.config.patch(specialize_int=True),
    "a variable": lambda: patch.dict(os.environ, FLATC_EXECUTABLE="other"),
}


@pytest.mark.real
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setting", AMBIENT)
def test_ambient_settings_are_in_the_key(setting):
    usual = ambient_settings()
    with AMBIENT[setting]():
        assert ambient_settings() != usual


def test_miss_under_another_default_dtype(check):
    model, x = Conv(), image()
    assert check(model, x).status == "delegated"
    with switched(torch.set_default_dtype, torch.float64, torch.float32):
        result = check(model, x)
    assert not result.reused
    assert result.status != "delegated"


def test_no_reuse_under_a_mode_that_intercepts_ops(known):
    with torch.device("cpu"):
        results = [known(), known()]
    # On ExecuTorch 1.1, this mode alone makes the model fall back.
    assert [(r.delegates is not None, r.reused) for r in results] == [(True, False)] * 2


def test_random_state_and_numpys_errors_are_pinned(make_session, check):
    def metric(model):
        return torch.rand(()).item()

    model, x, session = Conv(), image(), make_session()
    with np.errstate(all="raise"):
        cold = check(model, x, metric=metric, session=session)
    torch.manual_seed(1)
    warm = check(model, x, metric=metric, session=session)
    assert warm == replace(cold, reused=True)


@pytest.mark.parametrize(
    ("first", "quantized_in"),
    [
        (nn.Identity, ["contiguous"]),
        # Its copy of a slice is an op of the graph.
        (Packs, ["contiguous", "crop_slice"]),
    ],
)
def test_a_slice_is_quantized_only_if_something_sees_its_gaps(
    check, make_session, monkeypatch, first, quantized_in
):
    model, x, session = nn.Sequential(first(), Conv()).eval(), image(), make_session()
    monkeypatch.setattr(producers, "quantize", spy := Mock(wraps=producers.quantize))
    for layout in ("contiguous", "crop_slice"):
        check(model, x, layout=layout, session=session)
        assert spy.called == (layout in quantized_in)
        spy.reset_mock()


def test_miss_after_a_change_of_strides(known):
    result = known(layout="transpose")
    # Whether the numbers match in this layout depends on the release.
    assert result.numerics.comparisons
    assert not result.reused


@pytest.mark.parametrize("setting", ["system_config", "memory_mode"])
def test_board_settings_are_in_the_key(setting):
    boards = [EthosU("ethos-u55-128"), EthosU("ethos-u55-128", **{setting: "other"})]
    assert len({resolve_target(board).fingerprint() for board in boards}) == 2


@pytest.mark.parametrize("tool", ["executorch", "torch", "torchao", "ethos-u-vela", "tosa-tools"])
def test_miss_after_an_upgrade(known, monkeypatch, tool):
    real = fingerprint._released_version
    monkeypatch.setattr(
        fingerprint,
        "_released_version",
        lambda name, module: real(name, module) + name * (name == tool),
    )
    assert passes_anew(known())


def test_miss_after_a_change_to_the_plugin(known, monkeypatch):
    monkeypatch.setattr(fingerprint, "_own_source", lambda: "edited")
    assert passes_anew(known())


def test_the_plugins_digest_covers_every_layer(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda file: read.append(file))
    fingerprint._own_source.__wrapped__()
    assert set(read) == set(Path(pytest_delegation.__file__).parent.rglob("*.py"))


def test_editable_executorch_is_not_reused_across_runs(known, monkeypatch):
    read_text = metadata.PathDistribution.read_text

    def as_editable(distribution, name):
        is_origin = name == "direct_url.json" and distribution.name == "executorch"
        return '{"dir_info": {"editable": true}}' if is_origin else read_text(distribution, name)

    monkeypatch.setattr(metadata.PathDistribution, "read_text", as_editable)
    monkeypatch.setattr(fingerprint, "_released_version", fingerprint._released_version.__wrapped__)
    assert passes_anew(known())
    assert passes_anew(result := known())
    assert result.not_cached.startswith("executorch is editable")


def test_users_passes_are_never_reused(known):
    passes = [lambda module: torch.fx.passes.infra.pass_base.PassResult(module, False)]
    assert passes_anew(known(transform_passes=passes))
    assert passes_anew(result := known(transform_passes=passes))
    assert result.not_cached == "No key covers the code of transform_passes"


def test_a_quantizer_is_reused_by_what_it_did(known, tmp_path):
    """What it reads from a file shows in no key before quantizing."""
    wishes = tmp_path / "wishes.txt"

    def quantizer(spec):
        if "timing" in wishes.read_text():
            spec.compiler_flags.append("--timing")
        config = get_symmetric_quantization_config(is_per_channel=False)
        return EthosUQuantizer(spec).set_global(config)

    for wish in ("", "timing"):
        wishes.write_text(wish)
        assert passes_anew(known(quantizer=quantizer))
        assert known(quantizer=quantizer).reused


@pytest.mark.real
def test_users_operator_cannot_be_fingerprinted():
    @torch.library.custom_op("user::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)

    class Custom(nn.Module):
        def forward(self, x):
            return twice(x)

    with pytest.raises(Uncacheable, match=r"custom op user\.twice"):
        fingerprint.code_and_weights(torch.export.export(Custom(), (image(),)))


@pytest.mark.real
def test_moved_line_is_reused_and_changed_line_is_not(run):
    code = """
        class Net(Conv):
            def forward(self, x):
                return self.conv(x).sort().values
        @once
        def test_a(delegation): delegation.check(Net(), image())
    """
    (before,) = run(code).cases[0]["cpu_ops"]
    (moved,) = run("\n\n" + code.replace(".values", ".values  # moved")).cases
    file, line = before["source"].split(":")
    assert (moved["reused"], moved["cpu_ops"][0]["source"]) == (True, f"{file}:{int(line) + 2}")
    assert moved["cpu_ops"][0]["source_line"].endswith("# moved")
    assert f"{file}:{int(line) + 2}" in [x["source"] for x in moved["accuracy"]["worst_layers"]]
    (mended,) = run(code.replace(".sort().values", ".relu()")).cases
    assert (mended["reused"], mended["status"]) == (False, "delegated")


@pytest.mark.parametrize(
    "build",
    [
        lambda: (KeywordSpotter().eval(), torch.rand(1, 1, 49, 10)),
        lambda: (Sorts(), image()),
        miscompiled,
    ],
    ids=["pooled", "fallback", "mismatch"],
)
def test_cold_warm_and_uncached_findings_agree(check, make_session, tmp_path, build):
    """benchmarks/agreement.py does this for all models and layouts."""
    model, x = build()
    cold, warm, uncached = (
        [check(model, x, layout=name, session=session) for name in ("contiguous", "step_slice")]
        for session in (
            make_session(tmp_path),
            make_session(tmp_path),
            make_session(no_cache=True),
        )
    )
    assert [r.reused for r in [cold[0], *warm, *uncached]] == [False, True, True, False, False]
    for results in (cold, warm):
        assert [replace(result, reused=False) for result in results] == uncached


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b'"delegates": 1', b'"delegates": 2')],
)
def test_damaged_entry_is_a_miss(tmp_path, damage):
    cache = Store(tmp_path)
    cache.put("key", SITES, ENTRY)
    assert cache.get("key", SITES, Findings) == ENTRY
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get("key", SITES, Findings) is None


def test_line_that_was_split_in_two_is_a_miss(tmp_path):
    Store(tmp_path).put("key", SITES, ENTRY)
    assert Store(tmp_path).get("key", [("m.py:1", "a"), ("m.py:2", "b")], Findings) is None


def test_least_recently_used_entries_go_first(tmp_path):
    for age, key in enumerate("abc"):
        Store(tmp_path).put(key, SITES, ENTRY)
        os.utime(tmp_path / f"{key}.json", (age, age))
    cache = Store(tmp_path, size_limit=2 * (tmp_path / "a.json").stat().st_size)
    cache.get("a", SITES, Findings)
    cache.trim()
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["a", "c"]


def test_trimming_neither_counts_nor_removes_the_users_files(tmp_path):
    Store(tmp_path).put("key", SITES, ENTRY)
    entry = (tmp_path / "key.json").read_bytes()
    large = b"{}" * len(entry)
    names = ("weights.pt", "train.py", f"{'a' * 64}.json", f"{'a' * 32}.tmp", "uv.lock")
    for name in names:
        (tmp_path / name).write_bytes(large)
    (tmp_path / "folder.json").mkdir()
    os.mkfifo(tmp_path / "pipe.json")
    Store(tmp_path, size_limit=len(entry)).trim()
    assert (tmp_path / "key.json").exists()

    (tmp_path / "my copy.json").write_bytes(entry)
    (tmp_path / f"delegation-draft-{'a' * 32}.tmp").write_bytes(entry[:9])
    Store(tmp_path, size_limit=0).trim()
    left = {file.name for file in tmp_path.iterdir()}
    assert left == {*names, "folder.json", "pipe.json", "my copy.json"}


@pytest.mark.real
def test_workers_share_one_lowering(run, pytester):
    """Whichever worker comes first stops before quantizing, until the other waits for its lock."""
    pytester.makeconftest("""
        from pathlib import Path
        import filelock
        from pytest_delegation.build import producers
        from pytest_delegation.build.cache import store
        from support import wait_until

        class TellsWhenItWaits(filelock.FileLock):
            def acquire(self):
                try:
                    return super().acquire(blocking=False)
                except filelock.Timeout:
                    Path("waiting").touch()
                    return super().acquire()

        def quantize_late(*arguments, quantize=producers.quantize):
            wait_until(Path("waiting").exists)
            return quantize(*arguments)

        store.FileLock = TellsWhenItWaits
        producers.quantize = quantize_late
    """)
    code = """
        @once
        @pytest.mark.parametrize("twice", [1, 2])
        def test_a(delegation, twice): delegation.check(Conv(), image())
    """
    done = run(code, "-n", "2", separately=True)
    done.result.assert_outcomes(passed=2)
    assert sorted(case["reused"] for case in done.cases) == [False, True]


def test_one_line_says_why_cases_are_not_cached(run):
    reason = "Detector.forward reads the environment, at a/very/long/way/down/to/the/models.py:31"
    code = f"""
        class Unfollowed(Conv): pass
        @marked("ethos-u55-128", layouts=["given", "permute"])
        @pytest.mark.parametrize("reason", [{reason!r}, {reason!r}, "Another"], ids="abc")
        def test_a(delegation, reason, monkeypatch):
            monkeypatch.setenv("NOT_CACHED", reason)
            delegation.check(Unfollowed(), image())
        @once
        def test_b(delegation): delegation.check(Conv(), image())
    """
    for options in ([], ["--delegation-report"]):
        done = run(code, *options)
        assert [line for line in done.output.splitlines() if "Not cached" in line] == [
            f"Not cached, 4 cases: {reason} "
            "(and 2 for other reasons: see not_cached in the JSON report)"
        ]
    assert [case["not_cached"] for case in done.cases[-3:]] == ["Another", "Another", None]
    assert "Not cached" not in run(code, "-k", "test_b").output
