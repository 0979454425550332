"""An Ethos-U delegate's call against the tables in its payload, and the errors that Vela prints."""

import struct

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationError, EthosU, assert_fully_delegated
from pytest_delegation.backends.ethos_u.payload import faults_of_call
from pytest_delegation.backends.roles import Operand
from records import Place, ProgramTensor
from support import describe_failure, only_on, replay
from tiny_models import Conv, image

U55 = "ethos-u55-128"


def failure_of_file(folder, target=U55):
    with pytest.raises(DelegationError) as caught:
        assert_fully_delegated(folder / "model.pte", target=target)
    return caught.value.result


class Pyramid(nn.Module):
    """All levels have one shape, so only the graph tells which of them are lost."""

    def __init__(self):
        super().__init__()
        self.fine, self.middle, self.coarse = (nn.Conv2d(c, 2, 1) for c in (1, 2, 2))

    def forward(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        return fine, middle, self.coarse(middle)


@only_on((1, 6))
def test_an_output_that_vela_drops(check, tmp_path):
    x = torch.randn(1, 1, 2, 2)
    result = check(Pyramid().eval(), x, numerics="off", artifacts=tmp_path, fixes=True)
    assert result.status == "mismatch"
    faults = [(fault.kind, fault.module) for fault in result.device_faults]
    assert faults == [("interface", "fine"), ("interface", "middle")]
    for text in (
        "Pyramid would not work on ethos-u55-128",
        "fine = self.fine(x)",
        "Output 0, int8 (1, 2, 2, 2), is missing from the NPU's commands",
        "The call has 3 outputs, and the commands have 1.",
    ):
        assert text in describe_failure(result)
    assert ('layouts="channels_last"', "delegated") in [(f.code, f.status) for f in result.fixes]

    of_file = failure_of_file(tmp_path)
    assert of_file.status == "mismatch"
    assert "Output 0, int8 (1, 2, 2, 2), may be missing" in describe_failure(of_file)


class AddsZeros(Conv):
    def forward(self, x, y):
        return self.conv(y) + torch.zeros_like(x)


@only_on((1, 1))
def test_an_input_that_vela_drops(check, tmp_path):
    result = check(AddsZeros(), (image(channels=4), image()), artifacts=tmp_path)
    (fault,) = result.device_faults
    assert (result.status, fault.source_line) == (
        "mismatch",
        "return self.conv(y) + torch.zeros_like(x)",
    )
    assert fault.problem.startswith("input 0, int8 (1, 4, 6, 8), is missing")
    assert failure_of_file(tmp_path).device_faults[0].problem == fault.problem


@pytest.mark.plumbing
def test_separate_regions_on_a_u55(check):
    board = EthosU(U55, extra_flags=["--separate-io-regions", "--cop-format=COP2"])
    result = check(Conv(), image(), target=board)
    assert (result.status, len(result.device_faults)) == ("mismatch", 2)
    assert describe_failure(result).count("Drop --separate-io-regions") == 1


def payload(inputs, outputs):
    def table(entries):
        rows = ((*(1,) * (6 - len(s)), *s, size, 0, region) for s, size, region in entries)
        return struct.pack("<i", len(entries)) + b"".join(struct.pack("<9i", *r) for r in rows)

    blocks = dict.fromkeys(("cmd_data", "weight_data", "scratch_size"), b"")
    blocks |= {"inputs": table(inputs), "outputs": table(outputs), "vela_end_stream": b""}
    return b"".join(
        struct.pack("<16sI12x", name.encode(), len(data)) + data + bytes(-len(data) % 16)
        for name, data in blocks.items()
    )


def operand(name, dtype="int8", shape=(2, 3)):
    tensor = ProgramTensor(shape=shape, dtype=dtype, dim_order=tuple(range(len(shape))))
    return Operand(tensor=tensor, name=name, place=Place(op="an op"))


FITTING = ((2, 3), 1, 1)


@pytest.mark.parametrize(
    ("side", "dtype", "entry", "npu", "problem"),
    [
        ("input", "bool", ((6,), 1, 1), U55, None),
        ("input", "int16", ((3, 2), 2, 1), U55, None),
        ("input", "int8", ((2, 4), 1, 1), U55, "has 6 elements, and the NPU's commands have 8"),
        ("input", "int16", FITTING, U55, "has 2-byte elements"),
        ("input", "float32", ((2, 3), 4, 1), U55, "a dtype that the runtime refuses"),
        ("input", "int8", ((2, 3), 1, 3), "ethos-u65-256", "region 3"),
        ("input", "int8", ((2, 3), 1, 3), "ethos-u85-256", None),
        ("input", "int8", ((2, 3), 1, 2), "ethos-u85-256", "region 2"),
        ("output", "int8", ((2, 4), 1, 1), U55, None),
        ("output", "int8", ((3, 3), 1, 1), U55, "has 6 elements"),
        ("output", "int8", ((2, 2), 1, 1), U55, "has 6 elements"),
        ("output", "int64", ((2, 3), 4, 1), U55, "The runtime does not cast"),
        ("output", "int8", ((2, 3), 1, 4), "ethos-u85-256", None),
    ],
)
def test_each_tensor_against_its_entry(side, dtype, entry, npu, problem):
    entries = {"input": [FITTING], "output": [FITTING], side: [entry]}
    tensors = {name: [operand(name, dtype if name == side else "int8")] for name in entries}
    faults = faults_of_call(payload(*entries.values()), *tensors.values(), npu)
    assert len(faults) == (problem is not None)
    assert all(f.problem.startswith(side) and problem in f.problem for f in faults)


@pytest.mark.parametrize(
    ("lengths", "named"),
    [
        ([4], ["first", "second"]),
        ([2, 4], ["second"]),
        ([], ["first", "second", "third"]),
        ([2, 3, 4, 5], ["The call has 3 inputs"]),
    ],
)
def test_the_tensors_that_a_table_lacks_are_named(lengths, named):
    inputs = [operand(name, shape=(n,)) for n, name in enumerate(("first", "second", "third"), 2)]
    tables = payload([((length,), 1, 1) for length in lengths], [FITTING])
    faults = faults_of_call(tables, inputs, [operand("result")], U55)
    assert [fault.problem.partition(",")[0] for fault in faults] == named


@only_on((1, 6))
def test_an_error_that_vela_prints_is_a_failure(check, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sigmoid()).eval()
    result = check(model, image(), target="ethos-u55-64", artifacts=tmp_path)
    assert (result.status, result.error.stage) == ("error", "lower")
    assert "Error: Address out of bounds, address 16384" in result.error.message
    replayed = replay(tmp_path)
    assert replayed.returncode == 1
    assert "Vela printed: Error: Address out of bounds" in replayed.stderr
