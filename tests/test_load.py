"""`load`, and the run of a finished program that comes without its model."""

import logging
import os
import random
import struct
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import BundledProgram
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.serialize import (
    serialize_from_bundled_program_to_flatbuffer,
)
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn

import plain_recipe
from pytest_delegation import DelegationError, DelegationSetupError, assert_fully_delegated, load
from support import block_at, flatc_found, only_on, serialized
from tiny_models import Conv, Streams, image

pytestmark = pytest.mark.real

U55 = "ethos-u55-128"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model, an input, and the file for that input in NHWC."""
    torch.manual_seed(0)
    model, x = Conv(), image()
    example = x.to(memory_format=torch.channels_last)
    file = tmp_path_factory.mktemp("load") / "model.pte"
    file.write_bytes(serialized(plain_recipe.lower(model, example, U55)).buffer)
    return model, x, file


def changed(file, folder, change):
    change(data := bytearray(file.read_bytes()))
    (folder / "changed.pte").write_bytes(data)
    return folder / "changed.pte"


@pytest.mark.essential
def test_it_computes_the_model_in_any_strides(made, capfd):
    model, x, file = made
    program = load(file)
    assert program.inputs()[0].dim_order == (0, 2, 3, 1)
    scores = program(x)
    torch.testing.assert_close(scores, model(x), atol=0.05, rtol=0)
    spaced = torch.zeros(1, 3, 6, 16)[..., ::2].copy_(x)
    for same in (spaced, x.to(memory_format=torch.channels_last), x.numpy()):
        assert torch.equal(program.run("forward", same), scores)
    # A later call must not change what an earlier one returned.
    assert not torch.equal(program(-x), scores)
    assert capfd.readouterr() == ("", "")


def test_it_runs_in_a_process_that_has_lowered_nothing(made):
    _, x, file = made
    script = (
        "import sys, torch, pytest_delegation\n"
        f"print(pytest_delegation.load(sys.argv[1])(torch.ones({tuple(x.shape)})).tolist())"
    )
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
    assert done.stdout.strip() == str(load(file)(torch.ones_like(x)).tolist()), done.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, x: run(x[0]), r"shape \(1, 3, 6, 8\), and got float32 of shape \(3, 6, 8\)"),
        (lambda run, x: run(x.double()), "is float32 of .* and got float64"),
        (lambda run, x: run(x.tolist()), "got a value of type list"),
        (lambda run, x: run(x, x), "forward takes 1 input, and got 2"),
        (lambda run, x: run.run("foward", x), "Did you mean 'forward'"),
    ],
)
def test_a_call_that_does_not_fit(made, call, message):
    with pytest.raises(DelegationSetupError, match=message):
        call(load(made[2]), made[1])


@pytest.mark.plumbing
def test_no_damage_ends_the_process_or_counts_as_our_bug(made, tmp_path):
    _, x, file = made
    draw, refused = random.Random(0), []

    def flip_bits(data):
        for _ in range(3):
            data[draw.randrange(8, len(data))] ^= 1 << draw.randrange(8)

    for _ in range(20):
        try:
            load(changed(file, tmp_path, flip_bits))(x)
        except DelegationSetupError as error:
            refused.append(str(error))
    assert len(refused) >= 5
    assert [text for text in refused if "bug in pytest-delegation" in text] == []


def test_a_program_that_leaves_its_memory(made, tmp_path):
    def shrink_the_arena(data):
        struct.pack_into("<I", data, block_at(data, b"scratch_size")[0], 256)

    _, x, file = made
    run = assert_fully_delegated(file, target=U55).program_run
    assert (run.runner, run.matches, run.samples, run.vectors) == ("commands", True, 3, 0)

    damaged = changed(file, tmp_path, shrink_the_arena)
    with pytest.raises(DelegationError, match=r"changed\.pte would not work on") as caught:
        assert_fully_delegated(damaged, target=U55)
    assert (caught.value.result.status, caught.value.result.program_run.at_fault) == (
        "mismatch",
        "run",
    )
    assert assert_fully_delegated(damaged, target=U55, numerics="off").program_run is None
    with pytest.raises(DelegationSetupError, match="failed as it ran"):
        load(damaged)(x)


def test_the_vectors_of_a_bpte(made, tmp_path):
    model, x, file = made

    def bundled(expected):
        suite = MethodTestSuite("forward", [MethodTestCase((x,), expected.detach())])
        with flatc_found():
            bundle = BundledProgram(None, [suite], pte_file_path=str(file))
            (tmp_path / "m.bpte").write_bytes(serialize_from_bundled_program_to_flatbuffer(bundle))
        return tmp_path / "m.bpte"

    run = assert_fully_delegated(bundled(model(x)), target=U55).program_run
    assert (run.matches, run.vectors, run.max_steps < 4) == (True, 1, True)
    assert torch.equal(load(tmp_path / "m.bpte")(x), load(file)(x))
    right = model(x).detach()
    span = right.max() - right.min()
    for wrong in (right + span / 10, right.where(right < right.max(), right.min())):
        with pytest.raises(DelegationError, match=r"(?s)fails its own test vectors.*steps off"):
            assert_fully_delegated(bundled(wrong), target=U55)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(1, 4))

    def forward(self, x):
        self.total.add_(x)
        return self.fc(self.total), self.total * 2


def test_state_and_methods_on_the_hosts_runtime():
    model, x = Counts().eval(), torch.ones(1, 4)
    with flatc_found():
        edge = to_edge_transform_and_lower(
            torch.export.export(model, (x,)),
            partitioner=[XnnpackPartitioner()],
            transform_passes=[InitializedMutableBufferPass(["total"])],
            constant_methods={"rate": 16000},
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    program = load(edge)
    assert [program(x)[1][0, 0].item() for _ in range(3)] == [4, 6, 8]
    assert (program.methods, program.run("rate")) == (("forward", "rate"), 16000)


@pytest.mark.plumbing
def test_state_on_an_npu():
    model, chunks = Streams(), torch.randn(3, 1, 4, 5)
    program = load(plain_recipe.lower(model, chunks[0], U55, calibration=chunks))
    model.past.zero_()
    for chunk in chunks:
        torch.testing.assert_close(program(chunk), model(chunk), atol=0.05, rtol=0)


@only_on((1, 6))
def test_a_cortex_m_program(check, tmp_path):
    model, x = nn.Conv2d(3, 4, 3, dilation=2).eval(), image()
    check(model, x, target="cortex-m55", layout="channels_last", artifacts=tmp_path)
    torch.testing.assert_close(load(tmp_path / "model.pte")(x), model(x), atol=0.05, rtol=0)
    result = check(model, x, target="cortex-m55", program=tmp_path / "model.pte")
    assert (result.status, result.program_run.runner) == ("delegated", "reference ops")


@only_on((1, 6))
def test_weights_beside_the_file(tmp_path):
    from executorch.backends.arm.ethosu.compile_spec import VelaExternalBlockPlacements

    model, x, file = Conv(), image(), tmp_path / "model.pte"
    outside = VelaExternalBlockPlacements(weight_data="flash")
    manager = serialized(plain_recipe.lower(model, x, U55, external_block_placements=outside))
    file.write_bytes(manager.buffer)
    with pytest.raises(DelegationSetupError, match=r"\.ptd file that does not lie beside it"):
        load(file)
    with pytest.raises(DelegationSetupError, match=r"was not run.*weights in a \.ptd file"):
        assert_fully_delegated(file, target=U55)
    assert assert_fully_delegated(file, target=U55, numerics="off").warnings == ()
    manager.write_tensor_data_to_file(str(tmp_path))
    torch.testing.assert_close(load(file)(x), model(x), atol=0.05, rtol=0)


def lowered(model, *inputs, **export):
    """For a U55, with any number of inputs."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner

    partitioners = [EthosUPartitioner(EthosUCompileSpec(U55))]
    config = EdgeCompileConfig(_check_ir_validity=False)
    program = torch.export.export(model.eval(), inputs, **export)
    return to_edge_transform_and_lower(program, partitioner=partitioners, compile_config=config)


class Scaled(nn.Module):
    def forward(self, a, b, times, gain):
        return a + b if times * gain else a


@only_on((1, 6))
def test_an_input_that_is_no_tensor_must_be_the_exported_one():
    a, b = (torch.arange(4, dtype=torch.int32).reshape(1, 4) + n for n in (0, 10))
    program = load(lowered(Scaled(), a, b, 2, 0.5))
    assert torch.equal(program(a, b, 2, 0.50001), a + b)
    for others in ((3, 0.5), (2, 0.6), (2.0, 0.5), (None, 0.5)):
        with pytest.raises(DelegationSetupError, match=r"input \d of forward is fixed at"):
            program(a, b, *others)


class PicksAChannel(Conv):
    def forward(self, x):
        return self.conv(x).argmax(1)


@only_on((1, 6))
def test_a_kernel_that_refuses_its_dim_order():
    model, x = PicksAChannel(), image()
    assert load(plain_recipe.lower(model, x, U55))(x).shape == (1, 6, 8)
    program = load(plain_recipe.lower(model, x.to(memory_format=torch.channels_last), U55))
    with pytest.raises(DelegationSetupError, match=r"would not work on the device.*dim order"):
        program(x)


class Loops(nn.Module):
    def forward(self, a, b, rows):
        from functorch.experimental.control_flow import map

        return a + b, map(lambda row: row.sin(), rows), rows.view(-1, 2).cos()


@only_on((1, 6))
def test_the_runtimes_own_view_and_loop_kernels():
    a, rows = torch.ones(1, 4, dtype=torch.int32), torch.randn(5, 4)
    # A view of an input that the firmware provides has no planned memory to share.
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    with flatc_found():
        manager = lowered(Loops(), a, a.clone(), rows).to_executorch(config)
    kernels = {op.name for op in manager.executorch_program.execution_plan[0].operators}
    assert {"executorch_prim::et_view", "executorch_prim::et_copy_index"} <= kernels
    program = load(manager)
    for given in (rows, -rows):
        torch.testing.assert_close(program(a, a, given), Loops()(a, a, given))


@pytest.mark.plumbing
def test_threads_leave_the_process_as_it_was(made, monkeypatch):
    """The first thread waits inside `load` for the second, and leaves before it."""
    from pytest_delegation.checks import loaded_program

    def state():
        streams = sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino
        return *streams, logging.root.manager.disable, dict(os.environ), list(warnings.filters)

    _, x, file = made
    opened, arrivals = loaded_program.open_or_refuse, count()
    both_inside, first_done = threading.Event(), threading.Event()

    def overlapping(given):
        if next(arrivals):
            both_inside.set()
            first_done.wait()
        else:
            # If the threads take turns, as they should, the second never comes.
            both_inside.wait(1)
        return opened(given)

    def load_and_run(_):
        program = load(file)
        first_done.set()
        return program(x)

    before = state()
    monkeypatch.setattr(loaded_program, "open_or_refuse", overlapping)
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(load_and_run, range(2))
    assert state() == before
    assert torch.equal(one, other)
