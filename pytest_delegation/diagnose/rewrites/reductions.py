"""Functions that reduce a dimension, run along one, or normalize over one."""

import torch
import torch.nn.functional as F

from ...execute.graphs.exported import named_arguments
from ..ops import Op
from .barriers import (
    copied,  # noqa: F401 (named in the code of a rewrite)
    stored_first,
)
from .registry import rewrite
from .shapes import MOST_SLICES, slice_of


def _along(op: Op, dims: object) -> str:
    return f"{dims}, keepdim=True" if op.get("keepdim") else f"{dims}"


def _squeezed(op: Op, dims: object) -> str:
    return "" if op["keepdim"] else f".squeeze({dims})"


@rewrite("along one dimension", "max", "min")
def extreme_of_all(op: Op) -> str | None:
    is_of_all = len(op.tensors) == 1 and op.get("dim") is None
    return f"x.reshape(1, -1).a{op.name}(1).reshape(())" if is_of_all else None


def largest_by_halving(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    for dim in dims:
        while (size := x.shape[dim]) > 1:
            half = (size + 1) // 2
            x = slice_of(x, dim, 0, half).maximum(slice_of(x, dim, size - half, half))
    return x


@rewrite("by comparing halves", "amax", "amin")
def extreme_by_halving(op: Op) -> str:
    dims = op["dim"] or list(range(len(op.shape)))
    sign = "-" if op.name == "amin" else ""
    return f"{sign}largest_by_halving({sign}x, {dims}){_squeezed(op, dims)}"


@rewrite("from the variance", "std")
def std_from_variance(op: Op) -> str:
    correction = op.get("correction")
    correction = int(op.get("unbiased", True)) if correction is None else correction
    dims = op.get("dim") or list(range(len(op.shape)))
    return f"x.var({_along(op, dims)}, correction={correction}).sqrt()"


def shifted_logsumexp(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    largest = x.amax(dims, keepdim=True)
    return largest + (x - largest).exp().sum(dims, keepdim=True).log()


@rewrite("written out", "logsumexp")
def logsumexp_written_out(op: Op) -> str:
    return f"shifted_logsumexp(x, {op['dim']}){_squeezed(op, op['dim'])}"


def running_products(x: torch.Tensor, dim: int) -> list[torch.Tensor]:
    products = list(x.split(1, dim))
    for n in range(1, len(products)):
        products[n] = products[n] * products[n - 1]
    return products


@rewrite("slice by slice", "prod", "cumprod")
def product_of_slices(op: Op) -> str | None:
    dim = op.get("dim")
    if dim is None or op["dtype"] or op.shape[dim] > MOST_SLICES:
        return None
    if op.name == "cumprod":
        return f"torch.cat(running_products(x, {dim}), {dim})"
    return f"running_products(x, {dim})[-1]{_squeezed(op, dim)}"


@rewrite("of two slices", "diff")
def diff_of_slices(op: Op) -> str | None:
    if op["n"] != 1 or len(op.tensors) > 1:
        return None
    before = ":, " * (op["dim"] % len(op.shape))
    return f"copied(x[{before}1:]) - copied(x[{before}:-1])"


@rewrite("written out", "pairwise_distance")
def distance_written_out(op: Op) -> str | None:
    return f"((x - x2 + {op['eps']}) ** 2).sum({_along(op, -1)}).sqrt()" if op["p"] == 2 else None


# Normalization layers.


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


def normalized_apart(x: torch.Tensor, dims: list[int], least: float) -> torch.Tensor:
    x = stored_first(x)
    return x * (x * x).sum(dims, keepdim=True).clamp(min=least).rsqrt()


@rewrite("written out, on an input that is stored first", "normalize")
def normalize_apart(op: Op) -> str | None:
    """An attention's queries and keys are slices, whose product Vela can compile wrongly."""
    if op["ord"] != 2:
        return None
    return f"normalized_apart(x, {op['dim']}, {op['min'] ** 2:g})"


def normalized_in_steps(x: torch.Tensor, dims: list[int], least: float) -> torch.Tensor:
    squares = stored_first((x * x).sum(dims, keepdim=True))
    return x * stored_first(squares.clamp(min=least)).rsqrt()


@rewrite("written out, with its sum stored first", "normalize")
def normalize_in_steps(op: Op) -> str | None:
    """Vela can also lose the slice before the maximum that was to store it."""
    if op["ord"] != 2:
        return None
    return f"normalized_in_steps(x, {op['dim']}, {op['min'] ** 2:g})"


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
