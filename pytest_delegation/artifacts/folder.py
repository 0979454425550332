"""Write one check's files for `--delegation-artifacts`."""

import hashlib
import re
import shutil
from pathlib import Path

import torch

from ..engine.job import Evidence, Job
from ..records.result import Result
from ..report.failure import describe_failure
from ..report.templating import template

_MAX_NAME_BYTES = 150


def folder_name(nodeid: str, index: int) -> str:
    """A single, harmless path component. The hash keeps apart ids that read the same here."""
    readable = re.sub(r"[^\w-]+", "_", nodeid).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    unique = hashlib.sha256(nodeid.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{readable.strip('_-')}-{unique}-{index}"


def write_artifacts(folder: Path, evidence: Evidence, job: Job, result: Result) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, content in evidence.files.items():
        (folder / name).write_bytes(content)
    if result.status != "delegated":
        (folder / "failure.txt").write_bytes(describe_failure(result).encode(errors="replace"))
        _write_repro(folder, evidence, job, result)


def _write_repro(folder: Path, evidence: Evidence, job: Job, result: Result) -> None:
    # The quantized program has the user's quantizer and calibration data baked in.
    fails_in_quantize = result.error is not None and result.error.stage == "quantize"
    quantize = job.recipe.quantize and (fails_in_quantize or bool(result.lost_buffer_updates))
    saved = "quantized" if "quantized" in evidence.programs and not quantize else "exported"
    if saved not in evidence.programs:
        return
    samples = job.compared_samples()
    (folder / "program.pt2").write_bytes(evidence.programs[saved])
    torch.save([inputs.arguments() for inputs in samples.values()], folder / "inputs.pt")
    comparisons = result.numerics.comparisons if result.numerics else ()
    script = template(job.target.repro_template).render(
        result=result,
        recipe=job.recipe,
        quantize=quantize,
        strides=[tensor.strides for tensor in result.inputs],
        cpu_ops=sorted({op.op for op in result.cpu_ops if not op.allowed}),
        limits={
            (list(samples).index(c.sample), c.output): c.limit_steps * c.step_size
            for c in comparisons
            if not c.matches
        },
        run=bool(result.error and result.error.stage == "numerics"),
        **job.target.prepare_repro(folder),
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")
