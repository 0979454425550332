"""The checks look at a `Build`, made by our recipe, the user's function or a finished file.

Each stage runs when a check or the cache first asks for it, and raises `StageFailure` if it fails.
ExecuTorch is imported only by the stages that need it, since a run from the cache needs none.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from torch import Tensor

from ..backends.target import HasSchedules, Lowered, Memo, Workspace
from ..core import progress
from ..core.errors import StageFailure, ToolError
from ..core.findings import Cause, Stage
from ..core.warning_codes import CaseWarning
from ..execute.firmware.base import Firmware, FirmwareRunner
from ..execute.float_io import Boundary, Conversions, FloatIO
from ..execute.layouts import is_float_tensor
from ..execute.program import Program, damage_refused
from ..execute.runner import NotRunnable, Runner, Trace, model_outputs
from ..execute.runtime import to_executorch
from ..model.model import Model
from ..upstream.export_script import copy_of_edge, flatc_found, rejections_noted
from ..upstream.output import muted
from ..upstream.shortcuts import forward_compiled_on_use
from .cache.fingerprint import digest
from .case import Case
from .early_news import fallbacks_told
from .export import export_methods
from .files import NO_FILES, StageFiles
from .finished import open_program
from .graphs import Exported, Quantized, graphs_of, shared_buffers, updates_buffers
from .quantize import quantize
from .reference import Expectations, expectations, fixed_shapes_assumed
from .requantize import requantized, with_calibration
from .session import Session
from .stage_errors import errors_blamed_on, not_run
from .user_function import FunctionCall, MustWrite, call_lower

T = TypeVar("T")

_CYCLE = (
    "The model writes to the buffer {} and reads it in the same call. The write stays on the CPU, "
    "in the middle of what the partitioner takes for one delegate."
)
# All outputs that a finished program gives while it is checked are kept, up to this size.
_MOST_MEMOIZED_BYTES = 64 * 2**20


# What the user is told during the stages that take long.
_ACTIVITIES = {
    "call": "calling lower",
    "exported": "exporting",
    "quantized": "quantizing",
    "lowered": "lowering",
    "program": "serializing",
    "results": "running",
}


class Rerun(NamedTuple):
    """The key under which the cache finds a case before export."""

    key: str
    was_found: bool


class stage(Generic[T]):
    """Like `cached_property`, and it also keeps a failure, so that no stage runs twice."""

    def __init__(self, run: Callable[[Any], T]) -> None:
        self._run = run

    def __get__(self, build: Build, owner: type | None = None) -> T:
        name = self._run.__name__
        if name not in build.outcomes:
            try:
                with progress.stage(_ACTIVITIES.get(name, "checking")):
                    build.outcomes[name] = self._run(build)
            except StageFailure as failure:
                build.outcomes[name] = failure
        outcome: T | StageFailure = build.outcomes[name]
        if isinstance(outcome, StageFailure):
            raise outcome
        return outcome


class Build(ABC):
    # The model as it was built. The user's `lower` may have given it another mode, data or shapes.
    model: stage[Model]
    # By method, the float and the quantized graph.
    quantized: stage[dict[str, Quantized]]
    program: stage[Program]
    # By method, how the program quantizes the model's inputs and outputs.
    boundaries: stage[dict[str, Boundary]]

    def __init__(
        self,
        given: Model | None,
        case: Case,
        session: Session,
        files: StageFiles,
        quantized_io: bool,
    ) -> None:
        # The user's model in the case's layout. Only a finished program can come without one.
        self.given = given
        self.case, self.session, self.files = case, session, files
        self.quantized_io = quantized_io
        self.root, self.child = session.root, session.child
        # By the name of each stage that has run, its result or its failure.
        self.outcomes: dict[str, Any] = {}
        # The cache sets this, if the case is one that a rerun need not export.
        self.rerun: Rerun | None = None

    def has_finished(self, stage: str) -> bool:
        return stage in self.outcomes and not isinstance(self.outcomes[stage], StageFailure)

    def blamed_on(self, stage: Stage) -> AbstractContextManager[None]:
        return errors_blamed_on(stage, self.root)

    @abstractmethod
    def reading_the_program(self) -> AbstractContextManager[None]:
        """Around a check that reads the `.pte`. It says whose fault an error in there is."""

    @property
    def warnings(self) -> tuple[CaseWarning, ...]:
        """The warnings of the stages that have run."""
        return ()

    @stage
    def host(self) -> Runner:
        """The `.pte` itself on the host. Raises `NotRunnable` for what the host lacks."""
        from ..backends.on_host import host_runner

        return host_runner(self.program, self.child)

    @stage
    def simulator(self) -> Firmware | None:
        return self.case.simulator(self.session)

    def keep_log(self, firmware: Firmware | None) -> None:
        if firmware and firmware.log:
            self.files.keep({f"{firmware.name}.log": firmware.log.encode()})


class SourceBuild(Build):
    """A build that lowers the model in this check, and so has all its graphs."""

    lowered: stage[Lowered]

    def __init__(self, given: Model, case: Case, session: Session, files: StageFiles) -> None:
        super().__init__(case.laid_out(given), case, session, files, given.recipe.quantized_io)
        # The model before it was laid out.
        self.source = given

    def reading_the_program(self) -> AbstractContextManager[None]:
        return self.blamed_on("serialize")

    @property
    def warnings(self) -> tuple[CaseWarning, ...]:
        exported = self.exported.values() if self.has_finished("exported") else ()
        quantized = self.quantized.values() if self.has_finished("quantized") else ()
        # A setting for one method's layer is unused in the others, and that is no mistake.
        unused = [each.unused_settings for each in quantized if each.float_graph]
        in_all = (w for own in unused[:1] for w in own if all(w in other for other in unused))
        return tuple(dict.fromkeys([*(w for each in exported for w in each.warnings), *in_all]))

    @stage
    def exported(self) -> dict[str, Exported]:
        return export_methods(self.model, self.case, self.root, self.files)

    @stage
    def expected(self) -> Expectations:
        return expectations(self.quantized, self.model, self.case, self.root)

    @stage
    def program(self) -> Program:
        lowered, shares = self.lowered, bool(shared_buffers(self.quantized, self.model))
        if lowered.error:
            with self._lowering():
                raise lowered.error
        with self.blamed_on("serialize"), forward_compiled_on_use():
            manager = lowered.manager or to_executorch(
                self._edge_to_serialize(), shares_buffers=shares
            )
            program = Program.of_manager("model.pte", manager)
        self.files.keep({"model.pte": program.pte})
        for name, method in self.model.methods.items():
            self.files.keep_program("serialized", program.graphs[name], method.label)
        return replace(program, emitted=manager.executorch_program)

    @stage
    def boundaries(self) -> dict[str, Boundary]:
        file = self.program.outline
        return {
            name: Boundary.of_graph(each.graph, file.inputs_of(name), file.outputs_of(name))
            for name, each in self.quantized.items()
        }

    @stage
    def results(self) -> list[tuple[list[Any], Trace]]:
        """For each of the `expected` calls: the lowered program's own outputs, and its trace."""
        calls, boundaries, results = self.expected.calls, self.boundaries, []
        with self.blamed_on("numerics"), fixed_shapes_assumed(*graphs_of(self.quantized).values()):
            runner = self._runner()
            try:
                for call in calls:
                    inputs = boundaries[call.method].to_program(call.inputs)
                    results.append((runner.run(call.method, inputs), runner.trace))
            finally:
                self.keep_log(self.simulator)
        return results

    def _runner(self) -> Runner:
        if self.case.options.numerics == "fvp" and self.simulator:
            return FirmwareRunner(self.simulator, self.program)
        assert self.lowered.host_runner is not None
        try:
            return self.lowered.host_runner(self.program)
        except NotRunnable as error:
            raise StageFailure(not_run(f"it has {error.need}")) from None

    def _edge_to_serialize(self) -> Any:
        return self.lowered.edge

    @contextmanager
    def _lowering(self) -> Iterator[None]:
        """The partitioner's own error for a cycle names no op, so this adds the write."""
        try:
            with self.blamed_on("lower"):
                yield
        except StageFailure as failure:
            writes = [write for each in self.exported.values() for write in each.writes]
            if failure.error.cause != Cause.BUFFER_CYCLE:
                raise
            error = replace(failure.error, cause=None)
            for place, buffer in writes[:1]:
                message = f"{error.message}\n{_CYCLE.format(buffer)}"
                where = {"source": place.source, "source_line": place.source_line}
                error = replace(failure.error, message=message, **where)  # type: ignore[arg-type]
            raise StageFailure(error) from failure.__cause__


class RecipeBuild(SourceBuild):
    """Our recipe: export, quantize, export again, lower and serialize."""

    @stage
    def model(self) -> Model:
        assert self.given is not None
        return self.given

    @stage
    def quantized(self) -> dict[str, Quantized]:
        return quantize(self.exported, self.model, self.case, self.root, self.files)

    @stage
    def lowered(self) -> Lowered:
        programs = {name: each.program for name, each in self.quantized.items()}
        spec = next(iter(self.quantized.values())).compile_spec
        workspace = Workspace(self.child, self.root)
        told = fallbacks_told(self.case, self.root)
        with self._lowering(), rejections_noted(), told, flatc_found(), forward_compiled_on_use():
            return self.case.target.lower(programs, spec, self.model.recipe, workspace)

    def _edge_to_serialize(self) -> Any:
        """A trial may compile the lowered graph again."""
        return copy_of_edge(self.lowered.edge) if self.lowered.compiled else self.lowered.edge


class RecompiledBuild(RecipeBuild):
    """Our recipe for other settings of the compiler, or integer I/O, from an earlier build on."""

    def __init__(self, earlier: RecipeBuild, given: Model, case: Case) -> None:
        super().__init__(given, case, earlier.session, NO_FILES)
        self._earlier = earlier
        self._to_integers = self.quantized_io and not earlier.quantized_io
        shared = {"exported", "quantized", "expected"} | (
            set() if self._to_integers else {"results"}
        )
        self.outcomes |= {name: each for name, each in earlier.outcomes.items() if name in shared}

    @staticmethod
    def can_follow(earlier: RecipeBuild, given: Model, case: Case) -> bool:
        before, target = earlier.source, case.target
        has_state = any(method.state for method in given.methods.values())
        takes_its_io = given.recipe.quantized_io == earlier.quantized_io or (
            given.recipe.quantized_io and not has_state
        )
        return (
            isinstance(target, HasSchedules)
            and target.can_recompile(earlier.case.target)
            and earlier.has_finished("results")
            and (case.layout, case.options) == (earlier.case.layout, earlier.case.options)
            and takes_its_io
            and replace(given.recipe, quantized_io=earlier.quantized_io) == before.recipe
            and [*map(id, given.methods.values())] == [*map(id, before.methods.values())]
        )

    @stage
    def lowered(self) -> Lowered:
        target, workspace = self.case.target, Workspace(self.child, self.root)
        assert isinstance(target, HasSchedules)
        with self._lowering(), flatc_found(), forward_compiled_on_use():
            return target.recompile(self._earlier.lowered, workspace, to_integers=self._to_integers)


class FunctionBuild(SourceBuild):
    """The user's `lower` function. It goes first, since it decides how our own export is made."""

    # The cache sets this, if it can keep what the backend makes of a partition.
    memo: Memo | None = None
    # False for a trial, whose files must not reach the user's paths.
    may_write = False

    @stage
    def call(self) -> FunctionCall:
        assert self.given is not None
        workspace, wanted = Workspace(self.child, self.root, self.memo), self.files.are_wanted
        with fallbacks_told(self.case, self.root):
            return call_lower(
                self.given, self.case, workspace, keeps_files=wanted, may_write=self.may_write
            )

    @stage
    def model(self) -> Model:
        return self.call.model

    @stage
    def quantized(self) -> dict[str, Quantized]:
        quantized = self.call.quantized(self.exported)
        self.files.keep(self.call.files)
        return quantized

    @stage
    def lowered(self) -> Lowered:
        # A model that does not fit the function's program is refused before anything else is said.
        _ = self.quantized
        return self.call.lowered

    def _edge_to_serialize(self) -> Any:
        """The cache asks for the `.pte` before the checks have read the lowered graph."""
        return copy_of_edge(self.lowered.edge)


class FileBuild(Build):
    """A finished program. With a model, `quantized` is that model quantized anew."""

    def __init__(
        self,
        source: Any,
        given: Model | None,
        case: Case,
        session: Session,
        files: StageFiles,
        quantized_io: bool,
    ) -> None:
        """`source` is a `Program`, or any of the forms that users give one in."""
        # A file has no layout. So all cases of a test come to the same findings, and share them.
        given = given and case.suited(given).in_layout(case.target.traits.best_layout)
        super().__init__(given, case, session, files, quantized_io)
        self.source = source

    @contextmanager
    def reading_the_program(self) -> Iterator[None]:
        program = self.program
        # Without a model there is no stage to blame, and the caller refuses any error.
        with (
            self.blamed_on("numerics") if self.given else muted(),
            damage_refused(program.path or program.name),
        ):
            yield

    @stage
    def program(self) -> Program:
        return self.source if isinstance(self.source, Program) else open_program(self.source)

    @stage
    def call(self) -> FunctionCall | None:
        """The user's `lower` function quantizes, unless it would write over the checked file."""
        if self.given and self.given.recipe.lower:
            with suppress(MustWrite):
                return call_lower(self.given, self.case, Workspace(self.child, self.root))
        return None

    @stage
    def model(self) -> Model:
        assert self.given is not None
        if self.call:
            return self.call.model
        return (
            self.given.with_recipe(lower=None).in_eval_mode()
            if self.given.recipe.lower
            else self.given
        )

    @stage
    def takes(self) -> dict[str, Conversions]:
        """How the program quantizes each of the model's inputs. All are None if it takes others."""
        return {
            name: self._conversions(name, "input", method.example.leaves)
            for name, method in self.model.methods.items()
        }

    @stage
    def calibrated_model(self) -> Model:
        return with_calibration(self.model, self.takes)

    @stage
    def quantized(self) -> dict[str, Quantized]:
        return requantized(self.calibrated_model, self.call, self.case, self.root)

    @stage
    def example_outputs(self) -> dict[str, list[Any]]:
        graphs, methods = graphs_of(self.quantized), self.model.methods
        with self.blamed_on("numerics"):
            return {n: g.values_of(methods[n].example.leaves, g.outputs) for n, g in graphs.items()}

    @stage
    def boundaries(self) -> dict[str, Boundary]:
        """Only valid once the program is known to have the model's interface."""
        file = self.program.file
        names = {plan.name for plan in file.program.execution_plan}
        return {
            name: Boundary(
                file.inputs_of(name), self.takes[name], self._conversions(name, "output", outputs)
            )
            for name, outputs in self.example_outputs.items()
            if name in names
        }

    @stage
    def as_model(self) -> Runner:
        """The program with the model's floats. Several checks make the same calls to it."""
        runner = FloatIO(_Validating(self.host, self.program), self.boundaries)
        return runner if updates_buffers(self.quantized) else _Memoized(runner)

    def _conversions(
        self, method: str, side: Literal["input", "output"], values: Sequence[Any]
    ) -> Conversions:
        """Where the model has integers itself, there is nothing to convert."""
        from ..execute.pte import conversions_of

        parsed = self.program.file.program
        plans = (plan for plan in parsed.execution_plan if plan.name == method)
        found: Conversions = next((conversions_of(parsed, plan, side) for plan in plans), [])
        found = found if side == "input" else model_outputs(found, len(values))
        if len(found) != len(values):
            return [None] * len(values)
        return [q if is_float_tensor(x) else None for q, x in zip(found, values, strict=True)]


class InputRefused(ToolError):
    """A finished program does not take what its model takes."""


class _Validating(Runner):
    def __init__(self, runner: Runner, program: Program) -> None:
        self._runner, self._program = runner, program

    def reset(self) -> None:
        self._runner.reset()

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        from ..execute.pte import plan_named, why_not_taken

        if problem := why_not_taken(plan_named(self._program.file.program, method), inputs):
            raise InputRefused(f"It does not take the model's input: {problem}", transient=False)
        return self._runner.run(method, inputs)


class _Memoized(Runner):
    """For a program without state."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._room = runner, _MOST_MEMOIZED_BYTES
        self._known: dict[str, list[Any]] = {}

    def reset(self) -> None:
        self._runner.reset()

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if (key := digest(method, tuple(inputs))) in self._known:
            return self._known[key]
        outputs = self._runner.run(method, inputs)
        self._room -= sum(each.nbytes for each in outputs if isinstance(each, Tensor))
        if self._room > 0:
            self._known[key] = outputs
        return outputs


def build_of(
    model: Model, case: Case, session: Session, files: StageFiles, *, is_trial: bool
) -> Build:
    if model.program:
        files.keep({"model.pte": model.program.pte})
        return FileBuild(model.program, model, case, session, files, model.recipe.quantized_io)
    if model.recipe.lower is None:
        return RecipeBuild(model, case, session, files)
    build = FunctionBuild(model, case, session, files)
    build.may_write = not is_trial
    return build
