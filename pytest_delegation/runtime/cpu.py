"""Compute the CPU kernels of a serialized program with PyTorch's ops."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import DamagedProgram
from ..findings import DEQUANTIZE_OPS
from ..isolation.blame import call_out
from .calls import KernelFailed, NotRunnable

# The modules that tell PyTorch of the ops of these namespaces.
_DEFINED_IN = {
    "cortex_m": ["executorch.backends.cortex_m.ops.operators"],
    "dim_order_ops": ["executorch.exir.passes.dim_order_ops_registry"],
    "executorch_prim": ["executorch.exir.passes.executorch_prim_ops_registry"],
    # The last has the forms with `out` that a file names. In older releases it needs the second.
    "quantized_decomposed": [
        "torch.ao.quantization.fx._decomposed",
        "executorch.extension.pybindings.portable_lib",
        "executorch.kernels.quantized",
    ],
}
# No device has the memory for more. A damaged number must not stall the host.
_MOST_ELEMENTS = 250_000_000
# Another order of a sum, or another `exp`, moves a float32 result by less than this share of the
# tensor's largest value. That is 64 times the precision of a float32.
_FLOAT_ROUNDING = 2**-17


class MissingKernel(NotRunnable):
    """PyTorch has no code for a kernel, such as one that only the user's firmware registers."""


def import_ops_of(kernels: Iterable[str]) -> None:
    for namespace in {name.partition("::")[0] for name in kernels}:
        for module in _DEFINED_IN.get(namespace, ()):
            importlib.import_module(module)


class Cpu:
    def __init__(self) -> None:
        # The calls whose results are known to have a plausible size.
        self._checked: set[int] = set()

    def call(self, name: str, values: Sequence[Any], call_id: int) -> list[Any]:
        """The kernel's flat results. `values` are its arguments, and then the results' places."""
        function, takes = _kernel(name)
        # For most kernels, the result's place is also the last argument.
        arguments = dict(zip(takes, values, strict=False))
        wanted = [each.name for each in function._schema.arguments]
        if not arguments.keys() >= set(wanted):
            raise KernelFailed(f"a call of {name} with other arguments than PyTorch knows")
        arguments = {key: arguments[key] for key in wanted}
        if call_id not in self._checked:
            _require_plausible_result(function, arguments)
            self._checked.add(call_id)
        try:
            return tree_leaves(call_out(function, **arguments))
        except NotImplementedError as error:
            raise MissingKernel(f"the kernel {name}, which PyTorch cannot compute") from error
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise KernelFailed(f"a call of {name} that PyTorch refuses ({reason})") from error


class SkippingCpu(Cpu):
    """Gives made-up results for a kernel that PyTorch lacks, so that the delegates after it run."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[str, None] = {}
        self._generator = torch.Generator().manual_seed(0)

    def call(self, name: str, values: Sequence[Any], call_id: int) -> list[Any]:
        try:
            return super().call(name, values, call_id)
        except MissingKernel:
            self.skipped[name] = None
            return tree_leaves(tree_map_only(Tensor, self._made_up, values[-1]))

    def _made_up(self, place: Tensor) -> Tensor:
        if place.is_floating_point():
            return torch.randn(place.shape, generator=self._generator)
        # A wide integer is mostly an index, and zero is the one that is always valid.
        if place.dtype not in (torch.int8, torch.uint8, torch.int16):
            return torch.zeros_like(place)
        limits = torch.iinfo(place.dtype)
        return torch.randint(limits.min, limits.max + 1, place.shape, generator=self._generator)


class OtherRoundingCpu(Cpu):
    """Moves each float result as far as another implementation of the kernel could round it.

    Two with one `seed` and opposite `sign`s move each value both ways. So between them, they flip
    every quantized value that lies near a tie.
    """

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign

    def call(self, name: str, values: Sequence[Any], call_id: int) -> list[Any]:
        results = super().call(name, values, call_id)
        # One multiplication rounds alike everywhere.
        if name.replace("::", ".").startswith(DEQUANTIZE_OPS):
            return results
        return [self._moved(each) if _is_float(each) else each for each in results]

    def _moved(self, result: Tensor) -> Tensor:
        share = max(_FLOAT_ROUNDING, torch.finfo(result.dtype).eps)
        largest = result.nan_to_num(0.0, 0.0, 0.0).abs().max()
        signs = torch.randint(2, result.shape, generator=self._generator) * 2 - 1
        # A zero, as from a ReLU or padding, is exact.
        return result + (result != 0) * signs * self._sign * share * largest


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


def _require_plausible_result(function: Any, arguments: Mapping[str, Any]) -> None:
    """One damaged number, such as a padding, can have a kernel fill all of the host's memory."""
    try:
        results = function(**tree_map_only(Tensor, lambda each: each.to("meta"), arguments))
    except Exception:
        # Not every op can tell its result's size without computing it.
        return
    for result in tree_leaves(results):
        if isinstance(result, Tensor) and result.numel() > _MOST_ELEMENTS:
            raise DamagedProgram(f"an op in it would make {result.numel():,} elements")


@cache
def _kernel(name: str) -> tuple[Any, list[str]]:
    """The op that computes a kernel, and the names of the kernel's arguments.

    That op is the one without `out` arguments, if there is one. Most others have no Python code.
    """
    namespace, _, rest = name.partition("::")
    short_name, _, overload = rest.partition(".")
    if namespace == "executorch_prim":
        # PyTorch has one op for all kinds of number, where the runtime has a kernel for integers.
        overload = overload.replace("int", "Scalar")
    packet: Any = getattr(getattr(torch.ops, namespace), short_name, None)
    if (kernel := getattr(packet, overload or "default", None)) is None:
        raise MissingKernel(f"the kernel {name}, which PyTorch does not know")

    def signature(op: Any) -> list[tuple[str, str, bool]]:
        return [(each.name, str(each.type), each.is_out) for each in op._schema.arguments]

    plain = [argument for argument in signature(kernel) if not argument[-1]]
    alike = (op for each in packet.overloads() if signature(op := getattr(packet, each)) == plain)
    return next(alike, kernel), [argument[0] for argument in signature(kernel)]
