"""The interpreter against the TOSA reference model, on what Vela compiles for each NPU.

Lowering is slow and compiling is not, so a few graphs with many kinds of op serve all eleven.
"""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ethosu.vela import vela
from torch import nn

from pytest_delegation.backends.ethos_u.tosa import TosaGraph, outputs_of
from pytest_delegation.execute.npu.interpreter import NpuProgram, run
from pytest_delegation.execute.npu.stream import read_stream
from support import describe_failure, only_on
from tiny_models import sixteen_bits

# Older releases do not take all of these ops.
pytestmark = [pytest.mark.real, only_on((1, 6))]

SYSTEMS = {
    "u55": "Ethos_U55_High_End_Embedded",
    "u65": "Ethos_U65_High_End",
    "u85": "Ethos_U85_SYS_DRAM_Mid",
}
NPUS = [
    *("u55-32", "u55-64", "u55-128", "u55-256", "u65-256", "u65-512"),
    *("u85-128", "u85-256", "u85-512", "u85-1024", "u85-2048"),
]


class Layers(nn.Module):
    """Its channels fill no block, and its long kernel is cut into sub-kernels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 21, 3, stride=2, padding=1)
        self.depthwise = nn.Conv2d(21, 21, (3, 11), padding=(1, 5), groups=21)
        self.wide = nn.Conv2d(21, 70, 1)
        self.dilated = nn.Conv2d(70, 21, 3, padding=2, dilation=2)
        self.up = nn.ConvTranspose2d(21, 5, 2, stride=2)
        self.head = nn.Linear(21, 40)
        with torch.no_grad():
            # Vela has other formats for weights that are sparse, or have few values.
            self.dilated.weight[:, 1::2] = 0
            self.head.weight.copy_(torch.randint_like(self.head.weight, -1, 2) * 0.1)

    def forward(self, x):
        x = F.relu(self.stem(x))
        y = self.dilated(self.wide(self.depthwise(x)).tanh()).relu()
        x = (x + y) * F.avg_pool2d(x, 3, 1, 1) - F.max_pool2d(y, 3, 1, 1)
        return self.up(x), self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class OnlyU85(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 6)

    def forward(self, x, ids):
        larger = F.interpolate(x, scale_factor=2, mode="bilinear")
        chosen = torch.where(x > 0.1, x, x * 0.3).flip(3)
        rows = self.table(ids) * 2
        return larger, chosen, rows @ rows.transpose(1, 2)


@pytest.fixture(scope="module")
def graph_for(check, tmp_path_factory):
    @functools.cache
    def graph_for(kind, target):
        torch.manual_seed(0)
        model, inputs = Layers(), torch.randn(1, 3, 16, 24)
        if kind == "only U85":
            ids = torch.tensor([[1, 6, 0]], dtype=torch.int32)
            model, inputs = OnlyU85(), (torch.randn(1, 3, 5, 6), ids)
        elif kind == "16 bits":
            # A U55 has no transposed convolution of this width.
            model.up = nn.Identity()
        elif kind == "chain":
            model = nn.Sequential(*(nn.Conv2d(a, b, 3) for a, b in [(3, 32), (32, 32), (32, 3)]))
        folder, quantizer = tmp_path_factory.mktemp("graph"), sixteen_bits if "16" in kind else None
        options = {"layout": "channels_last", "quantizer": quantizer, "artifacts": folder}
        result = check(model.eval(), inputs, target=target, **options)
        assert result.status == "delegated", describe_failure(result)
        assert (result.delegates, result.program_run.matches) == (1, True)
        return folder / "delegate_0.tosa"

    return graph_for


def compiled(graph, npu, folder, *flags):
    settings = [f"--accelerator-config=ethos-{npu}", f"--system-config={SYSTEMS[npu[:3]]}"]
    if not any(flag.startswith("--memory-mode") for flag in flags):
        settings.append("--memory-mode=Shared_Sram")
    files = ["--config=Arm/vela.ini", "--output-format=raw", f"--output-dir={folder}", str(graph)]
    assert not vela.main([*settings, *flags, *files])
    return NpuProgram.from_vela(folder / "delegate_0_vela.npz")


def require_exact(program, graph):
    described, generator, inputs = TosaGraph(graph.read_bytes()), np.random.default_rng(0), []
    for name in described.inputs:
        dtype = np.dtype(described.type_of(name).lower())
        low, high = (0, 6) if dtype == np.int32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        size = math.prod(described.shape_of(name))
        inputs.append(generator.integers(low, high, size, dtype, endpoint=True))
    outcome = run(program, [each.tobytes() for each in inputs])
    assert (outcome.fault, outcome.unknown) == (None, None)
    expected = outputs_of(graph.read_bytes(), inputs)
    assert outcome.outputs == [each.tobytes() for each in expected]
    assert all(len(np.unique(each)) > 2 for each in expected)


@pytest.mark.parametrize("kind", ["8 bits", "16 bits"])
@pytest.mark.essential
def test_every_npu(graph_for, kind, tmp_path):
    # A U85 takes whatever a U55 does.
    graph = graph_for(kind, "ethos-u55-128")
    for npu in NPUS:
        require_exact(compiled(graph, npu, tmp_path), graph)


def test_what_only_a_u85_has(graph_for, tmp_path):
    graph = graph_for("only U85", "ethos-u85-256")
    for npu in ("u85-128", "u85-2048"):
        require_exact(program := compiled(graph, npu, tmp_path), graph)
    operations = read_stream(program.commands).operations
    assert any(op.name == "RESIZE" for op in operations)
    assert any(op.number("DMA0_SRC_REGION", "idx_mode") for op in operations)


def test_rolling_buffers_and_other_memories(graph_for, tmp_path):
    graph = graph_for("chain", "ethos-u55-128")
    require_exact(in_stripes := compiled(graph, "u55-128", tmp_path, "--optimise=Size"), graph)
    assert any(op["IFM_BASE2"] for op in read_stream(in_stripes.commands).operations)

    flags = ("--memory-mode=Dedicated_Sram_384KB", "--cop-format=COP2")
    require_exact(cached := compiled(graph, "u65-512", tmp_path, *flags), graph)
    assert read_stream(cached.commands).fast_scratch_size

    require_exact(
        apart := compiled(graph, "u85-512", tmp_path, *flags, "--separate-io-regions"), graph
    )
    assert {slot.region for slot in (*apart.inputs, *apart.outputs)} == {3, 4}
