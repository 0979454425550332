"""What the export and quantize stages hand on to the later ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from .findings import Findings, LayerLoss
from .graphs.run import Program
from .placement.reasons import ModeBlocks


@dataclass(frozen=True, kw_only=True)
class Exported:
    program: ExportedProgram
    # False if the recipe says so, or the model is quantized already.
    needs_quantizing: bool
    ends_up_quantized: bool
    # The blocks under `no_grad` or `autocast`, whose ops the quantizer will leave in float.
    mode_blocks: ModeBlocks
    # So far there are only warnings.
    findings: Findings


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """What goes into lowering. A model that needed no quantizing is here as it was exported."""

    exported: Exported
    program: ExportedProgram
    compile_spec: Any
    # These two are copies to run, since lowering changes `program`. The second is None unless
    # the check saw the model before it was quantized.
    runnable: Program
    float_program: Program | None = None
    # What rounding cost the weights and other constants, the worst first.
    constant_losses: Sequence[LayerLoss] = ()
