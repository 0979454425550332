"""The strategy that rewrites the ops at fault, round after round, and keeps what helps."""

from collections.abc import Iterator
from dataclasses import replace

from ...core.findings import Cause
from ...core.result import Fix, Proposal, Result
from ...model.model import Model
from ..failure import FailedCase
from ..graph_passes import fold_constants, pruned
from ..inputs import converted_inputs
from ..ops import Op, ops_of
from ..rewrites.barriers import BARRIERS, COPIES
from ..rewrites.constants import is_finished_grid
from ..search import Candidate, Search
from ..settings import needs_quantizing
from .edits import Edit, Edits
from .folding import folded_constants
from .judging import (
    cost,
    distance,
    edits_at_fault,
    is_dragged_along,
    is_progress,
    is_relu,
    layout_faults,
    places_at_fault,
    suspects_in,
    suspects_of,
)
from .paste import Pastes
from .screening import Screening
from .splice import as_script_step, lower_with_edits, mended
from .tracing import Tracer


def rewrite_fixes(failed: FailedCase, search: Search) -> Iterator[Fix]:
    """The rewrites that help, which went together, and then those that were tried in vain."""
    has_other_cause = needs_quantizing(failed) or failed.result.has_cause(Cause.EXPORT_GUARDS)
    if not failed.result.is_broken or has_other_cause or failed.result.unshared_buffers:
        return
    given, inputs = failed.result, converted_inputs(failed)
    if inputs and (converted := _with_inputs_converted(failed, inputs, search)):
        failed = converted
    else:
        inputs = None
    fold = folded_constants(failed)
    folded = fold and search.trial(fold.model, fold.case, fold.proposal.summary)
    if folded and is_progress(failed.result, folded):
        rewriter = Rewriter(failed.with_result(folded), search, fold)
    else:
        rewriter, fold = Rewriter(failed, search), None
    pastes = Pastes(failed.session.root)
    rewriter.mend()
    rewriter.make_cheaper()
    helps = not rewriter.result.is_broken or is_progress(given, rewriter.result)
    if inputs:
        yield search.fix_of(inputs.proposal, rewriter.result, helps=helps)
    for proposal in [*pastes.of(rewriter.kept), *([fold.proposal] if fold else [])]:
        yield search.fix_of(proposal, rewriter.result, helps=True)
    if (helps and inputs) or fold or rewriter.kept:
        search.keep(rewriter.as_candidate(inputs), rewriter.result)
    mended_ops = {op for edit in rewriter.kept for op in edit.ops}
    for edit, result in rewriter.refused.items():
        if result and mended_ops.isdisjoint(edit.ops) and not rewriter.result.passed:
            (proposal,) = pastes.of([edit])
            # The faults of such a result are inside the new code, which has no place in the user's.
            fix = replace(search.fix_of(proposal, result, helps=False), remaining=())
            # In a large model, the result may be that of a small part.
            yield replace(fix, cycles=None, ram_bytes=None) if failed.is_large else fix


def _with_inputs_converted(
    failed: FailedCase, inputs: Candidate, search: Search
) -> FailedCase | None:
    """What is left of the failure, for the rewrites to go on from."""
    result = search.trial(inputs.model, inputs.case, inputs.proposal.summary)
    # A `lower` function may calibrate with data of its own, which does not suit the new inputs.
    if result is None or (result.error and not failed.result.error):
        return None
    converted = replace(failed, model=inputs.model, result=result)
    return converted if converted.exported else None


class Rewriter:
    """`result` is always what the check gave for exactly the edits in `kept`."""

    def __init__(self, failed: FailedCase, search: Search, fold: Candidate | None = None) -> None:
        """With `fold`, the constants are folded after the edits, and `failed` has that result."""
        self.kept: list[Edit] = []
        self._fold = fold
        self._finish = fold_constants if fold else pruned
        # The model of each trial, by its edits.
        self._models: dict[tuple[Edit, ...], Model] = {(): (fold or failed).model}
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
        self._screening = None
        if failed.is_large:
            whole = next(module for each, module in self._methods if each is failed)
            own = [op for op in self._ops if op.result.graph is whole.graph]
            self._screening = Screening(failed, search, whole, own, self._finish)
            self.refused = self._screening.refused

    def mend(self) -> None:
        self._mend()
        failure = self._failed.result
        if self.result.error and distance(self.result) == distance(failure):
            # The model has another error now, for which the rewrites themselves may be to blame.
            self.refused |= dict.fromkeys(self.kept, self.result)
            self.kept, self.result = [], failure

    def as_candidate(self, before: Candidate | None) -> Candidate:
        """The edits that are kept, after that other change."""
        failed, (_, graph) = self._failed, self._methods[0]
        edits = [as_script_step(self.kept, graph.graph, failed.session.root)] if self.kept else []
        first, last = ((each.steps or ()) if each else () for each in (before, self._fold))
        steps = (*first, *edits, *last)
        proposal = Proposal(kind="rewrite", summary="; ".join(s.summary for s in steps), code="")
        return Candidate(proposal, self._models[tuple(self.kept)], failed.case, steps=steps)

    def make_cheaper(self) -> None:
        """Try the other rewrites of each mended op, and keep those that take fewer cycles."""
        # Screening has compared them on small parts.
        if self.result.estimates is None or self._screening:
            return
        for code in dict.fromkeys(edit.code for edit in self.kept):
            alike = [edit for edit in self.kept if edit.code == code]
            rest = [edit for edit in self.kept if edit.code != code]
            for others in self._alternatives(alike):
                outcome = self._check([*rest, *others], is_optional=True)
                if outcome and outcome.estimates and cost(outcome) < cost(self.result):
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
        while self.result.is_broken and (batch := self._batch()) and not self._search.cut_short:
            had_error, edits = bool(self.result.error), [*self.kept, *batch]
            if self._screening and self._screening.refuses_any(
                batch, self.kept, had_error=had_error
            ):
                continue
            outcome = self._check(edits)
            if self._search.cut_short:
                return
            if outcome and (culprits := [e for e in edits_at_fault(edits, outcome) if e in batch]):
                # A whole trial for each other place of the same rewrite would take too long.
                names = {edit.code.name for edit in culprits} if self._screening else ()
                alike = [edit for edit in batch if edit.code.name in names]
                self.refused |= dict.fromkeys([*culprits, *alike], outcome)
            elif outcome and is_progress(self.result, outcome):
                self.kept, self.result = [*self.kept, *batch], outcome
            elif len({edit.code.name for edit in batch}) > 1:
                self._one_kind_at_a_time = True
            else:
                self.refused |= dict.fromkeys(batch, outcome)

    def _batch(self) -> list[Edit]:
        result, numerics = self.result, self.result.numerics
        if self._screening and result.unwanted_ops and result.has_dropped_output:
            # Once those ops are gone, the delegates have other outputs.
            result = replace(result, device_faults=(), compiler_fault=None)
        root = self._failed.session.root
        # Where trials are quick, an error's own line is too weak a lead to rule out other ops.
        has_leads = places_at_fault(result) or self._screening
        suspects = suspects_in(result, self._ops, root) if has_leads else []
        # An error, or a wrong output, may name no op. Then any op could be at fault.
        is_blind = not places_at_fault(self.result) and not suspects
        if is_blind and not (self.result.error or (numerics and not numerics.matches)):
            return []
        suspects = self._ops if is_blind else suspects
        misread = suspects_of(layout_faults(self.result), self._ops, root)
        miscompiled = suspects_of([*filter(None, [result.compiler_fault])], self._ops, root)
        if result.error and result.shrunk:
            # An error that no line explains is mostly a crash of the compiler, as it merges ops.
            miscompiled += suspects
        batch: list[Edit] = []
        # A ReLU has a rewrite whatever its arguments are, so it is the least likely to be at fault.
        for op in sorted(suspects, key=lambda op: (is_relu(op), not is_finished_grid(op.result))):
            in_batch = [each for edit in batch for each in edit.ops]
            if is_dragged_along(op, in_batch):
                continue
            taken = {*in_batch, *(each for edit in self.kept for each in edit.ops)}
            first = BARRIERS if op in miscompiled else COPIES if op in misread else ()
            edits = self._choices[op] = list(self._edits.of(op, first=first))
            free = [e for e in edits if taken.isdisjoint(e.ops) and e not in self.refused]
            if self._screening and not is_blind:
                best = self._screening.best(op, free, self.kept, result, first)
                free = [best] if best else []
            batch += free[:1]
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
            if (module := mended(failed, original, edits)) is None:
                return None
            model = model.with_method(replace(failed.method, module=self._finish(module)))
        if given.recipe.lower and given.has_named_methods:
            originals = [original for _, original in edited]
            model = given.with_recipe(
                lower=lower_with_edits(given.recipe.lower, edits, originals, given.module)
            )
        self._models = {e: m for e, m in self._models.items() if e in ((), tuple(self.kept))}
        self._models[tuple(edits)] = model
        return self._search.trial(model, self._failed.case, "the rewrites", is_optional=is_optional)
