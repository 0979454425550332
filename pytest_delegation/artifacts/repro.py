"""Write `repro.py`, which replays a failure with upstream's packages alone."""

from collections.abc import Mapping
from pathlib import Path

import torch

from ..backends.protocol import Target
from ..engine.model import ModelUnderTest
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
    if saved not in files:
        return
    samples = model.compared_samples()
    (folder / "program.pt2").write_bytes(files[saved])
    torch.save([inputs.arguments() for inputs in samples.values()], folder / "inputs.pt")
    comparisons = result.numerics.comparisons if result.numerics else ()
    script = template(target.repro_template).render(
        result=result,
        recipe=model.recipe,
        quantize=quantize,
        strides=[tensor.strides for tensor in result.inputs],
        cpu_ops=sorted({op.op for op in result.cpu_ops if not op.allowed}),
        limits={
            (list(samples).index(c.sample), c.output): c.limit_steps * c.step_size
            for c in comparisons
            if c.is_fault and c.sample in samples
        },
        run=bool(result.error and result.error.stage == "numerics"),
        **target.prepare_repro(folder),
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")
