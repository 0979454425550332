"""Whether `check(program=...)` passes fresh files, and how small a change of weights it catches.

Only the outputs decide here, as they do for a change that a file's weights do not show.
Each file comes from the plain upstream recipe. Arguments pick models by name.

The eight exports are calibrated on the example, on one other sample, on 32 samples, and on data
twice and half as loud, or have integer I/O, one weight scale per tensor, or 16 bits. The check is
told none of that. The script takes about 15 minutes.
"""

import copy
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from executorch.backends.arm import quantizer as arm
from torch import nn

from one_case import check_once, open_session

# isort: split
import plain_recipe
from mlperf_tiny import ARCHITECTURES, initialised
from pytest_delegation.upstream.export_script import flatc_found
from pytest_delegation.upstream.output import muted
from scale import scaled
from workload import OneConvolution

TARGET = "ethos-u55-128"
CHANGES = scaled((0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5), (0.5,))


class OneScore(nn.Sequential):
    input_shape = (1, 16)

    def __init__(self):
        super().__init__(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())


def recipes(example):
    """By name, the arguments of an export. The check is told none of them."""
    generator = torch.Generator().manual_seed(2)
    others = list(torch.randn(32, *example.shape, generator=generator))
    return {
        "the example": {},
        "integer I/O": {"quantized_io": True},
        "one other sample": {"calibration": others[:1]},
        "32 other samples": {"calibration": others},
        "twice as loud": {"calibration": [2 * each for each in others[:8]]},
        "half as loud": {"calibration": [each / 2 for each in others[:8]]},
        "per tensor": {"config": arm.get_symmetric_quantization_config(is_per_channel=False)},
        "16 bits": {"config": arm.get_symmetric_a16w8_quantization_config()},
    }


def exported(model, example, file, **recipe):
    with muted(), flatc_found():
        edge = plain_recipe.lower(copy.deepcopy(model), example, TARGET, **recipe)
        file.write_bytes(edge.to_executorch().buffer)
    return file


def changed(model, share):
    """Each weight moves at random, by this share of its layer's typical weight."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in (each.data for each in model.parameters() if each.ndim > 1):
        weight += share * weight.std(correction=0) * torch.randn(weight.shape, generator=generator)
    return model


def by_outputs(session, model, example, file, **data):
    with patch("pytest_delegation.checks.same_model.exact_evidence", return_value=None):
        return check_once(session, model, example, TARGET, "given", program=file, **data)


def measure(architecture, session, folder):
    torch.manual_seed(1)
    model = initialised(architecture(), architecture.input_shape)
    example = torch.randn(architecture.input_shape)
    files, by_name = {}, recipes(example)
    print(architecture.__name__)
    # No export has seen these.
    held_out = {"evaluation": torch.randn(scaled(64, 4), *example.shape)}
    for number, name in enumerate(scaled(by_name, ["32 other samples"])):
        files[name] = exported(model, example, folder / f"{number}.pte", **by_name[name])
        verdicts = []
        for arguments in ({}, held_out):
            found = by_outputs(session, model, example, files[name], **arguments).against_model
            room = f"{found.sqnr_db - found.least_sqnr_db:+.1f} dB"
            verdicts.append(f"{'passes' if found.matches else 'FAILS'} {room:>9}")
        print(f"  fresh, {name:<17}{verdicts[0]}; on held-out data {verdicts[1]}", flush=True)
    data = by_name["32 other samples"]
    givens = {"the example": {}, "held-out data": held_out, "the calibration data": data}
    for given, arguments in givens.items():
        for share in CHANGES:
            other = changed(model, share)
            result = by_outputs(session, other, example, files["32 other samples"], **arguments)
            if result.is_of_another_model:
                break
        caught = f"{100 * share:g} %" if result.is_of_another_model else "none"
        figures = f"{result.accuracy.sqnr_db} dB, fresh {result.against_model.fresh_sqnr_db} dB"
        print(f"  stale, given {given}: caught from {caught} ({figures})", flush=True)


if __name__ == "__main__":
    with open_session() as session, tempfile.TemporaryDirectory() as folder:
        for architecture in (OneConvolution, OneScore, *ARCHITECTURES):
            if architecture.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(architecture, session, Path(folder))
