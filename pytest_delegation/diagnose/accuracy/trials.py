"""Try a plan cheaply, on the quantized PyTorch model alone."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from ...build.export import export
from ...build.files import NO_FILES
from ...build.graphs import Quantized
from ...build.quantize import quantized_module
from ...build.stage_errors import errors_blamed_on
from ...checks.accuracy.measure import judged_methods
from ...checks.accuracy.meter import SqnrMeter
from ...checks.accuracy.metric import with_metric
from ...core.errors import DelegationSetupError, InternalError, StageFailure
from ...core.findings import Accuracy, OutputAccuracy
from ...core.result import QuickTrial
from ...execute.graphs.exported import called_op, is_dequantize, short_name
from ...execute.graphs.runnable import ConvertedGraph, RunnableGraph
from ...upstream.shortcuts import shortcuts
from ..failure import FailedCase
from ..search import Search
from .plans import Plan, Plans, summary_of

# The rest of the search's time is for putting the best plans through the whole check.
_SHARE_OF_TIME = 2 / 3
_LAYERS = ("conv1d", "conv2d", "linear")


@dataclass(frozen=True)
class MeasuredPlan:
    plan: Plan
    accuracy: Accuracy
    graph: RunnableGraph
    meters: dict[OutputAccuracy, SqnrMeter]
    floors: frozenset[float]

    @property
    def has_scale_at_floor(self) -> bool:
        nodes = filter(is_dequantize, self.graph.fx.nodes)
        scales = (self.graph.constant_arguments(node)[1] for node in nodes)
        fixed = (torch.as_tensor(scale) for scale in scales if isinstance(scale, float | Tensor))
        return any(float(scale.max()) in self.floors for scale in fixed)

    @property
    def has_weights_with_one_scale(self) -> bool:
        layers = (n for n in self.graph.fx.nodes if short_name(n) in _LAYERS)
        return any("per_tensor" in called_op(layer.args[1]) for layer in layers)

    @property
    def score(self) -> float:
        """In dB. A model without a float output has only its agreement, which counts in percent."""
        accuracy = self.accuracy
        return 100 * (accuracy.agreement or 0) if accuracy.sqnr_db is None else accuracy.sqnr_db


class QuickTrials:
    """A plan is calibrated and judged as in the whole check, but not exported again or lowered."""

    def __init__(self, failed: FailedCase, plans: Plans, search: Search) -> None:
        self.done: dict[Plan, MeasuredPlan | None] = {}
        self._failed, self._plans, self._search = failed, plans, search
        self._exported = export(
            plans.method, plans.model, failed.case, failed.session.root, NO_FILES
        )
        program = self._exported.program
        self._float = RunnableGraph(program)
        self._weights = copy.deepcopy((program.state_dict, program.constants))

    def run(self, plan: Plan) -> MeasuredPlan | None:
        """None if the plan does not suit this model, or the limit is reached."""
        if plan not in self.done:
            if not self._search.has_time(_SHARE_OF_TIME):
                self._search.cut_short = True
                return None
            try:
                with self._search.trying(f"{summary_of(plan) or 'the quantizer'}, in PyTorch"):
                    self.done[plan] = self._run(plan)
            except InternalError:
                raise
            except (StageFailure, DelegationSetupError):
                self.done[plan] = None
        return self.done[plan]

    def _run(self, plan: Plan) -> MeasuredPlan:
        model, method = self._plans.model, self._plans.method
        target, root = self._failed.case.target, self._failed.session.root
        program = self._exported.program
        # The quantizer can change the weights in place.
        for own, kept in zip((program.state_dict, program.constants), self._weights, strict=True):
            own.update(copy.deepcopy(kept))
        with errors_blamed_on("quantize", root), shortcuts(target.name):
            quantizer = self._plans.quantizer(
                plan, target.compile_spec(), method.calibration_arguments()
            )
            module, before = quantized_module(program, quantizer, method, model.recipe, target)
            rounded = ConvertedGraph(module, self._float)
            own = Quantized(
                exported=self._exported,
                program=program,
                compile_spec=None,
                graph=rounded,
                float_graph=self._float,
            )
            quantized = {method.name: own}
            (subject,) = judged_methods(quantized, model).values()
            accuracy, meters = subject.measured(method.label)
        if model.metric is not None:
            accuracy = with_metric(accuracy, quantized, model, root)
        if plan:
            self._search.quick_trials.append(QuickTrial(summary_of(plan), accuracy.sqnr_db))
        return MeasuredPlan(plan, accuracy, rounded, meters, before.floors)
