"""Models of a few ops that feed each other at random, drawn from a seed.

Unlike `random_networks.py`, they are nothing that anyone would train. They put slices, transposes,
reductions and `cat` next to every other op, since that is where Vela joins ops, and can slip.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

MOST_ELEMENTS = 36_000
SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 20, 33]
ACTIVATIONS = [
    *("{x}.relu()", "F.relu6({x})", "{x}.sigmoid()", "{x}.tanh()", "F.gelu({x})", "{x}.abs()"),
    *("F.hardswish({x})", "F.leaky_relu({x}, 0.2)", "-{x}", "{x}.clamp(-0.5, 0.7)", "{x}.exp()"),
    *("{x} * 0.7", "{x} + 0.3", "1 - {x}"),
]
BINARY = [
    "{x} + {y}",
    "{x} - {y}",
    "{y} - {x}",
    "{x} * {y}",
    "{x}.maximum({y})",
    "{x}.minimum({y})",
]
# Only a U85 takes these.
SELECTING = [
    "torch.where({x} > 0.1, {x}, {x} * 0.3)",
    "torch.where({x} >= {y}, {x}, {y} + 1)",
    "torch.where(({x} < 0.5) & ({y} > -0.5), {x}, {y})",
    "torch.where(({x} == {y}) | ~({y} <= 0.2), {x}, -{y})",
]


class Drawn(nn.Module):
    """Its `forward` is `lines`, which name their results t1, t2 and so on."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList()
        self.lines = []

    def finish(self, inputs, outputs):
        body = [*self.lines, f"return {', '.join(outputs)}"]
        self.source = "\n    ".join([f"def forward(self, {', '.join(inputs)}):", *body])
        exec(self.source, scope := {"torch": torch, "F": F})
        self.__class__ = type("Drawn", (Drawn,), {"forward": scope["forward"]})

    def __str__(self):
        return "\n".join([*(f"layers[{n}]: {x}" for n, x in enumerate(self.layers)), self.source])


def convolution(draw, shape):
    channels, kind = shape[1], draw.choice(["dense", "dense", "depthwise", "transposed", "grouped"])
    out = draw.choice([1, 3, 4, 8, 13, 16, 24, 40, 70])
    if len(shape) == 3:
        return nn.Conv1d(channels, out, draw.choice([1, 3, 10]), draw.choice([1, 2, 4]), 1)
    kernel = [draw.choice([1, 1, 2, 3, 3, 5, 9]) for _ in range(2)]
    padding = [draw.choice([0, size // 2]) for size in kernel]
    if kind == "transposed":
        return nn.ConvTranspose2d(channels, out, kernel, draw.choice([1, 2, 2, 3]), padding)
    stride = [draw.choice([1, 1, 1, 2, 2, 3, 4]) for _ in range(2)]
    groups = {"dense": 1, "depthwise": channels, "grouped": 2}[kind]
    out = channels * draw.choice([1, 1, 1, 2]) if kind == "depthwise" else out
    dilation = draw.choice([1, 1, 1, 2, 3])
    return nn.Conv2d(channels, out, kernel, stride, padding, dilation, groups, draw.random() < 0.8)


def thinned(draw, layer):
    """Vela has other formats for weights that are sparse, or have few values."""
    kind, weight = draw.choice(["as is"] * 4 + ["2:4", "few"]), layer.weight.data
    if kind == "2:4":
        weight[:, 1::2] = 0
    elif kind == "few":
        weight.copy_(torch.randint_like(weight, -1, 2) * 0.1)
    return layer


def expression(draw, model, shape, for_u85):
    """Code for one op on `{x}`, which has this shape, and perhaps on another tensor `{y}`."""
    dim, other_dim = (draw.randrange(len(shape)) for _ in range(2))
    start, before = draw.randrange(shape[dim]), ":, " * dim
    stop = draw.randint(start + 1, shape[dim])
    keep, kernel = draw.random() < 0.6, draw.choice([2, 3, 3, 5])
    window = f"{kernel}, {draw.choice([1, 2, 3])}, {draw.choice([0, kernel // 2])}"
    reduction = draw.choice(["amax", "amax", "amin", "sum", "mean", "mean"])

    def layer(made):
        model.layers.append(thinned(draw, made))
        return f"self.layers[{len(model.layers) - 1}]({{x}})"

    kinds = [
        *[lambda: layer(convolution(draw, shape))] * 4,
        *[lambda: layer(nn.Linear(shape[-1], draw.choice([*SIZES, 64, 150])))] * 2,
        *[lambda: draw.choice(ACTIVATIONS)] * 3,
        *[lambda: draw.choice(BINARY + SELECTING * for_u85)] * 3,
        *[lambda: f"{{x}}[{before}{start}:{stop}]"] * 2,
        lambda: draw.choice([f"{{x}}[{before}{start}]", f"{{x}}[{before}{start}::2]"]),
        lambda: f"{{x}}.transpose({dim}, {other_dim})",
        lambda: f"{{x}}.permute({draw.sample(range(len(shape)), len(shape))})",
        lambda: draw.choice([f"{{x}}.flatten({dim})", f"{{x}}.unsqueeze({dim})"]),
        *[lambda: f"{{x}}.{reduction}({dim}, {keep})"] * 3,
        lambda: f"{{x}}.softmax({draw.choice([dim, -1])})",
        *[lambda: f"torch.cat([{draw.choice(['{x}, {y}', '{y}, {x}'])}], {dim})"] * 3,
        lambda: f"F.{draw.choice(['max', 'avg'])}_pool2d({{x}}, {window})",
        lambda: f"F.pad({{x}}, {[draw.randrange(3) for _ in range(4)]})",
        lambda: draw.choice([f"{{x}}.flip({dim})", "{x} @ {y}.mT", "{x}.mean((-2, -1), True)"]),
        lambda: (
            f"F.interpolate({{x}}, scale_factor={draw.choice([2, 2, 4, *[3, 0.5] * for_u85])}, "
            f"mode={draw.choice(['nearest', 'bilinear'][: 1 + for_u85])!r})"
        ),
    ]
    return draw.choice(kinds)()


def random_program(seed, *, for_u85):
    """A model, and the shapes of its inputs."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = [draw.choice(SIZES) for _ in range(draw.choice([1, 2, 3, 3, 3]))]
    shape = [draw.choice([1, 1, 1, 2, 4]), *shape]
    inputs = ["x", "y"][: draw.choice([1, 1, 2])]
    model, values = Drawn(), {name: torch.randn(shape) for name in inputs}
    unread, count = set(inputs), draw.randint(3, 7)
    while len(model.lines) < count:
        x = list(values)[-1] if draw.random() < 0.7 else draw.choice(list(values))
        y, layers = draw.choice(list(values)), len(model.layers)
        try:
            code = expression(draw, model, values[x].shape, for_u85)
            line = code.format(x=x, y=y)
            value = eval(line, {"torch": torch, "F": F, "self": model, **values})
        except (RuntimeError, ValueError, IndexError, NotImplementedError):
            # The op does not suit these shapes.
            value = torch.empty(0)
        if not (0 < value.numel() <= MOST_ELEMENTS and 1 <= value.ndim <= 4):
            del model.layers[layers:]
            continue
        name = f"t{len(model.lines) + 1}"
        model.lines.append(f"{name} = {line}")
        values[name] = value
        unread = unread - {x, y if "{y}" in code else x} | {name}
    computed = [name for name in values if name not in inputs]
    outputs = [name for name in computed if name in unread or draw.random() < 0.08]
    model.finish(inputs, outputs)
    return model.eval(), [tuple(shape)] * len(inputs)
