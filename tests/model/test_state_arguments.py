"""`state=` and `methods=`: what the data may look like, and what is refused."""

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError
from pytest_delegation.model.data import interleaved
from stateful import Captioner, Listener, StreamingSpotter

FRAMES = torch.arange(1.0, 6.0).view(5, 1, 1).expand(5, 1, 3)
ZERO = torch.zeros(1, 3)


class Conv(nn.Module):
    """A running sum. It has this name for its ready findings."""

    def forward(self, frame, total):
        return frame, total + frame


def states(call):
    return [float(state[0, 0]) for _, state in call.samples]


@pytest.mark.parametrize(
    "data",
    [
        FRAMES,
        FRAMES[:, 0].numpy(),
        [(frame, torch.tensor(7)) for frame in FRAMES],
        [(frame, torch.full((1, 3), 9.0)) for frame in FRAMES],
        [{"frame": frame} for frame in FRAMES],
    ],
    ids=["stacked", "rows", "labelled", "with a state", "by name"],
)
def test_the_user_gives_only_frames(start_check, checked_cases, data):
    start_check(Conv(), (FRAMES[0], ZERO), state={1: 1}, calibration=data)
    assert states(checked_cases[0]) == [0, 1, 3, 6, 10]


def test_the_state_may_come_first(start_check, checked_cases):
    start_check(Conv(), (ZERO, FRAMES[0]), state={0: 1}, calibration=FRAMES)
    assert [float(state[0, 0]) for state, _ in checked_cases[0].samples] == [0, 1, 3, 6, 10]


def test_without_data_the_example_is_fed_back(start_check, checked_cases):
    start_check(Conv(), (FRAMES[0], ZERO), state={1: 1})
    assert states(checked_cases[0]) == list(range(16))


def test_a_state_keeps_its_layout(start_check, checked_cases):
    image = torch.rand(1, 3, 4, 4)
    result = start_check(Conv(), (image, image * 0), state={1: 1}, layout="channels_last")
    assert [tensor.is_canonical for tensor in result.inputs] == [False, True]


@pytest.mark.parametrize(
    ("totals", "given", "found"),
    [
        ([0, 1, 3, 6, 10], None, {1: 1}),
        ([0, 1, 3, 0, 4], None, {1: 1}),
        ([0, 1, 3, 6, 10], {}, {}),
        ([0, 5, 2, 9, 1], None, None),
        ([0, 0, 0, 0, 0], None, None),
    ],
    ids=["a rollout", "two recordings", "switched off", "unrelated", "constant"],
)
def test_the_data_shows_the_state(start_check, checked_cases, totals, given, found):
    data = [(frame, ZERO + total) for frame, total in zip(FRAMES, totals, strict=True)]
    start_check(Conv(), data[0], calibration=data, state=given)
    assert checked_cases[0].method.state == found
    assert states(checked_cases[0]) == totals


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([1], "state must be a dict of positions"),
        ({"heard": 1}, "state must be a dict of positions"),
        ({2: 1}, "state names input 2, which is no tensor"),
        ({1: 2}, "state names output 2, and the model returns 2 outputs"),
        ({1: 0}, r"output 0, float32 of shape \(1, 4\), back as input 1, float32 of shape"),
    ],
)
def test_a_wrong_state_is_refused(start_check, state, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(StreamingSpotter(), (torch.ones(1, 10), torch.zeros(1, 16)), state=state)


def test_a_state_that_overflows_is_refused(start_check):
    with pytest.raises(DelegationSetupError, match="became NaN or infinite"):
        start_check(Conv(), (ZERO + 3e38, ZERO), state={1: 1})


STEP = {"step": torch.ones(1, 10)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["step"]}, "methods must be a dict"),
        ({"methods": {"stpe": ()}}, "'stpe'.*'step'"),
        ({"methods": {"step": ()}}, r"In the method step: The inputs do not fit Listener\.step"),
        ({"methods": {"reset": ()}}, "holds no tensor"),
        ({"methods": STEP, "inputs": ZERO}, "inputs cannot go with methods"),
        ({"methods": STEP, "calibration": [ZERO]}, "calibration is a dict by the methods' names"),
        ({"methods": STEP, "state": {0: 0}}, "state is a dict by the methods' names"),
        ({"methods": STEP, "evaluation": {"stop": []}}, "method in evaluation"),
        ({"methods": STEP, "calibration": {"step": [ZERO]}}, "In the method step: Calibration"),
        ({"methods": STEP, "numerics": "fvp"}, "calls only one method"),
    ],
)
def test_wrong_methods_are_refused(start_check, options, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(Listener().eval(), **{"inputs": None, **options})


def test_a_layout_applies_to_all_methods(start_check, checked_cases):
    model = type("Conv", (Captioner,), {"again": Captioner.encode})().eval()
    image = torch.rand(1, 3, 8, 8)
    result = start_check(model, None, methods={"encode": image, "again": image}, layout="permute")
    assert [tensor.is_canonical for tensor in result.inputs] == [False, False]


def test_methods_take_turns_by_their_numbers_of_samples():
    order = interleaved({"reset": [0], "encode": [0, 1], "decode": range(4)})
    assert "".join(method[0] for method, _ in order) == "reddedd"
