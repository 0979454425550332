"""The arguments of one call of the model, however they are nested, and their dynamic dims."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.export.dynamic_shapes import _check_dynamic_shapes, _tree_map_with_path
from torch.utils._pytree import tree_flatten

from ..core.errors import DelegationSetupError
from ..core.result import ExampleTensor
from ..execute.graphs.exported import SizeRanges
from ..execute.layouts import (
    apply_layout,
    canonical_strides,
    dim_order_of,
    dtype_name,
    exact_copy,
    in_dim_order,
)
from ..upstream.blame import call_out


def as_tensor(value: Any) -> Any:
    """View a NumPy array as a tensor, or copy it if torch cannot. Anything else is left alone."""
    if isinstance(value, Tensor):
        return value.detach()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    odd_strides = any(stride < 0 or stride % value.itemsize for stride in value.strides)
    if odd_strides or not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="), order="K")
    return torch.from_numpy(value)


@dataclass(frozen=True)
class Inputs:
    leaves: tuple[Any, ...]
    structure: Any

    @classmethod
    def of(cls, inputs: object, kwargs: Mapping[str, Any] | None = None) -> Inputs:
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise DelegationSetupError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
        args = tuple(inputs) if isinstance(inputs, tuple) else (inputs,)
        leaves, structure = tree_flatten((args, dict(kwargs or {})))
        return cls(tuple(map(as_tensor, leaves)), structure)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def batch_size(self) -> int | None:
        return next((tensor.shape[0] for tensor in self.tensors if tensor.ndim > 1), None)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.structure.unflatten(self.leaves)
        return args, kwargs

    def pass_to(self, model: Callable[..., Any]) -> Any:
        """Call the model on a copy, because it may write to its input."""
        args, kwargs = self.copy().arguments()
        return call_out(model, *args, **kwargs)

    def with_tensors(self, tensors: Iterable[Tensor]) -> Inputs:
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return Inputs(tuple(leaves), self.structure)

    def map(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        return self.with_tensors(map(change, self.tensors))

    def copy(self) -> Inputs:
        return self.map(lambda t: exact_copy(t) if t.layout == torch.strided else t)

    def in_layout(self, layout: str, but: Container[int] = ()) -> Inputs:
        """`but` has the positions of the leaves that stay as they are."""
        leaves = (
            apply_layout(layout, leaf) if isinstance(leaf, Tensor) and n not in but else leaf
            for n, leaf in enumerate(self.leaves)
        )
        return Inputs(tuple(leaves), self.structure)

    def shuffled(self, generator: torch.Generator) -> Inputs:
        """Inputs like these: each float tensor has its own values in another order."""

        def shuffle(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            values = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)]
            return torch.empty_like(tensor).copy_(values.reshape(tensor.shape))

        return self.map(shuffle)

    def first_row(self) -> Inputs:
        batch = self.batch_size
        return self.map(lambda t: t[:1] if t.shape[:1] == (batch,) else t)

    def describe(self) -> tuple[ExampleTensor, ...]:
        return tuple(
            ExampleTensor(
                shape=tuple(tensor.shape),
                dtype=dtype_name(tensor.dtype),
                strides=tensor.stride(),
                canonical_strides=canonical_strides(tensor.shape),
                storage_offset=int(tensor.storage_offset()),
                is_contiguous=tensor.is_contiguous(),
            )
            for tensor in self.tensors
        )

    def require_usable(self) -> None:
        if not self.tensors:
            raise DelegationSetupError(
                "The example input holds no tensor. Pass a tensor, an array or a tuple of them."
            )
        for position, tensor in enumerate(self.tensors):
            if problem := value_problem(tensor):
                raise DelegationSetupError(f"Example input {position} {problem}")


def value_problem(tensor: Tensor) -> str | None:
    """Why the tensor cannot be used to export or calibrate, as the end of a sentence."""
    if tensor.layout != torch.strided or tensor.device.type != "cpu":
        return "is not a dense CPU tensor. Pass x.cpu().to_dense()."
    if not tensor.numel():
        return f"is empty: its shape is {tuple(tensor.shape)}. Pass real data."
    if not tensor.isfinite().all():
        kind = "NaN" if tensor.isnan().any() else "infinity"
        return f"holds {kind}, which cannot be quantized. Pass finite values."
    return None


# Which dims of the inputs may change from call to call, and inputs at other sizes.


# For each tensor of the example, by the position of the dim. Empty if all sizes are fixed.
DynamicDims = Sequence[Mapping[int, Any]]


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
