"""Each benchmark still runs to its last line. No figure is judged here, and no time."""

import re
import runpy
import sys

import pytest

from support import ROOT

pytestmark = [pytest.mark.real, pytest.mark.plumbing]

FOLDER = ROOT / "benchmarks"
# The commands of each test, and what the last of them prints in the end.
SMOKE_TESTS = {
    "accuracy_back.py seeded": r"delegated +\d+\.\d dB .* cycles",
    "agreement.py --only examples": r"warm: 1 cases, 1 reused(.|\n)*: 0 differences",
    "agreement.py --only edits": r"calibration data: 2 cases(.|\n)*: 0 differences",
    "checks_cost.py": r"running the .pte itself adds \d",
    "cpu_kernels.py --only nn.Softsign": r"1 works, 1 found",
    "false_alarms.py example/FlattensWithReshape": r"1 models, 0 alarms, 0 failed stages",
    "firmware.py ops --only nn.Softsign": r"2 both pass",
    "firmware.py speed --rounds 1": r"qemu \d",
    "fixes.py --target ethos-u55-128 --only nn.Softshrink": r"A rewrite passes for 1,",
    "injected_faults.py": r"[1-3] faults move .* [1-3] caught",
    "loaded.py --trials 2": r"1,000 calls in .*\n\{'(ran|a clear error)'",
    "memory.py": r"its child process: -?\d",
    "mending.py .": r"one_convolution: times less RAM \d.* steps off 0",
    "program_run.py flips --trials 2": r"weights +\{'mismatch'",
    "program_run.py ops": r"ethos-u85-256 \{'same outputs': 1\}",
    "program_run.py speed": r"later runs \d",
    "random_graphs.py . --family u55 --models 1; commands.py . --product u55; broken_rules.py .": (
        r"u55: 1 models(.|\n)*block size +\d"
    ),
    "real_models.py .": r"`one_convolution` \| U55 \| `delegated`(.|\n)* 0 reruns export",
    "shortcuts.py": r"Source moved(.|\n)*after quantizing +-?\d",
    "speed.py": r"Nothing changed \(times faster\) +\d(.|\n)*Ten times as deep",
    "sqnr_drift.py": r"of 2 pairs regress",
    "stale_files.py OneConvolution": r"passes(.|\n)*calibration data: caught from 50 %",
    "stale_weights.py example/FlattensWithReshape": r"fresh passes +stale fails by its weights",
    "tflite_kernels.py --models 1": r"U85-256: 1 exact",
}
# These need what the environment `system` has.
SYSTEM = ("firmware.py", "tflite_kernels.py")
# Each takes half a minute, whatever its work.
SLOW = ("agreement.py", "memory.py", "mending.py", "real_models.py", "shortcuts.py", "speed.py")


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    monkeypatch.setenv("SMOKE", "1")
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            return runpy.run_path(str(FOLDER / name), run_name="__main__")
        except SystemExit as exit:
            status = exit.code
        assert not status
        return {}

    return run_script


def marks_of(commands):
    tiers = {"slow": SLOW, "system": SYSTEM}
    return [getattr(pytest.mark, tier) for tier in tiers if commands.startswith(tiers[tier])]


@pytest.mark.parametrize("commands", [pytest.param(c, marks=marks_of(c)) for c in SMOKE_TESTS])
def test_benchmark(run_script, capsys, commands):
    for command in commands.split("; "):
        run_script(*command.split())
    assert re.search(SMOKE_TESTS[commands], capsys.readouterr().out)


def test_the_other_ways_of_the_speed_benchmark(run_script, monkeypatch, check):
    """As processes of their own, they would take a minute."""
    monkeypatch.setenv("WAY", "lower")
    script = run_script("marked_tests.py")
    (make_model,) = script["MODELS"]
    for way, arguments in script["ARGUMENTS"].items():
        result = check(*script["build"](make_model), **arguments)
        assert (result.status, bool(result.not_cached)) == ("delegated", "opaque" in way)


def test_no_script_is_left_out():
    texts = {file.name: file.read_text() for file in FOLDER.glob("*.py")}
    run = {word for commands in SMOKE_TESTS for word in commands.split()}
    for name in texts.keys() - run:
        used = rf'(from|import) {name.removesuffix(".py")}\b|["/]{name}"'
        assert any(re.search(used, text) for text in texts.values()), name
