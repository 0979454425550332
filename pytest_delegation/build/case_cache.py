"""The cache as one case sees it: a lookup before export, after it, and after quantizing.

The later a key is made, the more layouts and edits share it, and the less a hit on it saves.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from itertools import chain, takewhile
from pathlib import Path
from types import CodeType
from typing import Literal, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..core.errors import Uncacheable
from ..core.findings import Findings, TransientError
from ..execute.graphs.exported import all_nodes, short_name, size_ranges, user_inputs
from ..execute.graphs.runnable import Execution, RunnableGraph
from ..execute.graphs.sources import (
    Frame,
    called_function,
    is_users_file,
    place_of,
    site_of,
    users_site,
)
from ..execute.layouts import dim_order_of
from ..execute.program import Program
from ..model.example import Inputs
from ..model.model import Model
from ..upstream.opened_files import OpenedFiles, files_noted
from .cache.bytecode import without_lines
from .cache.dependencies import Dependencies
from .cache.eager_run import describe_model
from .cache.fingerprint import (
    Origin,
    ambient_settings,
    as_lowered,
    cache_key,
    code_and_weights,
    digest,
    node_marks,
    tool_versions,
    traced_strides,
    unreleased_tools,
)
from .cache.store import Sites, Store
from .cache.trusted import EXPORT_FUNCTION, require_unpatched
from .case import Case
from .files import NO_FILES, StageFiles
from .graphs import Exported, Quantized
from .producers import Build, FunctionBuild, Rerun, SourceBuild
from .session import Session
from .user_function import FunctionCall, call_lower

_Point = Literal["before export", "after export", "without gaps", "after quantizing"]
# A digest, or why there is none.
_Key = str | Uncacheable


P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class _StoredProgram:
    pte: bytes
    ptds: tuple[bytes, ...]


def _key(parts: Callable[P, object]) -> Callable[P, _Key]:
    """Make a method return the digest of its parts, or why they cannot be pinned down."""

    @wraps(parts)
    def key(*args: P.args, **kwargs: P.kwargs) -> _Key:
        return cache_key(lambda: (parts.__name__, parts(*args, **kwargs)))

    return key


class CaseCache(ExitStack):
    """A lookup that misses holds its key until this is closed, so that other workers wait."""

    def __init__(
        self, model: Model, case: Case, session: Session, files: StageFiles = NO_FILES
    ) -> None:
        super().__init__()
        self._model, self._case, self._store = model, case, session.store
        # A finished program is at hand without any stage.
        self._files = NO_FILES if model.program else files
        self._root, self._run_id = session.root, session.run_id
        self._simulator = case.simulator(session)
        # The `.pte` of the findings that were found, if a bundle needs it.
        self._program: Program | None = None
        # The key before export, as long as it holds.
        self._rerun: Rerun | None = None
        # The keys that missed, by their points.
        self._missed: dict[_Point, str] = {}
        # Why a rerun will not find this case before export.
        self._why_slow: Uncacheable | None = None
        # The graph and its sites are noted right after export, since quantizing changes them.
        self._graph: _Key = Uncacheable("The model has not been exported")
        self._sites: Sites = ()
        self._opened = OpenedFiles()

    def before_export(self) -> Findings | None:
        key = self._key_before_export()
        if isinstance(key, Uncacheable):
            self._why_slow = key
        elif tools := unreleased_tools(self._case.target.tools):
            self._why_slow = Uncacheable(
                f"{tools[0]} is editable or shadowed, so it may have changed"
            )
        found = self._look_up("before export", key)
        if isinstance(key, str):
            self._rerun = Rerun(key, was_found=found is not None)
        return found

    def look_again(self) -> None:
        """If there was an entry before export, it lacks something. Have `store` replace it."""
        if self._rerun and self._rerun.was_found and self._store:
            self._missed["before export"] = self._rerun.key
            self._opened.read |= self._store.files_of(self._rerun.key)

    @contextmanager
    def noting_files(self, *, is_export: bool = False) -> Iterator[None]:
        """What is stored before export holds only while the files that are read in here do.

        Our own recipe runs the user's code only up to export, and its ini file is in the key.
        """
        is_recipe = not (self._model.recipe.lower or self._model.program)
        if "before export" not in self._missed or is_recipe != is_export:
            yield
            return
        with files_noted(self._opened):
            yield

    def while_building(self, build: Build) -> Findings | None:
        """Build as far as it takes to find the case. Raises if a stage fails on the way."""
        if self._store is None or not isinstance(build, SourceBuild):
            return None
        if isinstance(build, FunctionBuild):
            return self._after_function(build, self._store)
        with self.noting_files(is_export=True):
            exported = build.exported
        self._note_export(exported)
        programs = [each.program for each in exported.values()]
        return (
            self._look_up("after export", self._key_after_export(programs))
            or self._look_up("without gaps", self._key_without_gaps(programs))
            or self._after_quantizing(build, self._describe_quantized(build.quantized))
        )

    def _after_function(self, build: FunctionBuild, store: Store) -> Findings | None:
        """The function has to run. Its backend's work is memoized, and its `.pte` looked up."""
        if isinstance(settings := cache_key(lambda: self._settings), str):
            build.memo = PartitionMemo(store, settings, self._root)
        # The function has decided on the model's mode, data and shapes.
        self._model = build.model
        for name in ("_settings", "_values"):
            vars(self).pop(name, None)
        self._note_export(build.exported)
        graphs = (each.graph.fx for each in build.call.methods.values())
        self._sites = [*self._sites, *(site_of(n, self._root) for g in graphs for n in g.nodes)]
        return self._after_quantizing(build, self._describe_lowered(build.call, build.program))

    def _note_export(self, exported: Mapping[str, Exported]) -> None:
        self._graph = self._describe_graph(exported)
        if isinstance(self._graph, str):
            nodes = (node for each in exported.values() for node in all_nodes(each.program))
            blocks = (sites for each in exported.values() for sites in each.mode_blocks.values())
            self._sites = [*(site_of(node, self._root) for node in nodes), *chain(*blocks)]

    def _after_quantizing(self, build: SourceBuild, lowering: _Key) -> Findings | None:
        """`lowering` describes what goes into lowering, or what has come of it."""
        expected, warnings = build.expected, build.warnings
        parts = self._graph, lowering
        program = cache_key(
            lambda: (map(_known, parts), warnings, ambient_settings(), expected, self._values)
        )
        if isinstance(program, Uncacheable):
            return None
        has_reference = any(each.reference for each in build.quantized.values())
        has_accuracy = has_reference and self._case.measures_accuracy(self._model)
        found = self._look_up("after quantizing", digest(program, has_accuracy))
        if found is None and has_accuracy and not expected.calls:
            # With numerics off and no limit, no accuracy is measured. A first limit must not lower.
            return self._get(digest(program, False), self._sites)
        return found

    def store(self, findings: Findings, build: Build) -> None:
        """Put the findings under each key that missed, if that key covers all that led to them."""
        if self._store is None:
            return
        if isinstance(findings.error, TransientError):
            self._why_slow = Uncacheable("Its error may not recur, so it is not stored")
            return
        if self._program:
            build.outcomes.setdefault("program", self._program)
        elif self._files.wants_program and self._missed and build.has_finished("program"):
            findings = replace(findings, program_key=self._kept(build.program, self._store))
        # A hit before quantizing skips the user's functions, so they must have had no side effects.
        skips_first = bool({"before export", "after export"} & self._missed.keys())
        side_effect = self._side_effect() if skips_first else None
        # An early error may quote a line that the first key does not cover, as a quantizer's.
        failed_early = findings.error and findings.error.stage in ("eager", "export", "quantize")
        if failed_early:
            self._why_slow = Uncacheable("It fails before it is lowered")
        self._why_slow = self._why_slow or side_effect
        holds_at = {
            "before export": not side_effect and not failed_early,
            "after export": not side_effect,
            # If all is delegated, nothing but a quantize op reads the inputs and sees their gaps.
            "without gaps": not findings.cpu_ops and findings.error is None,
            "after quantizing": True,
        }
        for point, key in self._missed.items():
            if holds_at[point]:
                files = self._opened.read if point == "before export" else None
                self._store.put(key, self._sites_at(point), findings, files)
        build.rerun = None if self._why_slow else self._rerun

    def _kept(self, program: Program, store: Store) -> str:
        stored = _StoredProgram(program.pte, tuple(program.ptds))
        store.put(key := digest("program", stored), None, stored)
        return key

    def explained(self, findings: Findings) -> Findings:
        """The findings with `not_cached`. Whoever turns the cache off needs no reason."""
        if self._store is None or (reason := self._why_slow) is None:
            return findings
        source = users_site([Frame(*reason.line)], self._root).source if reason.line else None
        return replace(findings, not_cached=f"{reason}, at {source}" if source else str(reason))

    def key_for_all_layouts(self, exported: Exported) -> str | None:
        # The key could not cover the files that a `lower` function reads.
        key = None if self._model.recipe.lower else self._key_for_all_layouts(exported)
        return key if isinstance(key, str) else None

    def _side_effect(self) -> Uncacheable | None:
        origin = Origin("lower" if self._model.recipe.lower else "quantizer")
        exporter = origin if self._model.recipe.lower else Origin("The model")
        if self._describe_functions() != self._functions:
            return origin.uncacheable("changes an object outside itself, so it must run each time")
        try:
            _require_only_reading(self._opened, exporter)
        except Uncacheable as reason:
            return reason
        return None

    def _look_up(self, point: _Point, key: _Key) -> Findings | None:
        if self._store is None or isinstance(key, Uncacheable):
            return None
        self.enter_context(self._store.claim(key, patience=self._case.options.timeout))
        if (found := self._get(key, self._sites_at(point))) is None:
            self._missed[point] = key
        return found

    def _get(self, key: str, sites: Sites | None) -> Findings | None:
        found = self._store.get(key, sites, Findings) if self._store else None
        # A program that has not come about cannot pass, and so gets no bundle.
        if found and self._store and self._files.wants_program and not found.error:
            stored = found.program_key and self._store.get(found.program_key, None, _StoredProgram)
            if not stored:
                return None
            self._program = Program("model.pte", stored.pte, stored.ptds)
        return replace(found, reused=True) if found else None

    def _sites_at(self, point: _Point) -> Sites | None:
        """The key before export covers the source lines. The others outlast a line that moved."""
        return None if point == "before export" else self._sites

    @_key
    def _key_before_export(self) -> object:
        """Layouts with equal strides share this key."""
        model, quantizing = self._model, self._quantizing
        methods = model.methods.values()
        if model.has_dynamic_shapes:
            raise Uncacheable("A model with dynamic shapes has to be exported")
        lowered_by = None
        if model.recipe.lower:
            lowered_by = self._dependencies_of_lower()
        return (
            quantizing,
            [describe_model(each.module, each.example, self._root, lowered_by) for each in methods],
            ([str(each.example.structure) for each in methods], self._values, self._strides),
            [each.inputs_are_a_tuple for each in methods] if lowered_by else None,
            # Limits on accuracy are refused for a converted model without rounded activations.
            bool(self._case.accuracy_limits),
        )

    @_key
    def _key_for_all_layouts(self, exported: Exported) -> object:
        return _known(self._describe_graph({"": exported})), self._quantizing, self._values

    @_key
    def _key_after_export(self, programs: list[ExportedProgram]) -> object:
        common = _known(self._graph), self._quantizing, self._values
        return common, map(traced_strides, programs), self._strides

    @_key
    def _key_without_gaps(self, programs: list[ExportedProgram]) -> object:
        """A slice shares this key with its dense copy."""
        model, traits = self._model, self._case.target.traits
        has_quantizer = any(method.quantizer for method in model.methods.values())
        if has_quantizer or model.has_named_methods or not traits.quantizer_ignores_gaps:
            raise Uncacheable("The quantizer may see the gaps of a slice")
        (program,) = programs
        return (
            (_known(self._graph), self._quantizing, self._values),
            traced_strides(program, by_dim_order=user_inputs(program)),
            self._describe_data(FirstLayers(program).describe),
        )

    @_key
    def _describe_graph(self, exported: Mapping[str, Exported]) -> object:
        return self._settings, [
            (code_and_weights(each.program), each.mode_blocks, each.warnings)
            for each in exported.values()
        ]

    @_key
    def _describe_quantized(self, quantized: Mapping[str, Quantized]) -> object:
        """A quantizer function may have changed the spec. The graph shows the rest of its work."""
        _known(self._graph)
        return [
            (as_lowered(each.program), repr(getattr(each.compile_spec, "__dict__", None)))
            for each in quantized.values()
        ]

    @_key
    def _describe_lowered(self, call: FunctionCall, program: Program) -> object:
        """Equal bytes can come with other figures, and with other reasons for a fallback."""
        lowered = call.lowered
        return (
            [_known(method.fingerprint) for method in call.methods.values()],
            (program.pte, tuple(program.ptds), map(node_marks, program.graphs.values())),
            (
                lowered.estimates,
                [replace(cost, source=None, source_line=None) for cost in lowered.costs],
            ),
        )

    @_key
    def _describe_functions(self) -> object:
        if self._model.recipe.lower:
            return self._dependencies_of_lower().digest
        quantizers = tuple(each.quantizer for each in self._model.methods.values())
        return Dependencies(quantizers, subject="quantizer").digest if any(quantizers) else None

    def _dependencies_of_lower(self) -> Dependencies:
        return Dependencies(self._model.recipe.lower, subject="lower", trust=EXPORT_FUNCTION)

    def _describe_data(self, describe: Callable[[Inputs], object]) -> str:
        return digest(
            (
                name,
                each.filler_rows,
                each.state,
                each.state_is_inferred,
                map(describe, data or ()),
            )
            for name, each in self._model.methods.items()
            for data in ([each.example], each.calibration, each.evaluation)
        )

    @cached_property
    def _settings(self) -> str:
        """What every key covers."""
        model, target, recipe = self._model, self._case.target, self._model.recipe
        numerics, program = self._case.options.numerics, model.program
        if self._store is None:
            raise Uncacheable("The cache is off")
        if self._files.are_wanted:
            raise Uncacheable("Artifacts need the graphs and logs, which the cache does not hold")
        if recipe.transform_passes:
            raise Uncacheable("No key covers the code of transform_passes")
        if (board := target.fingerprint()) is None:
            raise Uncacheable("No key covers the functions of a Backend")
        require_unpatched()
        return digest(
            self._simulator and (self._simulator.fingerprint(), self._case.options.tolerance),
            tool_versions(target.tools) or self._run_id,
            board,
            (recipe.quantize, recipe.quantized_io, recipe.strict, recipe.gradients),
            bool(recipe.lower),
            ambient_settings(),
            numerics,
            program and _describe_program(program, self._root),
            # The program's own ranges do not tell a least size of 1 from one of 2.
            [
                {n: dim.min for n, dim in dims.items()}
                for m in model.methods.values()
                for dims in m.dynamic_dims
            ],
        )

    @cached_property
    def _quantizing(self) -> str:
        """What a key must cover besides, if a hit on it skips quantizing."""
        settings = self._settings
        if self._model.metric is not None:
            raise Uncacheable("The metric runs each time, and needs the quantized model")
        return digest(settings, _known(self._functions), self._case.measures_accuracy(self._model))

    @cached_property
    def _functions(self) -> _Key:
        """The user's `quantizer` or `lower` function as it was before it was called."""
        return self._describe_functions()

    @cached_property
    def _values(self) -> str:
        return self._describe_data(lambda inputs: inputs.leaves)

    @cached_property
    def _strides(self) -> str:
        return self._describe_data(
            lambda inputs: [(t.stride(), t.storage_offset()) for t in inputs.tensors]
        )


def _known(part: _Key) -> str:
    if isinstance(part, Uncacheable):
        raise Uncacheable(str(part), part.line)
    return part


def _describe_program(program: Program, root: Path) -> object:
    """The ini files that it names are noted as they are read."""
    vectors = [(each.method, each.inputs, each.outputs) for each in program.vectors]
    # Findings quote the places in a manager's graphs. A file has none.
    nodes = (node for graph in program.graphs.values() for node in all_nodes(graph))
    places = [(place_of(node, root), called_function(node)) for node in nodes]
    return program.name, program.pte, tuple(program.ptds), vectors, places, program.made_from


# The quantizer leaves these whole, and puts a quantize op before them, whose output has no gaps.
_FIRST_LAYERS = ("conv1d", "conv2d", "linear")


class FirstLayers:
    """The layers that read an input. They show when a slice quantizes just as its dense copy does.

    Raises `Uncacheable` if one of them could see the slice's gaps.
    """

    def __init__(self, exported: ExportedProgram) -> None:
        readers = [user for node in user_inputs(exported) for user in node.users]
        if size_ranges(exported) or any(short_name(node) not in _FIRST_LAYERS for node in readers):
            raise Uncacheable("A first layer may see the gaps of a slice")
        self._runnable = RunnableGraph(exported)
        self._layers = {user for node in self._runnable.inputs for user in node.users}

    def describe(self, inputs: Inputs) -> list[object]:
        """The strides of the sample without its gaps, and what the layers make of it, bit for bit.

        A kernel may round otherwise for other strides, and calibration would see that.
        """
        run, results = Execution(self._runnable), list[object]()
        for node in run.steps(inputs.leaves):
            if node in self._layers:
                results.append((run.env[node].clone(), run.env[node].stride()))
            if len(results) == len(self._layers):
                break
        return [map(_without_gaps, inputs.tensors), results]


def _without_gaps(tensor: Tensor) -> tuple[object, ...]:
    """What the `.pte` keeps of its strides, and those of a quantize op, traced and run."""
    return dim_order_of(tensor.stride()), torch.empty_like(tensor).stride(), (tensor * 1).stride()


def _require_only_reading(opened: OpenedFiles, origin: Origin) -> None:
    """Code that is skipped writes nothing, so code that leaves a file behind must always run."""
    if opened.written:
        raise origin.uncacheable(f"writes {opened.written[0].name}")
    if opened.unseen:
        raise origin.uncacheable(opened.unseen[0])


def for_reruns(
    rerun: Rerun | None, session: Session, kind: type[T], compute: Callable[[], T | None]
) -> T | None:
    """Keep what follows from the case alone for as long as its findings hold."""
    if rerun is None or session.store is None:
        return compute()
    key = digest(rerun.key, kind.__name__)
    found = session.store.get(key, None, kind) if rerun.was_found else None
    if found is None and (found := compute()) is not None:
        session.store.put(key, None, found)
    return found


# Memoize what a backend makes of one partition, for a `lower` function that has to run.


@dataclass(frozen=True)
class PartitionMemo:
    store: Store
    # The digest of all that every key of the case covers.
    settings: str
    root: Path

    def __call__(
        self,
        program: ExportedProgram,
        arguments: object,
        kind: type[T],
        compute: Callable[[], T | None],
    ) -> T | None:
        key = cache_key(lambda: self._describe(program, arguments))
        if isinstance(key, Uncacheable):
            return compute()
        sites = [site_of(node, self.root) for node in all_nodes(program)]
        if known := self.store.get(key, sites, kind):
            return known
        with files_noted() as opened:
            result = compute()
        # A compile spec can ask for files, which a skipped call would not write.
        if result and not (opened.written or opened.unseen):
            self.store.put(key, sites, result, opened.read)
        return result

    def _describe(self, program: ExportedProgram, arguments: object) -> object:
        require_unpatched()
        # What the function does on its way here may have changed one of upstream's tables.
        callers = Dependencies(tuple(map(without_lines, _users_code_on_the_stack()))).digest
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), ambient_settings()
        return (
            "partition",
            self.settings,
            as_lowered(program),
            node_marks(program),
            arguments,
            callers,
            modes,
        )


def _users_code_on_the_stack() -> list[CodeType]:
    """The code of the `lower` function and its helpers, from the innermost on."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    inside = takewhile(lambda code: code is not call_lower.__code__, codes)
    return [code for code in inside if is_users_file(code.co_filename)]
