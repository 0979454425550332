"""Run the model as it is, before any tracing, to tell its own faults from the backend's."""

import copy
import inspect
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs.example import Inputs, dtype_name
from ..records.errors import DelegationSetupError, StageFailure
from .stage_errors import errors_blamed_on

TRAINING_MODE = "is in training mode. Call .eval() on the model before you check it."
_VIEW_ADVICE = (
    "The model itself rejects this layout: .view() needs strides that this tensor does not have.\n"
    "Write .reshape() in its place."
)


def require_callable(model: object, inputs: Inputs) -> None:
    if not isinstance(model, nn.Module):
        raise DelegationSetupError(
            "The model must be a torch.nn.Module instance or an ExportedProgram, "
            f"not {type(model).__name__}."
        )
    args, kwargs = inputs.arguments()
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise DelegationSetupError(
            f"The inputs do not fit {type(model).__name__}.forward: {error}. "
            "Pass positional arguments as a tuple, and named ones as kwargs={...}."
        ) from None
    except ValueError:
        raise DelegationSetupError(
            f"{type(model).__name__}.forward is no Python function, so it cannot be exported. "
            "For a TorchScript module, pass the module that it was made from."
        ) from None


def private_copy(model: nn.Module) -> nn.Module:
    """A copy that running and lowering may change."""
    with suppress(Exception):
        return copy.deepcopy(model)
    # Pruned and weight-normed layers hold computed tensors, and some models hold locks or files.
    stand_ins: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                stand_ins[id(value)] = value.detach().clone()
            elif not _holds_model_state(value) and not _can_copy(value):
                stand_ins[id(value)] = value
    try:
        return copy.deepcopy(model, stand_ins)
    except Exception as error:
        raise DelegationSetupError(
            f"The model is checked as a copy, and copy.deepcopy failed on it: {error}"
        ) from error


def _holds_model_state(value: object) -> bool:
    return isinstance(value, dict) and any(
        isinstance(v, nn.Module | Tensor) for v in value.values()
    )


def _can_copy(value: object) -> bool:
    with suppress(Exception):
        copy.deepcopy(value)
        return True
    return False


def run_eagerly(model: nn.Module, inputs: Inputs, root: Path) -> None:
    model = private_copy(model)
    try:
        with errors_blamed_on("eager", root, mute=False), torch.no_grad():
            inputs.pass_to(model)
    except StageFailure as failure:
        message = failure.error.message
        if "view size is not compatible" in message:
            failure.error = replace(failure.error, message=_VIEW_ADVICE)
        elif "when training" in message and model.training:
            raise DelegationSetupError(f"The model {TRAINING_MODE}") from None
        else:
            _blame_dtypes(model, inputs)
        raise


def _blame_dtypes(model: nn.Module, inputs: Inputs) -> None:
    """Raise a setup error if the model runs once its inputs are cast."""
    weights = (p.dtype for p in model.parameters() if p.is_floating_point())
    own = next(weights, torch.float32)
    floats = [n for n, tensor in enumerate(inputs.tensors) if tensor.is_floating_point()]
    singly = [({n}, dtype) for n in range(len(inputs.tensors)) for dtype in (own, torch.int64)]
    for positions, dtype in [(set(floats), own), *singly]:
        tensors = inputs.tensors
        wrong = [n for n in sorted(positions) if tensors[n].dtype != dtype]
        cast = inputs.with_tensors(t.to(dtype) if n in wrong else t for n, t in enumerate(tensors))
        if wrong and _runs(model, cast):
            raise DelegationSetupError(
                f"Example input {wrong[0]} has dtype {dtype_name(tensors[wrong[0]].dtype)}, and "
                f"the model needs {dtype_name(dtype)}. Pass torch.as_tensor(x).to({dtype})."
            ) from None


def _runs(model: nn.Module, inputs: Inputs) -> bool:
    with suppress(Exception), torch.no_grad():
        inputs.pass_to(model)
        return True
    return False
