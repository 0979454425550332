"""Decide when two lowerings are the same, at two points of the pipeline."""

from collections.abc import Callable
from contextlib import suppress

from torch.export import ExportedProgram

from ..graphs.exported import all_nodes, is_quantize, user_inputs
from ..graphs.sources import site_of
from ..inputs.example import Inputs
from ..records.result import Findings
from .accuracy import measures_accuracy
from .cache.ambient import ambient_settings
from .cache.fingerprint import Opaque, code_and_weights, digest, tool_versions, traced_strides
from .cache.gaps import FirstLayers
from .cache.store import Entry
from .case import Case
from .evaluation import Evaluation
from .model import ModelUnderTest
from .resources import Resources


class Reuse:
    """The cache as one case sees it. A key is None where nothing may be reused."""

    def __init__(
        self,
        model: ModelUnderTest,
        case: Case,
        exported: ExportedProgram,
        resources: Resources,
        *,
        enabled: bool,
    ) -> None:
        self._model = model
        self._quantizer_ignores_gaps = case.target.quantizer_ignores_gaps
        self._measures_accuracy = measures_accuracy(model, case)
        self._resources = resources
        self._cache = resources.cache() if enabled else None
        self._common: str | None = None
        recipe = model.recipe
        # No key covers the code of the user's passes, or the FVP and its runner ELF.
        if self._cache is None or recipe.transform_passes or case.numerics == "fvp":
            return
        if (target := case.target.fingerprint()) is None:
            return
        versions = tool_versions(case.target.tools)
        with suppress(Opaque):
            self._common = digest(
                versions or resources.run_id,
                target,
                (recipe.quantize, recipe.quantized_io, recipe.strict, model.gradients),
                ambient_settings(),
                case.numerics,
                code_and_weights(exported),
                # The program's own ranges do not tell a least size of 1 from one of 2.
                [{n: dim.min for n, dim in dims.items()} for dims in model.dynamic_dims],
            )
            self._sites = [site_of(node, resources.root) for node in all_nodes(exported)]

    @property
    def _has_users_code(self) -> bool:
        # No key covers it. A metric needs the quantized model in every run.
        recipe = self._model.recipe
        return any(
            code is not None for code in (recipe.quantizer, recipe.lower, self._model.metric)
        )

    def key_for_all_layouts(self) -> str | None:
        if self._common is None or self._has_users_code:
            return None
        with suppress(Opaque):
            return digest(
                self._common, self._measures_accuracy, self._data(lambda inputs: inputs.leaves)
            )
        return None

    def key_after_export(self, exported: ExportedProgram) -> str | None:
        if self._common is None or self._has_users_code:
            return None
        with suppress(Opaque):
            return digest(
                self._common,
                self._measures_accuracy,
                traced_strides(exported),
                self._data(_values_and_strides),
            )
        return None

    def key_without_gaps(self, exported: ExportedProgram) -> str | None:
        """A slice shares it with its dense copy. It holds only for what is wholly delegated."""
        if self._common is None or self._has_users_code or not self._quantizer_ignores_gaps:
            return None
        # The model may refuse a sample. Calibration will then say so.
        with suppress(Exception):
            return digest(
                self._common,
                self._measures_accuracy,
                traced_strides(exported, by_dim_order=user_inputs(exported)),
                self._data(FirstLayers(exported).describe),
            )
        return None

    def key_after_quantize(
        self, program: ExportedProgram, compile_spec: object, measured: object
    ) -> str | None:
        """Many layouts share this key, since the input's quantize op makes its output dense."""
        if self._common is None:
            return None
        only_quantized = [
            n for n in user_inputs(program) if n.users and all(map(is_quantize, n.users))
        ]
        with suppress(Opaque):
            return digest(
                self._common,
                code_and_weights(program),
                traced_strides(program, by_dim_order=only_quantized),
                # A quantizer function may have changed these. The graph shows all else that it did.
                (repr(getattr(compile_spec, "__dict__", None)), ambient_settings()),
                measured,
                self._data(lambda inputs: inputs.leaves),
            )
        return None

    def find_or_run(
        self,
        key: str | None,
        run: Callable[[], Evaluation],
        keep_if: Callable[[Findings], bool] = lambda findings: True,
    ) -> Evaluation:
        if self._cache is None or key is None:
            return run()
        with self._cache.claim(key, patience=self._resources.settings.timeout):
            if stored := self._cache.get(key, self._sites):
                return Evaluation(stored.findings, measurement=stored.measurement, reused=True)
            evaluation = run()
            if (
                not evaluation.transient
                and not self._resources.had_timeout
                and keep_if(evaluation.findings)
            ):
                self._cache.put(
                    key, self._sites, Entry(evaluation.findings, evaluation.measurement)
                )
            return evaluation

    def _data(self, describe: Callable[[Inputs], object]) -> list[object]:
        model = self._model
        sets = ([model.example], model.calibration, model.evaluation)
        return [model.filler_rows, *(s if s is None else map(describe, s) for s in sets)]


def _values_and_strides(inputs: Inputs) -> tuple[object, ...]:
    return inputs.leaves, inputs.describe()
