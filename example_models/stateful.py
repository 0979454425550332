"""Models that keep state from one call to the next. Their weights are seeded, not trained."""

import torch
from torch import nn


class StreamingSpotter(nn.Module):
    """Scores keywords from one frame of audio features, and from what it has heard so far."""

    def __init__(self, features=10, hidden=16, words=4):
        super().__init__()
        self.hear = nn.Linear(features, hidden)
        self.recall = nn.Linear(hidden, hidden)
        self.score = nn.Linear(hidden, words)

    def forward(self, frame, heard):
        heard = 0.9 * heard + 0.3 * torch.tanh(self.hear(frame) + self.recall(heard))
        return self.score(heard), heard


class Captioner(nn.Module):
    """An encoder that runs once for each image, and a decoder that runs once for each word."""

    def __init__(self, width=16, words=8):
        super().__init__()
        self.look = nn.Conv2d(3, width, 3, stride=2)
        self.read = nn.Linear(words, width)
        self.write = nn.Linear(width, words)

    def encode(self, image):
        return self.look(image).relu().mean((2, 3))

    def decode(self, word, context):
        context = 0.8 * context + 0.5 * torch.tanh(self.read(word))
        return self.write(context), context


class Listener(nn.Module):
    """Keeps its state in a buffer, which `reset` clears between utterances."""

    def __init__(self, features=10, hidden=16, words=4):
        super().__init__()
        self.hear = nn.Linear(features, hidden)
        self.score = nn.Linear(hidden, words)
        self.register_buffer("heard", torch.zeros(1, hidden))

    def reset(self):
        self.heard.zero_()

    def step(self, frame):
        heard = torch.tanh(self.hear(frame) + self.heard)
        self.heard.copy_(heard)
        return self.score(heard)
