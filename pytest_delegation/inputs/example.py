"""The arguments of one call of the model, however they are nested."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..errors import DelegationSetupError
from ..isolation.blame import call_out
from ..result import ExampleTensor
from .layouts import apply_layout, canonical_strides, exact_copy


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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
