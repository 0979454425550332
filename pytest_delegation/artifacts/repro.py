"""Write `repro.py`, which replays a failure with upstream's packages alone."""

import io
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..backends.target import Target
from ..diagnose.method import method_at_fault
from ..graphs.exported import size_ranges
from ..inputs.dynamic import SizeRanges, at_extreme_sizes, dims_within
from ..isolation.output import muted
from ..model import ModelUnderTest
from ..pipeline.files import saved_name
from ..report.templating import template
from ..result import Result, Status


def write_repro(
    folder: Path, files: Mapping[str, bytes], model: ModelUnderTest, target: Target, result: Result
) -> None:
    if model.methods:
        # The script lowers one method alone.
        if (method := method_at_fault(result)) is None or result.unshared_buffers:
            return
        model = model.methods[method]
        own_ops = tuple(op for op in result.cpu_ops if op.method == method)
        result = replace(result, inputs=model.example.describe(), cpu_ops=own_ops)
    # The quantized program has the user's quantizer and calibration data baked in, so it is
    # preferred, unless quantizing is what goes wrong.
    fails_in_quantize = result.error is not None and result.error.stage == "quantize"
    quantize = model.recipe.quantize and (fails_in_quantize or bool(result.lost_buffer_updates))
    exported, quantized = (saved_name(stage, model.method) for stage in ("exported", "quantized"))
    saved = quantized if quantized in files and not quantize else exported
    if saved not in files or result.own_status in (Status.DELEGATED, Status.DEGRADED):
        return
    ranges = _size_ranges(files[saved]) if model.dynamic_dims or model.recipe.lower else ()
    dims = model.dynamic_dims or dims_within(ranges)
    resized = at_extreme_sizes(model.example, dims, ranges)
    compared = model.compared_samples() | resized
    wrong = _wrong_samples(result, compared)
    if result.status == Status.MISMATCH and not (wrong or result.lost_buffer_updates):
        return
    # Only the example and one more are saved, so that the folder holds little of the user's data.
    given = list(dict.fromkeys([next(iter(compared)), *wrong[:1], *compared]))[:2]
    names = list(dict.fromkeys([*(name for name in given if name not in resized), *resized]))
    (folder / "program.pt2").write_bytes(files[saved])
    # This goes through memory, because torch reports a full disk as a RuntimeError.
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
