"""The strategy that rewrites the ops at fault, round after round, and keeps what helps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from torch.fx import GraphModule

from ...core.faults import Status
from ...core.findings import Cause, CpuOp, DeviceFault, Divergence, Place, Stage
from ...core.result import Fix, Result
from ...execute.graphs.exported import short_name, size_ranges, upstream
from ...execute.graphs.sources import called_function, place_of
from ...model.example import at_extreme_sizes
from ...upstream.output import muted
from ..failure import FailedCase
from ..ops import Op, ops_of
from ..rewrites.barriers import BARRIERS, COPIES
from ..rewrites.constants import is_finished_grid
from ..search import Search
from ..settings import needs_quantizing
from .edits import Edit, Edits
from .paste import Pastes
from .splice import REWRITTEN, lower_with_edits, spliced
from .tracing import Tracer, computes_the_same

_STAGES = get_args(Stage)


def rewrite_fixes(failed: FailedCase, search: Search) -> Iterator[Fix]:
    """The rewrites that help, which went together, and then those that were tried in vain."""
    has_other_cause = needs_quantizing(failed) or failed.result.has_cause(Cause.EXPORT_GUARDS)
    if not failed.result.is_broken or has_other_cause or failed.result.unshared_buffers:
        return
    rewriter, pastes = Rewriter(failed, search), Pastes(failed.session.root)
    rewriter.mend()
    rewriter.make_cheaper()
    for proposal in pastes.of(rewriter.kept):
        yield search.fix_of(proposal, rewriter.result, helps=True)
    mended = {op for edit in rewriter.kept for op in edit.ops}
    for edit, result in rewriter.refused.items():
        if result and mended.isdisjoint(edit.ops) and not rewriter.result.passed:
            (proposal,) = pastes.of([edit])
            # The faults of such a result are inside the new code, which has no place in the user's.
            yield replace(search.fix_of(proposal, result, helps=False), remaining=())


class Rewriter:
    """`result` is always what the check gave for exactly the edits in `kept`."""

    def __init__(self, failed: FailedCase, search: Search) -> None:
        self.kept: list[Edit] = []
        self.result = failed.result
        # The edits that did not help, each with its result, or None if it was never lowered.
        self.refused: dict[Edit, Result | None] = {}
        self._failed = failed
        self._search = search
        # A pasted fix changes every method that runs the line, so it is tried in all of them.
        self._methods = [(each, each.module()) for each in failed.by_method if each.exported]
        self._ops = [op for _, module in self._methods for op in ops_of(module.graph)]
        runs = Tracer([(each.module, each.example) for each in failed.as_exported.methods.values()])
        self._edits = Edits(self._ops, failed.model.module, runs)
        # For each op that was suspected, all edits that were open to it.
        self._choices: dict[Op, list[Edit]] = {}
        self._one_kind_at_a_time = False

    def mend(self) -> None:
        self._mend()
        failure = self._failed.result
        if self.result.error and _distance(self.result) == _distance(failure):
            # The model has another error now, for which the rewrites themselves may be to blame.
            self.refused |= dict.fromkeys(self.kept, self.result)
            self.kept, self.result = [], failure

    def make_cheaper(self) -> None:
        """Try the other rewrites of each mended op, and keep those that take fewer cycles."""
        if self.result.estimates is None:
            return
        for code in dict.fromkeys(edit.code for edit in self.kept):
            alike = [edit for edit in self.kept if edit.code == code]
            rest = [edit for edit in self.kept if edit.code != code]
            for others in self._alternatives(alike):
                outcome = self._check([*rest, *others], is_optional=True)
                if outcome and outcome.estimates and _cost(outcome) < _cost(self.result):
                    self.kept, self.result = [*rest, *others], outcome

    def _alternatives(self, edits: list[Edit]) -> list[list[Edit]]:
        """Each alternative has one other rewrite for all of these edits."""
        by_rewrite: dict[str, list[Edit]] = {}
        for edit in edits:
            choices = next(self._choices[op] for op in edit.ops if op in self._choices)
            for other in choices:
                if other != edit and other.ops == edit.ops and other not in self.refused:
                    by_rewrite.setdefault(other.code.summary, []).append(other)
        return [others for others in by_rewrite.values() if len(others) == len(edits)]

    def _mend(self) -> None:
        while self.result.is_broken and (batch := self._batch()):
            outcome = self._check([*self.kept, *batch])
            if self._search.cut_short:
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
        is_blind = not places_at_fault(self.result)
        if is_blind and not (self.result.error or (numerics and not numerics.matches)):
            return []
        root = self._failed.session.root
        suspects = (
            self._ops if is_blind else suspects_of(places_at_fault(self.result), self._ops, root)
        )
        misread = suspects_of(layout_faults(self.result), self._ops, root)
        miscompiled = suspects_of([*filter(None, [self.result.compiler_fault])], self._ops, root)
        batch: list[Edit] = []
        # A ReLU has a rewrite whatever its arguments are, so it is the least likely to be at fault.
        for op in sorted(suspects, key=is_relu):
            if is_dragged_along(op, [each for edit in batch for each in edit.ops]):
                continue
            taken = {each for edit in (*self.kept, *batch) for each in edit.ops}
            first = BARRIERS if op in miscompiled else COPIES if op in misread else ()
            edits = self._choices[op] = list(self._edits.of(op, first=first))
            free = (edit for edit in edits if taken.isdisjoint(edit.ops))
            batch += [edit for edit in free if edit not in self.refused][:1]
        if batch and (is_blind or self._one_kind_at_a_time):
            return [edit for edit in batch if edit.code.name == batch[0].code.name]
        return batch

    def _check(self, edits: list[Edit], *, is_optional: bool = False) -> Result | None:
        given = model = self._failed.model
        graphs = {op.result.graph for edit in edits for op in edit.ops}
        edited = [
            (failed, original) for failed, original in self._methods if original.graph in graphs
        ]
        for failed, original in edited:
            if (module := _mended(failed, original, edits)) is None:
                return None
            model = model.with_method(replace(failed.method, module=module))
        if given.recipe.lower and given.has_named_methods:
            originals = [original for _, original in edited]
            model = given.with_recipe(
                lower=lower_with_edits(given.recipe.lower, edits, originals, given.module)
            )
        return self._search.trial(model, self._failed.case, is_optional=is_optional)

    def _at_fault(self, batch: list[Edit], outcome: Result) -> list[Edit]:
        sources = {fault.source for fault in places_at_fault(outcome)}
        numbered = enumerate(batch, start=len(self.kept) + 1)
        return [edit for number, edit in numbered if f"{REWRITTEN}:{number}" in sources]


def _mended(failed: FailedCase, original: GraphModule, edits: list[Edit]) -> GraphModule | None:
    """One method with the edits in it, or None if they change its floats."""
    laid_out = failed.method.in_layout(failed.case.layout)
    # A rewrite may have the example's sizes written into it.
    ranges = size_ranges(failed.program)
    resized = at_extreme_sizes(laid_out.example, laid_out.dynamic_dims, ranges)
    samples = (laid_out.compared_samples() | resized).values()
    try:
        with muted():
            module = spliced(failed.module(), edits, original.graph)
            return module if computes_the_same(original, module, samples) else None
    except Exception:
        # The code does not suit these tensors, as when an index has become a float.
        return None


def _cost(result: Result) -> tuple[object, ...]:
    """Cycles count only among results that are as near to a pass. They leave out CPU ops."""
    assert result.estimates is not None
    nearness = _distance(result), result.is_broken, not result.passed, len(result.cpu_ops)
    return *nearness, result.estimates.cycles, result.memory.ram_bytes if result.memory else 0


def _distance(result: Result) -> tuple[int, int, int]:
    """How far a result is from a pass: stages not reached, ops on the CPU, and other faults."""
    stages_left = len(_STAGES) - _STAGES.index(result.error.stage) if result.error else 0
    return stages_left, len(result.unwanted_ops), len(result.faults_to_mend)


def _is_progress(before: Result, after: Result) -> bool:
    if any(str(fault.source).startswith(f"{REWRITTEN}:") for fault in places_at_fault(after)):
        return False
    if _distance(after) != _distance(before):
        return _distance(after) < _distance(before)
    # Only the first error or wrong layer is known, so mending it can bring another to light.
    if before.error:
        return not after.fails_like(before)
    if before.status == Status.MISMATCH and after.status != Status.MISMATCH:
        return True
    first, then = (each.wrong_layer or each.compiler_fault for each in (before, after))
    return first is not None and (then is None or then.title != first.title)


def places_at_fault(result: Result) -> list[Place]:
    """The faults that another way to write an op can mend."""
    at_ops = (fault for fault in result.faults_to_mend if fault.kind in ("layout", "kernel"))
    return [
        *result.unwanted_ops,
        *at_ops,
        *filter(None, [result.wrong_layer, result.compiler_fault]),
    ]


def layout_faults(result: Result) -> list[Place]:
    """A copy brings no op into a delegate, but can get it one of CMSIS-NN's kernels."""
    faults = result.faults_to_mend if result.target_has_delegates else result.device_faults
    return [fault for fault in faults if fault.kind == "layout"]


def suspects_of(faults: Sequence[Place], ops: Sequence[Op], root: Path) -> list[Op]:
    """The ops of the exported graph that the faults point to, in the order of the graph."""
    places = {op: place_of(op.result, root) for op in ops}
    found = set()
    for fault in faults:
        nearby = [op for op in ops if not fault.where or places[op].layer_key == fault.layer_key]
        nearby = nearby or [op for op in ops if _is_inside_a_wrapper(fault, places[op])]
        named = [op for op in nearby if _names(op) & _names_of_fault(fault)]
        found |= {*named} if named or not fault.where else {*nearby}
        if isinstance(fault, Divergence):
            # An activation is compared only after the op that it is fused with.
            found |= {op for op in ops if any(_feeds(op, each) for each in named)}
    grids = (op for op in ops if is_finished_grid(op.result))
    found |= {grid for grid in grids if any(_shares_in(grid, op) for op in found)}
    return [op for op in ops if op in found]


def _is_inside_a_wrapper(fault: Place, place: Place) -> bool:
    """A `lower` function wraps the model to export a method, which lengthens each module's path."""
    is_the_module = not place.module or f".{fault.module}".endswith(f".{place.module}")
    return fault.source in (None, place.source) and is_the_module


def is_relu(op: Op) -> bool:
    return op.name in ("relu", "relu6", "hardtanh")


def is_dragged_along(op: Op, others: Sequence[Op]) -> bool:
    """A ReLU is fused with the op before it, and so goes to the CPU with that."""
    return is_relu(op) and any(_feeds(other, op) for other in others)


def _names(op: Op) -> set[str]:
    # Attention can leave its softmax on the CPU with no trace of where it came from.
    inner = ["safe_softmax"] if op.name == "scaled_dot_product_attention" else []
    return {called_function(op.result), *map(short_name, op.calls), *inner}


def _names_of_fault(fault: Place) -> set[str | None]:
    origin = fault.decomposed_from if isinstance(fault, CpuOp | DeviceFault) else None
    return {origin, fault.op, [*fault.op.split("."), ""][1].rstrip("_").removesuffix("_copy")}


def _feeds(op: Op, other: Op) -> bool:
    return any(user in other.nodes for node in op.nodes for user in node.users)


def _shares_in(grid: Op, op: Op) -> bool:
    return op.result in upstream(grid.result) or _feeds(grid, op)
