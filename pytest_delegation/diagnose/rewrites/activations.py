"""Activation functions."""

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


# Both keep to an alpha of 1, the only one that ExecuTorch 1.1 computes correctly.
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
