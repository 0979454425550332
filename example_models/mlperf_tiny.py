"""The four MLPerf Tiny architectures, with random weights."""

import torch
from torch import Tensor, nn


def conv_block(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def separable_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        conv_block(inputs, inputs, stride=stride, groups=inputs),
        conv_block(inputs, outputs, kernel=1),
    )


class DSCNN(nn.Module):
    """Keyword spotting on 49 frames of 10 MFCCs."""

    input_shape = (1, 1, 49, 10)

    def __init__(self, blocks: int = 4) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 64, (10, 4), stride=2, padding=(5, 1), bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(),
        )
        self.blocks = nn.Sequential(*(separable_block(64, 64) for _ in range(blocks)))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(64, 12)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.stem(x))
        x = self.pool(x)
        return self.classifier(x.flatten(1))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_block(inputs, outputs, stride=stride),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class ResNet8(nn.Module):
    """Image classification. The reference model's `AvgPool2d(8)` does not fit a U55."""

    input_shape = (1, 3, 32, 32)

    def __init__(self, pool: nn.Module | None = None) -> None:
        super().__init__()
        self.stem = conv_block(3, 16)
        self.blocks = nn.Sequential(
            ResidualBlock(16, 16, 1), ResidualBlock(16, 32, 2), ResidualBlock(32, 64, 2)
        )
        self.pool = pool or nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.stem(x))
        x = self.pool(x)
        return self.classifier(x.flatten(1))


class MobileNetV1(nn.Module):
    """Visual wake words, at width 0.25."""

    input_shape = (1, 3, 96, 96)

    def __init__(self) -> None:
        super().__init__()
        widths = [8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256]
        strides = [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1]
        self.stem = conv_block(3, widths[0], stride=2)
        self.blocks = nn.Sequential(*map(separable_block, widths, widths[1:], strides))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(widths[-1], 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.stem(x))
        x = self.pool(x)
        return self.classifier(x.flatten(1))


class Autoencoder(nn.Module):
    """Anomaly detection on five frames of 128 mel bands."""

    input_shape = (1, 640)

    def __init__(self) -> None:
        super().__init__()
        widths = [640, 128, 128, 128, 128, 8, 128, 128, 128, 128]
        self.hidden = nn.Sequential(*map(self.dense_block, widths, widths[1:]))
        self.output = nn.Linear(widths[-1], 640)

    @staticmethod
    def dense_block(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x))


ARCHITECTURES = [DSCNN, ResNet8, MobileNetV1, Autoencoder]


def initialised(model: nn.Module, input_shape: tuple[int, ...]) -> nn.Module:
    """Stand in for training, and return the model in eval mode.

    With default statistics a deep network gives one output for every input, and
    comparing outputs would prove nothing. So BatchNorm learns from one random batch.
    """
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, *input_shape[1:]))
    return model.eval()
