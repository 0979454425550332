"""Try the rewrites of a large model's op on the few ops around it, which lower in a second or two.

The best is then taken for every op with the same fault, and the whole model confirms them together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch.fx import GraphModule

from ...core.result import Result
from ...execute.graphs.exported import upstream
from ...execute.graphs.sources import frame_of
from ...upstream.output import muted
from ..failure import FailedCase
from ..graph_passes import pruned
from ..ops import Op
from ..rewrites.constants import is_fixed
from ..rewrites.registry import Rewrite
from ..search import Search
from ..shrink import case_for_parts, part_of
from .edits import Edit
from .judging import cost, edits_at_fault, is_progress, suspects_in
from .splice import spliced

# How many steps along the graph a part reaches. A fault of Vela often needs a neighbour or two.
_RADII = (1, 2, 4)
_MOST_OPS = 48


@dataclass(frozen=True)
class _Part:
    ops: tuple[Op, ...]
    # What the check gave for it, with the edits that are kept so far.
    result: Result


class Screening:
    def __init__(
        self,
        failed: FailedCase,
        search: Search,
        whole: GraphModule,
        ops: Sequence[Op],
        finish: Callable[[GraphModule], GraphModule] = pruned,
    ) -> None:
        """`finish` is what the whole model's graph goes through after its edits."""
        self._finish = finish
        self._failed, self._search, self._whole, self._ops = failed, search, whole, ops
        self._op_of = {node: op for op in ops for node in op.nodes}
        self._parts: dict[object, tuple[Op, _Part | None]] = {}
        # By kind of fault and name of rewrite, what the part gave. None if it was no progress.
        self._outcomes: dict[tuple[object, str], Result | None] = {}
        self._tried_widely: set[str] = set()
        # The edits that did not help a part, each with its result.
        self.refused: dict[Edit, Result | None] = {}

    def best(
        self,
        op: Op,
        choices: Sequence[Edit],
        kept: Sequence[Edit],
        whole: Result,
        first: Sequence[Rewrite],
    ) -> Edit | None:
        """The first of the `choices` if no small part has the op's fault.

        The rewrites in `first` are sorted by cost, so one of them that mends the part is enough.
        """
        if not choices or op.result not in self._op_of:
            return next(iter(choices), None)
        kind = op.name, frame_of(op.result), bool(first)
        if kind not in self._parts:
            self._parts[kind] = op, self._failing_part(op, kept, whole)
        tried_on, part = self._parts[kind]
        if part is None:
            return choices[0]
        helping: dict[Edit, Result] = {}
        for edit in choices:
            if (key := (kind, edit.code.name)) not in self._outcomes:
                if tried_on is not op:
                    # This rewrite did not suit the op that stands for the others.
                    tried_on, part = op, self._failing_part(op, kept, whole)
                self._outcomes[key] = self._tried(edit, part, kept) if part else None
            if outcome := self._outcomes[key]:
                helping[edit] = outcome
                if first and not outcome.is_broken:
                    break
        return min(helping, key=lambda edit: cost(helping[edit]), default=None)

    def refuses_any(self, batch: Sequence[Edit], kept: Sequence[Edit], *, had_error: bool) -> bool:
        """Vela may merge new code wrongly with ops that the fault itself did not need.

        So each rewrite is tried once more, on the widest part and with all the other edits.
        """
        edits = [*kept, *batch]
        for edit in batch:
            op = edit.ops[0]
            if edit.code.name in self._tried_widely or op.result not in self._op_of:
                continue
            self._tried_widely.add(edit.code.name)
            failing = (part.ops for _, part in self._parts.values() if part)
            widest = self._parts_around(op)[-1:]
            if not widest or widest[0] in failing:
                continue
            outcome = self._check(widest[0], edits)
            if outcome and (
                (outcome.error and not had_error) or edit in edits_at_fault(edits, outcome)
            ):
                alike = (each for each in batch if each.code.name == edit.code.name)
                self.refused |= dict.fromkeys(alike, outcome)
                return True
        return False

    def around(self, op: Op, edits: Sequence[Edit]) -> Result | None:
        """What the check gives for the smallest part around the op."""
        return self._check(self._around(op, _RADII[0]), edits)

    def _failing_part(self, op: Op, kept: Sequence[Edit], whole: Result) -> _Part | None:
        root, codes = self._failed.session.root, {fault.code for fault in whole.faults}
        for ops in self._parts_around(op):
            result = self._check(ops, kept)
            is_alike = result and codes & {fault.code for fault in result.faults}
            if result and is_alike and op in suspects_in(result, ops, root):
                return _Part(ops, result)
        return None

    def _tried(self, edit: Edit, part: _Part, kept: Sequence[Edit]) -> Result | None:
        outcome = self._check(part.ops, [*kept, edit])
        if outcome and is_progress(part.result, outcome):
            return outcome
        self.refused[edit] = outcome
        return None

    def _parts_around(self, op: Op) -> list[tuple[Op, ...]]:
        """From the smallest on."""
        parts = dict.fromkeys(self._around(op, radius) for radius in _RADII)
        return [ops for ops in parts if sum(not is_fixed(o.result) for o in ops) <= _MOST_OPS]

    def _around(self, op: Op, radius: int) -> tuple[Op, ...]:
        """What depends on no input comes whole, since as an input it would lower otherwise."""
        found, edge = {op}, {op}
        for _ in range(radius):
            edge = {other for each in edge for other in self._neighbours(each)} - found
            found |= edge
            while (
                fixed := {
                    o for each in found if is_fixed(each.result) for o in self._neighbours(each)
                }
                - found
            ):
                found |= fixed
        sources = {source for each in found for n in each.nodes for source in n.all_input_nodes}
        constants = upstream(*filter(is_fixed, sources))
        found |= {self._op_of[node] for node in constants if node in self._op_of}
        return tuple(each for each in self._ops if each in found)

    def _neighbours(self, op: Op) -> set[Op]:
        nodes = (other for node in op.nodes for other in (*node.all_input_nodes, *node.users))
        return {self._op_of[node] for node in nodes if node in self._op_of}

    def _check(self, ops: tuple[Op, ...], edits: Sequence[Edit]) -> Result | None:
        failed = self._failed
        model = failed.model.with_only(failed.method).in_layout(failed.case.layout)
        inside = [replace(edit, ops=tuple(op for op in edit.ops if op in ops)) for edit in edits]
        part = part_of(model, self._whole, ops)
        module = part.methods[failed.method.name].module
        assert isinstance(module, GraphModule)
        try:
            with muted():
                module = self._finish(spliced(module, inside, self._whole.graph))
        except Exception:
            # The code does not suit these tensors, as when an index has become a float.
            return None
        part = part.with_method(replace(part.methods[failed.method.name], module=module))
        return self._search.uncounted_trial(part, case_for_parts(failed.case), "a small part")
