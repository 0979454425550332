"""A case that failed, with all that it takes to try variants of it."""

import linecache
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import cattrs
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..cache.fingerprint import digest
from ..case import Case
from ..errors import DelegationSetupError, InternalError, StageFailure
from ..graphs.exported import all_nodes, as_module, size_ranges
from ..graphs.sources import frame_of
from ..model import ModelUnderTest, in_eval_mode
from ..pipeline.export import export
from ..pipeline.files import NO_FILES
from ..programs import Exported
from ..result import Result, Status, failure_identity
from ..session import Session
from .wording import deciding_figure, what_remains

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class FailedCase:
    result: Result
    model: ModelUnderTest
    case: Case
    session: Session
    # It puts another model or case through every stage and the verdict.
    run_variant: Callable[[ModelUnderTest, Case], Result]
    # If `model` is one of several methods, the model that has them all.
    whole: ModelUnderTest | None = None

    @property
    def by_method(self) -> list["FailedCase"]:
        """The same failure, as seen from each of the model's methods."""
        models = self.whole.methods.values() if self.whole else [self.model]
        return [self if each is self.model else replace(self, model=each) for each in models]

    @cached_property
    def as_exported(self) -> ModelUnderTest:
        model = self.model.for_case(self.case)
        if not model.recipe.lower:
            return model
        # The user's function has settings of its own, and usually sets eval mode itself.
        recipe, module = replace(model.recipe, strict=False), in_eval_mode(model.module)
        return replace(model, recipe=recipe, module=module, gradients=True)

    @cached_property
    def exported(self) -> Exported | None:
        """The program to vary, or None if there is none or the failure says nothing about it."""
        error = self.result.error
        if error and (error.inconclusive or error.stage in ("eager", "export")):
            return None
        try:
            return export(self.as_exported, self.case, self.session, NO_FILES)
        except InternalError:
            raise
        except (StageFailure, DelegationSetupError):
            return None

    @property
    def program(self) -> ExportedProgram:
        assert self.exported is not None
        return self.exported.program

    def module(self) -> GraphModule:
        """A new copy of the graph. Its nodes have the same names each time."""
        return as_module(self.program)

    def at_one_size(self) -> "FailedCase":
        """The same case with static shapes, so that no op of its graph works on sizes."""
        if not size_ranges(self.program):
            return self
        static = replace(self, model=self.model.at_one_size())
        return static if static.exported else self

    def try_variant(self, model: ModelUnderTest, case: Case) -> Result | None:
        """None if the variant cannot be checked."""
        try:
            return self.run_variant(model, case)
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
        cache, options = self.session.cache_for(self.model, self.case), self.case.options
        frames = [frame_of(node) for node in all_nodes(self.program)]
        files = sorted({frame.file for frame in frames if frame})
        return digest(
            # The key of one method does not cover the others, which each trial includes.
            (not self.whole and cache.key_for_all_layouts(self.exported))
            or (self.session.run_id, self.case.check_name),
            repr(failure_identity(replace(self.result, layout_is_cause=None))),
            (options.allow, options.budgets, options.accuracy_limits, options.tolerance),
            # The answers quote and edit the user's source.
            frames,
            map(linecache.getlines, files),
            # A layer that leaves no op can still decide whether a line may be edited.
            [(path, type(each).__name__) for path, each in self.model.module.named_modules()],
        )


class Trials:
    """Variants of a failed case, within a limit on their number and time."""

    def __init__(self, failed: FailedCase, *, most: int, seconds: float) -> None:
        # A trial was asked for after the limit, or came to no verdict.
        self.cut_short = False
        self._failed = failed
        self._left = most
        self._deadline = time.monotonic() + seconds

    def check(self, model: ModelUnderTest, case: Case) -> Result | None:
        """None if the variant cannot be checked, or the limit is reached."""
        if self.cut_short or not self._left or time.monotonic() > self._deadline:
            self.cut_short = True
            return None
        self._left -= 1
        result = self._failed.try_variant(model, case)
        self.cut_short = bool(result and result.error and result.error.inconclusive)
        return None if self.cut_short else result


def outcome_of(result: Result, failure: Result) -> dict[str, Any]:
    """The fields of a `Fix` that say what the check found with it."""
    return {
        "status": result.status,
        "layout": result.layout,
        "remaining": what_remains(result),
        "cycles": result.estimates and result.estimates.cycles,
        "ram_bytes": result.memory and result.memory.ram_bytes,
        "figure": deciding_figure(failure, result),
    }


def fails_alike(whole: Result, part: Result) -> bool:
    """Whether a part or a variant of a program fails as the program itself does."""
    if whole.error:
        return _error(whole) == _error(part)
    if whole.status == Status.FALLBACK:
        wanted, found = (
            [(op.title, op.reason) for op in result.unwanted_ops] for result in (whole, part)
        )
        return wanted[0] in found if wanted else part.status == Status.FALLBACK and not found
    if faults := whole.faults_to_mend:
        return (faults[0].title, faults[0].kind) in [(f.title, f.kind) for f in part.device_faults]
    if whole.wrong_run and not whole.wrong_layer:
        return part.wrong_run is not None
    # Any wrong layer will do: in the whole, a fault may show only a few layers after its cause.
    is_wrong = part.status == Status.MISMATCH and not part.device_faults
    return is_wrong and _lost_state(whole) == _lost_state(part)


def _error(result: Result) -> object:
    # Sizes, and the numbers in the names of nodes, change as ops are taken away.
    error = result.error
    return error and (error.stage, re.sub(r"_?\d+", "", error.message.splitlines()[0]))


def _lost_state(result: Result) -> object:
    return result.lost_buffer_updates, result.lost_initial_values, bool(result.spoilt_state)
