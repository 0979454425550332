"""The eager stage: run the model before any tracing, to tell its own faults from a tool's."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..errors import DelegationSetupError, StageFailure
from ..inputs.example import Inputs, dtype_name
from ..isolation.global_state import seed_all
from ..model import ModelUnderTest, private_copy
from ..session import Session
from ..stage_errors import errors_blamed_on
from .training_mode import TRAINING_MODE, require_same_in_eval_mode

_VIEW_ADVICE = (
    "The model itself rejects this layout: .view() needs strides that this tensor does not have.\n"
    "Write .reshape() in its place."
)


def run_eagerly(model: ModelUnderTest, session: Session) -> None:
    def attempt(module: nn.Module) -> StageFailure | None:
        return eager_failure(module, model.example, session.root)

    if failure := attempt(model.module):
        require_same_in_eval_mode(model.module, failure, attempt, session.root)
        raise failure


def eager_failure(model: nn.Module, inputs: Inputs, root: Path) -> StageFailure | None:
    # Lazy layers draw their weights here.
    seed_all()
    model = private_copy(model)
    try:
        with errors_blamed_on("eager", root, mute=False), torch.no_grad():
            inputs.pass_to(model)
    except StageFailure as failure:
        message = failure.error.message
        if "view size is not compatible" in message:
            return StageFailure(replace(failure.error, message=_VIEW_ADVICE))
        if "when training" in message and model.training:
            raise DelegationSetupError(f"The model {TRAINING_MODE}") from None
        _blame_dtypes(model, inputs)
        return failure
    return None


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
