"""Name and fill the folder of one case."""

import hashlib
import io
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..backends.target import Target
from ..build.case import Case
from ..build.files import saved_name
from ..core.errors import DelegationSetupError
from ..core.faults import Status
from ..core.result import Result
from ..execute.graphs.exported import SizeRanges, size_ranges
from ..model.example import at_extreme_sizes, dims_within
from ..model.model import Model
from ..upstream.output import muted
from .failure import describe_failure
from .templating import template

_MAX_NAME_BYTES = 150
# Every file that a check can leave in its folder. Any other there is the user's.
_OUR_FILES = re.compile(
    r"model\.pte|graph_(exported|quantized|lowered|serialized)\.txt|failure\.txt"
    r"|(delegate_\d+|last_given_to_vela)\.tosa|vela\.(log|ini)|(fvp|qemu)\.log|expected_layer\.npy"
    r"|wrong_call\.(json|npz)|npu\.zip|commands\.txt"
    r"|repro\.py|program\.pt2|inputs\.pt|(partitioner_\d+|quantizer)\.pickle"
)


def folder_name(nodeid: str, index: int) -> str:
    """A single, harmless path component. The hash keeps apart ids that read the same here."""
    readable = re.sub(r"[^\w-]+", "_", nodeid).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    unique = hashlib.sha256(nodeid.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{readable.strip('_-')}-{unique}-{index}"


def write_artifacts(
    folder: Path, files: Mapping[str, bytes], model: Model, case: Case, result: Result
) -> None:
    try:
        _write_files(folder, files, model, case, result)
    except OSError as error:
        found = "The check passed." if result.passed else describe_failure(result)
        raise DelegationSetupError(
            f"The artifacts could not be written to {folder}: {error.strerror}.\n\n{found}"
        ) from None


def _write_files(
    folder: Path, files: Mapping[str, bytes], model: Model, case: Case, result: Result
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.iterdir():
        if _OUR_FILES.fullmatch(earlier.name):
            earlier.unlink()
    for name, content in files.items():
        # Only a repro needs a saved program, and it picks one.
        if not name.endswith(".pt2"):
            (folder / name).write_bytes(content)
    if not result.passed:
        (folder / "failure.txt").write_bytes(describe_failure(result).encode(errors="replace"))
        write_repro(folder, files, case.laid_out(model), case.target, result)


# Write `repro.py`, which replays a failure with upstream's packages alone.


def write_repro(
    folder: Path, files: Mapping[str, bytes], model: Model, target: Target, result: Result
) -> None:
    # The script lowers one method alone.
    name = result.method_at_fault if model.has_named_methods else "forward"
    if name is None or result.unshared_buffers:
        return
    method = model.methods[name]
    if method.label:
        own_ops = tuple(op for op in result.cpu_ops if op.method == name)
        result = replace(result, inputs=method.example.describe(), cpu_ops=own_ops)
    # The quantized program has the user's quantizer and calibration data baked in, so it is
    # preferred, unless quantizing is what goes wrong.
    fails_in_quantize = result.error is not None and result.error.stage == "quantize"
    quantize = model.recipe.quantize and (fails_in_quantize or bool(result.lost_buffer_updates))
    exported, quantized = (saved_name(stage, method.label) for stage in ("exported", "quantized"))
    saved = quantized if quantized in files and not quantize else exported
    if saved not in files or result.own_status in (Status.DELEGATED, Status.DEGRADED):
        return
    ranges = _size_ranges(files[saved]) if method.dynamic_dims or model.recipe.lower else ()
    dims = method.dynamic_dims or dims_within(ranges)
    resized = at_extreme_sizes(method.example, dims, ranges)
    compared = method.compared_samples() | resized
    wrong = _wrong_samples(result, compared)
    if result.status == Status.MISMATCH and not (wrong or result.lost_buffer_updates):
        return
    # Only the example and one more are saved, so that the folder holds little of the user's data.
    given = list(dict.fromkeys([next(iter(compared)), *wrong[:1], *compared]))[:2]
    names = list(dict.fromkeys([*(name for name in given if name not in resized), *resized]))
    (folder / "program.pt2").write_bytes(files[saved])
    # Saving goes through memory, because torch reports a full disk as a RuntimeError.
    torch.save([compared[name].arguments() for name in names], inputs := io.BytesIO())
    (folder / "inputs.pt").write_bytes(inputs.getvalue())
    layer = result.wrong_layer
    script = template(target.traits.repro_template).render(
        result=result,
        recipe=model.recipe,
        quantize=quantize,
        ranges=[{dim: tuple(sizes) for dim, sizes in dims.items()} for dims in ranges],
        fold_quantize=target.traits.fold_quantize,
        strides=[tensor.strides for tensor in result.inputs],
        cpu_ops=sorted({op.op for op in result.unwanted_ops}),
        limits={
            (names.index(c.sample), c.output): c.limit_steps * c.step_size
            for c in result.wrong_outputs
            if c.sample in names
        },
        layer=layer,
        layer_sample=names.index(layer.sample) if layer and layer.sample in names else None,
        run=bool(wrong or (result.error and result.error.stage == "numerics")),
        **target.prepare_repro(folder),
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")


def _size_ranges(saved: bytes) -> SizeRanges:
    with muted():
        return size_ranges(torch.export.load(io.BytesIO(saved)))


def _wrong_samples(result: Result, compared: Collection[str]) -> list[str]:
    """The samples that came out wrong, the worst first, less later calls of a stateful program."""
    found = [result.wrong_layer, *sorted(result.wrong_outputs, key=lambda c: -c.max_steps)]
    return [each.sample for each in found if each and each.sample in compared]
