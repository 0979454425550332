"""A failure, with all that it takes to try variants of its program."""

import linecache
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import cattrs
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..engine.cache.fingerprint import digest
from ..engine.case import Case
from ..engine.export import export_model
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..engine.reuse import GraphKeys, Reuse
from ..engine.training_mode import in_eval_mode
from ..graphs.exported import all_nodes, as_module
from ..graphs.sizes import size_ranges
from ..graphs.sources import frame_of
from ..records.errors import DelegationSetupError, InternalError, StageFailure
from ..records.policy import Policy
from ..records.result import Result
from ..report.failure import failure_identity

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Subject:
    failure: Result
    model: ModelUnderTest
    case: Case
    policy: Policy
    resources: Resources
    exported: ExportedProgram
    scope: str

    def module(self) -> GraphModule:
        """A new copy of the graph. Its nodes have the same names each time."""
        return as_module(self.exported)

    def at_one_size(self) -> "Subject":
        """With static shapes, so that no op of the graph works on sizes."""
        if not size_ranges(self.exported):
            return self
        model = self.model.at_one_size()
        static = subject_of(self.failure, model, self.case, self.policy, self.resources, self.scope)
        return static or self

    def remembered(self, kind: type[Answer], find: Callable[[], Answer]) -> Answer:
        """Find it once for failures that are alike. If it was `cut_short`, once in each run."""
        key, resources = digest(kind.__name__, self._key), self.resources
        if key not in resources.answers:
            resources.answers[key] = self._cached(key, kind, find)
        answer: Answer = resources.answers[key]
        return answer

    def _cached(self, key: str, kind: type[Answer], find: Callable[[], Any]) -> Any:
        if (cache := self.resources.cache()) is None:
            return find()
        with cache.claim(key, patience=self.resources.settings.timeout):
            for each in (key, key_in_run := digest(key, self.resources.run_id)):
                if stored := cache.read(each):
                    return cattrs.structure(stored, kind)
            answer = find()
            if not self.resources.had_timeout:
                cache.write(key_in_run if answer.cut_short else key, asdict(answer))
            return answer

    @cached_property
    def _key(self) -> str:
        keys = GraphKeys(Reuse(self.model, self.case, self.resources), self.exported)
        frames = [frame_of(node) for node in all_nodes(self.exported)]
        files = sorted({frame.file for frame in frames if frame})
        return digest(
            keys.for_all_layouts() or (self.resources.run_id, self.scope),
            repr(failure_identity(replace(self.failure, layout_is_cause=None))),
            self.policy,
            self.case.tolerance,
            # The answers quote and edit the user's source.
            frames,
            map(linecache.getlines, files),
        )


def subject_of(
    failure: Result,
    model: ModelUnderTest,
    case: Case,
    policy: Policy,
    resources: Resources,
    scope: str,
) -> Subject | None:
    """None if there is no program to vary, or the failure says nothing about it."""
    error = failure.error
    if error and (error.inconclusive or error.stage in ("eager", "export")):
        return None
    as_exported = model.on(case.target).in_layout(case.layout)
    if model.recipe.lower:
        # The user's function has settings of its own, and usually sets eval mode itself.
        recipe, module = replace(model.recipe, strict=False), in_eval_mode(model.module)
        as_exported = replace(as_exported, recipe=recipe, module=module, gradients=True)
    try:
        exported, _ = export_model(as_exported, resources.root)
    except InternalError:
        raise
    except (StageFailure, DelegationSetupError):
        return None
    return Subject(failure, model, case, policy, resources, exported, scope)
