import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from pytest_delegation import DelegationSetupError, check
from tiny_models import Conv, TwoInTwoOut, image

pytestmark = pytest.mark.plumbing

DATA = torch.arange(6 * 3 * 6 * 8.0).reshape(6, 3, 6, 8)
LABELS = torch.arange(6)


@pytest.fixture
def read(checked_cases):
    """The tensors of each sample that a check calibrates with."""

    def read(data, example=DATA[:1], model=None, kwargs=None):
        case = {"target": "xnnpack", "layouts": "given", "numerics": "off"}
        check(model or Conv(), example, kwargs=kwargs, calibration=data, **case)
        return checked_cases[-1].samples

    return read


def read_only():
    array = DATA.numpy().copy()
    array.flags.writeable = False
    return array


def reused_buffer():
    buffer = torch.empty(1, 3, 6, 8)
    return (buffer.copy_(row) for row in DATA)


FORMS = {
    "list": lambda: list(DATA.split(1)),
    "unbatched": lambda: list(DATA),
    "generator": lambda: ((row,) for row in DATA.split(1)),
    "reused buffer": reused_buffer,
    "labelled": lambda: [(row, 7) for row in DATA.split(1)],
    "dataset": lambda: TensorDataset(DATA, LABELS),
    "loader": lambda: DataLoader(TensorDataset(DATA, LABELS), batch_size=4),
    "dicts": lambda: DataLoader([{"label": 1, "x": row} for row in DATA], batch_size=5),
    "stacked": lambda: DATA,
    "tuple with labels": lambda: (DATA, LABELS),
    "split": lambda: DATA.split(1),
    "split in two": lambda: DATA.split(4),
    "unbind": lambda: DATA.unbind(),
    "tuple of arrays": lambda: tuple(row.numpy().copy() for row in DATA),
    "tuple of labelled": lambda: tuple(zip(DATA, LABELS, strict=True)),
    "with clean frames": lambda: TensorDataset(DATA, DATA + 1),
    "float64": lambda: DATA.double().numpy(),
    "big-endian": lambda: DATA.numpy().astype(">f4"),
    "read-only": read_only,
    "bgr flip": lambda: DATA.flip(1).numpy()[:, ::-1],
    "with gradients": lambda: DATA.clone().requires_grad_(),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [1, 2])
def test_every_form_gives_the_same_samples(read, form, batch):
    samples = [x for (x,) in read(FORMS[form](), DATA[:batch])]
    assert {(x.shape, x.dtype) for x in samples} == {(DATA[:batch].shape, torch.float32)}
    assert torch.equal(torch.cat(samples), DATA)


def test_stack_of_whole_samples(read):
    assert torch.equal(torch.cat([x for (x,) in read(DATA[:, None])]), DATA)


def test_last_batch_is_filled_with_its_own_rows(read):
    assert torch.equal(read(DATA, DATA[:4])[1][0], DATA[[4, 5, 4, 5]])


def test_dim_order_is_kept(read):
    nhwc = DATA.to(memory_format=torch.channels_last)
    assert read(nhwc)[0][0].stride() == nhwc.stride()


def test_keywords_keep_the_examples_value_unless_named(read):
    x, y = DATA[:1], DATA[1:2]
    by_position, by_name = read([(y, 7), {"y": x, "x": y}], x, TwoInTwoOut(), {"y": y})
    assert torch.equal(torch.cat(by_position), torch.cat([y, y]))
    assert torch.equal(torch.cat(by_name), torch.cat([y, x]))


def test_nested_arguments_are_matched_by_key(read):
    a, b = DATA[:1], DATA[1:2]
    ((first, second),) = read([{"b": a, "a": [b], "label": 3}], {"a": [a], "b": b}, nn.Identity())
    assert torch.equal(first, b)
    assert torch.equal(second, a)


def test_samples_are_not_kept_in_memory(read):
    alive = []

    def samples():
        for _ in range(50):
            sample = np.ones((1, 3, 6, 8), np.float32)
            alive.append(weakref.ref(sample))
            assert sum(reference() is not None for reference in alive) <= 3
            yield sample

    assert len(read(samples())) == 50


class NeverRaises(Dataset):
    def __getitem__(self, index):
        return DATA[index % 6]


class Sized(NeverRaises):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


class Streams(Sized, IterableDataset):
    def __iter__(self):
        return itertools.cycle(DATA)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr("pytest_delegation.model.data.MOST_ITEMS", 10)
    monkeypatch.setattr("pytest_delegation.model.data.MOST_BYTES", 20 * DATA[0].nbytes)


@pytest.mark.parametrize("wrap", [lambda data: data, DataLoader], ids=["Dataset", "DataLoader"])
def test_data_with_a_length_is_read_up_to_it_whatever_the_limits(read, low_limits, wrap):
    assert len(read(wrap(Sized(30)))) == 30


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.repeat(DATA[0]),
        lambda: itertools.repeat(DATA[:0]),
        lambda: iter([DATA] * 4),
        NeverRaises,
        lambda: Streams(3),
        lambda: DataLoader(Streams(3)),
    ],
    ids=["generator", "empty batches", "bytes", "no length", "past its length", "DataLoader"],
)
def test_endless_data_is_refused(read, low_limits, make):
    with pytest.raises(DelegationSetupError, match=r"does not seem to end.*10 items.*islice"):
        read(make())


def test_data_that_would_fill_the_disk_is_refused_at_once(read):
    with pytest.raises(DelegationSetupError, match=r"has 10,000,000,000,000 items.*has room for"):
        read(Sized(10**13))


def spoiled(value):
    data = DATA.double()
    data[4, 0, 0, 0] = value
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (iter([]), "used up"),
        (DATA[:0], "empty"),
        (spoiled(torch.nan), "sample 4 holds NaN"),
        (list(spoiled(1e300)), "sample 4 holds infinity"),
        ([DATA, DATA[..., :5]], r"sample 1 has shape \(6, 3, 6, 5\).*Only the batch"),
        (DATA.permute(0, 2, 3, 1).numpy(), "looks like NHWC given for NCHW"),
        ([DATA[0].permute(1, 2, 0)], "looks like NHWC"),
        (DATA.to(torch.uint8), "sample 0 is uint8"),
        ([DATA[:1], "frame.png"], "sample 1 has 0 tensors"),
        ("frames.npy", "not str"),
        (print, "must be a list or generator"),
    ],
)
def test_bad_data_names_the_sample(read, data, message):
    with pytest.raises(DelegationSetupError, match=message):
        read(data)


def test_calibration_sets_the_scales_and_is_read_once(check):
    model, x = Conv(), image()
    narrow = check(model, x)
    # A failing check lowers again to test the layout, from the same single reading.
    wide = check(model, x, calibration=iter([x * 10]), layout="step_slice", max_cycles=1)
    assert wide.layout_is_cause is False
    steps = [result.numerics.comparisons[0].step_size for result in (narrow, wide)]
    assert 8 < steps[1] / steps[0] < 12
    assert [c.sample for c in wide.numerics.comparisons][1] == "the first calibration sample"


def test_all_of_a_split_is_judged(checked_cases):
    check(Conv(), DATA[:1], evaluation=DATA.split(1), target="xnnpack", layouts="given")
    assert torch.equal(torch.cat([each.tensors[0] for each in checked_cases[-1].evaluation]), DATA)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((DATA, DATA + 1), "tuple of 2 items.* 1 item beyond the arguments looks like an input"),
        ((DATA, DATA + 1, LABELS), "Put several samples in a list"),
        ([DATA.split(1)], "sample 0 has 5 items beyond the model's arguments"),
    ],
)
def test_surplus_inputs_are_never_dropped_in_silence(read, data, message):
    with pytest.raises(DelegationSetupError, match=message):
        read(data)


def test_a_split_is_no_sample_of_a_model_with_two_inputs(read):
    with pytest.raises(DelegationSetupError, match="4 items beyond the arguments look like"):
        read(DATA.split(1), (DATA[:1], DATA[:1]), TwoInTwoOut())
