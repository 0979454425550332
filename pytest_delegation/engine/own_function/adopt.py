"""Make the model under test agree with what the user's function did with its copy."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ...graphs.exported import user_outputs
from ...inputs.calibration import spooled
from ...inputs.dynamic import dims_within
from ...inputs.example import Inputs, dtype_name
from ...numerics.programs import Program
from ...records.errors import DelegationSetupError
from ..eager import private_copy
from ..model import ModelUnderTest
from .call import FunctionCall

_CHECK_THE_WRAPPER = (
    "If the function wraps the model or changes its inputs, do that before the check instead."
)


@contextmanager
def adopted(model: ModelUnderTest, layout: str, call: FunctionCall) -> Iterator[ModelUnderTest]:
    """With the function's eval mode, calibration data, dynamic dims and strides."""
    source = call.sources[0].program
    traced = _traced(source.inputs)
    _require_alike("takes", traced, model.example.tensors)
    # Our own export of it is only run, so it takes the settings that refuse the fewest models.
    recipe = replace(model.recipe, quantize=source.is_quantized, strict=False)
    model = replace(
        model, recipe=recipe, gradients=True, dynamic_dims=dims_within(source.size_ranges)
    )
    if model.module.training and not call.module.training:
        model = replace(model, module=private_copy(model.module).eval())
    with ExitStack() as open_files:
        # Data that the function could calibrate with is no reason to refuse the check.
        with suppress(DelegationSetupError):
            if data := _calibration_data(call.calibration_samples, model):
                spool = open_files.enter_context(
                    spooled(data, model.module, model.example, dims=model.dynamic_dims)
                )
                model = replace(model, calibration=spool).in_layout(layout)
        example = model.example
        yield model.with_inputs(
            lambda inputs: inputs.with_tensors(
                map(_restrided, inputs.tensors, example.tensors, traced)
            )
        )


def require_same_outputs(source: Program, exported: ExportedProgram) -> None:
    # The Arm quantizer makes 32-bit integers of 64-bit ones, so dtypes may differ.
    _require_alike(
        "returns", _traced(source.outputs), _traced(user_outputs(exported)), dtypes=False
    )


def _traced(nodes: Sequence[Any]) -> list[Tensor]:
    values = (getattr(node, "meta", {}).get("val") for node in nodes)
    return [value for value in values if isinstance(value, Tensor)]


def _require_alike(
    verb: str, lowered: Sequence[Tensor], own: Sequence[Tensor], *, dtypes: bool = True
) -> None:
    def is_alike(one: Tensor, other: Tensor) -> bool:
        # A size that is no plain number is dynamic.
        sizes = zip(one.shape, other.shape, strict=False)
        fit = all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
        return fit and one.ndim == other.ndim and (not dtypes or one.dtype == other.dtype)

    if len(lowered) != len(own) or not all(map(is_alike, lowered, own)):
        raise DelegationSetupError(
            f"The program that lower exported {verb} {_described(lowered)}, and the model {verb} "
            f"{_described(own)}, so they cannot be compared. {_CHECK_THE_WRAPPER}"
        )


def _described(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{dtype_name(t.dtype)} {tuple(t.shape)}" for t in tensors) or "no tensor"


def _calibration_data(samples: Sequence[Inputs], model: ModelUnderTest) -> list[Any]:
    """As a user would pass it, or nothing if it was only the example."""
    example = model.example
    samples = [sample for sample in samples if len(sample.tensors) == len(example.tensors)]
    if len(samples) == 1 and all(map(torch.equal, samples[0].tensors, example.tensors)):
        return []
    names = inspect.signature(model.module.forward).parameters
    calls = (example.with_tensors(sample.tensors).arguments() for sample in samples)
    return [
        dict(zip(names, args, strict=False)) | named if named else args for args, named in calls
    ]


def _restrided(tensor: Tensor, example: Tensor, traced: Tensor) -> Tensor:
    """The function may have copied the example, and the graph's views need the copy's strides."""
    strides = traced.stride()
    if not all(isinstance(stride, int) for stride in strides) or strides == example.stride():
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
