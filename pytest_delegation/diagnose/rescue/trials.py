"""Try a plan: cheaply on the quantized PyTorch model, or as a variant for the whole check."""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...accuracy.measure import judged_methods
from ...accuracy.metric import with_metric
from ...accuracy.tally import Tally
from ...errors import DelegationSetupError, InternalError, StageFailure
from ...findings import Accuracy, Findings, OutputAccuracy
from ...graphs.exported import called_op, is_dequantize, short_name
from ...graphs.run import ModuleProgram, Program
from ...isolation.blame import call_out
from ...model import ModelUnderTest
from ...pipeline.export import export
from ...pipeline.files import NO_FILES
from ...pipeline.own_function import call_own_function
from ...pipeline.quantize import quantized_module, quantizer_of
from ...pipeline.shortcuts import shortcuts
from ...programs import Quantized
from ...stage_errors import errors_blamed_on
from ..failure import FailedCase
from .code import Plan, code_of

_MOST_TRIALS = 32
# No trial begins later than this after the first.
_SECONDS = 300
_LAYERS = ("conv1d", "conv2d", "linear")


@dataclass(frozen=True)
class Trial:
    plan: Plan
    accuracy: Accuracy
    program: Program
    tallies: dict[OutputAccuracy, Tally]
    floors: frozenset[float]

    @property
    def has_scale_at_floor(self) -> bool:
        nodes = filter(is_dequantize, self.program.graph.nodes)
        scales = (self.program.constant_arguments(node)[1] for node in nodes)
        fixed = (torch.as_tensor(scale) for scale in scales if isinstance(scale, float | Tensor))
        return any(float(scale.max()) in self.floors for scale in fixed)

    @property
    def has_weights_with_one_scale(self) -> bool:
        layers = (n for n in self.program.graph.nodes if short_name(n) in _LAYERS)
        return any("per_tensor" in called_op(layer.args[1]) for layer in layers)

    @property
    def score(self) -> float:
        """In dB. A model without a float output has only its agreement, which counts in percent."""
        accuracy = self.accuracy
        return 100 * (accuracy.agreement or 0) if accuracy.sqnr_db is None else accuracy.sqnr_db


class QuickTrials:
    """Each is calibrated and judged as in the whole check, but not exported again or lowered."""

    def __init__(self, failed: FailedCase) -> None:
        self.cut_short = False
        self.done: dict[Plan, Trial | None] = {}
        self._failed = failed
        self._deadline = time.monotonic() + _SECONDS
        case, session = failed.case, failed.session
        self.model = failed.model.for_case(case)
        if self.model.recipe.lower:
            # Only a call shows the function's quantizer and data.
            self.model = call_own_function(self.model, case, session, NO_FILES)
        self._exported = export(self.model, case, session, NO_FILES)
        program = self._exported.program
        self._float = Program(program)
        self._weights = copy.deepcopy((program.state_dict, program.constants))

    @property
    def own_quantizer(self) -> Any:
        """The one that the user's `lower` calibrated with, if that was seen."""
        own = self.model.own_lowering
        return own.methods["forward"].quantizer if own else None

    def run(self, plan: Plan) -> Trial | None:
        """None if the plan does not suit this model, or the limit is reached."""
        if plan not in self.done:
            if len(self.done) == _MOST_TRIALS or time.monotonic() > self._deadline:
                self.cut_short = True
                return None
            try:
                self.done[plan] = self._run(plan)
            except InternalError:
                raise
            except (StageFailure, DelegationSetupError):
                self.done[plan] = None
        return self.done[plan]

    def quantizer(self, plan: Plan, spec: Any) -> Any:
        model, target = self.model, self._failed.case.target
        code = code_of(plan, model.recipe, target)
        if code.takes_spec:
            return call_out(code.call, spec, model.calibration_arguments())
        own = self.own_quantizer if model.own_lowering else quantizer_of(model, target, spec)
        # The user's function may return the same quantizer each time.
        return call_out(code.call, _copy_of_quantizer(own), model.calibration_arguments())

    def variant(self, plan: Plan) -> ModelUnderTest:
        """The user's model with the plan's code in its recipe."""
        model = self._failed.model
        recipe, code = model.recipe, code_of(plan, model.recipe, self._failed.case.target)
        if (lower := recipe.lower) is None:
            # A partial, since no key of the cache may take it for the user's own function.
            return replace(model, recipe=replace(recipe, quantizer=partial(self.quantizer, plan)))

        def lower_mended(*args: Any, **kwargs: Any) -> Any:
            samples = self.model.calibration_arguments()
            with quantizer_changed(lambda quantizer: call_out(code.call, quantizer, samples)):
                return call_out(lower, *args, **kwargs)

        return replace(model, recipe=replace(recipe, lower=lower_mended))

    def _run(self, plan: Plan) -> Trial:
        model, target, root = self.model, self._failed.case.target, self._failed.session.root
        program = self._exported.program
        # The quantizer can change the weights in place.
        for own, kept in zip((program.state_dict, program.constants), self._weights, strict=True):
            own.update(copy.deepcopy(kept))
        with errors_blamed_on("quantize", root), shortcuts():
            quantizer = self.quantizer(plan, target.compile_spec())
            module, before = quantized_module(program, quantizer, model, target)
            rounded = ModuleProgram(module, self._float)
            own = Quantized(
                exported=self._exported,
                program=program,
                compile_spec=None,
                runnable=rounded,
                float_program=self._float,
            )
            quantized = dict.fromkeys(model.by_method, own)
            (subject,) = judged_methods(quantized, model).values()
            accuracy, tallies = subject.measured(model.method)
        if model.metric is not None:
            scored = with_metric(Findings(accuracy=accuracy), quantized, model, root)
            accuracy = scored.accuracy or accuracy
        return Trial(plan, accuracy, rounded, tallies, before.floors)


def _copy_of_quantizer(quantizer: Any) -> Any:
    """One that was used before still holds that graph's nodes, which cannot be copied."""
    with patch.object(Node, "__deepcopy__", lambda node, memo: node, create=True):
        return call_out(copy.deepcopy, quantizer)


_QUANTIZER_METHODS = (
    "transform_for_annotation",
    "annotate",
    "validate",
    "prepare_obs_or_fq_callback",
)


@contextmanager
def quantizer_changed(change: Callable[[Any], Any]) -> Iterator[None]:
    """Have the first `prepare_pt2e` work with `change(quantizer)`, on a copy of its quantizer."""
    pt2e = import_module("torchao.quantization.pt2e.quantize_pt2e")
    fuse, waiting = pt2e._fuse_conv_bn_, [change]

    def change_and_fuse(module: GraphModule) -> Any:
        if waiting:
            # This is the last that `prepare_pt2e` does before it turns to its quantizer.
            own = sys._getframe(1).f_locals["quantizer"]
            changed = waiting.pop()(_copy_of_quantizer(own))
            for name in _QUANTIZER_METHODS:
                patches.enter_context(patch.object(own, name, getattr(changed, name)))
        return call_out(fuse, module)

    with ExitStack() as patches, patch.object(pt2e, "_fuse_conv_bn_", change_and_fuse):
        yield
