"""The cache as one case sees it: a lookup before export, after it, and after quantizing.

The later a key is made, the more layouts and edits share it, and the less a hit on it saves.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, wraps
from itertools import chain
from pathlib import Path
from typing import Literal, ParamSpec

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..case import Case
from ..findings import Findings, TransientError
from ..graphs.exported import all_nodes, is_quantize, short_name, size_ranges, user_inputs
from ..graphs.run import Program, Run
from ..graphs.sources import site_of
from ..inputs.example import Inputs
from ..inputs.layouts import dim_order_of
from ..model import ModelUnderTest, private_copy
from ..programs import Exported, Quantized, Script
from .fingerprint import (
    Opaque,
    ambient_settings,
    code_and_weights,
    digest,
    tool_versions,
    traced_strides,
)
from .reach import Reach, describe_model
from .store import Sites, Store

P = ParamSpec("P")
_Point = Literal["before export", "after export", "without gaps", "after quantizing"]


def _key(parts: Callable[P, object]) -> Callable[P, str | None]:
    """Make a method return the digest of its parts, or None if they cannot be pinned down."""

    @wraps(parts)
    def key(*args: P.args, **kwargs: P.kwargs) -> str | None:
        try:
            return digest(parts.__name__, parts(*args, **kwargs))
        except Exception:
            # Any error counts, since if the model fails here, its own stage will say so better.
            return None

    return key


class CaseCache(ExitStack):
    """A lookup that misses holds its key until this is closed, so that other workers wait."""

    def __init__(
        self, model: ModelUnderTest, case: Case, store: Store | None, root: Path, run_id: str
    ) -> None:
        super().__init__()
        self._model, self._case, self._store = model, case, store
        self._root, self._run_id = root, run_id
        # The keys that missed, by their points.
        self._missed: dict[_Point, str] = {}
        # These two are taken right after export, because quantizing changes the graph.
        self._graph: str | None = None
        self._sites: Sites = ()

    def before_export(self) -> Findings | None:
        return self._look_up("before export", self._key_before_export())

    def after_export(self, exported: Mapping[str, Exported]) -> Findings | None:
        self._graph = self._describe_graph(exported)
        programs = [each.program for each in exported.values()]
        if self._graph:
            nodes = (node for program in programs for node in all_nodes(program))
            blocks = (sites for each in exported.values() for sites in each.mode_blocks.values())
            self._sites = [*(site_of(node, self._root) for node in nodes), *chain(*blocks)]
        found = self._look_up("after export", self._key_after_export(programs))
        return found or self._look_up("without gaps", self._key_without_gaps(programs))

    def after_quantizing(
        self, quantized: Mapping[str, Quantized], script: Script
    ) -> Findings | None:
        program = self._describe_quantized(quantized, script)
        if program is None or script.failure:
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
        if self._store is None or not self._missed or isinstance(findings.error, TransientError):
            return
        # A hit before quantizing skips the user's quantizer, so it must have had no side effects.
        can_skip_quantizer = self._describe_quantizer() == self._quantizer
        # Such an error may quote a line that the first key does not cover, such as a quantizer's.
        failed_early = findings.error and findings.error.stage in ("eager", "export", "quantize")
        holds_at = {
            "before export": can_skip_quantizer and not failed_early,
            "after export": can_skip_quantizer,
            # If all is delegated, nothing but a quantize op reads the inputs and sees their gaps.
            "without gaps": not findings.cpu_ops and findings.error is None,
            "after quantizing": True,
        }
        for point, key in self._missed.items():
            if holds_at[point]:
                self._store.put(key, self._sites_at(point), findings)

    @_key
    def key_for_all_layouts(self, exported: Exported) -> object:
        return _known(self._describe_graph({"": exported})), self._quantizing, self._values

    def _look_up(self, point: _Point, key: str | None) -> Findings | None:
        if self._store is None or key is None:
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
        model = self._model
        methods = model.by_method.values()
        if model.dynamic_dims:
            raise Opaque
        return (
            self._quantizing,
            [describe_model(private_copy(m.module), m.example, self._root) for m in methods],
            ([str(each.example.structure) for each in methods], self._values, self._strides),
            # Limits on accuracy are refused for a converted model without rounded activations.
            bool(self._case.accuracy_limits),
        )

    @_key
    def _key_after_export(self, programs: list[ExportedProgram]) -> object:
        common = _known(self._graph), self._quantizing, self._values
        return common, map(traced_strides, programs), self._strides

    @_key
    def _key_without_gaps(self, programs: list[ExportedProgram]) -> object:
        """A slice shares this key with its dense copy."""
        model, traits = self._model, self._case.target.traits
        if model.recipe.quantizer or model.methods or not traits.quantizer_ignores_gaps:
            raise Opaque
        (program,) = programs
        return (
            (_known(self._graph), self._quantizing, self._values),
            traced_strides(program, by_dim_order=user_inputs(program)),
            self._describe_data(FirstLayers(program).describe),
        )

    @_key
    def _describe_graph(self, exported: Mapping[str, Exported]) -> object:
        return self._settings, [
            (code_and_weights(each.program), each.mode_blocks, each.findings.warnings)
            for each in exported.values()
        ]

    @_key
    def _describe_quantized(self, quantized: Mapping[str, Quantized], script: Script) -> object:
        """Many layouts are alike in this, since an input's quantize op makes its output dense."""
        methods = []
        for each in quantized.values():
            inputs = user_inputs(each.program)
            only_quantized = [n for n in inputs if n.users and all(map(is_quantize, n.users))]
            methods += [
                code_and_weights(each.program),
                traced_strides(each.program, by_dim_order=only_quantized),
                # A quantizer function may have changed this. The graph shows the rest of its work.
                repr(getattr(each.compile_spec, "__dict__", None)),
                each.exported.findings.warnings,
            ]
        return _known(self._graph), methods, ambient_settings(), script, self._values

    @_key
    def _describe_quantizer(self) -> object:
        return Reach(tuple(each.recipe.quantizer for each in self._model.by_method.values())).digest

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
        # No key covers the code of the user's passes, or the FVP and its runner ELF.
        if self._store is None or recipe.transform_passes or recipe.lower or numerics == "fvp":
            raise Opaque
        return digest(
            tool_versions(target.tools) or self._run_id,
            _known(target.fingerprint()),
            (recipe.quantize, recipe.quantized_io, recipe.strict, model.gradients),
            ambient_settings(),
            numerics,
            # A finished program also names ini files and source lines, so this holds for one run.
            program and (self._run_id, program.name, program.pte, tuple(program.ptds)),
            program and [(each.method, each.inputs, each.outputs) for each in program.vectors],
            # The program's own ranges do not tell a least size of 1 from one of 2.
            [{n: dim.min for n, dim in dims.items()} for dims in model.dynamic_dims],
        )

    @cached_property
    def _quantizing(self) -> str:
        """What a key must cover besides, if a hit on it skips quantizing."""
        # A metric needs the quantized model in every run.
        if self._model.metric is not None:
            raise Opaque
        measures = self._model.measures_accuracy(self._case)
        return digest(self._settings, _known(self._quantizer), measures)

    @cached_property
    def _quantizer(self) -> str | None:
        """The user's quantizer function as it was before it was called."""
        return self._describe_quantizer()

    @cached_property
    def _values(self) -> str:
        return self._describe_data(lambda inputs: inputs.leaves)

    @cached_property
    def _strides(self) -> str:
        return self._describe_data(
            lambda inputs: [(t.stride(), t.storage_offset()) for t in inputs.tensors]
        )


def _known(part: str | None) -> str:
    if part is None:
        raise Opaque
    return part


# The quantizer leaves these whole, and puts a quantize op before them, whose output has no gaps.
_FIRST_LAYERS = ("conv1d", "conv2d", "linear")


class FirstLayers:
    """The layers that read an input. They show when a slice quantizes just as its dense copy does.

    Raises `Opaque` if one of them could see the slice's gaps.
    """

    def __init__(self, exported: ExportedProgram) -> None:
        readers = [user for node in user_inputs(exported) for user in node.users]
        if size_ranges(exported) or any(short_name(node) not in _FIRST_LAYERS for node in readers):
            raise Opaque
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
