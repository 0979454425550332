"""Which dims of the inputs may change from call to call, and inputs at other sizes."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.export.dynamic_shapes import _check_dynamic_shapes, _tree_map_with_path

from ..errors import DelegationSetupError
from .example import Inputs
from .layouts import dim_order_of, in_dim_order


class SizeRange(NamedTuple):
    least: int
    # None if it has no bound.
    most: int | None


# For each tensor of the example, by the position of the dim. Empty if all sizes are fixed.
DynamicDims = Sequence[Mapping[int, Any]]
SizeRanges = Sequence[Mapping[int, SizeRange]]


def dims_of_argument(dynamic_shapes: Any, model: nn.Module, example: Inputs) -> DynamicDims:
    """The argument goes by the parameters of `forward`, which a quantized model need not keep."""
    args, kwargs = example.arguments()
    given = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    found: dict[int, dict[int, Any]] = {}

    def note(path: object, value: object, shape: Any) -> None:
        if isinstance(value, Tensor):
            dims = shape.items() if isinstance(shape, dict) else enumerate(shape or ())
            found[id(value)] = {n: dim for n, dim in dims if _is_dynamic(dim)}
            for n in found[id(value)].keys() - range(value.ndim):
                raise ValueError(f"An input of shape {tuple(value.shape)} has no dim {n}.")
        elif _is_dynamic(shape):
            raise ValueError("In a check, only the dims of tensors can be dynamic.")

    try:
        _check_dynamic_shapes(given, dynamic_shapes)
        is_named = isinstance(dynamic_shapes, dict)
        tree = given if is_named else type(dynamic_shapes)(given.values())
        _tree_map_with_path(note, tree, dynamic_shapes, tree_name="inputs")
    except Exception as error:
        raise DelegationSetupError(
            "dynamic_shapes does not fit the inputs. Write it as for torch.export.export, as in "
            f'{{"x": {{0: Dim("batch", max=8)}}}}. {error}'
        ) from None
    return [found[id(tensor)] for tensor in example.tensors] if any(found.values()) else ()


def _is_dynamic(dim: object) -> bool:
    return not (dim is None or isinstance(dim, int) or dim == Dim.STATIC)


def dims_within(ranges: SizeRanges) -> DynamicDims:
    """To export again a program that has these ranges."""
    return [
        {n: Dim.AUTO(min=sizes.least, max=sizes.most) for n, sizes in dims.items()}
        for dims in ranges
    ]


def for_export(dims: DynamicDims, example: Inputs) -> ShapesCollection | None:
    if not dims:
        return None
    shapes = ShapesCollection()
    for tensor, own in zip(example.tensors, dims, strict=True):
        shapes[tensor] = dict(own)
    return shapes


def admits(dim: Any, size: int) -> bool:
    return bool((dim.min or 0) <= size <= (dim.max or math.inf))


def at_extreme_sizes(example: Inputs, asked: DynamicDims, traced: SizeRanges) -> dict[str, Inputs]:
    """The example at its least and its largest size, by name. An unbounded dim is not grown."""
    if not asked or not traced:
        return {}
    # Tracing takes 2 for the least size of a Dim.AUTO, even if 1 was asked for.
    ranges = [
        {
            n: sizes._replace(least=1)
            if n in own and (own[n].min, sizes.least) == (1, 2)
            else sizes
            for n, sizes in dims.items()
        }
        for own, dims in zip(asked, traced, strict=True)
    ]
    samples = {}
    for end, name in enumerate(("smallest", "largest")):
        shapes = [
            tuple((n in dims and dims[n][end]) or size for n, size in enumerate(tensor.shape))
            for tensor, dims in zip(example.tensors, ranges, strict=True)
        ]
        if shapes != [tensor.shape for tensor in example.tensors]:
            sample = example.with_tensors(map(resized, example.tensors, shapes))
            samples[f"the example at its {name} size, {', '.join(map(str, shapes))}"] = sample
    return samples


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy in the same dim order. It is cut off or repeated, so its values stay in range."""
    order = dim_order_of(tensor.stride())
    for dim, size in enumerate(shape):
        tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    return in_dim_order(tensor, order)
