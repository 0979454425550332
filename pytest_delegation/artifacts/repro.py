"""Write `repro.py`, which replays a failure with upstream's packages alone."""

import io
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from ..backends.protocol import Target
from ..engine.model import ModelUnderTest
from ..graphs.sizes import size_ranges
from ..inputs.dynamic import SizeRanges, at_extreme_sizes, dims_within
from ..isolation.output import muted
from ..records.faults import unwanted_ops, wrong_layer
from ..records.figures import own_status
from ..records.result import Result
from ..report.templating import template


def write_repro(
    folder: Path, files: Mapping[str, bytes], model: ModelUnderTest, target: Target, result: Result
) -> None:
    # The quantized program has the user's quantizer and calibration data baked in, so it is
    # preferred, unless quantizing is what goes wrong.
    fails_in_quantize = result.error is not None and result.error.stage == "quantize"
    quantize = model.recipe.quantize and (fails_in_quantize or bool(result.lost_buffer_updates))
    saved = "quantized.pt2" if "quantized.pt2" in files and not quantize else "exported.pt2"
    if saved not in files or own_status(result) in ("delegated", "degraded"):
        return
    ranges = _size_ranges(files[saved]) if model.dynamic_dims or model.recipe.lower else ()
    dims = model.dynamic_dims or dims_within(ranges)
    resized = at_extreme_sizes(model.example, dims, ranges)
    compared = model.compared_samples() | resized
    wrong = _wrong_samples(result, compared)
    if result.status == "mismatch" and not (wrong or result.lost_buffer_updates):
        return
    # The example and one more, so that the folder holds little of the user's data.
    given = list(dict.fromkeys([next(iter(compared)), *wrong[:1], *compared]))[:2]
    names = list(dict.fromkeys([*(name for name in given if name not in resized), *resized]))
    (folder / "program.pt2").write_bytes(files[saved])
    # Through memory, because torch reports a full disk as a RuntimeError.
    torch.save([compared[name].arguments() for name in names], inputs := io.BytesIO())
    (folder / "inputs.pt").write_bytes(inputs.getvalue())
    comparisons = result.numerics.comparisons if result.numerics else ()
    layer = wrong_layer(result)
    script = template(target.repro_template).render(
        result=result,
        recipe=model.recipe,
        quantize=quantize,
        ranges=[{dim: tuple(sizes) for dim, sizes in dims.items()} for dims in ranges],
        fold_quantize=target.fold_quantize,
        strides=[tensor.strides for tensor in result.inputs],
        cpu_ops=sorted({op.op for op in unwanted_ops(result)}),
        limits={
            (names.index(c.sample), c.output): c.limit_steps * c.step_size
            for c in comparisons
            if c.is_fault and c.sample in names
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
    """The most telling first. The later calls of a stateful program are not among `compared`."""
    if result.numerics is None:
        return []
    faults = [c for c in result.numerics.comparisons if c.is_fault]
    found = [result.numerics.first_divergence, *sorted(faults, key=lambda c: -c.max_steps)]
    return [each.sample for each in found if each and each.sample in compared]
