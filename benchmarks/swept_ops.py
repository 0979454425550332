"""The layers and functions of `torch.nn`, and the common tensor methods, each behind one layer."""

import torch
import torch.nn.functional as F
from torch import nn

IMAGE, SEQUENCE, VOLUME = (1, 4, 12, 12), (1, 4, 12), (1, 4, 4, 6, 6)

# As a user would write them, by the shape of their input.
_LAYERS = {
    IMAGE: """
        ELU(); CELU(); SELU(); GELU(); GELU("tanh"); GLU(1); Hardshrink(); Hardsigmoid()
        Hardswish(); Hardtanh(); LeakyReLU(); LogSigmoid(); Mish(); PReLU(); PReLU(4); ReLU()
        ReLU6(); RReLU(); SiLU(); Sigmoid(); Softplus(); Softshrink(); Softsign(); Tanh()
        Tanhshrink(); Threshold(0.0, 0.0); Threshold(0.1, -1.0); Softmax(1); Softmin(1)
        Softmax2d(); LogSoftmax(1); Dropout(); Dropout2d(); AlphaDropout(); Identity()
        Conv2d(4, 4, 3); Conv2d(4, 4, 3, groups=4); Conv2d(4, 4, 3, groups=2)
        Conv2d(4, 4, 3, dilation=3); Conv2d(4, 4, 4, stride=4); Conv2d(4, 4, 7, 4, 3)
        Conv2d(4, 4, 3, 5); Conv2d(4, 4, 4, padding="same")
        Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        ConvTranspose2d(4, 4, 2, 2); ConvTranspose2d(4, 4, 3, 2, 1, 1); ConvTranspose2d(4, 4, 3, 3)
        ConvTranspose2d(4, 4, 8, 4, 2); ConvTranspose2d(4, 4, 3, dilation=2)
        ConvTranspose2d(4, 4, 4, 2, 1, groups=4); Linear(12, 5)
        MaxPool2d(2); MaxPool2d(3, 2, 1); MaxPool2d(4); MaxPool2d(5); MaxPool2d(3, 4)
        MaxPool2d(3, 1, dilation=2); MaxPool2d(3, 2, ceil_mode=True); AvgPool2d(2)
        AvgPool2d(3, 2, 1); AvgPool2d(4); AvgPool2d(5); AvgPool2d(12); AvgPool2d(3, 4)
        AvgPool2d(3, 2, 1, count_include_pad=False); AvgPool2d(2, divisor_override=1)
        LPPool2d(2, 2); AdaptiveAvgPool2d(1); AdaptiveAvgPool2d(3); AdaptiveAvgPool2d(5)
        AdaptiveAvgPool2d((1, None)); AdaptiveMaxPool2d(1); AdaptiveMaxPool2d(3)
        FractionalMaxPool2d(2, 6); ZeroPad2d(1); ConstantPad2d(1, 0.5); ReflectionPad2d(2)
        ReplicationPad2d(2); CircularPad2d(2); BatchNorm2d(4); InstanceNorm2d(4); GroupNorm(2, 4)
        LayerNorm(12); RMSNorm(12); LocalResponseNorm(3); PixelShuffle(2); PixelUnshuffle(2)
        ChannelShuffle(2); Upsample(scale_factor=2); Upsample(scale_factor=3); Upsample((24, 36))
        Upsample(scale_factor=1.5); Upsample(scale_factor=0.5)
        Upsample(scale_factor=2, mode="nearest-exact"); Upsample(scale_factor=2, mode="bilinear")
        Upsample(scale_factor=4, mode="bilinear"); Upsample(scale_factor=0.5, mode="bilinear")
        UpsamplingBilinear2d(scale_factor=2); Upsample(scale_factor=2, mode="bicubic")
        Upsample(scale_factor=0.5, mode="area"); Flatten(); Unflatten(1, (2, 2)); Unfold(2)
    """,
    SEQUENCE: """
        Conv1d(4, 4, 3); Conv1d(4, 4, 7, 4, 3); ConvTranspose1d(4, 4, 2, 2)
        ConvTranspose1d(4, 4, 3, 3); MaxPool1d(2); MaxPool1d(4); AvgPool1d(2); AvgPool1d(4)
        AdaptiveAvgPool1d(1); AdaptiveMaxPool1d(1); BatchNorm1d(4); InstanceNorm1d(4)
        ReflectionPad1d(2); ReplicationPad1d(2); Upsample(scale_factor=2)
        Upsample(scale_factor=2, mode="linear"); Fold((4, 5), 2); RNN(12, 4, batch_first=True)
        GRU(12, 4, batch_first=True); LSTM(12, 4, batch_first=True)
        TransformerEncoderLayer(12, 2, 16, batch_first=True)
    """,
    VOLUME: """
        Conv3d(4, 4, 3); Conv3d(4, 4, (1, 3, 3)); ConvTranspose3d(4, 4, 2, 2); MaxPool3d(2)
        AvgPool3d(2); AdaptiveAvgPool3d(1); BatchNorm3d(4); Upsample(scale_factor=2)
    """,
    (1, 12): "RNNCell(12, 4); GRUCell(12, 4); LSTMCell(12, 4)",
}
_CALLS = """
    F.max_pool2d(x, 2); F.avg_pool2d(x, 2); F.normalize(x); F.cosine_similarity(x, x.relu())
    F.pairwise_distance(x, x.relu()); F.scaled_dot_product_attention(x, x, x)
    F.grid_sample(x, x[:, 0, :, :, None].expand(-1, -1, -1, 2)); F.pad(x, (-1, -1))
    torch.cat([x, x.sin()], 1); torch.stack([x, x.sin()]); torch.where(x > 0, x, x.sin())
    torch.einsum("nchw,ncvw->nchv", x, x); x + torch.arange(12); x @ x; x * x.sin(); x - x.sin()
    x / (x.abs() + 1); 1 - x; -x; x**2; x**3; 2**x; x % 2; x // 2; x * (x > 0)
    x.maximum(x.sin()); x.minimum(x.sin()); x.clamp(-1, 1); x.abs(); x.sign(); x.exp(); x.exp2()
    x.expm1(); (x.abs() + 1).log(); (x.abs() + 1).log2(); (x.abs() + 1).log10(); x.abs().log1p()
    x.abs().sqrt(); (x.abs() + 1).rsqrt(); (x.abs() + 1).reciprocal(); x.square(); x.cos()
    x.atan(); x.sinh(); x.erf(); x.floor(); x.ceil(); x.round(); x.trunc(); x.frac()
    x.lerp(x.sin(), 0.3); x.addcmul(x, x.sin()); x.hypot(x.sin()); x.atan2(x.cos())
    x.logaddexp(x.sin()); x.masked_fill(x > 0, 0.5); x.sum(1); x.mean(); x.mean((2, 3))
    x.amax(1); x.amin(1); x.max(); x.min(); x.max(1).values; x.min(1).values; x.argmax(1)
    x.argmin(1); x.prod(1); x.var(1); x.std(1); x.norm(dim=1); x.norm(1, dim=1); x.logsumexp(1)
    x.cumsum(3); x.cumprod(1); x.diff(); x.median(1).values; x.sort().values; x.topk(2).values
    x.flip(1); x.flip((2, 3)); x.roll(2, 3); x.rot90(1, (2, 3)); x.permute(0, 2, 3, 1)
    x.transpose(1, 3); x.reshape(4, -1); x.squeeze(0); x[:, :, None].expand(-1, -1, 2, -1, -1)
    x.repeat(1, 2, 1, 1); x.repeat_interleave(2, 1); x.chunk(2, 1); x.unbind(1); x[:, 1]
    x[:, 1:3]; x[..., ::2]; x[:, [2, 0, 1]]; x.index_select(1, torch.tensor([2, 0]))
    x.unfold(3, 4, 2); x.tril(); x.triu(); x.diagonal(0, 2, 3); x.clone(); x + torch.ones_like(x)
    x.narrow(1, 1, 2)
"""


class Swept(nn.Module):
    def __init__(self, text, shape):
        super().__init__()
        self.shape = shape
        self.stem = nn.Conv2d(4, 4, 1) if shape == IMAGE else nn.Linear(shape[-1], shape[-1])
        is_layer = text.startswith("nn.")
        self.op = eval(
            text if is_layer else f"lambda x: {text}", {"torch": torch, "F": F, "nn": nn}
        )
        self.eval()

    def forward(self, x):
        return self.op(self.stem(x))


def swept_ops():
    """The text of each op, and the shape of its input."""
    layers = [(f"nn.{text}", shape) for shape, block in _LAYERS.items() for text in _split(block)]
    return layers + [(text, IMAGE) for text in _split(_CALLS)]


def _split(block):
    return [text.strip() for line in block.strip().splitlines() for text in line.split(";")]
