"""Reasons in our own words, where upstream's would send the reader the wrong way."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from records import Budget, ExampleTensor, Result, StageError, Status, fallback
from support import describe_failure, only_on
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


ROW_MAJOR = ExampleTensor(
    shape=(2, 3),
    dtype="float32",
    strides=(3, 1),
    canonical_strides=(3, 1),
    storage_offset=0,
    is_contiguous=True,
)
TRANSPOSED = replace(ROW_MAJOR, strides=(1, 2), is_contiguous=False)


@pytest.mark.parametrize(("tensor", "is_cleared"), [(ROW_MAJOR, False), (TRANSPOSED, True)])
def test_a_layout_is_cleared_only_if_its_strides_are_unusual(tensor, is_cleared):
    result = fallback(inputs=(tensor,), layout_is_cause=False)
    assert ("layout is not the cause" in describe_failure(result)) == is_cleared


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("0", "model[0]"),
        ("0.1.conv", "model[0][1].conv"),
        ("features.12", "features[12]"),
        ("fc1", "fc1"),
    ],
)
def test_a_module_is_named_as_code_reaches_it(path, name):
    assert f"aten.sort.default  in {name} (" in describe_failure(fallback(text=path))


@pytest.mark.parametrize(
    "found",
    [
        {"status": Status.OVER_BUDGET, "budgets": (Budget(name="max_cycles", limit=1, figure=2),)},
        {"status": Status.ERROR, "error": StageError(stage="export", message="No graph.")},
    ],
    ids=["budget", "export"],
)
def test_the_input_is_cleared_only_where_one_would_suspect_it(found):
    cleared = {"layout_is_cause": False, "batch_one_passes": False}
    result = Result(
        target="ethos-u55-128", layout="given", inputs=(TRANSPOSED,), **cleared, **found
    )
    assert "not the cause" not in describe_failure(result)
    assert "layout causes this" in describe_failure(replace(result, layout_is_cause=True))
