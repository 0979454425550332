"""Small networks of common layers, drawn from a seed."""

import random

import torch
from torch import nn

ACTIVATIONS = [
    *[nn.ReLU] * 3,
    *(nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.GELU),
    *(nn.LeakyReLU, nn.ELU, nn.Identity),
]


class Apply(nn.Module):
    """Calls `function(x, *(branch(x) for branch in branches))`."""

    def __init__(self, function, *branches):
        super().__init__()
        self.function = function
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return self.function(x, *[branch(x) for branch in self.branches])


# Rarer layers, which the backend takes apart. Each follows a convolution with 4 channels.
SINGLE_LAYERS = {
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "prelu": lambda: nn.PReLU(4),
    "glu": lambda: nn.GLU(1),
    "log_softmax": lambda: nn.LogSoftmax(1),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d(3),
    "ceil_pool": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "aligned_bilinear": lambda: nn.Upsample((13, 19), mode="bilinear", align_corners=True),
    "grouped_conv": lambda: nn.Conv2d(4, 6, 3, dilation=2, groups=2),
    "pixel_shuffle": lambda: nn.PixelShuffle(2),
    "var": lambda: Apply(lambda x: x.var(3)),
    "cumsum": lambda: Apply(lambda x: x.cumsum(3)),
    "divide": lambda: Apply(lambda x: x / (x * x + 1).sqrt()),
    "where": lambda: Apply(lambda x: torch.where(x > 0.1, x, x * 0.2)),
    "chunks": lambda: Apply(lambda x: torch.stack([a * 2 + 1 for a in x.chunk(2, 1)], 1).sum(1)),
    "chain": lambda: Apply(lambda x: (x + x.tanh()) * x - x * 0.9),
    "round": lambda: Apply(lambda x: (x * 3).floor() + x.round()),
}


def image_block(draw, width):
    """A block, and how many channels it returns."""
    out = draw.choice([4, 6, 8])

    def conv(outputs=width, **options):
        kernel = draw.choice([1, 3])
        layers = [nn.Conv2d(width, outputs, kernel, padding=kernel // 2, **options)]
        layers += [nn.BatchNorm2d(outputs)] * draw.randrange(2)
        return nn.Sequential(*layers, draw.choice(ACTIVATIONS)())

    def squeeze():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1), nn.Sigmoid())

    return draw.choice(
        [
            lambda: (conv(out), out),
            lambda: (conv(out, stride=2), out),
            lambda: (conv(groups=width), width),
            lambda: (nn.ConvTranspose2d(width, out, 2, stride=2), out),
            lambda: (Apply(lambda x, a: torch.relu(x + a), conv()), width),
            lambda: (Apply(lambda x, a, b: x + a - b, conv(), conv()), width),
            lambda: (Apply(lambda x, a: x * a, squeeze()), width),
            lambda: (Apply(lambda x, a: torch.maximum(x, a), conv()), width),
            lambda: (Apply(lambda x, a: torch.cat([x, a], 1), conv(out)), width + out),
            lambda: (Apply(lambda x: (x * 0.5 + 0.25) * 3.0), width),
            lambda: (Apply(lambda x: x.clamp(-1, 2).clamp(max=1.5).abs()), width),
            lambda: (Apply(lambda x: x.transpose(2, 3)), width),
            lambda: (Apply(lambda x: nn.functional.pad(x, (1, 0, 0, 1))[:, :, 1:]), width),
            lambda: (nn.MaxPool2d(3, 2, 1), width),
            lambda: (nn.AvgPool2d(3, 1, 1, count_include_pad=draw.random() < 0.5), width),
            lambda: (nn.Upsample(scale_factor=2, mode=draw.choice(["nearest", "bilinear"])), width),
        ]
    )()


def sequence_block(draw, width):
    out = draw.choice([8, 12])

    def dense(outputs=width):
        return nn.Sequential(nn.Linear(width, outputs), draw.choice(ACTIVATIONS)())

    def attend(x, query, key):
        return x + torch.softmax(query @ key.transpose(1, 2) / 4, -1) @ x

    swap = Apply(lambda x: x.transpose(1, 2))
    return draw.choice(
        [
            lambda: (dense(out), out),
            lambda: (Apply(lambda x, a: x + a, dense()), width),
            lambda: (Apply(lambda x, a, b: a * torch.sigmoid(b), dense(out), dense(out)), out),
            lambda: (Apply(attend, nn.Linear(width, out), nn.Linear(width, out)), width),
            lambda: (nn.LayerNorm(width), width),
            lambda: (nn.Sequential(swap, nn.Conv1d(width, out, 3, padding=1), swap), out),
        ]
    )()


def random_network(seed):
    """A model in training mode, and the shape of its input."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    is_image = draw.random() < 0.65
    width = draw.choice([1, 3, 4] if is_image else [6, 8])
    shape = (1, width, 8, draw.choice([8, 10])) if is_image else (1, draw.choice([5, 8]), width)
    layers = []
    for _ in range(draw.randint(2, 4)):
        block, width = (image_block if is_image else sequence_block)(draw, width)
        layers.append(block)
    if draw.random() < 0.5:
        pool = Apply((lambda x: x.mean((2, 3))) if is_image else (lambda x: x.mean(1)))
        classes = draw.choice([1, 2, 10])
        softmax = nn.Softmax(1) if classes > 1 else nn.Identity()
        head = draw.choice([nn.Identity(), nn.Identity(), nn.Sigmoid(), softmax])
        layers += [pool, nn.Linear(width, classes), head]
    return nn.Sequential(*layers), shape
