"""The change that computes once whatever depends on no input."""

from dataclasses import replace

from ...execute.graphs.exported import upstream
from ...execute.graphs.sources import place_of
from ..failure import FailedCase
from ..graph_passes import fixed_nodes
from ..ops import computes, ops_of
from ..rewrites.constants import is_finished_grid
from ..search import Candidate
from .judging import places_at_fault, suspects_in
from .splice import with_graph_pass


def folded_constants(failed: FailedCase) -> Candidate | None:
    """None unless the fault may lie in ops that depend on no input."""
    if not failed.can_change_the_graph:
        return None
    module, result = failed.module(), failed.result
    fixed = set(filter(computes, fixed_nodes(module)))
    # A grid has a rewrite that is shorter to paste.
    fixed -= upstream(*filter(is_finished_grid, fixed))
    suspects = suspects_in(result, ops_of(module.graph), failed.session.root)
    is_blind = result.error is not None and not places_at_fault(result)
    nearby = {near for op in suspects for near in (op.result, *op.calls[0].all_input_nodes)}
    if not fixed or not (is_blind or fixed & nearby):
        return None
    summary = "fold what depends on no input into constants"
    candidate = with_graph_pass(failed, "fold_constants({})", "constants", summary)
    # The error of a backend that meets a computed weight names no line.
    last = max(node for node in fixed if node in nearby or is_blind)
    place = place_of(last, failed.session.root)
    proposal = replace(candidate.proposal, kind="rewrite", module=place.module, source=place.source)
    return replace(candidate, proposal=proposal)
