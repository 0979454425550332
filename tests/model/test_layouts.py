import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_delegation.execute.layouts import apply_layout, exact_copy
from support import LAYOUT_NAMES

DTYPES = [torch.float32, torch.float16, torch.int64, torch.int8, torch.bool]
LOWEST_RANK = {"permute": 3, "repacked": 3, "channels_last": 4, "transpose": 2, "crop_slice": 2}


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=6))
    values = torch.arange(torch.Size(shape).numel()).reshape(shape) * 7 % 11
    tensor = values.to(draw(st.sampled_from(DTYPES)))
    return tensor.permute(draw(st.permutations(range(len(shape)))))


def stored_as(shape, order):
    """The strides of a dense tensor whose dims lie in memory in this order."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return strides


def promised(name, tensor):
    shape, dims = list(tensor.shape), list(range(tensor.ndim))
    row_major = stored_as(shape, dims)
    if name == "given":
        return list(tensor.stride()), tensor.storage_offset()
    fits = tensor.ndim >= LOWEST_RANK.get(name, 1) and (name, tensor.ndim) != ("channels_last", 6)
    if name == "contiguous" or not fits:
        return row_major, 0
    if name == "transpose":
        return stored_as(shape, [*dims[:-2], dims[-1], dims[-2]]), 0
    if name == "batch_slice":
        return row_major, row_major[0]
    if name == "crop_slice":
        return stored_as([*shape[:-2], shape[-2] + 2, shape[-1] + 2], dims), shape[-1] + 3
    if name == "step_slice":
        return [2 * stride for stride in row_major], 0
    nhwc = stored_as(shape, [0, *dims[2:], 1])
    differs = any(a != b for a, b, size in zip(nhwc, row_major, shape, strict=True) if size > 1)
    return (row_major if name == "repacked" and differs else nhwc), 0


@pytest.mark.parametrize("name", LAYOUT_NAMES)
@given(tensors())
def test_layout_keeps_the_tensor_and_has_its_strides(name, tensor):
    laid_out = apply_layout(name, tensor)
    assert (laid_out.shape, laid_out.dtype) == (tensor.shape, tensor.dtype)
    assert torch.equal(laid_out, tensor)
    assert (list(laid_out.stride()), laid_out.storage_offset()) == promised(name, tensor)
    assert laid_out.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()


@given(st.sampled_from(LAYOUT_NAMES), tensors())
def test_exact_copy_keeps_strides_and_offset(name, tensor):
    original = apply_layout(name, tensor)
    copy = exact_copy(original)
    assert torch.equal(copy, original)
    assert (copy.stride(), copy.storage_offset()) == (original.stride(), original.storage_offset())


@pytest.mark.parametrize("name", ["batch_slice", "crop_slice", "step_slice"])
def test_gaps_hold_nan(name):
    storage = torch.tensor([]).set_(apply_layout(name, torch.ones(2, 3, 4)).untyped_storage())
    assert storage.isnan().sum() == len(storage) - 24 > 0


def test_given_keeps_a_broadcast():
    assert apply_layout("given", torch.ones(1, 4).expand(3, 4)).stride() == (0, 1)
