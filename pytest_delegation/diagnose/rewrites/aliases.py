"""Other names and spellings of ops that pass. A quantizer knows an op by one name only."""

from torch.utils._pytree import tree_leaves

from ...execute.graphs.exported import named_arguments
from ..ops import Op
from .registry import ALIASES, rewrite

# These fail under their usual names too, so an alias gets their rewrites at once.
_NO_BETTER = ("narrow", "exp2", "trunc", "logsumexp", "erfc", "outer")
_STACKED_ALONG = {"vstack": 0, "row_stack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}
_SPLIT_ALONG = {"vsplit": 0, "hsplit": 1, "dsplit": 2}


@rewrite("by its usual name", *(name for name, usual in ALIASES.items() if usual not in _NO_BETTER))
def by_its_usual_name(op: Op) -> str:
    names = dict(zip(op.tensor_names, op.tensors, strict=True))
    _, *arguments = (
        (f"{name}=" if name in op.result.kwargs else "") + names.get(name, repr(value))
        for name, value in named_arguments(op.result).items()
    )
    return f"x.{ALIASES[op.name]}({', '.join(arguments)})"


@rewrite("as a clamp", "clamp_min", "clamp_max")
def one_bound_as_clamp(op: Op) -> str:
    bound = op.name.removeprefix("clamp_")
    return f"x.clamp({bound}={bound if bound in op.tensors else op[bound]})"


@rewrite("of each pair of elements", "max", "min", "fmax", "fmin")
def extreme_of_two(op: Op) -> str | None:
    return f"x.{op.name[-3:]}imum(other)" if "other" in op.tensors else None


@rewrite("written out", "rsub", "erfc", "outer")
def shorthand_written_out(op: Op) -> str | None:
    if op.name == "rsub":
        return "other - x" if "other" in op.tensors and op["alpha"] == 1 else None
    return "1 - x.erf()" if op.name == "erfc" else "x.unsqueeze(1) * vec2"


@rewrite("as a permutation", "adjoint", "mT", "mH", "numpy_T", "matrix_H")
def transposed_as_permutation(op: Op) -> str | None:
    if len(op.shape) < 2:
        return None
    is_of_all = op.name == "numpy_T" and len(op.shape) > 2
    return f"x.permute{tuple(range(len(op.shape)))[::-1]}" if is_of_all else "x.transpose(-2, -1)"


@rewrite("as a reshape", "ravel", "reshape_as", "atleast_1d", "atleast_2d", "atleast_3d")
def shape_as_reshape(op: Op) -> str | None:
    if isinstance(op.tensors["x"], list):
        return None
    shapes = {"ravel": "-1", "reshape_as": "other.shape"}
    return f"x.reshape({shapes.get(op.name, op.result_shape)})"


@rewrite("as expand", "expand_as", "broadcast_tensors")
def broadcast_as_expand(op: Op) -> str:
    if op.name == "expand_as":
        return "x.expand(other.shape)"
    return f"[each.expand{op.result_shape} for each in x]"


@rewrite("as cat", *_STACKED_ALONG)
def stack_as_cat(op: Op) -> str | None:
    rank, *others = {node.meta["val"].ndim for node in op.tensors["x"]}
    dim = 0 if (op.name, rank) == ("hstack", 1) else _STACKED_ALONG[op.name]
    if others or len(op.result_shape) - rank > 1:
        return None
    return f"torch.{'cat' if len(op.result_shape) == rank else 'stack'}(x, {dim})"


@rewrite("as split", "tensor_split", *_SPLIT_ALONG)
def sections_as_split(op: Op) -> str | None:
    dim = min(_SPLIT_ALONG[op.name], len(op.shape) - 1) if op.name in _SPLIT_ALONG else op["dim"]
    sizes = [part.shape[dim] for part in tree_leaves(op.result.meta["val"])]
    # Indices that are not in order give parts that overlap.
    return f"x.split({sizes}, {dim})" if sum(sizes) == op.shape[dim] else None
