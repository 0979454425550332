"""Arm's real firmware, on the real QEMU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from pytest_delegation import (
    DelegationError,
    DelegationSetupError,
    EthosU,
    assert_fully_delegated,
    load,
)
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.child import Child
from pytest_delegation.execute.firmware import prebuilt
from pytest_delegation.execute.firmware.qemu import Function, Qemu
from pytest_delegation.execute.program import Program
from support import describe_failure, is_gone, main, wait_until
from tiny_models import Classifies, Conv, Streams, TwoInTwoOut, image

pytestmark = pytest.mark.system
U55 = "ethos-u55-128"


class Larger(nn.Module):
    def forward(self, x, y):
        product = x * y
        return torch.maximum(product, y)


class Then(Conv):
    def __init__(self, last):
        super().__init__()
        self.last = last
        self.eval()

    def forward(self, x):
        return self.last(self.conv(x))


@pytest.fixture(scope="module")
def file(check, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my prögram, 1")
    check(Conv(), image(), artifacts=folder)
    return folder / "model.pte"


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("ethos-u55-32", {"layout": "channels_last"}),
        (EthosU("ethos-u65-512", memory_mode="Dedicated_Sram_384KB"), {}),
        ("ethos-u85-2048", {"quantized_io": True}),
    ],
)
def test_each_family_adds_to_the_hosts_checks(check, target, options):
    example, *data = ((image(), image(channels=4)) for _ in range(4))
    result = check(
        TwoInTwoOut(), example, calibration=data, target=target, numerics="qemu", **options
    )
    assert (result.status, result.warnings) == ("delegated", ())
    assert (result.numerics.runner, result.program_run.matches) == ("tosa", True)
    firmware = result.firmware
    assert (firmware.runner, firmware.matches, firmware.samples) == ("qemu", True, 3)
    assert (firmware.npu_cycles, firmware.first_wrong) == (None, None)
    assert firmware.method_pool_bytes > result.memory.planned_bytes
    assert firmware.temp_pool_bytes == result.memory.temp_bytes


def test_instructions_are_exact_cached_and_show_what_floats_cost(check, make_session):
    model, x = Conv(), image()
    floats, again = (check(model, x, numerics="qemu") for _ in range(2))
    fresh = check(model, x, numerics="qemu", session=make_session())
    assert (again.reused, fresh.reused) == (True, False)
    assert floats.firmware == again.firmware == fresh.firmware
    integers = check(model, x, numerics="qemu", quantized_io=True)
    assert 1000 < integers.firmware.cpu_instructions < floats.firmware.cpu_instructions / 2
    assert check(model, x).firmware is None


def test_state_lasts_from_call_to_call(check):
    chunks = [torch.randn(1, 4, 6) for _ in range(4)]
    allow = {"quantized_decomposed.quantize_per_tensor": 2}
    allow["quantized_decomposed.dequantize_per_tensor"] = 2
    result = check(Streams().eval(), chunks[0], calibration=chunks, allow=allow, numerics="qemu")
    assert (result.firmware.matches, result.firmware.samples) == (True, 3)


def test_an_output_without_dims(check):
    assert check(Then(torch.mean), image(), numerics="qemu").firmware.matches


def test_a_cortex_m55_and_its_wrong_kernel(check):
    def result_for(shape):
        inputs = torch.randn(shape), torch.randn(shape)
        return check(Larger().eval(), inputs, target="cortex-m55", numerics="qemu")

    assert result_for((2, 3, 4, 5)).status == "delegated"
    result = result_for((2, 2, 3, 4, 5))
    assert (result.status, result.firmware.matches) == ("mismatch", False)
    wrong = result.firmware.first_wrong
    assert (wrong.op, wrong.source_line) == (
        "cortex_m.maximum.default",
        "return torch.maximum(product, y)",
    )
    # The default check knows it too.
    assert [fault.op for fault in result.device_faults] == [wrong.op]


def test_a_difference_that_only_the_firmware_shows(check, make_session, monkeypatch):
    monkeypatch.setattr(
        "pytest_delegation.backends.cortex_m.roles.why_unsupported", lambda *_: None
    )
    inputs = torch.randn(2, 2, 3, 4, 5), torch.randn(2, 2, 3, 4, 5)
    options = {"target": "cortex-m55", "session": make_session(no_cache=True)}
    assert check(Larger().eval(), inputs, **options).passed
    result = check(Larger().eval(), inputs, numerics="qemu", **options)
    assert [fault.code for fault in result.faults] == ["wrong_in_firmware"]
    text = describe_failure(result)
    assert "firmware's fault: Larger goes wrong in Arm's firmware for cortex-m55" in text
    assert "first goes wrong at cortex_m.maximum.default in Larger, tests/" in text


def test_an_error_of_the_runtime_names_its_op(check, tmp_path):
    options = {"allow": {"aten.argmax": 1}, "layout": "channels_last", "artifacts": tmp_path}
    result = check(Classifies(), image(), numerics="qemu", **options)
    assert (result.status, result.firmware.first_wrong.op) == ("mismatch", "aten.argmax.default")
    assert "different dim orders" in result.firmware.problem
    assert "KernelCall failed" in (tmp_path / "qemu.log").read_text()
    with pytest.raises(DelegationSetupError, match="would not work on the device"):
        load(tmp_path / "model.pte")(image())
    with pytest.raises(DelegationError) as failure:
        assert_fully_delegated(tmp_path / "model.pte", target=U55, numerics="qemu")
    assert failure.value.result.firmware.first_wrong.op == "aten.argmax.out"


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Conv(), {"target": "cortex-m55", "layout": "channels_last"}, "too old for the arguments"),
        (Then(nn.InstanceNorm2d(4)), {}, "too old for aten._native_batch_norm_legit.no_stats_out"),
        (Then(lambda x: x.cumprod(1)), {}, "it lacks a kernel"),
        (Conv(), {"target": EthosU(U55, extra_flags=["--cop-format=COP2"])}, "Ethos-U delegate"),
    ],
)
def test_no_verdict_where_the_firmware_is_too_old(check, model, options, reason):
    on_host = check(model, x := image(), **options)
    allow = {op.op: 9 for op in on_host.cpu_ops}
    result = check(model, x, numerics="qemu", allow=allow, **options)
    assert (result.status, result.error.inconclusive, result.firmware) == ("error", True, None)
    assert reason in result.error.message


@pytest.mark.real
def test_pytest_with_lower_its_reports_and_its_bundle(run, pytester):
    code = """
        import plain_recipe
        @marked(["ethos-u55-128", "xnnpack"], layouts="given")
        def test_a(delegation):
            is_npu = delegation.target != "xnnpack"
            lower = lambda model, x: plain_recipe.lower(model, x, "ethos-u55-128")
            delegation.check(Conv(), image(), lower=lower if is_npu else None)
    """
    done = run(code, "--delegation-numerics=qemu", "--delegation-report", "--delegation-bundle=out")
    done.result.assert_outcomes(passed=2)
    firmware, none = (case["firmware"] for case in done.cases)
    assert (firmware["matches"], none) == (True, None)
    count = f"{firmware['cpu_instructions']:,}"
    done.result.stdout.fnmatch_lines(["*Cycles*CPU instructions*RAM*", f"*test_a * {count} *"])
    (folder,) = pytester.path.glob("out/*u55*")
    for pool in ("method_pool_bytes", "temp_pool_bytes"):
        assert (
            f"#define MODEL_{pool.upper()} {firmware[pool]}\n" in (folder / "model.h").read_text()
        )
    assert json.loads((folder / "manifest.json").read_text())["firmware"] == firmware


def test_the_command_on_a_finished_program(file, capsys):
    assert main(["check", str(file), "--target", U55, "--numerics", "qemu"]) == 0
    assert "CPU instructions" in capsys.readouterr().out


def test_a_missing_part_names_its_command(start_check, monkeypatch):
    monkeypatch.setitem(prebuilt._IMAGES, 300, ("U55", "another build"))
    with pytest.raises(DelegationSetupError, match="pip uninstall mlia-ethos-u"):
        start_check(Conv(), image(), numerics="qemu")
    monkeypatch.setattr(
        prebuilt, "distribution", lambda _, real=prebuilt.distribution: real("absent")
    )
    with pytest.raises(DelegationSetupError, match=r"pip install .pytest-delegation\[corstone\]"):
        start_check(Conv(), image(), numerics="qemu")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DelegationSetupError, match="apt install qemu-system-arm"):
        start_check(Conv(), image(), numerics="qemu")


def test_the_addresses_are_those_of_the_firmwares_symbols():
    from elftools.elf.elffile import ELFFile

    with prebuilt.locate(300).open("rb") as image_file:
        symbols = ELFFile(image_file).get_section_by_name(".symtab").iter_symbols()
        names = {(each["st_value"] & ~1, each.name) for each in symbols}
    for function in Function:
        assert any(at == function and function.name in name for at, name in names), function
    assert prebuilt.locate(320).is_file()


def qemus_below(pid):
    children = psutil.Process(pid).children(recursive=True)
    return [each for each in children if each.name().startswith("qemu")]


def test_it_opens_no_port_and_obeys_the_time_out(file):
    child = Child(60)
    with pytest.raises(ToolError, match="QEMU timed out after"):  # noqa: PT012, SIM117
        with Qemu(U55, child).booted(file.read_bytes()) as board:
            (qemu,) = qemus_below(os.getpid())
            assert qemu.net_connections("inet") == []
            child.timeout = 0
            board.run_once()
    assert is_gone(qemu.pid)


def test_it_does_not_outlive_a_process_that_is_killed(file):
    code = f"""if True:
        from pytest_delegation.execute.child import Child
        from pytest_delegation.execute.firmware.qemu import Qemu
        with Qemu("{U55}", Child(60)).booted(b""):
            print(flush=True), input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(file.parent)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as process:
        process.stdout.readline()
        (qemu,) = qemus_below(process.pid)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(qemu.pid), 30)


def test_a_qemu_that_does_not_start(file, tmp_path, monkeypatch):
    Path(tmp_path, "qemu-system-arm").write_text("#!/bin/sh\necho unsupported machine type >&2")
    Path(tmp_path, "qemu-system-arm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ToolError, match=r"(?s)QEMU ended early.*unsupported machine") as error:
        next(Qemu(U55, Child(60)).run(Program("", file.read_bytes()), [[image()]]))
    assert error.value.inconclusive


def test_firmware_that_is_too_old_does_not_end_the_search_for_a_fix(check):
    result = check(Conv(), image(), target="cortex-m55", layout="contiguous", numerics="qemu")
    assert (result.status, result.layout_is_cause) == ("fallback", True)
