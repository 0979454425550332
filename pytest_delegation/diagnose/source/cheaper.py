"""Other ways to write the ops that cost the most, each compared on a small part around its op."""

from dataclasses import replace
from operator import attrgetter

from ...core.result import Proposal, Result
from ...execute.graphs.sources import place_of
from ..code import graph_passes_for
from ..failure import FailedCase
from ..ops import Op, ops_of
from ..rewrites.registry import REWRITES
from ..search import Candidate, Search
from .edits import Edit
from .screening import Screening
from .splice import GOES_TO_BOTH, as_script_step, mended

# A kind of op is looked into if it has this share of the cycles, or of the SRAM at its peak.
_COSTLY = {"cycles": 0.02, "sram_bytes": 0.98}
_MOST_KINDS = 4
# A form has to save this share of its part's figure.
_LEAST_GAIN = 0.03


def cheaper_forms(
    failed: FailedCase, search: Search, result: Result, figure: str
) -> Candidate | None:
    """`figure` is a field that both a `LayerCost` and the `Estimates` have."""
    if not failed.can_change_the_graph:
        return None
    whole = failed.module()
    ops = ops_of(whole.graph)
    screening, edits = Screening(failed, search, whole, ops), list[Edit]()
    for alike in _costly_kinds(failed, ops, result, figure)[:_MOST_KINDS]:
        forms = {
            rewrite: [Edit(form, (op,)) for op in alike if (form := rewrite.code_for(op))]
            for rewrite in REWRITES
            if rewrite.code_for(alike[0])
        }
        if not (as_it_is := _figure(screening.around(alike[0], []), figure)):
            continue
        least, best = as_it_is * (1 - _LEAST_GAIN), []
        for own in forms.values():
            if (found := _figure(screening.around(alike[0], own), figure)) and found < least:
                least, best = found, own
        edits += best
    if not edits or (module := mended(failed, whole, edits)) is None:
        return None
    step = as_script_step(edits, whole.graph, failed.session.root)
    code = f"module = {failed.export_code}\n{step.code}"
    definitions = ("import torch.nn.functional as F", *graph_passes_for(code), *step.definitions)
    proposal = Proposal(summary=step.summary, code=code, goes=GOES_TO_BOTH, definitions=definitions)
    model = failed.model.with_method(replace(failed.method, module=module))
    return Candidate(proposal, model, failed.case, steps=(step,))


def _costly_kinds(failed: FailedCase, ops: list[Op], result: Result, figure: str) -> list[list[Op]]:
    """The ops of each costly kind that has a rewrite. The costliest kinds and ops come first."""
    if result.estimates is None:
        return []
    of_layers: dict[object, int] = {
        layer.layer_key: getattr(layer, figure) for layer in result.layers
    }
    kinds = sorted(result.op_kinds, key=attrgetter(figure), reverse=True)
    total = max((getattr(each, figure) for each in kinds), default=0)
    least = _COSTLY[figure] * (result.estimates.cycles if figure == "cycles" else total)

    def cost(op: Op) -> int:
        return of_layers.get(place_of(op.result, failed.session.root).layer_key, 0)

    found = []
    for kind in (each for each in kinds if getattr(each, figure) >= least):
        own = (op for op in ops if op.name.strip("_") == kind.name and op.has_known_shapes)
        open_to_it = [op for op in own if any(each.code_for(op) for each in REWRITES)]
        found.append(sorted(open_to_it, key=cost, reverse=True))
    return [each for each in found if each]


def _figure(result: Result | None, figure: str) -> int | None:
    return getattr(result.estimates, figure) if result and result.passed else None
