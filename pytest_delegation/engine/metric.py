"""Call the user's own metric on the float model and on the quantized one."""

import inspect
import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.fx import GraphModule

from ..isolation.blame import call_out
from ..isolation.random_state import seed_all
from ..numerics.any_batch import AnyBatch
from ..records.errors import DelegationSetupError, StageFailure
from ..records.result import Accuracy
from .eager import private_copy
from .model import ModelUnderTest
from .quantize import Quantized
from .stage_errors import errors_blamed_on


def with_metric(
    accuracy: Accuracy, model: ModelUnderTest, quantized: Quantized, root: Path
) -> Accuracy:
    signature = inspect.signature(model.module.forward)
    # A module that came from an exported program is bound to one batch size too.
    is_exported = isinstance(model.module, GraphModule)
    modules = {
        "float": AnyBatch(quantized.float_program, model.example, signature)
        if is_exported
        else private_copy(model.module),
        "quantized": AnyBatch(quantized.program, model.example, signature),
    }
    scores = {}
    for kind, module in modules.items():
        # In case the metric draws its data: the same for both, whether or not anything was lowered.
        seed_all()
        scores[kind] = _score(model, module, kind, root)
    return replace(accuracy, metric_float=scores["float"], metric_quantized=scores["quantized"])


def _score(model: ModelUnderTest, module: nn.Module, kind: str, root: Path) -> float:
    assert model.metric is not None
    try:
        with errors_blamed_on("numerics", root, mute=False), torch.no_grad():
            returned = call_out(model.metric, module)
    except StageFailure as failure:
        place = f" at {failure.error.source}" if failure.error.source else ""
        message = f"metric raised{place}, on the {kind} model: {failure.error.message}"
        raise DelegationSetupError(message) from failure.__cause__
    try:
        score = math.nan if isinstance(returned, str | bytes) else float(returned)
    except (TypeError, ValueError, RuntimeError):
        score = math.nan
    if not math.isfinite(score):
        raise DelegationSetupError(
            f"metric must return one finite number, and gave {returned!r:.80} for the {kind} model."
        )
    return score
