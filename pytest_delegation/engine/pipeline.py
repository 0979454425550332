"""One job from the eager model to findings: export, quantize, lower, serialize, compare."""

import io
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.export import ExportedProgram

from ..backends.protocol import Lowering, Serialized
from ..graphs.dataflow import find_fallbacks
from ..graphs.exported import is_quantized, updated_buffers
from ..graphs.flatc import flatc_found
from ..graphs.lowered import read_graph
from ..graphs.rejections import rejections_noted
from ..numerics.compare import compare
from ..numerics.reference import Reference, build_reference
from ..records.errors import DelegationSetupError, StageFailure
from ..records.result import Findings
from . import shortcuts
from .cache.reuse import Reuse
from .eager import private_copy, run_eagerly
from .export import export, require_eval_mode
from .job import Evidence, Job
from .quantize import quantized_module
from .resources import Resources
from .stack import with_room_on_the_stack
from .stage_errors import errors_blamed_on

_NO_REASON = "the partitioner did not take it, and gave no reason"


@dataclass(frozen=True)
class Outcome:
    findings: Findings
    reused: bool
    transient: bool


def examine(job: Job, resources: Resources, evidence: Evidence | None = None) -> Outcome:
    """With `evidence` to fill, every stage runs: the cache holds no files."""
    pipeline = _Pipeline(job, resources, evidence)
    with (
        shortcuts.fewer_collections(),
        shortcuts.trace_log_detached(),
        shortcuts.tracing_shortcuts(),
    ):
        return with_room_on_the_stack(pipeline.run)


class _Pipeline:
    def __init__(self, job: Job, resources: Resources, evidence: Evidence | None) -> None:
        self._job = job
        self._resources = resources
        self._evidence = evidence
        self._stage = partial(errors_blamed_on, root=resources.root)
        self._findings = Findings()
        self._lowering = Lowering()
        self._fvp = job.target.find_simulator(resources.settings) if job.numerics == "fvp" else None

    def run(self) -> Outcome:
        reuse = None
        reused = transient = False
        with ExitStack() as until_stored:
            try:
                exported = self._export()
                resources = self._resources
                cache = None if self._evidence else resources.cache()
                reuse = Reuse(cache, resources.run_id, self._job, exported, resources.root)
                if known := self._reuse_or_lower(exported, reuse, until_stored):
                    self._findings, reused = known, True
            except StageFailure as failure:
                self._note(error=failure.error)
                transient = failure.transient
            if reuse and not transient and not self._resources.had_timeout:
                reuse.keep(self._findings)
        if self._evidence:
            self._evidence.files |= self._lowering.files
            if self._fvp:
                self._evidence.files["fvp.log"] = self._fvp.log.encode()
        return Outcome(self._findings, reused, transient)

    def _reuse_or_lower(
        self, exported: ExportedProgram, reuse: Reuse, until_stored: ExitStack
    ) -> Findings | None:
        """Return findings that are known already, or else note new ones."""
        if known := reuse.find(reuse.key_after_export(exported)):
            return known
        with self._stage("lower"):
            spec = self._job.target.compile_spec()
        program = self._quantize(exported, spec)
        updates = updated_buffers(exported)
        try:
            reference = self._reference(exported, program)
        except StageFailure:
            # What lowering finds comes first in the verdict.
            self._lower(program, spec, updates)
            self._serialize()
            raise
        key = reuse.key_after_quantize(program, spec, reference)
        until_stored.enter_context(reuse.claim(key, self._resources.settings.timeout))
        if known := reuse.find(key):
            return known
        self._lower(program, spec, updates)
        serialized = self._serialize()
        if reference and self._findings.delegates:
            self._compare(reference, serialized)
        return None

    def _export(self) -> ExportedProgram:
        job = self._job
        run_eagerly(job.model, job.example(), self._resources.root)
        model = private_copy(job.model)
        with self._stage("export"):
            exported = export(model, job.example(), strict=job.recipe.strict)
        require_eval_mode(exported)
        if is_quantized(exported) and job.recipe.quantizer:
            raise DelegationSetupError(
                "The model is already quantized, so quantizer would go unused. Drop it, "
                "or pass the float model."
            )
        if job.recipe.quantized_io and not job.recipe.quantize and not is_quantized(exported):
            raise DelegationSetupError(
                "quantized_io=True needs a quantized model: drop quantize=False."
            )
        self._keep("exported", exported, save=True)
        return exported

    def _quantize(self, exported: ExportedProgram, spec: Any) -> ExportedProgram:
        job = self._job
        if not job.recipe.quantize or is_quantized(exported):
            return exported
        with self._stage("quantize"):
            # It prints when first imported, and the user's function below is not muted.
            import_module("torchao.quantization.pt2e")
        with self._stage("quantize", mute=job.recipe.quantizer is None):
            quantizer = (job.recipe.quantizer or job.target.default_quantizer)(spec)
        if not hasattr(quantizer, "annotate"):
            raise DelegationSetupError(
                f"The quantizer function must return a quantizer, not {type(quantizer).__name__}."
            )
        with self._stage("quantize"):
            known_ranges = self._resources.known_ranges
            module = quantized_module(exported, quantizer, job.calibration(), known_ranges)
            program = export(module, job.example(), strict=job.recipe.strict)
        self._keep("quantized", program, save=True)
        return program

    def _reference(self, exported: ExportedProgram, program: ExportedProgram) -> Reference | None:
        """Made before lowering, which may change the program in place."""
        if self._job.numerics == "off":
            return None
        with self._stage("numerics"):
            float_program = None if program is exported else exported
            return build_reference(float_program, program, self._job.compared_samples())

    def _lower(self, program: ExportedProgram, spec: Any, updates: set[str]) -> None:
        job, lowering = self._job, self._lowering
        with (
            self._stage("lower"),
            rejections_noted(),
            flatc_found(),
            shortcuts.forward_compiled_on_use(),
        ):
            try:
                job.target.lower(program, spec, job.recipe, self._resources.child, lowering)
            except Exception:
                # A program that cannot take integer inputs still shows which op is in the way.
                if lowering.edge:
                    self._inspect(updates, quantized_io=False)
                raise
            self._inspect(updates, quantized_io=job.recipe.quantized_io)

    def _inspect(self, updates: set[str], *, quantized_io: bool) -> None:
        lowered = self._lowering.edge.exported_program()
        self._keep("lowered", lowered)
        flow = read_graph(lowered, self._job.target.why_foreign, self._resources.root)
        self._findings = find_fallbacks({"forward": flow}, quantized_io=quantized_io)
        self._note(
            cpu_ops=tuple(
                replace(op, reason=op.reason or _NO_REASON) for op in self._findings.cpu_ops
            ),
            estimates=self._lowering.estimates,
            lost_buffer_updates=tuple(sorted(updates - updated_buffers(lowered))),
        )

    def _serialize(self) -> Serialized:
        with self._stage("serialize"), flatc_found():
            from ..graphs import pte

            manager = self._lowering.edge.to_executorch()
            program = manager.executorch_program
            (plan,) = pte.computing_plans(program)
            inputs, outputs = pte.tensors(plan, plan.inputs), pte.tensors(plan, plan.outputs)
            serialized = Serialized(manager.buffer, inputs, outputs)
        self._note(program_inputs=inputs, program_outputs=outputs, kernels=pte.kernels(program))
        self._keep("serialized", manager.exported_program())
        self._lowering.files["model.pte"] = serialized.pte
        return serialized

    def _compare(self, reference: Reference, serialized: Serialized) -> None:
        job = self._job
        run = self._fvp or self._lowering.run_on_host
        assert run is not None
        with self._stage("numerics"):
            numerics, warnings = compare(
                reference,
                partial(run, serialized),
                runner="fvp" if self._fvp else job.target.host_runner,
                tolerance=job.tolerance,
                quantized_io=job.recipe.quantized_io,
            )
        self._note(numerics=numerics, warnings=warnings)

    def _note(self, **found: Any) -> None:
        self._findings = replace(self._findings, **found)

    def _keep(self, name: str, program: ExportedProgram, *, save: bool = False) -> None:
        if self._evidence is None:
            return
        graph = program.graph_module.print_readable(print_output=False, include_stride=True)
        self._evidence.files[f"graph_{name}.txt"] = graph.encode(errors="replace")
        if save:
            # Not every program can be saved, and that must not change the verdict.
            with suppress(StageFailure), self._stage("export"):
                torch.export.save(program, saved := io.BytesIO())
                self._evidence.programs[name] = saved.getvalue()
