"""For each rewrite, the code that a failure prints is pasted into the model, which then passes.

Each model has several ops at fault, since the number of lowerings is what takes the time.
"""

from dataclasses import dataclass

import pytest
import torch

from installed import EXECUTORCH
from pasting import load, pasted
from pytest_delegation.diagnose.rewrites.registry import REWRITES
from pytest_delegation.diagnose.source import rewrite_fixes
from support import describe_failure

IMAGE, SEQUENCE, VOLUME = (1, 2, 6, 6), (1, 2, 6), (1, 2, 2, 4, 4)
OLDEST, NEWEST = (1, 1), (1, 6)

_SOURCE = """\
import torch
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = {stem}
        self.norm = nn.BatchNorm2d(2)
        {layers}

    def forward(self, given):
        x = self.stem(given)
        return [
            {calls}
        ]

torch.manual_seed(0)
model = Model().eval()
"""


@dataclass
class Faults:
    # By the rewrite that mends it: a layer, or an expression.
    ops: dict[str, str]
    shape: tuple[int, ...] = IMAGE
    releases: tuple[tuple[int, int], ...] = (NEWEST,)
    target: str = "ethos-u55-128"

    def source(self):
        layers = {name: text for name, text in self.ops.items() if text.startswith("nn.")}
        size = self.shape[-1]
        return _SOURCE.format(
            stem="nn.Conv2d(2, 2, 1)" if self.shape == IMAGE else f"nn.Linear({size}, {size})",
            layers="\n        ".join(f"self.{name} = {text}" for name, text in layers.items()),
            calls="\n            ".join(
                f"self.{name}(x)," if name in layers else f"{text},"
                for name, text in self.ops.items()
            ),
        )


GROUPS = {
    "on_both_releases": Faults(
        {
            "smaller_pools": "nn.AvgPool2d(4)",
            "pool_as_adaptive": "nn.AvgPool2d(6)",
            "nearest_by_repeating": "nn.Upsample(scale_factor=3)",
            "padded_first": "nn.Conv2d(2, 2, 3, 4, 1)",
            "transposed_as_convolution": "nn.ConvTranspose2d(2, 2, 3, 3)",
            "relu_as_clamp": "torch.cat([given, torch.relu(self.stem(given))], 1)",
            "grid_computed_once": "x + torch.stack(torch.meshgrid(*[torch.arange(6)] * 2))",
        },
        releases=(OLDEST, NEWEST),
    ),
    "activations": Faults(
        {
            "bounded_relu_as_clamp": "torch.cat([given, F.relu6(self.stem(given))], 1)",
            "rrelu_as_leaky_relu": "nn.RReLU()",
            "mish_from_sigmoid": "F.mish(x.sin())",
            "log_sigmoid_from_sigmoid": "nn.LogSigmoid()",
            "softshrink_as_clamp": "nn.Softshrink(0.1)",
            "threshold_as_clamp": "nn.Threshold(0.1, 0.1)",
        }
    ),
    "arithmetic": Faults(
        {
            "square_as_product": "x.square()",
            "power_as_exp": "2**x",
            "other_base_as_log": "x.exp().log2()",
            "trunc_from_floor_and_ceil": "(x * 4).trunc()",
            "lerp_written_out": "torch.lerp(x, given, weight=0.3)",
            "addcmul_written_out": "x.addcmul(given, x, value=2)",
            "hypot_written_out": "x.hypot(given)",
            "logaddexp_from_sigmoid": "torch.logaddexp(x, other=given)",
        }
    ),
    "reductions": Faults(
        {
            "extreme_of_all": "x.max()",
            "std_from_variance": "x.std(2)",
            "logsumexp_written_out": "x.logsumexp(2)",
            "product_of_slices": "x.prod(1)",
            "diff_of_slices": "x.diff()",
            "distance_written_out": "F.pairwise_distance(x, given)",
        }
    ),
    "normalization": Faults(
        {
            "instance_norm_as_group_norm": "nn.InstanceNorm2d(2, affine=True)",
            "rms_norm_written_out": "nn.RMSNorm(6)",
            "normalize_written_out": "F.normalize(x, dim=2)",
            "response_norm_with_2d_pool": "nn.LocalResponseNorm(2)",
        }
    ),
    "images": Faults(
        {
            "pool_as_reduction": "nn.AdaptiveMaxPool2d(1)",
            "pool_then_slice": "nn.AvgPool2d(2, 4)",
            "bilinear_as_blur": 'nn.Upsample(scale_factor=2, mode="bilinear")',
            "resize_by_matrices": 'F.interpolate(x, (7, 9), mode="bicubic", align_corners=True)',
            "unfold_as_convolution": "nn.Unfold(2)",
            "fold_as_convolution": "F.fold(x.reshape(1, 8, 9), 4, 2)",
        }
    ),
    "shapes": Faults(
        {
            "narrow_as_slice": "x.narrow(2, 1, 3)",
            "flip_as_slices": "x[..., :2].flip(3)",
            "rotation_as_slices": "x[..., :2].rot90(1, (2, 3))",
            "fixed_index_as_slices": "x[:, [1, 0]]",
            "windows_as_slices": "x.unfold(3, 4, 2)",
            "triangle_as_mask": "x.tril(-1)",
            "diagonal_as_slices": "x[..., :2].diagonal(0, 2, 3)",
            "shuffle_as_transpose": "nn.ChannelShuffle(2)",
        }
    ),
    "aliases": Faults(
        {
            "by_its_usual_name": "x.swapaxes(1, 3)",
            "one_bound_as_clamp": "x.clamp_min(0.1)",
            "extreme_of_two": "x.max(given)",
            "shorthand_written_out": "torch.rsub(x, given)",
            "transposed_as_permutation": "x.mT",
            "shape_as_reshape": "x.ravel()",
            "broadcast_as_expand": "x[:, :1].expand_as(given)",
            "stack_as_cat": "torch.hstack([x, given])",
            "sections_as_split": "x.tensor_split(2, 1)",
        }
    ),
    "ceil_mode": Faults(
        {"pool_without_ceil_mode": "F.max_pool2d(x.relu(), 3, 2, ceil_mode=True)"},
        target="cortex-m55",
    ),
    "sequences": Faults(
        {"pool_in_2d": "nn.MaxPool1d(3, 2, 1)", "lp_pool_of_squares": "F.lp_pool2d(x[None], 2, 2)"},
        SEQUENCE,
    ),
    "negation": Faults({"negation_as_product": "torch.cat([given, x * 8], 1), -given"}),
    "cells": Faults({"cell_from_linear": "nn.GRUCell(6, 3)"}, (1, 6)),
    "volumes": Faults(
        {"conv3d_as_2d": "nn.Conv3d(2, 2, 2)", "pool_3d_as_2d": "nn.AvgPool3d(2)"}, VOLUME
    ),
    "choices": Faults(
        {
            "threshold_as_where": "nn.Threshold(0.1, -1.0)",
            "hardshrink_as_where": "nn.Hardshrink()",
        },
        target="ethos-u85-256",
    ),
    "activations_of_old": Faults(
        {
            "prelu_as_clamps": "nn.PReLU(2)",
            "celu_as_elu": "nn.CELU(0.5)",
            "selu_as_elu": "nn.SELU()",
            "softplus_from_sigmoid": "nn.Softplus()",
            "batch_norm_written_out": "self.norm(x.sin())",
            "attention_written_out": "F.scaled_dot_product_attention(x, given, x.sin())",
        },
        releases=(OLDEST,),
    ),
    "shapes_of_old": Faults(
        {
            "flip_as_slices": "x.flip(1)",
            "roll_as_slices": "x.roll(2, 3)",
            "step_from_reshape": "x[..., 1::2]",
            "pad_from_slices": "nn.ReflectionPad2d(1)",
            "pool_then_reshape": "nn.AvgPool2d(2, 4)",
            "extreme_by_halving": "x.amax(1)",
            "resize_by_matrices": 'nn.Upsample(scale_factor=2, mode="bilinear")',
            "nearest_by_repeating": "nn.Upsample(scale_factor=2)",
        },
        releases=(OLDEST,),
    ),
    "positions": Faults(
        {"positions_as_slice": "x + F.embedding(torch.arange(2), self.stem.weight)"}, (1, 2, 4)
    ),
    "sliced_batch": Faults(
        {"normalize_apart": "F.normalize(x[:, :, 1].reshape(4, 1, 2, 5), dim=-1)"},
        (1, 4, 3, 2, 5),
        target="ethos-u85-256",
    ),
    "sliced_queries": Faults(
        {
            "normalize_in_steps": "torch.matmul(*[F.normalize(t, dim=-1).transpose(2, 2 + n) "
            "for n, t in enumerate(x.view(1, 16, 2, 2, 12).permute(2, 0, 3, 4, 1).unbind(0))])"
        },
        (1, 16, 48),
        target="ethos-u85-256",
    ),
    "errors_of_old": Faults(
        {"pool_with_stride": "F.max_pool2d(x, 2)", "negative_pad_as_slice": "F.pad(x, (-1, -1))"},
        releases=(OLDEST,),
    ),
    "recurrent": Faults(
        {"layers_from_linear": "nn.GRU(6, 3, batch_first=True)"}, SEQUENCE, releases=(OLDEST,)
    ),
}


# All groups together are a sweep of many minutes. Run them after a change to a rewrite.
IN_CI = ("activations", "aliases", "ceil_mode", "on_both_releases", "shapes")


def test_every_rewrite_is_among_these():
    covered = {name for faults in GROUPS.values() for name in faults.ops}
    assert covered == {rewrite.write.__name__ for rewrite in REWRITES}


@pytest.mark.parametrize(
    "group",
    [
        pytest.param(name, marks=pytest.mark.plumbing if name in IN_CI else pytest.mark.slow)
        for name, each in GROUPS.items()
        if EXECUTORCH in each.releases
    ],
)
def test_the_printed_code_passes_once_it_is_pasted(check, tmp_path, monkeypatch, group):
    monkeypatch.setattr("pytest_delegation.diagnose.STRATEGIES", (rewrite_fixes,))
    monkeypatch.setattr("pytest_delegation.diagnose.MOST_TRIALS", 12)
    # Each rewrite is to be seen here, also where another is cheaper.
    monkeypatch.setattr(
        "pytest_delegation.diagnose.source.Rewriter.make_cheaper", lambda self: None
    )
    monkeypatch.setattr("pytest_delegation.diagnose.source.folded_constants", lambda failed: None)
    faults = GROUPS[group]
    source = faults.source()
    inputs = torch.randn(faults.shape)
    if "cortex" in faults.target:
        inputs = inputs.to(memory_format=torch.channels_last)

    failure = check(load(source, tmp_path).model, inputs, target=faults.target, fixes=True)
    text = describe_failure(failure)
    summaries = {rewrite.write.__name__: rewrite.summary for rewrite in REWRITES}
    found = [fix.summary for fix in failure.fixes if fix.status == "delegated"]
    assert len(found) == len(faults.ops), text
    for summary, name in zip(found, faults.ops, strict=True):
        assert summary.endswith(summaries[name]), text

    mended = check(load(pasted(text, source), tmp_path).model, inputs, target=faults.target)
    assert mended.status == "delegated", describe_failure(mended)
    assert (mended.estimates and mended.estimates.cycles) == failure.fixes[0].cycles
    assert mended.memory.ram_bytes == failure.fixes[0].ram_bytes
