"""Rewrite the ops at fault, round after round, and keep what helps."""

from dataclasses import replace
from typing import get_args

from ...graphs.sizes import size_ranges
from ...inputs.dynamic import at_extreme_sizes
from ...isolation.output import muted
from ...records.faults import faults_to_mend, is_broken, unwanted_ops, wrong_layer
from ...records.result import Result, Stage
from ..alike import fails_alike
from ..ops import ops_of
from ..subject import Subject
from ..trials import Trials
from .edits import Edit, Edits
from .splice import REWRITTEN, computes_the_same, spliced
from .suspects import faults_of, is_dragged_along, is_relu, layout_faults, suspects_of

_STAGES = get_args(Stage)


class Search:
    """`result` is always what the check gave for exactly the edits in `kept`."""

    def __init__(self, subject: Subject, trials: Trials) -> None:
        self.kept: list[Edit] = []
        self.result = subject.failure
        # With what the check gave, or None if they never got that far.
        self.refused: dict[Edit, Result | None] = {}
        self._subject = subject
        self._trials = trials
        self._original = subject.module()
        self._ops = ops_of(self._original.graph)
        self._edits = Edits(self._ops, subject.model.module)
        self._one_kind_at_a_time = False

    def run(self) -> None:
        self._mend()
        failure = self._subject.failure
        if self.result.error and _distance(self.result) == _distance(failure):
            # It has another error now, for which the rewrites themselves may be to blame.
            self.refused |= dict.fromkeys(self.kept, self.result)
            self.kept, self.result = [], failure

    def _mend(self) -> None:
        while is_broken(self.result) and (batch := self._batch()):
            outcome = self._check([*self.kept, *batch])
            if self._trials.cut_short:
                return
            if outcome and (culprits := self._at_fault(batch, outcome)):
                self.refused |= dict.fromkeys(culprits, outcome)
            elif outcome and _is_progress(self.result, outcome):
                self.kept, self.result = [*self.kept, *batch], outcome
            elif len({edit.code.name for edit in batch}) > 1:
                self._one_kind_at_a_time = True
            else:
                self.refused |= dict.fromkeys(batch, outcome)

    def _batch(self) -> list[Edit]:
        numerics = self.result.numerics
        # An error, or a wrong output, may name no op. Then any op could be at fault.
        is_blind = not faults_of(self.result)
        if is_blind and not (self.result.error or (numerics and not numerics.matches)):
            return []
        root = self._subject.resources.root
        suspects = self._ops if is_blind else suspects_of(faults_of(self.result), self._ops, root)
        misread = suspects_of(layout_faults(self.result), self._ops, root)
        batch: list[Edit] = []
        # A ReLU has a rewrite whatever its arguments are, so it is the least likely to be at fault.
        for op in sorted(suspects, key=is_relu):
            if is_dragged_along(op, [each for edit in batch for each in edit.ops]):
                continue
            taken = {each for edit in (*self.kept, *batch) for each in edit.ops}
            edits = self._edits.of(op, needs_copy=op in misread)
            free = (edit for edit in edits if taken.isdisjoint(edit.ops))
            batch += [edit for edit in free if edit not in self.refused][:1]
        if batch and (is_blind or self._one_kind_at_a_time):
            return [edit for edit in batch if edit.code.name == batch[0].code.name]
        return batch

    def _check(self, edits: list[Edit]) -> Result | None:
        model, case = self._subject.model, self._subject.case
        laid_out = model.in_layout(case.layout)
        # A rewrite may have the example's sizes written into it.
        ranges = size_ranges(self._subject.exported)
        resized = at_extreme_sizes(laid_out.example, model.dynamic_dims, ranges)
        samples = (laid_out.compared_samples() | resized).values()
        try:
            with muted():
                module = spliced(self._subject.module(), edits)
                if not computes_the_same(self._original, module, samples):
                    return None
        except Exception:
            # The code does not suit these tensors, as when an index has become a float.
            return None
        return self._trials.check(replace(model, module=module), case)

    def _at_fault(self, batch: list[Edit], outcome: Result) -> list[Edit]:
        sources = {fault.source for fault in faults_of(outcome)}
        numbered = enumerate(batch, start=len(self.kept) + 1)
        return [edit for number, edit in numbered if f"{REWRITTEN}:{number}" in sources]


def _distance(result: Result) -> tuple[int, int, int]:
    """From a pass."""
    stages_left = len(_STAGES) - _STAGES.index(result.error.stage) if result.error else 0
    return stages_left, len(unwanted_ops(result)), len(faults_to_mend(result))


def _is_progress(before: Result, after: Result) -> bool:
    if any(str(fault.source).startswith(f"{REWRITTEN}:") for fault in faults_of(after)):
        return False
    if _distance(after) != _distance(before):
        return _distance(after) < _distance(before)
    # Only the first error or wrong layer is known, so mending it can bring another to light.
    if before.error:
        return not fails_alike(before, after)
    if before.status == "mismatch" and after.status != "mismatch":
        return True
    first, then = wrong_layer(before), wrong_layer(after)
    return first is not None and (then is None or then.title != first.title)
