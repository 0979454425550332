"""Tell exactly whether a finished program was made from this model, where that can be told."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ..accuracy.same_weights import compare_weights, weights_of_layers
from ..backends.on_host import integer_weights
from ..findings import AgainstModel, Place
from ..graphs.sources import place_of
from ..isolation.child import Child
from ..model import ModelUnderTest
from ..programs import Quantized
from ..runtime.calls import Finished
from .finished import open_program
from .model_digest import model_digest


class Evidence(NamedTuple):
    # None if only the weights are known to be up to date, and not the biases or the ops.
    known_by: Literal["digest", "bytes", "weights"] | None
    is_up_to_date: bool
    stale_layer: Place | None = None


def exact_evidence(
    program: Finished,
    model: ModelUnderTest,
    twins: Mapping[str, Quantized],
    child: Child,
    root: Path,
) -> Evidence | None:
    if (recorded := program.made_from) and (own := model_digest(model)):
        is_same = own.sha256 == recorded.sha256
        if is_same or own.platform == recorded.platform:
            return Evidence("digest", is_same)
    lowered = model.own_lowering and model.own_lowering.lowered
    if lowered and not lowered.error:
        # Other bytes prove nothing, since they also change with the tools and with the machine.
        fresh = open_program(lowered.manager or lowered.edge)
        if (fresh.pte, tuple(fresh.ptds)) == (program.pte, tuple(program.ptds)):
            return Evidence("bytes", True)
    layers = [
        layer
        for name, each in model.by_method.items()
        for layer in weights_of_layers(
            twins[name].runnable, each.example.leaves, twins[name].originals
        )
    ]
    weights = compare_weights(map(torch.tensor, integer_weights(program, child)), layers)
    if weights.stale:
        return Evidence("weights", False, place_of(weights.stale, root))
    return Evidence(None, True) if weights.has_all else None


def with_evidence(verdict: AgainstModel, evidence: Evidence | None) -> AgainstModel:
    if evidence is None:
        return verdict
    verdict = replace(verdict, known_by=evidence.known_by, proves_little=False)
    if not evidence.is_up_to_date:
        # No `tolerance` makes it this model.
        return replace(verdict, matches=False, max_steps=None, stale_layer=evidence.stale_layer)
    # The file of a bundle has passed, layer by layer. Equal bytes may still be lowered wrongly.
    is_checked = evidence.known_by == "digest"
    return replace(verdict, matches=True, worst_samples=()) if is_checked else verdict
