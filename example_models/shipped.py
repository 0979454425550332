"""A model, and the script that exports it. Run this file to write keyword_spotter.pte anew.

The command takes it as it is, and so does Arm's aot_arm_compiler.
"""

from pathlib import Path

import torch

from mlperf_tiny import DSCNN, initialised

PROGRAM = Path(__file__).with_name("keyword_spotter.pte")

torch.manual_seed(0)
# These stand in for a checkpoint and for recordings.
ModelUnderTest = initialised(DSCNN(), DSCNN.input_shape)
FRAMES = torch.randn(16, *DSCNN.input_shape[1:])
ModelInputs = (FRAMES[:1].clone(),)

if __name__ == "__main__":
    import plain_recipe

    edge = plain_recipe.lower(
        ModelUnderTest,
        *ModelInputs,
        "ethos-u55-128",
        calibration=FRAMES.split(1),
        quantized_io=True,
    )
    PROGRAM.write_bytes(edge.to_executorch().buffer)
