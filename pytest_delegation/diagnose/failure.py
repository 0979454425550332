"""A case that failed, with all that it takes to try variants of it."""

import linecache
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import cattrs
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..build.cache.fingerprint import digest
from ..build.case import Case
from ..build.case_cache import CaseCache
from ..build.export import export
from ..build.files import NO_FILES
from ..build.graphs import Exported
from ..build.producers import Rerun
from ..build.session import Session
from ..core.errors import DelegationSetupError, InternalError, StageFailure
from ..core.result import Result, failure_identity
from ..execute.graphs.exported import all_nodes, as_module, size_ranges
from ..execute.graphs.sources import frame_of
from ..model.model import Method, Model
from .code import export_call
from .ops import computes

Answer = TypeVar("Answer")

MANY_OPS = 48


@dataclass(frozen=True)
class FailedCase:
    result: Result
    model: Model
    case: Case
    session: Session
    # Puts another model or case through every stage and the verdict.
    run_trial: Callable[[Model, Case], Result]
    # The method that is looked into. None stands for the first.
    method_name: str | None = None
    # How the cache finds the case again before export, if it does.
    rerun: Rerun | None = None

    @property
    def method(self) -> Method:
        return self.model.methods[self.method_name or next(iter(self.model.methods))]

    @property
    def by_method(self) -> list["FailedCase"]:
        """The same failure, as seen from each of the model's methods."""
        own = self.method.name
        return [self if n == own else replace(self, method_name=n) for n in self.model.methods]

    @cached_property
    def as_exported(self) -> Model:
        model = self.case.laid_out(self.model)
        if not model.recipe.lower:
            return model
        # The user's function has settings of its own, and usually sets eval mode itself.
        # Only a strict export has the source lines of a method that is not `forward`.
        return model.in_eval_mode().with_recipe(strict=model.has_named_methods, gradients=True)

    @cached_property
    def exported(self) -> Exported | None:
        """The program to vary, or None if there is none or the failure says nothing about it."""
        error = self.result.error
        if error and (error.inconclusive or error.stage in ("eager", "export")):
            return None
        model, root = self.as_exported, self.session.root
        is_our_choice = model.recipe.lower and model.recipe.strict
        for each in (model, model.with_recipe(strict=False)) if is_our_choice else (model,):
            try:
                return export(each.methods[self.method.name], each, self.case, root, NO_FILES)
            except InternalError:
                raise
            except (StageFailure, DelegationSetupError):
                continue
        return None

    @property
    def program(self) -> ExportedProgram:
        assert self.exported is not None
        return self.exported.program

    @cached_property
    def is_large(self) -> bool:
        """Whether the search should work on small parts, which lower far sooner than the whole."""
        is_cuttable = self.can_check_a_part and not size_ranges(self.program)
        return is_cuttable and sum(map(computes, self.program.graph.nodes)) > MANY_OPS

    @property
    def can_check_a_part(self) -> bool:
        """A `lower` function for several methods takes nothing but the whole model."""
        return not (self.model.has_named_methods and self.model.recipe.lower)

    @property
    def can_change_the_graph(self) -> bool:
        """A fix that changes the graph exports one method, with positional inputs of one size."""
        has_keywords = bool(self.method.example.arguments()[1])
        return not (self.model.has_named_methods or has_keywords or size_ranges(self.program))

    @property
    def export_code(self) -> str:
        """How such a fix gets the graph."""
        return export_call("model", strict=self.as_exported.recipe.strict)

    def module(self) -> GraphModule:
        """A new copy of the graph. Its nodes have the same names each time."""
        return as_module(self.program)

    def with_result(self, result: Result) -> "FailedCase":
        """The same case, which need not be exported again."""
        changed = replace(self, result=result)
        vars(changed)["exported"] = self.exported
        return changed

    def at_one_size(self) -> "FailedCase":
        """The same case with static shapes, so that no op of its graph works on sizes."""
        if not size_ranges(self.program):
            return self
        static = replace(self, model=self.model.with_method(self.method.at_one_size()))
        return static if static.exported else self

    def trial(self, model: Model, case: Case) -> Result | None:
        """None if the variant cannot be checked."""
        if case.options.numerics == "qemu" and not self.result.wrong_firmware:
            # Firmware that is too old for a variant would end the search without any fix.
            case = replace(case, options=replace(case.options, numerics="host"))
        try:
            return self.run_trial(model, replace(case, reader="search"))
        except InternalError:
            raise
        except DelegationSetupError:
            return None

    def remembered(self, kind: type[Answer], find: Callable[[], Answer]) -> Answer:
        """Find it once for failures that are alike. If it was `cut_short`, once in each run."""
        key, answers = digest(kind.__name__, self._key), self.session.answers
        if key not in answers:
            answers[key] = self._cached(key, kind, find)
        answer: Answer = answers[key]
        return answer

    def _cached(self, key: str, kind: type[Answer], find: Callable[[], Any]) -> Any:
        if (store := self.session.store) is None:
            return find()
        with store.claim(key, patience=self.case.options.timeout):
            for each in (key, key_in_run := digest(key, self.session.run_id)):
                if stored := store.read(each):
                    return cattrs.structure(stored, kind)
            answer = find()
            store.write(key_in_run if answer.cut_short else key, asdict(answer))
            return answer

    @cached_property
    def _key(self) -> str:
        assert self.exported is not None
        cache, options = CaseCache(self.model, self.case, self.session), self.case.options
        frames = [frame_of(node) for node in all_nodes(self.program)]
        files = sorted({frame.file for frame in frames if frame})
        return digest(
            # The key of one method does not cover the others, which each trial includes.
            (not self.model.has_named_methods and cache.key_for_all_layouts(self.exported))
            or (self.session.run_id, self.case.check_name),
            repr(failure_identity(replace(self.result, layout_is_cause=None))),
            options.limits,
            options.fix_seconds,
            # The answers quote and edit the user's source.
            frames,
            map(linecache.getlines, files),
            # A layer that leaves no op can still decide whether a line may be edited.
            [(path, type(each).__name__) for path, each in self.model.module.named_modules()],
        )
