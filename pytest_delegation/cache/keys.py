"""The cache as one case sees it: a lookup before export, after it, and after quantizing.

The later a key is made, the more layouts and edits share it, and the less a hit on it saves.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, wraps
from itertools import chain
from pathlib import Path
from typing import Literal, ParamSpec

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..case import Case
from ..errors import InternalError
from ..findings import Findings, TransientError
from ..graphs.exported import all_nodes, short_name, size_ranges, user_inputs
from ..graphs.run import Program, Run
from ..graphs.sources import Frame, called_function, place_of, site_of, users_site
from ..inputs.example import Inputs
from ..inputs.layouts import dim_order_of
from ..isolation.blame import is_our_bug
from ..isolation.opened_files import OpenedFiles, files_noted
from ..model import ModelUnderTest, private_copy
from ..programs import Exported, Quantized, Script
from ..runtime.calls import Finished
from .fingerprint import (
    ambient_settings,
    as_lowered,
    code_and_weights,
    digest,
    tool_versions,
    traced_strides,
    unreleased_tools,
)
from .lowering import LoweringKey, require_only_reading
from .opaque import Opaque, Origin
from .patches import require_unpatched
from .reach import Reach, describe_model
from .store import Sites, Store
from .trusted import EXPORT_FUNCTION

P = ParamSpec("P")
_Point = Literal["before export", "after export", "without gaps", "after quantizing"]
# A digest, or why there is none.
_Key = str | Opaque


def _key(parts: Callable[P, object]) -> Callable[P, _Key]:
    """Make a method return the digest of its parts, or why they cannot be pinned down."""

    @wraps(parts)
    def key(*args: P.args, **kwargs: P.kwargs) -> _Key:
        try:
            return digest(parts.__name__, parts(*args, **kwargs))
        except Opaque as reason:
            # Without its traceback, it keeps no copy of the model alive.
            return Opaque(str(reason), reason.line)
        except Exception as error:
            if isinstance(error, InternalError) or is_our_bug(error):
                raise
            # If the model is at fault, its own stage will say so better.
            return Opaque(f"Copying or running the model raised {type(error).__name__}")

    return key


class CaseCache(ExitStack):
    """A lookup that misses holds its key until this is closed, so that other workers wait."""

    def __init__(
        self,
        model: ModelUnderTest,
        case: Case,
        store: Store | None,
        root: Path,
        run_id: str,
        *,
        wants_files: bool,
    ) -> None:
        super().__init__()
        self._model, self._case, self._store = model, case, store
        self._root, self._run_id, self._wants_files = root, run_id, wants_files
        # The keys that missed, by their points.
        self._missed: dict[_Point, str] = {}
        # Why a rerun will not find this case before export.
        self._why_slow: Opaque | None = None
        # These two are taken right after export, because quantizing changes the graph.
        self._graph: _Key = Opaque("The model has not been exported")
        self._sites: Sites = ()
        self._opened = OpenedFiles()
        self._lowering: LoweringKey | None = None

    def before_export(self) -> Findings | None:
        key = self._key_before_export()
        if isinstance(key, Opaque):
            self._why_slow = key
        elif tools := unreleased_tools(self._case.target.tools):
            self._why_slow = Opaque(f"{tools[0]} is editable or shadowed, so it may have changed")
        return self._look_up("before export", key)

    @contextmanager
    def noting_files(self) -> Iterator[None]:
        """What is stored before export holds only while the files that are read in here do."""
        if "before export" not in self._missed:
            yield
            return
        with files_noted() as self._opened:
            yield

    def lowering_key(self, *, may_skip: bool) -> LoweringKey | None:
        """For the call of the user's `lower` function."""
        settings = self._settings_of_lowering()
        if self._store and isinstance(settings, str):
            self._lowering = LoweringKey(self._store, settings, self._root, may_skip=may_skip)
        return self._lowering

    def go_on_with(self, model: ModelUnderTest) -> None:
        """The user's `lower` function has decided on the model's mode, data and shapes."""
        self._model = model
        for name in ("_settings", "_values"):
            vars(self).pop(name, None)

    def after_export(self, exported: Mapping[str, Exported]) -> Findings | None:
        self._graph = self._describe_graph(exported)
        programs = [each.program for each in exported.values()]
        if isinstance(self._graph, str):
            nodes = (node for program in programs for node in all_nodes(program))
            blocks = (sites for each in exported.values() for sites in each.mode_blocks.values())
            own = self._lowering.sites if self._lowering else ()
            self._sites = [*(site_of(node, self._root) for node in nodes), *chain(*blocks), *own]
        if self._model.recipe.lower:
            # It has been quantized by now, so these two would save nothing.
            return None
        found = self._look_up("after export", self._key_after_export(programs))
        return found or self._look_up("without gaps", self._key_without_gaps(programs))

    def after_quantizing(
        self, quantized: Mapping[str, Quantized], script: Script
    ) -> Findings | None:
        program = self._describe_quantized(quantized, script)
        if isinstance(program, Opaque) or script.failure:
            return None
        has_reference = any(each.reference for each in quantized.values())
        has_accuracy = has_reference and self._model.measures_accuracy(self._case)
        found = self._look_up("after quantizing", digest(program, has_accuracy))
        if found is None and has_accuracy and not script.turns:
            # With numerics off and no limit, no accuracy is measured. A first limit must not lower.
            return self._get(digest(program, False), self._sites)
        return found

    def store(self, findings: Findings) -> None:
        """Put the findings under each key that missed, if that key covers all that led to them."""
        if self._store is None:
            return
        if isinstance(findings.error, TransientError):
            self._why_slow = Opaque("Its error may not recur, so it is not stored")
            return
        # A hit before quantizing skips the user's functions, so they must have had no side effects.
        skips_first = bool({"before export", "after export"} & self._missed.keys())
        side_effect = self._side_effect() if skips_first else None
        # Such an error may quote a line that the first key does not cover, such as a quantizer's.
        failed_early = findings.error and findings.error.stage in ("eager", "export", "quantize")
        if failed_early:
            self._why_slow = Opaque("It fails before it is lowered")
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
        if self._lowering:
            is_there = findings.reused or "after quantizing" in self._missed
            self._lowering.remember(has_findings=is_there)

    def explained(self, findings: Findings) -> Findings:
        """The findings with `not_cached`. Whoever turns the cache off needs no reason."""
        if self._store is None or self._why_slow is None:
            return findings
        reasons = [self._why_slow, self._lowering and self._lowering.why_none]
        worded = (self._with_its_line(each) for each in reasons if each)
        return replace(findings, not_cached="; ".join(dict.fromkeys(worded)))

    def key_for_all_layouts(self, exported: Exported) -> str | None:
        # It could not cover the files that a `lower` function reads.
        key = None if self._model.recipe.lower else self._key_for_all_layouts(exported)
        return key if isinstance(key, str) else None

    def _with_its_line(self, reason: Opaque) -> str:
        source = users_site([Frame(*reason.line)], self._root).source if reason.line else None
        return f"{reason}, at {source}" if source else str(reason)

    def _side_effect(self) -> Opaque | None:
        origin = Origin("lower" if self._model.recipe.lower else "quantizer")
        if self._describe_functions() != self._functions:
            return origin.opaque("changes an object outside itself, so it must run each time")
        try:
            require_only_reading(self._opened, origin)
        except Opaque as reason:
            return reason
        return None

    def _look_up(self, point: _Point, key: _Key) -> Findings | None:
        if self._store is None or isinstance(key, Opaque):
            return None
        self.enter_context(self._store.claim(key, patience=self._case.options.timeout))
        if (found := self._get(key, self._sites_at(point))) is None:
            self._missed[point] = key
        return found

    def _get(self, key: str, sites: Sites | None) -> Findings | None:
        found = self._store.get(key, sites) if self._store else None
        return replace(found, reused=True) if found else None

    def _sites_at(self, point: _Point) -> Sites | None:
        """The key before export covers the source lines. The others outlast a line that moved."""
        return None if point == "before export" else self._sites

    @_key
    def _key_before_export(self) -> object:
        """Layouts with equal strides share this key."""
        model, quantizing = self._model, self._quantizing
        methods = model.by_method.values()
        if model.dynamic_dims:
            raise Opaque("A model with dynamic shapes has to be exported")
        lowered_by = None
        if model.recipe.lower:
            lowered_by = self._reach_of_lower()
        return (
            quantizing,
            [
                describe_model(private_copy(each.module), each.example, self._root, lowered_by)
                for each in methods
            ],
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
        if model.recipe.quantizer or model.methods or not traits.quantizer_ignores_gaps:
            raise Opaque("The quantizer may see the gaps of a slice")
        (program,) = programs
        return (
            (_known(self._graph), self._quantizing, self._values),
            traced_strides(program, by_dim_order=user_inputs(program)),
            self._describe_data(FirstLayers(program).describe),
        )

    @_key
    def _settings_of_lowering(self) -> object:
        return self._settings, self._values

    @_key
    def _describe_graph(self, exported: Mapping[str, Exported]) -> object:
        return self._settings, [
            (code_and_weights(each.program), each.mode_blocks, each.findings.warnings)
            for each in exported.values()
        ]

    @_key
    def _describe_quantized(self, quantized: Mapping[str, Quantized], script: Script) -> object:
        graph = _known(self._graph)
        lowered: object
        if self._model.recipe.lower:
            if (lowered := self._lowering and self._lowering.key) is None:
                raise Opaque("It is not known how the function lowered")
        else:
            # A quantizer function may have changed the spec. The graph shows the rest of its work.
            lowered = [
                (as_lowered(each.program), repr(getattr(each.compile_spec, "__dict__", None)))
                for each in quantized.values()
            ]
        warnings = [each.exported.findings.warnings for each in quantized.values()]
        return graph, lowered, warnings, ambient_settings(), script, self._values

    @_key
    def _describe_functions(self) -> object:
        if self._model.recipe.lower:
            return self._reach_of_lower().digest
        quantizers = tuple(each.recipe.quantizer for each in self._model.by_method.values())
        return Reach(quantizers, subject="quantizer").digest if any(quantizers) else None

    def _reach_of_lower(self) -> Reach:
        return Reach(self._model.recipe.lower, subject="lower", trust=EXPORT_FUNCTION)

    def _describe_data(self, describe: Callable[[Inputs], object]) -> str:
        return digest(
            (
                name,
                each.filler_rows,
                each.state,
                each.state_is_inferred,
                map(describe, data or ()),
            )
            for name, each in self._model.by_method.items()
            for data in ([each.example], each.calibration, each.evaluation)
        )

    @cached_property
    def _settings(self) -> str:
        """What every key covers."""
        model, target, recipe = self._model, self._case.target, self._model.recipe
        numerics, program = self._case.options.numerics, model.program
        if self._store is None:
            raise Opaque("The cache is off")
        if self._wants_files:
            raise Opaque("Artifacts and bundles need the files, which the cache does not hold")
        if recipe.transform_passes:
            raise Opaque("No key covers the code of transform_passes")
        if numerics == "fvp":
            raise Opaque("No key covers the FVP and its runner")
        if (board := target.fingerprint()) is None:
            raise Opaque("No key covers the functions of a Backend")
        require_unpatched()
        return digest(
            tool_versions(target.tools) or self._run_id,
            board,
            (recipe.quantize, recipe.quantized_io, recipe.strict, model.gradients),
            bool(recipe.lower),
            ambient_settings(),
            numerics,
            program and _describe_program(program, self._root),
            # The program's own ranges do not tell a least size of 1 from one of 2.
            [{n: dim.min for n, dim in dims.items()} for dims in model.dynamic_dims],
        )

    @cached_property
    def _quantizing(self) -> str:
        """What a key must cover besides, if a hit on it skips quantizing."""
        settings = self._settings
        if self._model.metric is not None:
            raise Opaque("The metric runs each time, and needs the quantized model")
        return digest(settings, _known(self._functions), self._model.measures_accuracy(self._case))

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
    if isinstance(part, Opaque):
        raise Opaque(str(part), part.line)
    return part


def _describe_program(program: Finished, root: Path) -> object:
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

    Raises `Opaque` if one of them could see the slice's gaps.
    """

    def __init__(self, exported: ExportedProgram) -> None:
        readers = [user for node in user_inputs(exported) for user in node.users]
        if size_ranges(exported) or any(short_name(node) not in _FIRST_LAYERS for node in readers):
            raise Opaque("A first layer may see the gaps of a slice")
        self._program = Program(exported)
        self._layers = {user for node in self._program.inputs for user in node.users}

    def describe(self, inputs: Inputs) -> list[object]:
        """The strides of the sample without its gaps, and what the layers make of it, bit for bit.

        A kernel may round otherwise for other strides, and calibration would see that.
        """
        run, results = Run(self._program), list[object]()
        for node in run.steps(inputs.leaves):
            if node in self._layers:
                results.append((run.env[node].clone(), run.env[node].stride()))
            if len(results) == len(self._layers):
                break
        return [map(_without_gaps, inputs.tensors), results]


def _without_gaps(tensor: Tensor) -> tuple[object, ...]:
    """What the `.pte` keeps of its strides, and those of a quantize op, traced and run."""
    return dim_order_of(tensor.stride()), torch.empty_like(tensor).stride(), (tensor * 1).stride()
