"""What the first stages hand on to the later ones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram

from .findings import Findings, StageError
from .graphs.run import Program
from .graphs.turns import Buffers, Opened, Turns
from .model import ModelUnderTest
from .numerics.expected import Expected, Leaves
from .numerics.quantization import Originals
from .placement.reasons import ModeBlocks


@dataclass(frozen=True, kw_only=True)
class Exported:
    program: ExportedProgram
    # False if the recipe says so, or the model is quantized already.
    needs_quantizing: bool
    ends_up_quantized: bool
    # It is one of several methods, and only fills or copies tensors.
    computes_nothing: bool = False
    # The blocks under `no_grad` or `autocast`, whose ops the quantizer will leave in float.
    mode_blocks: ModeBlocks
    # So far there are only warnings.
    findings: Findings


def findings_of(methods: Iterable[Exported]) -> Findings:
    warnings = (warning for each in methods for warning in each.findings.warnings)
    return Findings(warnings=tuple(dict.fromkeys(warnings)))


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

    @property
    def as_exported(self) -> Program:
        return self.float_program or self.runnable


@dataclass(frozen=True)
class OpenMethod:
    """A method whose programs take and return their buffers, after their own inputs and outputs."""

    quantized: Quantized
    # The buffers that it takes, with the values that they start with.
    used: Buffers
    # Those that it returns, by their positions among the outputs.
    updated: Mapping[int, str]


def open_buffers(
    quantized: Mapping[str, Quantized], model: ModelUnderTest
) -> dict[str, OpenMethod] | None:
    """None if no buffer is updated."""
    names = model.buffer_names
    turns = Turns.of({name: each.as_exported for name, each in quantized.items()}, names)

    def opened(method: str, own: Quantized) -> OpenMethod:
        used = {name: turns.buffers[name] for name in turns.used_by(method)}
        updated = turns.updated_by(method)
        programs: dict[str, Any] = {
            key: Opened(program, used, updated, names)
            for key, program in vars(own).items()
            if isinstance(program, Program)
        }
        positions = dict(enumerate(updated, len(own.runnable.outputs)))
        return OpenMethod(replace(own, **programs), used, positions)

    return {name: opened(name, each) for name, each in quantized.items()} if turns.buffers else None


@dataclass(frozen=True)
class Turn:
    """One call of the lowered program."""

    method: str
    # What a report calls its sample.
    name: str
    leaves: Leaves


@dataclass(frozen=True)
class Script:
    """The calls on which the lowered program is compared, in their order, and what to expect.

    There are none if numerics are off, or if the PyTorch models failed.
    """

    turns: tuple[Turn, ...] = ()
    expected: Mapping[str, Expected] = field(default_factory=dict)
    failure: StageError | None = None
