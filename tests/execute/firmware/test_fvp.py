"""The FVP driver against `fvp_stand_in.py`. Only `test_real_fvp` can meet a real simulator."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fvp_stand_in
import methods_recipe
from pytest_delegation import DelegationSetupError, load
from pytest_delegation.core.errors import ToolError
from pytest_delegation.core.options import Options
from pytest_delegation.execute.firmware import fvp
from pytest_delegation.execute.firmware.base import FirmwareRunner
from pytest_delegation.execute.program import Program
from support import is_gone, only_on, wait_until
from tiny_models import Conv, TwoInTwoOut, image

pytestmark = pytest.mark.plumbing

LOG = "[executorch:method.cpp:1 load()]"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fvp") / "my tööls"
    folder.mkdir()
    (folder / "runner.elf").touch()
    for name in fvp_stand_in.FAMILIES:
        (folder / name).write_text(f"#!{sys.executable}\n{Path(fvp_stand_in.__file__).read_text()}")
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def on_fvp(check, tools, make_session):
    def on_fvp(model, inputs, runner=None, **options):
        session = make_session(fvp=tools, fvp_runner=runner and tools / runner)
        return check(model, inputs, numerics="fvp", session=session, **options)

    return on_fvp


@pytest.fixture(scope="module")
def program(check, tools):
    check(Conv(), image(), artifacts=tools / "conv")
    program = Program("model.pte", (tools / "conv" / "model.pte").read_bytes())
    # It is parsed here, since some tests run it from several threads.
    assert program.outline
    return program


def simulator(tools, npu="ethos-u55-128", **options):
    options = Options(fvp=tools, fvp_runners={npu: tools / "runner.elf"}, **options)
    return fvp.find_fvp(npu, npu, options)


@pytest.fixture
def gives(monkeypatch, tmp_path):
    """Have the stand-in give this output, without QEMU."""

    def gives(output):
        (tmp_path / "output").write_bytes(output.numpy().tobytes())
        monkeypatch.setenv("STAND_IN_OUTPUT", str(tmp_path / "output"))

    return gives


@pytest.fixture
def runner(tools, program, gives):
    gives(torch.zeros(1, 4, 6, 8))
    return FirmwareRunner(simulator(tools), program)


@pytest.mark.system
@pytest.mark.parametrize(
    ("target", "runner", "options"),
    [
        ("ethos-u55-64", None, {"layout": "channels_last"}),
        ("ethos-u65-512", "runner.elf", {"quantized_io": True, "layout": "channels_last"}),
        ("ethos-u85-1024", None, {"quantized_io": True}),
    ],
)
def test_each_family(on_fvp, target, runner, options):
    result = on_fvp(TwoInTwoOut(), (image(), image(channels=4)), runner, target=target, **options)
    assert (result.status, result.numerics.runner, result.reused) == ("delegated", "fvp", False)
    assert (result.program_run.simulator_agrees, result.warnings) == (True, ())
    firmware = result.firmware
    assert (firmware.runner, firmware.matches, firmware.cpu_instructions) == ("fvp", True, None)
    # A runner of the user's runs with --fast, which counts no cycles.
    assert firmware.npu_cycles == (None if runner else fvp_stand_in.CYCLES)
    assert bool(firmware.method_pool_bytes) == (runner is None)


@pytest.mark.system
def test_a_finished_program_is_confirmed_on_the_example(on_fvp, check, tmp_path, monkeypatch):
    model, x = Conv(), image()
    check(model, x, artifacts=tmp_path)
    result = on_fvp(model, x, program=tmp_path / "model.pte")
    assert (result.status, result.program_run.simulator_agrees) == ("delegated", True)
    monkeypatch.setenv("STAND_IN_FAULT", "corrupt")
    result = on_fvp(model, x, program=tmp_path / "model.pte")
    assert (result.status, result.firmware.matches) == ("mismatch", False)


@pytest.mark.system
def test_the_firmwares_own_error_is_read(tools, program):
    other_size = fvp.find_fvp("ethos-u55-64", "ethos-u55-64", Options(fvp=tools))
    with pytest.raises(ToolError, match="Ethos-U invocation failed"):
        FirmwareRunner(other_size, program).run("forward", [image()])


@pytest.mark.essential
def test_a_wrong_output_is_caught_and_never_cached(check, tools, make_session, gives, program):
    model, x = Conv(), image()
    session = make_session(fvp=tools, fvp_runner=tools / "runner.elf")
    gives(output := model(x).detach())
    assert check(model, x, numerics="fvp", session=session).status == "delegated"
    output[0, 0, 0, 5] += 3
    gives(output)
    result = check(model, x, numerics="fvp", session=session)
    (comparison,) = result.numerics.comparisons
    assert (result.status, comparison.worst_index) == ("mismatch", (0, 0, 0, 5))
    assert (result.program_run.matches, result.program_run.simulator_agrees) == (True, False)
    assert "commands disagree: output 0 differs in" in result.warnings[0]


@only_on((1, 6))
def test_the_simulator_overrules_the_hosts_run_of_the_commands(on_fvp, gives):
    """The stand-in plays a simulator on which these commands are right."""

    class Least(torch.nn.Module):
        def forward(self, x):
            return x.amin(1)

    gives((x := torch.randn(4, 5)).amin(1))
    result = on_fvp(Least().eval(), x, "runner.elf")
    assert (result.program_run.matches, result.program_run.simulator_agrees) == (False, False)
    assert (result.status, result.compiler_fault, len(result.warnings)) == ("delegated", None, 1)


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


def test_time_limit_leaves_no_process(tools, program, monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_FAULT", "hang")
    monkeypatch.setenv("STAND_IN_PIDS", str(tmp_path / "pids"))
    with pytest.raises(ToolError, match="timed out after 4 s"):
        FirmwareRunner(simulator(tools, timeout=4), program).run("forward", [image()])
    for pid in (tmp_path / "pids").read_text().split():
        wait_until(lambda pid=pid: is_gone(int(pid)), 5)


@pytest.mark.system
def test_parallel_runs_do_not_collide(tools, program):
    prebuilt = fvp.find_fvp("ethos-u55-128", "ethos-u55-128", Options(fvp=tools))
    runner, inputs = FirmwareRunner(prebuilt, program), [image(), image()]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda x: runner.run("forward", [x])[0], inputs))
    assert all(map(torch.equal, together, map(load(tools / "conv" / "model.pte"), inputs)))


def test_too_many_inputs_are_refused(tools, program):
    with pytest.raises(ToolError, match="no room for 21 inputs"):
        next(simulator(tools).infer(program, [[b""] * 21]))


def test_missing_simulator_or_runner_fails_before_lowering(check, make_session, tools, monkeypatch):
    monkeypatch.setattr("pytest_delegation.build.export.for_export", pytest.fail)
    for settings, message in [
        ({"fvp": tools / "absent"}, "simulator .* was not found.*setup.sh"),
        ({"fvp": tools, "fvp_runner": tools / "absent"}, "absent does not exist"),
    ]:
        with pytest.raises(DelegationSetupError, match=message):
            check(Conv(), image(), numerics="fvp", session=make_session(**settings))
    with pytest.raises(DelegationSetupError, match=r"none for a U65.*build_executor_runner.sh"):
        fvp.find_fvp("ethos-u65-256", "ethos-u65-256", Options(fvp=tools))


@pytest.mark.real
@pytest.mark.system
def test_flag_with_ini_runner_and_simulator_on_path(run, pytester, tools, monkeypatch):
    code = """
        @marked(["ethos-u55-128", "xnnpack"], layouts="given")
        def test_a(delegation): delegation.check(Conv(), image())
    """
    run(code, "--collect-only")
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
    runner = fvp.find_fvp("ethos-u55-128", "ethos-u55-128", options)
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
