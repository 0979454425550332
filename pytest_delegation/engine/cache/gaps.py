"""When a slice quantizes just as its dense copy does, so that it need not be quantized."""

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ...graphs.exported import short_name, user_inputs
from ...graphs.sizes import size_ranges
from ...inputs.dim_order import dim_order_of
from ...inputs.example import Inputs
from ...numerics.programs import Program, Run
from .fingerprint import Opaque

# The quantizer leaves these whole, and puts a quantize op before them, whose output has no gaps.
_FIRST_LAYERS = ("conv1d", "conv2d", "linear")


class FirstLayers:
    """All that read an input. Raises `Opaque` if one of them could see gaps in it."""

    def __init__(self, exported: ExportedProgram) -> None:
        readers = [user for node in user_inputs(exported) for user in node.users]
        if size_ranges(exported) or any(short_name(node) not in _FIRST_LAYERS for node in readers):
            raise Opaque
        self._program = Program(exported)
        self._layers = {user for node in self._program.inputs for user in node.users}

    def describe(self, inputs: Inputs) -> list[object]:
        """The strides of the sample without its gaps, and what the layers make of it, bit for bit.

        A kernel may round otherwise for other strides, and calibration would see that.
        """
        run, results = Run(self._program), list[object]()
        for node in run.steps(inputs.leaves):
            if node in self._layers:
                results.append((run.env[node].clone(), run.env[node].stride()))
            if len(results) == len(self._layers):
                break
        return [map(_without_gaps, inputs.tensors), results]


def _without_gaps(tensor: Tensor) -> tuple[object, ...]:
    """What the `.pte` keeps of its strides, and those of a quantize op, traced and run."""
    return dim_order_of(tensor.stride()), torch.empty_like(tensor).stride(), (tensor * 1).stride()
