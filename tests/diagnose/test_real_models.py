"""What public models need of the diagnosis, on small models that are written as those are."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pasting import load, pasted
from pytest_delegation import run as run_case
from pytest_delegation.execute.graphs.exported import module_of, modules_named_as_in
from support import describe_failure, only_on
from tiny_models import Sorts, image

BLOCKS = """\
import torch
import torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return {returned}

class Last(nn.Module):
    def forward(self, x):
        {last}

torch.manual_seed(0)
model = nn.Sequential(Block(), Block(), Block(), nn.Conv2d(3, 3, 1), nn.Tanh(), Last()).eval()
"""


@pytest.fixture
def trials(monkeypatch):
    """Every model counts as large. For each trial, its target and whether it is of a part."""
    monkeypatch.setattr("pytest_delegation.diagnose.failure.MANY_OPS", 0)
    made, run_trial = [], run_case.Trials.__call__

    def noted(trials, model, case):
        is_part = "input_0" in getattr(model.module, "code", "")
        made.append((case.target.name, is_part))
        return run_trial(trials, model, case)

    monkeypatch.setattr(run_case.Trials, "__call__", noted)
    return made


@pytest.mark.essential
def test_a_rewrite_is_tried_on_a_part_and_confirmed_once(check, trials, tmp_path):
    source = BLOCKS.format(returned="F.softshrink(self.conv(x), 0.1)", last="return x")
    failure = check(load(source, tmp_path).model, x := image(), fixes=True)
    assert len({op.module for op in failure.cpu_ops}) == 3
    # One part fails, and passes with the rewrite, as a wider one does. No other NPU is needed.
    assert trials == [("ethos-u55-128", is_part) for is_part in (True, True, True, False)]
    assert check(load(pasted(describe_failure(failure), source), tmp_path).model, x).passed


@only_on((1, 6))
def test_an_error_in_a_pass_has_its_line_and_a_position_encoding_is_folded(check, trials, tmp_path):
    last = (
        "rows = (~torch.zeros(1, 8, 8).to(x.device, torch.bool)).cumsum(1, dtype=torch.float32)\n"
        "        return x + (rows * torch.arange(8)).sin()"
    )
    model = load(BLOCKS.format(returned="x", last=last), tmp_path).model
    failure = check(model, torch.randn(1, 3, 8, 8), fixes=True, target="ethos-u85-256")
    assert "cumsum" in failure.error.source_line
    assert [(fix.summary, fix.status) for fix in failure.fixes] == [
        ("sin computed once, in float", "delegated")
    ]
    assert [is_part for _, is_part in trials].count(False) == 1


@only_on((1, 6))
def test_a_crash_is_located_unasked_and_a_rerun_has_it_at_once(
    check, trials, tmp_path, monkeypatch
):
    monkeypatch.setattr("pytest_delegation.diagnose.shrink._WINDOW", 2)
    monkeypatch.setattr("pytest_delegation.diagnose.shrink._OVERLAP", 0)
    monkeypatch.setattr("pytest_delegation.diagnose.STRATEGIES", ())
    model = load(BLOCKS.format(returned="x", last="return x[:, :0].relu()"), tmp_path).model
    failure = check(model, x := image(), fixes=True)
    assert ("SIGSEGV" in failure.error.message, failure.shrunk.ops[-1]) == (
        True,
        "aten.relu.default",
    )
    monkeypatch.setattr(torch.export, "export", None)
    assert check(model, x, fixes=True).shrunk == failure.shrunk


class Encoder(nn.Module):
    """It takes its mask as the models of transformers do."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 8)

    def forward(self, ids, mask):
        x = self.words(ids)[:, None]
        if mask.ndim == 2:
            mask = mask.bool()[:, None, None, :]
        return F.scaled_dot_product_attention(x, x, x, mask)


TOKENS = torch.tensor([[1, 5, 7, 0]]), torch.tensor([[1, 1, 1, 0]])


@only_on((1, 6))
def test_int64_inputs_are_named_early_and_tried_as_int32(check, make_session):
    events, session = [], make_session()
    session.listener = events.append
    model = Encoder().eval()
    failure = check(model, TOKENS, target="ethos-u85-256", fixes=True, session=session)
    assert "it casts the input ids from int64 to int32" in describe_failure(failure)
    (fix,) = failure.fixes
    assert (fix.code, fix.status) == ("ids = ids.int()\nmask = mask.int()", "delegated")

    told = [event.text.split(",")[0].splitlines()[0] for event in events if event.text]
    order = [
        "Input 0 is int64",
        "exporting",
        "The partitioner leaves these ops on the CPU:",
        "serializing",
        "Encoder is not fully delegated to ethos-u85-256 (layout: given)",
        "trying ids as int32 and mask as int32",
    ]
    assert sorted(order, key=told.index) == order


@only_on((1, 6))
def test_a_mask_becomes_additive_for_an_npu_without_booleans(check):
    inputs, rows, other_npu = check(Encoder().eval(), TOKENS, fixes=True).fixes
    assert inputs.summary == "ids as int32 and mask as an additive mask"
    assert (inputs.helps, [line.split()[3] for line in inputs.remaining]) == (
        True,
        ["aten.index_select.default"],
    )
    assert (rows.strategy, rows.helps) == ("lookup", True)
    assert (other_npu.summary, other_npu.status) == (
        f"another NPU, with {inputs.summary}",
        "delegated",
    )


class Fused(Sorts):
    def __init__(self):
        super().__init__()
        self.inner = Sorts()
        self.forward = self.forward_fuse

    def forward_fuse(self, x):
        return self.inner(x)


def test_a_layer_of_a_replaced_forward_has_its_own_name(check):
    result = check(nn.Sequential(Fused()).eval(), image())
    assert {op.module for op in result.cpu_ops} == {"0.inner"}
    assert {layer.module for layer in result.layers} <= {"0.inner", "0.inner.conv", None}


@pytest.mark.real
def test_every_name_works_in_get_submodule():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = Fused(), nn.Tanh(), nn.Sigmoid()
            self.a.forward = functools.partial(Fused.forward_fuse, self.a)
            self.listed, self.function = [self.b], lambda x: self.c(x)

        def forward(self, x):
            return self.function(self.listed[0](self.a(x)))

    graph = torch.export.export(model := Indirect(), (image(),), strict=True).graph
    with modules_named_as_in(model):
        names = {module_of(node)[0] for node in graph.nodes} - {None}
    assert {"a.inner", "b", "c"} <= names <= dict(model.named_modules()).keys()


@pytest.mark.real
@pytest.mark.plumbing
def test_layers_are_blamed_only_for_a_reader_and_then_without_lowering(run):
    code = """
        from pytest_delegation.checks.accuracy import check
        from pytest_delegation.backends.ethos_u import EthosUTarget
        @once
        def test_passes(delegation, monkeypatch):
            monkeypatch.setattr(check, "_FEW_LAYERS", 0)
            assert not delegation.check(Conv(), image()).accuracy.worst_layers
        @marked("ethos-u55-128", layouts=["given"], min_sqnr=90)
        def test_fails(delegation, monkeypatch):
            monkeypatch.setattr(EthosUTarget, "lower", None)
            with pytest.raises(DelegationError, match="The layers that lose the most"):
                delegation.check(Conv(), image())
        @once
        def test_rerun(delegation, monkeypatch):
            monkeypatch.setattr(torch.export, "export", None)
            assert delegation.check(Conv(), image()).reused
    """
    run(code, with_report=False).result.assert_outcomes(passed=3)
