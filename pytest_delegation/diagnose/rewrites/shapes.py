"""Ops that only move elements about."""

import torch

from ..ops import Op, stored_value
from .registry import rewrite

# Beyond this, taking a dimension apart makes a graph too large to be of use.
MOST_SLICES = 64


# Not `narrow`, which the quantizer does not know.
def slice_of(x: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, start + length),)]


@rewrite("as a slice", "narrow")
def narrow_as_slice(op: Op) -> str | None:
    if "start" in op.tensors:
        return None
    start = op["start"] % op.shape[op["dim"]]
    return f"x[{':, ' * (op['dim'] % len(op.shape))}{start}:{start + op['length']}]"


def flip_by_slices(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    for dim in dims:
        x = torch.cat(x.split(1, dim)[::-1], dim)
    return x


@rewrite("as slices in reverse", "flip", "flipud", "fliplr")
def flip_as_slices(op: Op) -> str | None:
    dims = {"flipud": [0], "fliplr": [1]}.get(op.name) or op["dims"]
    is_short = all(op.shape[dim] <= MOST_SLICES for dim in dims)
    return f"flip_by_slices(x, {dims})" if is_short else None


@rewrite("as slices in reverse", "rot90")
def rotation_as_slices(op: Op) -> str | None:
    rows, columns = op["dims"]
    turns = op["k"] % 4
    if not turns or max(op.shape[rows], op.shape[columns]) > MOST_SLICES:
        return None
    flipped = f"flip_by_slices(x, {[[columns], [rows, columns], [rows]][turns - 1]})"
    return flipped if turns == 2 else f"{flipped}.transpose({rows}, {columns})"


def roll_by_slices(x: torch.Tensor, shifts: list[int], dims: list[int]) -> torch.Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        if kept := -shift % x.shape[dim]:
            x = torch.cat(x.split([kept, x.shape[dim] - kept], dim)[::-1], dim)
    return x


@rewrite("as two slices, swapped", "roll")
def roll_as_slices(op: Op) -> str | None:
    return f"roll_by_slices(x, {op['shifts']}, {op['dims']})" if op["dims"] else None


def pick_slices(x: torch.Tensor, dim: int, positions: list[int]) -> torch.Tensor:
    return torch.cat([slice_of(x, dim, n % x.shape[dim], 1) for n in positions], dim)


@rewrite("as slices", "index", "index_select")
def fixed_index_as_slices(op: Op) -> str | None:
    indices = op.get("indices") or [op["index"]]
    index = stored_value(indices[-1])
    if index is None or any(indices[:-1]) or index.ndim != 1 or index.dtype == torch.bool:
        return None
    code = f"pick_slices(x, {op.get('dim', len(indices) - 1)}, {index.tolist()})"
    return code if 0 < len(index) <= MOST_SLICES else None


def every_nth(x: torch.Tensor, dim: int, step: int) -> torch.Tensor:
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    rows = x.reshape(before.numel(), x.shape[dim], after.numel())
    if missing := -x.shape[dim] % step:
        rows = torch.cat([rows, *[rows[:, :1]] * missing], 1)
    return rows.reshape(-1, step, after.numel())[:, :1].reshape(*before, -1, *after)


@rewrite("from a reshape", "slice")
def step_from_reshape(op: Op) -> str | None:
    dim = op["dim"] % len(op.shape)
    start, end, step = slice(op["start"], op["end"], op["step"]).indices(op.shape[dim])
    part = "x" if end - start == op.shape[dim] else f"slice_of(x, {dim}, {start}, {end - start})"
    return f"every_nth({part}, {dim}, {step})" if step > 1 and end > start else None


def windows_by_slices(x: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    starts = range(0, x.shape[dim] - size + 1, step)
    windows = torch.stack([slice_of(x, dim, start, size) for start in starts], dim)
    return windows.permute(*range(dim + 1), *range(dim + 2, windows.ndim), dim + 1)


@rewrite("as slices", "unfold")
def windows_as_slices(op: Op) -> str | None:
    dim = op["dimension"] % len(op.shape)
    code = f"windows_by_slices(x, {dim}, {op['size']}, {op['step']})"
    return code if op.result_shape[dim] <= MOST_SLICES else None


@rewrite("as a product with a mask", "tril", "triu")
def triangle_as_mask(op: Op) -> str:
    rows, columns = op.shape[-2:]
    mask = f"{op.name}_{rows}_{columns}_{op['diagonal']}".upper().replace("-", "MINUS_")
    return f"{mask} = torch.ones({rows}, {columns}).{op.name}({op['diagonal']})\nx * {mask}"


@rewrite("as slices", "diagonal")
def diagonal_as_slices(op: Op) -> str | None:
    dims = [op[name] - len(op.shape) if op[name] >= 0 else op[name] for name in ("dim1", "dim2")]
    length = op.result_shape[-1]
    if op["offset"] or sorted(dims) != [-2, -1] or length > MOST_SLICES:
        return None
    step = op.shape[-1] + 1
    return f"pick_slices(x.flatten(-2), -1, {list(range(0, length * step, step))})"


def pad_by_slices(x: torch.Tensor, pad: list[int], mode: str) -> torch.Tensor:
    for dim, before, after in zip((-1, -2, -3), pad[::2], pad[1::2], strict=False):
        last = x.shape[dim] - 1
        outside = [*range(-before, 0), *range(last + 1, last + 1 + after)]
        picks = {
            "reflect": [last - abs(last - abs(n)) for n in outside],
            "replicate": [min(max(n, 0), last) for n in outside],
            "circular": [n % (last + 1) for n in outside],
        }[mode]
        edges = [slice_of(x, dim, n, 1) for n in picks]
        x = torch.cat([*edges[:before], x, *edges[before:]], dim)
    return x


@rewrite("from slices", "pad")
def pad_from_slices(op: Op) -> str | None:
    applies = op["mode"] != "constant" and min(op["pad"]) >= 0
    return f"pad_by_slices(x, {op['pad']}, {op['mode']!r})" if applies else None


@rewrite("as a slice", "pad")
def negative_pad_as_slice(op: Op) -> str | None:
    pad = op["pad"]
    if max(pad) > 0:
        return None
    cuts = [f"{-start or ''}:{end or ''}" for start, end in zip(pad[::2], pad[1::2], strict=True)]
    return f"x[..., {', '.join(reversed(cuts))}]"


@rewrite("as a transpose", "channel_shuffle")
def shuffle_as_transpose(op: Op) -> str:
    return f"x.flatten(2).unflatten(1, ({op['groups']}, -1)).transpose(1, 2).reshape(x.shape)"
