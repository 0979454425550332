"""The FVP driver against `fvp_stand_in.py`. Only the last test can meet a real simulator."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fvp_stand_in
import methods_recipe
from installed import EXECUTORCH
from pytest_delegation import DelegationSetupError
from pytest_delegation.backends import resolve_target
from pytest_delegation.backends.ethos_u import fvp
from pytest_delegation.core.errors import ToolError
from pytest_delegation.core.options import Options
from pytest_delegation.execute.program import Program
from support import is_gone, only_on, wait_until
from tiny_models import Conv, TwoInTwoOut, image

pytestmark = pytest.mark.plumbing

LOG = "[executorch:method.cpp:1 load()]"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fvp") / "my tööls"
    (folder / "library").mkdir(parents=True)
    (folder / "runner.elf").touch()
    for name in fvp_stand_in.FAMILIES:
        (folder / name).write_text(f"#!{sys.executable}\n{Path(fvp_stand_in.__file__).read_text()}")
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture(autouse=True)
def library(tools, monkeypatch):
    monkeypatch.setenv("STAND_IN_LIBRARY", str(tools / "library"))


@pytest.fixture
def on_fvp(check, tools, make_session, request):
    session = make_session(fvp=tools, fvp_runner=tools / "runner.elf")

    def on_fvp(model, inputs, **options):
        check(model, inputs, artifacts=tools / "library" / request.node.name, **options)
        return check(model, inputs, numerics="fvp", session=session, **options)

    return on_fvp


@pytest.fixture(scope="module")
def program(check, tools):
    folder = tools / "library" / "conv"
    check(Conv(), image(), artifacts=folder)
    program = Program("model.pte", (folder / "model.pte").read_bytes())
    # It is parsed here, since some tests run it from several threads.
    assert program.outline
    return program


@pytest.fixture
def simulator(tools):
    target = resolve_target("ethos-u55-128")
    settings = Options(fvp=tools, fvp_runners={target.name: tools / "runner.elf"})
    return fvp.Fvp.locate(target, settings)


@pytest.fixture
def runner(simulator, program):
    return fvp.FvpRunner(simulator, program)


def test_a_finished_program_is_confirmed_on_the_example(check, tools, make_session):
    model, x, folder = Conv(), image(), tools / "library" / "finished"
    check(model, x, artifacts=folder)
    session = make_session(fvp=tools, fvp_runner=tools / "runner.elf")
    result = check(model, x, numerics="fvp", session=session, program=folder / "model.pte")
    assert (result.status, result.program_run.simulator_agrees) == ("delegated", True)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("ethos-u55-64", {"layout": "channels_last"}),
        ("ethos-u65-512", {"quantized_io": True}),
        ("ethos-u85-1024", {"quantized_io": True, "layout": "channels_last"}),
    ],
)
def test_each_family(on_fvp, target, options):
    if "u65" in target and EXECUTORCH < (1, 3):
        pytest.skip("this release has no default settings for a U65")
    result = on_fvp(TwoInTwoOut(), (image(), image(channels=4)), target=target, **options)
    assert (result.status, result.numerics.runner, result.reused) == ("delegated", "fvp", False)
    assert (result.program_run.simulator_agrees, result.warnings) == (True, ())


@pytest.mark.essential
def test_corrupted_output_is_caught_and_never_cached(on_fvp, monkeypatch):
    model, x = Conv(), image()
    assert on_fvp(model, x).status == "delegated"
    monkeypatch.setenv("STAND_IN_FAULT", "corrupt")
    result = on_fvp(model, x)
    (comparison,) = result.numerics.comparisons
    assert (comparison.matches, comparison.worst_index) == (False, (0, 0, 0, 5))
    assert (result.program_run.matches, result.program_run.simulator_agrees) == (True, False)
    assert "commands disagree: output 0 differs in 1 of 192 values" in result.warnings[0]


@only_on((1, 6))
def test_the_simulator_overrules_the_hosts_run_of_the_commands(on_fvp):
    """The stand-in runs the graph, so it plays a simulator on which these commands are right."""

    class Least(torch.nn.Module):
        def forward(self, x):
            return x.amin(1)

    result = on_fvp(Least().eval(), torch.randn(4, 5))
    assert (result.program_run.matches, result.program_run.simulator_agrees) == (False, False)
    assert (result.status, result.compiler_fault, len(result.warnings)) == ("delegated", None, 1)


def test_nchw_bytes_for_a_channels_last_program_are_caught(on_fvp, monkeypatch):
    monkeypatch.setattr(fvp, "_encode", lambda value, spec: value.numpy().tobytes())
    x = image().to(memory_format=torch.channels_last)
    assert on_fvp(Conv(), x).status == "mismatch"


@pytest.mark.parametrize(
    ("printed", "cause", "remedy"),
    [
        (
            f"E {LOG} Missing operator: [0] aten::add.out\nF {LOG} assert failed: hasValue_",
            "aten::add.out",
            "--select_ops_list",
        ),
        (f"F {LOG} In function CheckOk(), assert failed: hasValue_", "check failed", "Build"),
        ("Assertion `x' failed", "check failed", "Build"),
        (f"E {LOG} Memory allocation failed: 9B requested", "pool is too small", "METHOD_ALLOC"),
        (f"F {LOG} Failed to allocate input file size:9", "too small", "1.4.1.*_FILE_ALLOC"),
        (f"E {LOG} Failed to allocate scratch buffer of 9 bytes", "scratch", "TEMP_ALLOC.*1.1"),
        ("E: NPU config mismatch. npu.macs_per_cc=7", "MAC count", "built for this target"),
        (f"E {LOG} input size (4) and tensor size (8) mismatch!", "another size", "release"),
        (
            f"E {LOG} Wrong number of inputs allocated compared to method",
            "per input",
            "semihosting",
        ),
        (f"F {LOG} Not right number of parameters!", "per input", "semihosting"),
        ("Hard fault. irq=3, pc=0x1", "hard fault", "memory mode.*none of yours"),
        ("[critical][NPU][12 ns] bad command", "NPU reported an error", "system config"),
        ("Info: Simulation is stopping. Reason: CPU time has been exceeded.", "limit", "_timeout"),
        ("error while loading libpython3.9.so.1.0", "Python library", "LD_LIBRARY_PATH"),
        ("libarmctmodel.so: cannot enable executable stack", "glibc", "GLIBC_TUNABLES"),
        (f"E {LOG} something new", "something new", "Build"),
    ],
)
def test_logged_failure_has_cause_and_remedy(runner, monkeypatch, printed, cause, remedy):
    monkeypatch.setenv("STAND_IN_PRINT", printed)
    with pytest.raises(ToolError, match=f"(?s){cause}.*{remedy}"):
        runner.run("forward", [image()])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("status", "exited with status 3"),
        ("no-run", "without printing 'Model run: 1'"),
        ("no-end", "without printing 'Program complete, exiting.'"),
        ("no-output", "wrote no output file out-0.bin"),
        ("short-output", "has 764 bytes, not 768"),
    ],
)
def test_success_needs_every_sign(runner, monkeypatch, fault, message):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    with pytest.raises(ToolError, match=message):
        runner.run("forward", [image()])


def test_time_limit_leaves_no_process(simulator, program, monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_FAULT", "hang")
    monkeypatch.setenv("STAND_IN_PIDS", str(tmp_path / "pids"))
    with pytest.raises(ToolError, match="timed out after 4 s"):
        fvp.FvpRunner(replace(simulator, timeout=4), program).run("forward", [image()])
    for pid in (tmp_path / "pids").read_text().split():
        wait_until(lambda pid=pid: is_gone(int(pid)), 5)


def test_parallel_runs_do_not_collide(runner):
    inputs = [image() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda x: runner.run("forward", [x])[0], inputs))
    assert all(map(torch.equal, together, (runner.run("forward", [x])[0] for x in inputs)))


def test_too_many_inputs_and_the_wrong_npu_are_refused(runner, simulator, program):
    with pytest.raises(ToolError, match="no room for 21 inputs"):
        runner.run("forward", [image()] * 21)
    other = replace(simulator, corstone=replace(simulator.corstone, macs=64))
    with pytest.raises(ToolError, match="stand-in: NPU or MAC count"):
        fvp.FvpRunner(other, program).run("forward", [image()])


def test_missing_simulator_or_runner_fails_before_lowering(check, make_session, tools, monkeypatch):
    monkeypatch.setattr("pytest_delegation.build.export.for_export", pytest.fail)
    for settings, message in [
        ({"fvp": tools / "absent"}, "simulator .* was not found.*setup.sh"),
        ({"fvp": tools}, "runner ELF .* is not set.*build_executor_runner.sh"),
        ({"fvp": tools, "fvp_runner": tools / "absent"}, "absent does not exist"),
    ]:
        with pytest.raises(DelegationSetupError, match=message):
            check(Conv(), image(), numerics="fvp", session=make_session(**settings))


@pytest.mark.real
def test_flag_with_ini_runner_and_simulator_on_path(run, pytester, tools, monkeypatch):
    code = """
        @marked(["ethos-u55-128", "xnnpack"], layouts="given")
        def test_a(delegation): delegation.check(Conv(), image())
    """
    run(code, "-k", "u55", "--delegation-artifacts=library")
    monkeypatch.setenv("STAND_IN_LIBRARY", str(pytester.path / "library"))
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    (pytester.mkdir("my elfs") / "u55.elf").touch()
    pytester.makeini("[pytest]\ndelegation_fvp_runner =\n  ethos-u55-128 = my elfs/u55.elf")
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    done = run(None, "..", "--delegation-numerics=fvp")
    done.result.assert_outcomes(passed=2)
    assert [case["numerics"]["runner"] for case in done.cases] == ["fvp", "runtime"]


@pytest.mark.skipif("REAL_FVP_RUNNER" not in os.environ, reason="no real FVP is configured")
def test_real_fvp(check, make_session):
    """Needs the Corstone-300 FVP on PATH, and a U55 runner ELF in REAL_FVP_RUNNER."""
    session = make_session(fvp_runner=Path(os.environ["REAL_FVP_RUNNER"]).absolute())
    result = check(Conv(), image(), layout="channels_last", numerics="fvp", session=session)
    assert (result.status, result.numerics.runner) == ("delegated", "fvp")


def test_relative_paths_are_found_from_the_working_folder(tools, monkeypatch):
    """The simulator runs in a folder of its own."""
    monkeypatch.chdir(tools)
    options = Options(fvp=Path("FVP_Corstone_SSE-300_Ethos-U55"), fvp_runner=Path("runner.elf"))
    runner = fvp.Fvp.locate(resolve_target("ethos-u55-128"), options)
    assert (runner.executable.parent, runner.elf) == (tools, tools / "runner.elf")


def test_a_program_whose_first_method_is_not_forward_gets_no_verdict(check, tools, make_session):
    class WithAux(Conv):
        def aux(self, x):
            return -self.conv(x)

    model, x = WithAux(), image()
    data = {"aux": [(x,)], "forward": [(x,)]}
    program = methods_recipe.lower(model, dict.fromkeys(data, x), "ethos-u55-128", calibration=data)
    session = make_session(fvp=tools, fvp_runner=tools / "runner.elf")
    result = check(model, x, numerics="fvp", session=session, program=program)
    assert (result.status, result.error.inconclusive) == ("error", True)
    assert "runs only the first method, which is aux" in result.error.message
