"""A keyword spotter that streams, and an encoder with a decoder."""

import pytest
import torch

from stateful import Captioner, StreamingSpotter


@pytest.mark.fully_delegated("ethos-u55-128", layouts=["contiguous"], min_sqnr=15)
def test_streaming_keyword_spotter(delegation):
    # The frames of one recording, in their order. The check feeds the state back itself.
    frames = torch.randn(48, 10)
    silence = torch.zeros(1, 16)

    result = delegation.check(
        StreamingSpotter().eval(), (frames[:1], silence), state={1: 1}, calibration=frames
    )

    assert "output 0, late steps" in [output.name for output in result.accuracy.outputs]


@pytest.mark.fully_delegated("ethos-u55-128", layouts=["channels_last"], max_cycles=5_000)
def test_encoder_and_decoder(delegation):
    images, words = torch.rand(4, 3, 12, 12), torch.eye(8).repeat(3, 1)
    model = Captioner().eval()

    result = delegation.check(
        model,
        methods={"encode": images[:1], "decode": (words[:1], model.encode(images[:1]))},
        calibration={"encode": images, "decode": words},
        state={"decode": {1: 1}},
    )

    # The decoder runs once for each word, so its cycles matter most.
    cycles = {method.name: method.cycles for method in result.methods}
    assert cycles["decode"] < cycles["encode"]
