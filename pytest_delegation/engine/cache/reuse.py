"""Decide when two lowerings are the same, at two points of the pipeline."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from torch.export import ExportedProgram

from ...graphs.exported import all_nodes
from ...graphs.sources import site_of
from ...inputs.example import Inputs
from ...numerics.reference import Reference
from ...records.result import Findings
from ..job import Job
from .fingerprint import Opaque, code_and_weights, digest, tool_versions, traced_strides
from .store import Cache


class Reuse:
    """The cache as one job sees it. A key is None where nothing may be reused."""

    def __init__(
        self, cache: Cache | None, run_id: str, job: Job, exported: ExportedProgram, root: Path
    ) -> None:
        self._cache = cache
        self._job = job
        self._common: str | None = None
        self._keys: list[str] = []
        # Nothing shows that two passes do the same, and a simulator's run is no fact to keep.
        if cache is None or job.recipe.transform_passes or job.numerics == "fvp":
            return
        versions = tool_versions(job.target.tools)
        with suppress(Opaque):
            self._common = digest(
                versions if versions and not job.recipe.quantizer else run_id,
                job.target.fingerprint(),
                (job.recipe.quantize, job.recipe.quantized_io, job.recipe.strict),
                (job.numerics, job.tolerance),
                code_and_weights(exported),
            )
            self._sites = [site_of(node, root) for node in all_nodes(exported)]

    def key_after_export(self, exported: ExportedProgram) -> str | None:
        if self._common is None or self._job.recipe.quantizer:
            return None
        with suppress(Opaque):
            return digest(
                self._common,
                traced_strides(exported),
                map(_values_and_strides, self._job.compared_samples().values()),
                map(_values_and_strides, self._job.calibration()),
            )
        return None

    def key_after_quantize(
        self, program: ExportedProgram, compile_spec: object, reference: Reference | None
    ) -> str | None:
        """Layouts converge here: the quantize op's output is dense, whatever its input was."""
        if self._common is None:
            return None
        with suppress(Opaque):
            return digest(
                self._common,
                code_and_weights(program),
                traced_strides(program, past_input_quantize=True),
                # The user's quantizer function may have changed the compile spec.
                repr(getattr(compile_spec, "__dict__", None)) if self._job.recipe.quantizer else "",
                reference,
            )
        return None

    def claim(self, key: str | None, patience: float) -> AbstractContextManager[None]:
        return self._cache.claim(key, patience) if self._cache and key else nullcontext()

    def find(self, key: str | None) -> Findings | None:
        """Look a key up. On a miss, `keep` will store the findings under it."""
        if self._cache is None or key is None:
            return None
        findings = self._cache.get(key, self._sites)
        if findings is None:
            self._keys.append(key)
        return findings

    def keep(self, findings: Findings) -> None:
        while self._cache and self._keys:
            self._cache.put(self._keys.pop(), self._sites, findings)


def _values_and_strides(inputs: Inputs) -> tuple[object, ...]:
    return inputs.leaves, inputs.describe()
