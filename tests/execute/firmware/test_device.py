"""`device=`. The board is QEMU, or the host's own run where a test needs no real firmware."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError, load
from pytest_delegation.execute.child import Child
from pytest_delegation.execute.firmware import qemu
from pytest_delegation.execute.npu import interpreter
from pytest_delegation.execute.program import Program
from support import describe_failure
from tiny_models import Conv, image

pytestmark = pytest.mark.plumbing


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(5)))
        self.depthwise = nn.Conv2d(3, 3, 3, padding=1, groups=3)
        self.after = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(6)))
        self.eval()

    def forward(self, x):
        x = self.before(x)
        x = self.depthwise(x)
        return self.after(x)


class HostBoard:
    """It reads and writes bytes by the manual's words, with none of the package's own code."""

    def __init__(self, steps_off=0):
        self.runs, self.steps_off = 0, steps_off

    def __call__(self, program, inputs):
        self.runs += 1
        loaded = load(program)
        (takes,), (gives,) = loaded.inputs(), loaded.outputs()
        in_memory = np.frombuffer(inputs[0], takes.dtype).reshape(
            [takes.shape[dim] for dim in takes.dim_order]
        )
        output = loaded(torch.tensor(in_memory.transpose(np.argsort(takes.dim_order))))
        output[0, 0, 0, 0] += self.steps_off
        return [output.numpy().transpose(gives.dim_order).tobytes()]


@pytest.mark.essential
def test_the_board_runs_every_time_and_a_difference_fails(check):
    model, x, board = Conv(), image(), HostBoard()
    options = {"layout": "channels_last", "quantized_io": True}
    first, again = (check(model, x, device=board, **options) for _ in range(2))
    assert (first.status, again.reused, board.runs) == ("delegated", True, 2)
    assert (again.firmware.runner, again.firmware.matches) == ("device", True)
    result = check(model, x, device=HostBoard(steps_off=1), **options)
    assert (result.status, result.firmware.first_wrong.module) == ("mismatch", "conv")
    assert "firmware's fault: Conv goes wrong on the board for" in describe_failure(result)


def only_the_whole_model(program, inputs):
    return [bytes(4 * 3 * 6 * 8)]


def raises_on_a_part(program, inputs):
    if load(program).outputs()[0].shape[1] != 3:
        raise ConnectionError("no room")
    return only_the_whole_model(program, inputs)


@pytest.mark.parametrize(
    ("board", "options", "reason"),
    [
        (only_the_whole_model, {}, "Take the sizes from the .pte that it is given"),
        (raises_on_a_part, {}, "device raised ConnectionError: no room"),
        (only_the_whole_model, {"fix_seconds": 1e-9}, "A larger fix_seconds"),
    ],
)
def test_a_search_that_does_not_finish_blames_no_layer(check, board, options, reason):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1), nn.Conv2d(5, 3, 1)).eval()
    result = check(model, image(), device=board, **options)
    assert (result.status, result.firmware.first_wrong) == ("mismatch", None)
    assert [place.module for place in result.firmware.suspects] == ["0", "1", "2"]
    text = describe_failure(result)
    assert "It first goes wrong in one of 3 ops" in text
    assert reason in " ".join(text.split())


def test_tolerance_holds_for_the_board_too(check):
    model, x = Conv(), image()
    results = (check(model, x, device=HostBoard(n), quantized_io=True, tolerance=2) for n in (2, 3))
    assert [(each.passed, each.firmware.max_steps) for each in results] == [(True, 2), (False, 3)]


def test_an_example_of_zeros_is_not_all_that_the_board_gets(check):
    def stuck(program, inputs):
        return HostBoard()(program, [bytes(len(inputs[0]))])

    result = check(Conv(), torch.zeros(1, 3, 6, 8), device=stuck, min_sqnr="off")
    assert result.firmware.problem.endswith("on a made-up input.")


def test_a_program_that_fails_on_the_host_never_reaches_the_board(check):
    board = HostBoard()
    result = check(Conv(), image(), device=board, max_ram=1, fixes=True, fix_seconds=2)
    assert (result.status, result.firmware, board.runs) == ("over_budget", None, 0)


def test_a_function_that_raises_gives_no_verdict(check):
    def unplugged(program, inputs):
        raise ConnectionError("no probe found")

    result = check(Conv(), image(), device=unplugged)
    assert (result.status, result.error.inconclusive) == ("error", True)
    assert result.error.message == "device raised ConnectionError: no probe found"


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (None, "type NoneType"),
        (bytes(768), "type bytes"),
        ([], "nothing"),
        ([b"a"], r"sizes \[1\]"),
    ],
)
def test_a_function_that_returns_something_else(check, returned, words):
    with pytest.raises(DelegationSetupError, match=rf"1 output, of the sizes \[768\].*{words}"):
        check(Conv(), image(), device=lambda program, inputs: returned)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "device is a function that runs a .pte"),
        ({"device": lambda program: []}, "too many positional arguments"),
        ({"device": HostBoard(), "target": "xnnpack"}, "not for xnnpack"),
        ({"device": HostBoard(), "methods": {"forward": ()}}, "cannot go with methods"),
    ],
)
def test_misuse(start_check, arguments, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(Conv(), image(), **arguments)


@pytest.fixture
def qemu_board(monkeypatch):
    """Its NPU negates what each depthwise convolution has added up."""
    convolve, programs = interpreter.convolve, []

    class InThisProcess(Child):
        def call(self, tool, function, *arguments):
            return function(*arguments)

    def faulty(op, *arguments):
        return convolve(op, *arguments) * (-1 if op.name == "DEPTHWISE" else 1)

    def board(program, inputs):
        programs.append(program)
        firmware = qemu.Qemu("ethos-u55-128", InThisProcess(60))
        with closing(firmware.infer(Program("", program.read_bytes()), [inputs])) as runs:
            return next(runs).outputs

    # The host's own run is in a child process, which has no such fault.
    monkeypatch.setattr(interpreter, "convolve", faulty)
    return board, programs


@pytest.mark.system
def test_the_first_wrong_layer_is_found_in_few_runs(check, qemu_board):
    board, programs = qemu_board
    result = check(Deep(), image(), calibration=[image(), image()], device=board)
    wrong = result.firmware.first_wrong
    assert (result.status, wrong.op, wrong.module) == (
        "mismatch",
        "aten.conv2d.default",
        "depthwise",
    )
    assert wrong.source_line == "x = self.depthwise(x)"
    assert len(programs) <= 1 + math.ceil(math.log2(12))


@pytest.mark.system
def test_with_qemu_too_and_for_a_finished_program(check, qemu_board, tmp_path):
    board, _ = qemu_board
    firmware = check(Conv(), image(), numerics="qemu", device=board).firmware
    assert (firmware.runner, firmware.matches, firmware.cpu_instructions > 0) == (
        "device",
        True,
        True,
    )
    check(model := Deep(), x := image(), artifacts=tmp_path)
    result = check(model, x, program=tmp_path / "model.pte", device=board)
    assert (result.status, result.firmware.first_wrong.op) == ("mismatch", "delegate.EthosUBackend")
