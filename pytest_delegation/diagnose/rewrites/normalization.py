"""Normalization layers."""

import torch
import torch.nn.functional as F

from ...graphs.exported import named_arguments
from ..ops import Op
from .registry import rewrite


@rewrite("as a group norm", "instance_norm")
def instance_norm_as_group_norm(op: Op) -> str | None:
    if not op["use_input_stats"] or "running_mean" in op.tensors:
        return None
    weight, bias = op.optional("weight"), op.optional("bias")
    return f"F.group_norm(x, x.shape[1], {weight}, {bias}, {op['eps']})"


@rewrite("written out", "rms_norm")
def rms_norm_written_out(op: Op) -> str:
    dims = list(range(-len(op["normalized_shape"]), 0))
    eps = torch.finfo(torch.float32).eps if op["eps"] is None else op["eps"]
    normalized = f"x * ((x * x).mean({dims}, keepdim=True) + {eps}).rsqrt()"
    return f"{normalized} * weight" if "weight" in op.tensors else normalized


@rewrite("written out", "batch_norm")
def batch_norm_written_out(op: Op) -> str | None:
    if op["training"]:
        return None
    per_channel = f".reshape(-1{', 1' * (len(op.shape) - 2)})"
    scale = f"(running_var + {op['eps']}).rsqrt()"
    if "weight" in op.tensors:
        scale += " * weight"
    shift = f" + bias{per_channel}" if "bias" in op.tensors else ""
    return f"(x - running_mean{per_channel}) * ({scale}){per_channel}{shift}"


@rewrite("written out", "normalize")
def normalize_written_out(op: Op) -> str | None:
    if op["ord"] != 2:
        return None
    return f"x * (x * x).sum({op['dim']}, keepdim=True).clamp(min={op['min'] ** 2:g}).rsqrt()"


def mean_over_channels(x: torch.Tensor, size: int) -> torch.Tensor:
    rows = F.pad(x.flatten(2).unsqueeze(1), (0, 0, size // 2, (size - 1) // 2))
    return F.avg_pool2d(rows, (size, 1), 1).reshape(x.shape)


@rewrite("with a 2D pool", "local_response_norm")
def response_norm_with_2d_pool(op: Op) -> str | None:
    if len(op.shape) < 4:
        return None
    alpha, k, beta = (named_arguments(node) for node in op.calls[-4:-1])
    mean = f"mean_over_channels(x * x, {op['kernel_size'][0]})"
    return f"x * ({mean} * {alpha['other']} + {k['other']}) ** {-beta['exponent']}"
