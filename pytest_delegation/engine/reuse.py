"""Decide when two checks are the same: before export, after it, and after quantizing."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import ParamSpec

from torch.export import ExportedProgram

from ..graphs.exported import all_nodes, is_quantize, user_inputs
from ..graphs.sources import site_of
from ..inputs.example import Inputs
from ..records.result import Findings
from .accuracy import measures_accuracy
from .cache.ambient import ambient_settings
from .cache.before_export import describe_model
from .cache.fingerprint import Opaque, code_and_weights, digest, tool_versions, traced_strides
from .cache.gaps import FirstLayers
from .cache.reach import Reach
from .cache.store import Entry, Sites
from .case import Case
from .eager import private_copy
from .evaluation import Evaluation
from .model import ModelUnderTest
from .resources import Resources

P = ParamSpec("P")


def _key(parts: Callable[P, object]) -> Callable[P, str | None]:
    """A key is None where nothing may be reused."""

    @wraps(parts)
    def key(*args: P.args, **kwargs: P.kwargs) -> str | None:
        try:
            return digest(parts.__name__, parts(*args, **kwargs))
        except Exception:
            # Not only `Opaque`: if the model fails here, its own stage will say so better.
            return None

    return key


class Reuse:
    """The cache as one case sees it."""

    def __init__(
        self, model: ModelUnderTest, case: Case, resources: Resources, *, enabled: bool = True
    ) -> None:
        self.model, self.case, self.resources = model, case, resources
        self._cache = resources.cache() if enabled else None

    @cached_property
    def settings(self) -> str:
        model, case, recipe = self.model, self.case, self.model.recipe
        # No key covers the code of the user's passes, or the FVP and its runner ELF.
        if self._cache is None or recipe.transform_passes or recipe.lower or case.numerics == "fvp":
            raise Opaque
        return digest(
            tool_versions(case.target.tools) or self.resources.run_id,
            _known(case.target.fingerprint()),
            (recipe.quantize, recipe.quantized_io, recipe.strict, model.gradients),
            ambient_settings(),
            case.numerics,
            # The program's own ranges do not tell a least size of 1 from one of 2.
            [{n: dim.min for n, dim in dims.items()} for dims in model.dynamic_dims],
        )

    @cached_property
    def quantizing(self) -> str:
        """What a key must cover besides, if a hit on it skips quantizing."""
        # A metric needs the quantized model in every run.
        if self.model.metric is not None:
            raise Opaque
        measures = measures_accuracy(self.model, self.case)
        return digest(self.settings, _known(self._quantizer), measures)

    @cached_property
    def values(self) -> str:
        return self.data(lambda inputs: inputs.leaves)

    @cached_property
    def strides(self) -> str:
        return self.data(lambda inputs: [(t.stride(), t.storage_offset()) for t in inputs.tensors])

    def data(self, describe: Callable[[Inputs], object]) -> str:
        model = self.model
        sets = ([model.example], model.calibration, model.evaluation)
        return digest(model.filler_rows, *(s if s is None else map(describe, s) for s in sets))

    @_key
    def key_before_export(self) -> object:
        """Layouts with equal strides share it."""
        model, root = self.model, self.resources.root
        if model.dynamic_dims:
            raise Opaque
        return (
            self.quantizing,
            describe_model(private_copy(model.module), model.example, root),
            (str(model.example.structure), self.values, self.strides),
            # These are refused for a model that turns out to be quantized already.
            bool(self.case.accuracy_limits),
        )

    def find_or_run(
        self,
        key: str | None,
        run: Callable[[], Evaluation],
        sites: Sites | None = None,
        keep_if: Callable[[Findings], bool] = lambda findings: True,
    ) -> Evaluation:
        if self._cache is None or key is None:
            return run()
        with self._cache.claim(key, patience=self.resources.settings.timeout):
            if stored := self._cache.get(key, sites):
                return Evaluation(stored.findings, measurement=stored.measurement, reused=True)
            evaluation = run()
            is_lasting = not evaluation.transient and not self.resources.had_timeout
            if is_lasting and keep_if(evaluation.findings):
                self._cache.put(key, sites, Entry(evaluation.findings, evaluation.measurement))
            return evaluation

    def can_skip_quantizer(self) -> bool:
        """Ask once it has run: not if it has changed something that it can reach."""
        return self._describe_quantizer() == self._quantizer

    @cached_property
    def _quantizer(self) -> str | None:
        return self._describe_quantizer()

    @_key
    def _describe_quantizer(self) -> object:
        return Reach(self.model.recipe.quantizer).digest


class GraphKeys:
    """The keys that need the exported graph."""

    def __init__(self, reuse: Reuse, exported: ExportedProgram) -> None:
        self._reuse = reuse
        self._exported = exported
        # Taken now, because quantizing changes the graph and the weights.
        self._graph = self._describe_graph()
        root = reuse.resources.root
        self.sites = [site_of(node, root) for node in all_nodes(exported)] if self._graph else []

    @_key
    def _describe_graph(self) -> object:
        return self._reuse.settings, code_and_weights(self._exported)

    @_key
    def for_all_layouts(self) -> object:
        return _known(self._graph), self._reuse.quantizing, self._reuse.values

    @_key
    def after_export(self) -> object:
        return _known(self.for_all_layouts()), traced_strides(self._exported), self._reuse.strides

    @_key
    def without_gaps(self) -> object:
        """A slice shares it with its dense copy. It holds only for what is wholly delegated."""
        reuse, exported = self._reuse, self._exported
        if reuse.model.recipe.quantizer or not reuse.case.target.quantizer_ignores_gaps:
            raise Opaque
        return (
            _known(self.for_all_layouts()),
            traced_strides(exported, by_dim_order=user_inputs(exported)),
            reuse.data(FirstLayers(exported).describe),
        )

    @_key
    def after_quantize(self, program: ExportedProgram, spec: object, measured: object) -> object:
        """Many layouts share this key, since the input's quantize op makes its output dense."""
        inputs = user_inputs(program)
        only_quantized = [n for n in inputs if n.users and all(map(is_quantize, n.users))]
        return (
            _known(self._graph),
            code_and_weights(program),
            traced_strides(program, by_dim_order=only_quantized),
            # A quantizer function may have changed these. The graph shows all else that it did.
            (repr(getattr(spec, "__dict__", None)), ambient_settings()),
            measured,
            self._reuse.values,
        )


def _known(part: str | None) -> str:
    if part is None:
        raise Opaque
    return part
