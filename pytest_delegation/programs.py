"""What the export and quantize stages hand on to the later ones."""

from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from .findings import Findings
from .graphs.run import Program
from .numerics.quantization import Originals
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
    # For a model that came converted: the same, with its activations clipped but not rounded.
    unrounded: Program | None = None
    originals: Originals = field(default_factory=Originals)

    @property
    def reference(self) -> Program | None:
        """What the accuracy is measured against."""
        return self.float_program or self.unrounded
