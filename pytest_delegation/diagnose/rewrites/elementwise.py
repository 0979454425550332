"""Activations, other functions of single elements, and products."""

import math

import torch

from ..ops import Op
from .registry import rewrite

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# From here on, softplus and the identity are equal in float32.
_SOFTPLUS_IS_LINEAR = 15


@rewrite("as a clamp", "relu")
def relu_as_clamp(op: Op) -> str:
    return "x.clamp(min=0)"


@rewrite("as a clamp", "relu6", "hardtanh")
def bounded_relu_as_clamp(op: Op) -> str:
    return f"x.clamp({op.get('min_val', 0)}, {op.get('max_val', 6)})"


@rewrite("as two clamps", "prelu")
def prelu_as_clamps(op: Op) -> str:
    return f"x.clamp(min=0) + x.clamp(max=0) * weight.reshape(-1{', 1' * (len(op.shape) - 2)})"


@rewrite("as a leaky ReLU", "rrelu")
def rrelu_as_leaky_relu(op: Op) -> str | None:
    return None if op["training"] else f"F.leaky_relu(x, {(op['lower'] + op['upper']) / 2})"


# The next two rewrites keep to an alpha of 1, the only one that ExecuTorch 1.1 computes correctly.
@rewrite("as a scaled ELU", "celu")
def celu_as_elu(op: Op) -> str | None:
    alpha = op["alpha"]
    if alpha == 1:
        return "F.elu(x)"
    return f"F.elu(x * {1 / alpha}) * {alpha}" if alpha > 0 else None


@rewrite("as a scaled ELU", "selu")
def selu_as_elu(op: Op) -> str:
    return f"(x.clamp(min=0) + F.elu(x.clamp(max=0)) * {_SELU_ALPHA}) * {_SELU_SCALE}"


@rewrite("from a sigmoid", "softplus")
def softplus_from_sigmoid(op: Op) -> str | None:
    beta = op["beta"]
    if op["threshold"] < _SOFTPLUS_IS_LINEAR or beta <= 0:
        return None
    if beta == 1:
        return "x.clamp(min=0) - x.abs().sigmoid().log()"
    return f"x.clamp(min=0) - (x.abs() * {beta}).sigmoid().log() * {1 / beta}"


@rewrite("from a sigmoid", "mish")
def mish_from_sigmoid(op: Op) -> str:
    return "x * (x.clamp(min=0) - x.abs().sigmoid().log()).tanh()"


@rewrite("from a sigmoid", "log_sigmoid")
def log_sigmoid_from_sigmoid(op: Op) -> str:
    return "x.clamp(max=0) + x.abs().sigmoid().log()"


@rewrite("as a clamp", "softshrink")
def softshrink_as_clamp(op: Op) -> str:
    return f"x - x.clamp({-op['lambd']}, {op['lambd']})"


@rewrite("as a clamp", "threshold")
def threshold_as_clamp(op: Op) -> str | None:
    return f"x.clamp(min={op['value']})" if op["threshold"] == op["value"] else None


@rewrite("as a choice between tensors", "threshold")
def threshold_as_where(op: Op) -> str:
    return f"torch.where(x > {op['threshold']}, x, torch.full_like(x, {op['value']}))"


@rewrite("as a choice between tensors", "hardshrink")
def hardshrink_as_where(op: Op) -> str:
    return f"torch.where(x.abs() > {op['lambd']}, x, torch.full_like(x, 0))"


# Functions of single elements, and products.


@rewrite("as a product", "square")
def square_as_product(op: Op) -> str:
    return "x * x"


@rewrite("as a product", "neg")
def negation_as_product(op: Op) -> str:
    return "x * -1"


@rewrite("as exp", "exp2", "pow")
def power_as_exp(op: Op) -> str | None:
    base = 2 if op.name == "exp2" else op["self"]
    return f"(x * {math.log(base)}).exp()" if isinstance(base, int | float) and base > 0 else None


@rewrite("as log", "log2", "log10")
def other_base_as_log(op: Op) -> str:
    return f"x.log() * {1 / math.log(int(op.name.removeprefix('log')))}"


@rewrite("from floor and ceil", "trunc", "frac")
def trunc_from_floor_and_ceil(op: Op) -> str:
    whole = "x.clamp(min=0).floor() + x.clamp(max=0).ceil()"
    return whole if op.name == "trunc" else f"x - ({whole})"


@rewrite("written out", "lerp")
def lerp_written_out(op: Op) -> str:
    return f"x + (end - x) * {'weight' if 'weight' in op.tensors else op['weight']}"


@rewrite("written out", "addcmul")
def addcmul_written_out(op: Op) -> str:
    return "x + tensor1 * tensor2" + ("" if op["value"] == 1 else f" * {op['value']}")


@rewrite("written out", "hypot")
def hypot_written_out(op: Op) -> str:
    return "(x * x + other * other).sqrt()"


@rewrite("from a sigmoid", "logaddexp")
def logaddexp_from_sigmoid(op: Op) -> str:
    return "x.maximum(other) - (x - other).abs().sigmoid().log()"


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    scores = query.flatten(0, -3).bmm(key.flatten(0, -3).transpose(1, 2)) * scale
    return scores.softmax(-1).bmm(value.flatten(0, -3)).reshape(*query.shape[:-1], -1)


@rewrite("written out", "scaled_dot_product_attention")
def attention_written_out(op: Op) -> str | None:
    if op["attn_mask"] is not None or op["is_causal"] or op["dropout_p"] or op["enable_gqa"]:
        return None
    scale = op.shape[-1] ** -0.5 if op["scale"] is None else op["scale"]
    is_broadcast = not op.shape[:-2] == op.shape_of("key")[:-2] == op.shape_of("value")[:-2]
    return None if is_broadcast or len(op.shape) < 3 else f"attention(x, key, value, {scale})"
