"""Cold, warm and uncached checks find the same, for random small models and settings."""

import random
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import torch
from torch import nn

from installed import EXECUTORCH
from tiny_models import image

pytestmark = pytest.mark.plumbing


class Sort(nn.Module):
    def forward(self, x):
        return x.sort().values


class Frozen(nn.Conv2d):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


LAYERS = {
    "conv": lambda: nn.Conv2d(3, 3, 3, padding=1),
    "frozen": lambda: Frozen(3, 3, 1),
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "pool": lambda: nn.AdaptiveAvgPool2d(1),
    "sort": Sort,
}
SETTINGS = {
    "target": ["ethos-u55-128", "ethos-u85-256", "xnnpack"],
    "layout": ["contiguous", "channels_last", "step_slice"],
    "quantized_io": [False, True],
    "strict": [True, False],
    "tolerance": [None, 0],
    "numerics": ["host", "off"],
    "calibration": [None, "wider"],
    "gradients": [True, False],
    "default_dtype": [torch.float32, torch.float64],
    "threads": [1, 3],
}


def checked(check, model, x, chosen, session):
    options = dict(chosen)
    options["calibration"] = options["calibration"] and x * 2
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.float32)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(torch.set_grad_enabled(options.pop("gradients")))
        torch.set_default_dtype(options.pop("default_dtype"))
        torch.set_num_threads(options.pop("threads"))
        return check(model, x, session=session, **options)


# test_cache.py changes each of these too, at less cost.
ALSO_ELSEWHERE = ("quantized_io", "strict", "tolerance", "numerics", "calibration")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (name in ALSO_ELSEWHERE))
        for seed, name in enumerate(SETTINGS)
    ],
)
def test_cold_warm_and_uncached_findings_agree(check, make_session, seed):
    """Two checks differ in one setting, so that a key which lacks it mixes them up."""
    draw = random.Random(seed)
    layers = [draw.choice(["conv", "frozen"]), *draw.choices(list(LAYERS), k=draw.randint(0, 2))]
    model, x = nn.Sequential(*(LAYERS[name]() for name in layers)).eval(), image()
    # The first value is the likeliest, so that many models get through all stages.
    shared = {name: draw.choice([values[0], *values]) for name, values in SETTINGS.items()}
    # With these values both checks might fail in a stage, and then nothing would be compared.
    shared["default_dtype"] = torch.float32
    if shared["target"] == "xnnpack":
        shared["quantized_io"] = False
    varied = list(SETTINGS)[seed % len(SETTINGS)]
    pair = [shared | {varied: value} for value in draw.sample(SETTINGS[varied], 2)]

    cached, uncached = make_session(), make_session(no_cache=True)
    with closing(cached), closing(uncached):
        cold, warm, expected = (
            [checked(check, model, x, chosen, session) for chosen in pair]
            for session in (cached, cached, uncached)
        )
    assert not any(result.reused for result in [cold[0], *expected])
    # Only a float32 model under another default dtype may fail in a stage.
    for chosen, result in zip(pair, warm, strict=True):
        assert result.reused or (result.error and chosen["default_dtype"] == torch.float64)
    if EXECUTORCH < (1, 6) and all(result.error for result in expected):
        pytest.skip("this release cannot lower the model that was drawn")
    assert any(result.reused and not result.error for result in warm)
    for results in (cold, warm):
        assert [replace(result, reused=False, not_cached=None) for result in results] == expected
