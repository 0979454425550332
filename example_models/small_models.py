"""Small models that each show one thing, with a mended variant where one exists."""

import torch
from torch import Tensor, nn


class KeywordSpotter(nn.Module):
    """With one channel and NHWC strides, ExecuTorch 1.1 and 1.2 leave its pooling on the CPU."""

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, 8, 3, padding=1)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(8, 12)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.relu(self.conv(x))
        x = self.pool(x)
        return self.classifier(x.flatten(1))


class FlattensWithView(nn.Module):
    """`.view` fails as soon as the input is channels-last."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.classifier = nn.Linear(4 * 6 * 6, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.conv(x).view(1, -1))


class FlattensWithReshape(FlattensWithView):
    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.conv(x).reshape(1, -1))


class DenseBlock(nn.Module):
    """ExecuTorch 1.5 and 1.6 delegate all of it, and lose the ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, torch.relu(self.conv(x))], 1)


class PreActivationDenseBlock(DenseBlock):
    """With the ReLU before the convolution, none feeds the concatenation."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.conv(torch.relu(x))], 1)


class Detector(nn.Module):
    """Boxes in pixels and scores from 0 to 1 share one scale, and the scores round away."""

    def __init__(self) -> None:
        super().__init__()
        self.box = nn.Conv2d(3, 4, 1)
        self.score = nn.Conv2d(3, 6, 1)

    def heads(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.sigmoid(self.box(x)) * 640, torch.sigmoid(self.score(x))

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        boxes, scores = self.heads(x)
        return torch.cat([boxes, scores], 1)


class DetectorWithTwoOutputs(Detector):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.heads(x)
