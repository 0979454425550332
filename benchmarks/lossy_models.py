"""Seeded models that quantization harms, each in a way of its own."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, hidden, activation):
        super().__init__()
        self.expand = nn.Conv2d(width, hidden, 1)
        self.dw = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.project = nn.Conv2d(hidden, width, 1)
        self.activation = activation

    def forward(self, x):
        return self.project(self.activation(self.dw(self.activation(self.expand(x)))))


class Cnn(nn.Module):
    def __init__(self, blocks=3, width=16, activation=torch.relu):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(Block(width, 2 * width, activation) for _ in range(blocks)))
        self.head = nn.Conv2d(width, 8, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                layer.bias.data *= 0.1

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu()))


class LogCnn(Cnn):
    def forward(self, x):
        return super().forward(torch.log(x + 0.01))


def images(count, size=24):
    return torch.randn(count, 3, size, size)


def loud_channels(seed):
    """One or two channels are 50 to 300 times the rest, and the next layer takes that back."""
    torch.manual_seed(seed)
    model = Cnn(blocks=2 + seed % 3)
    block = model.blocks[seed % len(model.blocks)]
    for channel in range(1 + seed % 2):
        factor = 50 + 250 * torch.rand(())
        first = block.dw if seed % 4 == 3 else block.expand
        first.weight.data[channel] *= factor
        first.bias.data[channel] *= factor
        if first is block.dw:
            block.project.weight.data[:, channel] /= factor
        else:
            block.dw.weight.data[channel] /= factor
    return model.eval(), images(16), images(16)


def mixed_units(seed):
    """One input channel is 30 to 200 times the others, and its weights are smaller to match."""
    torch.manual_seed(seed)
    model = Cnn(blocks=2 + seed % 3)
    units = torch.ones(3, 1, 1)
    units[seed % 3] = 30 + 170 * torch.rand(())
    model.stem.weight.data /= units
    return model.eval(), images(16) * units, images(16) * units


def logarithm(seed):
    torch.manual_seed(seed)
    return LogCnn().eval(), images(16).square() * 2, images(16).square() * 2
