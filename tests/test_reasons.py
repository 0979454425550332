"""Reasons in our own words, where upstream's would send the reader the wrong way."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from pytest_delegation.records.result import Budget, Result, StageError
from pytest_delegation.report.failure import describe_failure
from support import only_on
from tiny_models import Classifies, Conv, Embeds, OnAGrid, Streams, image


def reasons(result):
    return {op.op.split(".")[1]: op.reason for op in result.cpu_ops}


@only_on((1, 6))
def test_a_buffer_that_is_converted_on_each_call_is_named(check):
    result = check(Streams(), torch.randn(1, 4, 6))
    expected = "the buffer past is kept in float, and converted on each call"
    assert set(reasons(result).values()) == {expected}
    assert "Take the state as an input" in describe_failure(result).partition("Not tried")[2]


def test_a_float_model_is_told_that_the_npu_needs_a_quantized_one(check):
    result = check(Conv(), image(), quantize=False)
    assert "needs a quantized model" in reasons(result)["convolution"]


@only_on((1, 6))
def test_an_embedding_has_its_layer_and_line(check):
    result = check(Embeds(), torch.tensor([[1, 5, 2]]))
    (lookup,) = [op for op in result.cpu_ops if "index_select" in op.op]
    assert (lookup.module, lookup.module_class) == ("words", "Embedding")
    assert lookup.source_line == "return self.head(self.words(ids))"


@only_on((1, 1))
def test_batch_norm_after_pooling_is_told_where_it_folds(check):
    model = nn.Sequential(Conv(), nn.MaxPool2d(2), nn.BatchNorm2d(4)).eval()
    (reason,) = [r for op, r in reasons(check(model, image())).items() if "batch_norm" in op]
    assert "straight after" in reason


def test_an_integer_grid_is_told_by_dtype_and_op(check):
    text = describe_failure(check(OnAGrid(), image()))
    assert re.search(r"reason: it casts int(32|64) to float32\n", text)
    assert "schema" not in text


def test_argmax_invites_no_cast(check):
    result = check(Classifies(), image())
    assert "A cast only adds a CPU op" in reasons(result)["argmax"]
    assert "produces int32" not in describe_failure(result)


@pytest.mark.parametrize(
    "found",
    [
        {"status": "over_budget", "budgets": (Budget(name="max_cycles", limit=1, figure=2),)},
        {"status": "error", "error": StageError(stage="export", message="No graph.")},
    ],
    ids=["budget", "export"],
)
def test_the_input_is_cleared_only_where_one_would_suspect_it(found):
    cleared = {"layout_is_cause": False, "batch_one_passes": False}
    result = Result(target="ethos-u55-128", layout="given", **cleared, **found)
    assert "not the cause" not in describe_failure(result)
    assert "layout causes this" in describe_failure(replace(result, layout_is_cause=True))
