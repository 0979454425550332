"""The smallest models that show each behaviour, since every lowering takes a second or more."""

import torch
from torch import nn

import injected_fault


def image(batch=1, channels=3, size=6):
    return torch.randn(batch, channels, size, size + 2)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.eval()

    def forward(self, x):
        return self.conv(x)


class Sorts(Conv):
    def forward(self, x):
        return torch.sort(self.conv(x)).values


class Coarse(Conv):
    """For ready findings, which give it a poor SQNR."""


class Complete(Conv):
    """For ready findings, which give it every check."""


class Costly(Conv):
    """For ready findings, which take its cycles from an environment variable."""


class Classifies(Conv):
    def forward(self, x):
        return self.conv(x).argmax(1)


class Split(Conv):
    """Two delegates, with a CPU op between them."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(4, 8, 3)

    def forward(self, x):
        return self.head(torch.cumprod(self.conv(x).clamp(-1, 1), 3))


class TwoInTwoOut(Conv):
    def forward(self, x, y):
        features = self.conv(x)
        return features + y, features.relu()


class Branches(Conv):
    def forward(self, x):
        y = self.conv(x)
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))


class Accumulates(Conv):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4, 6, 8))

    def forward(self, x):
        self.total.add_(self.conv(x))
        return self.total + 1


class Streams(nn.Module):
    """Keeps the end of each chunk for the next."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("past", torch.zeros(1, 4, 2))

    def forward(self, x):
        x = torch.cat([self.past, x], 2)
        self.past.copy_(x[..., -2:])
        return self.conv(x)


class Embeds(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(8, 4)
        self.head = nn.Linear(4, 4)

    def forward(self, ids):
        return self.head(self.words(ids))


class OnAGrid(Conv):
    def forward(self, x):
        rows, columns = torch.meshgrid(torch.arange(6), torch.arange(8), indexing="ij")
        grid = torch.stack([columns, rows]).repeat(2, 1, 1)
        return self.conv(x) + grid


class CrashesVela(Conv):
    def forward(self, x):
        return self.conv(x)[:, :0].relu()


class Miscompiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.miscompiled = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        return self.miscompiled(x)


def miscompiled():
    """A model and an input that are delegated fully, and come out wrong."""
    injected_fault.inject()
    return Miscompiled(), image()


class Nicked(nn.Module):
    """One weight of the middle layer is lost, which hardly shows after the pooling."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.nicked = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Conv2d(8, 2, (6, 8))
        nn.init.constant_(self.head.weight, 0.01)
        nn.init.constant_(self.head.bias, 4.0)

    def forward(self, x):
        x = self.stem(x)
        x = self.nicked(x).relu()
        return self.head(x)


def nicked():
    """A model and an input that come out wrong in one layer, and right at the output."""
    injected_fault.inject()
    return Nicked(), image()


def sixteen_bits(spec):
    from executorch.backends.arm.quantizer import arm_quantizer as arm

    return arm.EthosUQuantizer(spec).set_global(arm.get_symmetric_a16w8_quantization_config())
