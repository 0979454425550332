"""Call a finished program as its model is called: with floats, and for the model's outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.on_host import HostProgram
from ..errors import DelegationSetupError, ToolError
from ..findings import ProgramTensor
from ..graphs import pte
from ..numerics.file_boundary import conversions_of
from ..numerics.quantization import Quantization
from ..runtime.calls import Finished
from ..wording import counted

_QUANTIZED_DTYPES = ("int8", "uint8", "int16", "uint16")
_NO_SCALE = (
    "{place} of {name} is {dtype} where the model has floats, and the file does not record its "
    "scale and zero point. The passes QuantizeInputs and QuantizeOutputs record them. After "
    "to_edge_transform_and_lower, write:\n"
    "    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs\n"
    "    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])\n"
    "Or give them to to_edge_transform_and_lower, as a float and an int:\n"
    '    constant_methods={{"{key}_scale": scale, "{key}_zp": zero_point}}'
)


class NotTheSame(ToolError):
    """The program does not take or return what the model does. The text says how."""

    def __init__(self, difference: str) -> None:
        super().__init__(difference, transient=False)


class ProgramAsModel:
    def __init__(
        self,
        program: Finished,
        host: HostProgram,
        method: str,
        leaves: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        """`leaves` are the model's example input, and `outputs` what it returns for that."""
        parsed, self._host = program.file.program, host
        if all(plan.name != method for plan in parsed.execution_plan):
            raise NotTheSame(f"It has no method {method}")
        self._plan = plan = pte.plan_named(parsed, method)
        self._inputs = pte.interface_of(parsed, plan, "input")
        gives = pte.interface_of(parsed, plan, "output")
        # A program that writes to an input returns that input first.
        self._first = first = len(gives) - len(outputs)
        if len(leaves) != len(self._inputs):
            counts = f"{counted(len(self._inputs), 'input')}, and the model {len(leaves)}"
            raise NotTheSame(f"It takes {counts}")
        if first < 0 or any(each not in self._inputs for each in gives[:first]):
            counts = f"{counted(len(gives), 'output')}, and the model {len(outputs)}"
            raise NotTheSame(f"It returns {counts}")
        _require_scales(program.name, "input", self._inputs, leaves)
        _require_scales(program.name, "output", gives[first:], outputs)
        self.takes = inputs_taken(program, method, leaves)
        self.returns = _of_floats(conversions_of(parsed, plan, "output")[first:], outputs)
        host.reset()
        for position, (own, found) in enumerate(zip(outputs, self(leaves), strict=True)):
            if _kind(own) != _kind(found):
                both = f"{pte.described(found)}, and the model's is {pte.described(own)}"
                raise NotTheSame(f"Its output {position} is {both}")

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        outputs = self._host.run(self._plan.name, self.inputs_for(leaves))[self._first :]
        return [
            q.dequantize(value) if q and not value.is_floating_point() else value
            for value, q in zip(outputs, self.returns, strict=True)
        ]

    def inputs_for(self, leaves: Sequence[Any]) -> list[Any]:
        inputs = []
        for leaf, spec, conversion in zip(leaves, self._inputs, self.takes, strict=True):
            dtype = getattr(torch, spec.dtype) if spec else None
            if dtype and _is_float(leaf) and dtype.is_floating_point:
                leaf = leaf.to(dtype)
            elif conversion:
                leaf = conversion.quantize(leaf.float())
            inputs.append(leaf)
        if problem := pte.why_not_taken(self._plan, inputs):
            raise NotTheSame(f"It does not take the model's input: {problem}")
        return inputs


def inputs_taken(
    program: Finished, method: str, leaves: Sequence[Any]
) -> list[Quantization | None]:
    """How the program quantizes each of the model's inputs. All are None if it takes others."""
    parsed = program.file.program
    for plan in parsed.execution_plan:
        if plan.name == method and len(plan.inputs) == len(leaves):
            return _of_floats(conversions_of(parsed, plan, "input"), leaves)
    return [None] * len(leaves)


def _of_floats(
    conversions: Sequence[Quantization | None], values: Sequence[Any]
) -> list[Quantization | None]:
    """Where the model has integers itself, there is nothing to convert."""
    return [q if _is_float(value) else None for q, value in zip(conversions, values, strict=True)]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _kind(value: Any) -> object:
    """Widths may differ, since Arm's quantizer makes 32-bit integers of 64-bit ones."""
    return (value.shape, value.is_floating_point()) if isinstance(value, Tensor) else None


def _require_scales(
    name: str, side: str, specs: Sequence[ProgramTensor | None], values: Sequence[Any]
) -> None:
    for position, (spec, value) in enumerate(zip(specs, values, strict=True)):
        if spec and spec.dtype in _QUANTIZED_DTYPES and _is_float(value) and not spec.scale:
            place, key = f"{side.capitalize()} {position}", f"{side}{position}"
            raise DelegationSetupError(
                _NO_SCALE.format(place=place, name=name, dtype=spec.dtype, key=key)
            )
