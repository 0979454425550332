"""Functions of single elements, and products."""

import math

import torch

from ..ops import Op
from .registry import rewrite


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
