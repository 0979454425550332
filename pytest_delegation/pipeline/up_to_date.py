"""Tell exactly whether a finished program was made from this model, where that can be told."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ..accuracy.same_model import Conversions
from ..backends.on_host import integer_weights
from ..findings import AgainstModel
from ..graphs.run import Program
from ..isolation.child import Child
from ..model import ModelUnderTest
from ..runtime.calls import Finished
from .compared_calls import has_the_twins_inputs
from .finished import open_program
from .model_digest import model_digest

# On another CPU, folding a batch norm can round a weight that lies on a tie the other way.
_MOST_FLIPPED = 1 / 1000


class Evidence(NamedTuple):
    known_by: Literal["digest", "bytes", "weights"]
    is_up_to_date: bool


def exact_evidence(
    program: Finished,
    model: ModelUnderTest,
    twins: Mapping[str, Program],
    takes: Conversions,
    child: Child,
) -> Evidence | None:
    if (recorded := program.made_from) and (own := model_digest(model)):
        is_same = own.sha256 == recorded.sha256
        if is_same or own.platform == recorded.platform:
            return Evidence("digest", is_same)
    lowered = model.own_lowering and model.own_lowering.lowered
    if not lowered or lowered.error:
        return None
    fresh = open_program(lowered.manager or lowered.edge)
    if (fresh.pte, tuple(fresh.ptds)) == (program.pte, tuple(program.ptds)):
        return Evidence("bytes", True)
    # Other bytes prove nothing, since they also change with the tools and with the machine. The
    # integer weights do not, though some quantizers fit them to the calibration data.
    is_alike = any(has_the_twins_inputs(twins[name], takes[name]) for name in twins)
    return (
        Evidence("weights", False) if is_alike and _weights_differ(program, fresh, child) else None
    )


def _weights_differ(one: Finished, other: Finished, child: Child) -> bool:
    ours, theirs = integer_weights(one, child), integer_weights(other, child)
    # Another Vela may cut the layers into other parts.
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    flipped = ((np.count_nonzero(a != b), a.size) for a, b in zip(ours, theirs, strict=True))
    return any(count > max(1, size * _MOST_FLIPPED) for count, size in flipped)


def with_evidence(verdict: AgainstModel, evidence: Evidence | None) -> AgainstModel:
    if evidence is None:
        return verdict
    verdict = replace(verdict, known_by=evidence.known_by, proves_little=False)
    if not evidence.is_up_to_date:
        # No `tolerance` makes it this model.
        return replace(verdict, matches=False, max_steps=None)
    # The file of a bundle has passed, layer by layer. Equal bytes may still be lowered wrongly.
    is_checked = evidence.known_by == "digest"
    return replace(verdict, matches=True, worst_samples=()) if is_checked else verdict
