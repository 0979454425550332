"""The functions that an export script carries. They are run from the text that the user gets."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_delegation.diagnose.code import graph_passes_for, run_code
from pytest_delegation.execute.graphs.exported import short_name

NAMES = "exported, fold_constants, rewrite, same_outputs, split_outputs, as_tuple, shaped_like"
passes = SimpleNamespace(**run_code(graph_passes_for(NAMES)))
X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.rand(3, 4))
        self.register_buffer("total", torch.zeros(3, 4))

    def forward(self, x):
        return self.function(self, x)


def graph_of(function):
    return passes.exported(Model(function), X, strict=False)


def encoded(self, x):
    table = torch.zeros(3, 4)
    table[:, ::2] = torch.arange(3.0)[:, None].sin()
    return x + table * self.weight


def written_by_the_input(self, x):
    table = torch.ones(3, 4)
    table[0] = x[0]
    return table * 2


def written_after_a_read(self, x):
    table = torch.ones(3, 4)
    return x * table + table.add_(1)


@pytest.mark.parametrize(
    ("function", "stays", "goes"),
    [
        (encoded, {"add"}, {"sin", "copy", "mul"}),
        (written_by_the_input, {"ones", "copy", "mul"}, set()),
        (written_after_a_read, {"ones", "add"}, set()),
        (lambda self, x: self.total.add_(1) * x + self.weight.exp(), {"add"}, {"exp"}),
        (lambda self, x: x + torch.rand(4) * 0, {"rand"}, set()),
    ],
)
def test_only_what_is_the_same_in_every_call_is_folded(function, stays, goes):
    torch.manual_seed(0)
    model = Model(function)
    folded = passes.fold_constants(passes.exported(model, X, strict=False))
    names = {short_name(node) for node in folded.graph.nodes}
    assert stays <= names
    assert not goes & names
    for x in (X, X * 2):
        torch.testing.assert_close(folded(x), model(x))


def test_a_rewrite_that_no_longer_suits_the_model_is_refused():
    module = graph_of(lambda self, x: F.softshrink(x, 0.5))
    with pytest.raises(ValueError, match="no node softshrink_1"):
        passes.rewrite(module, torch.relu, ["softshrink_1"])
    with pytest.raises(AssertionError, match="do not suit"), passes.same_outputs(module, (X,)):
        passes.rewrite(module, lambda x: x - x.clamp(-0.1, 0.1), ["softshrink"])


def test_only_the_named_outputs_are_split():
    module = graph_of(lambda self, x: {"a": torch.cat([x, -x]), "b": torch.cat([x * 2, x * 3])})
    joined, twice, thrice = passes.split_outputs(module, [1])(X)
    torch.testing.assert_close([joined, twice, thrice], [torch.cat([X, -X]), X * 2, X * 3])


def test_a_sample_may_lack_only_its_batch():
    (taken,) = passes.shaped_like(passes.as_tuple(X.double().numpy()), (X[None],))
    torch.testing.assert_close(taken, X[None])
    with pytest.raises(ValueError, match="A sample has the shape"):
        passes.shaped_like((X.T,), (X[None],))
