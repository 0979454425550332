"""Frozen records of what a check found. They hold no graphs or tensors."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal[
    "delegated",
    "regressed",
    "over_budget",
    "degraded",
    "mismatch",
    "fallback",
    "error",
    "not_checked",
]
Stage = Literal[
    "setup", "internal", "eager", "export", "quantize", "lower", "serialize", "numerics"
]
# A tensor that the NPU does not exchange as its call does; a dim order that a kernel cannot take;
# a kernel that was set up for another core; and any other reason for which a kernel refuses.
FaultKind = Literal["interface", "layout", "core", "kernel"]

# How the reason of a `CpuOp` ends if the op only converts a buffer.
FLOAT_STATE = "is kept in float, and converted on each call"


@dataclass(frozen=True, kw_only=True)
class Place:
    """An op, and where the user's model has it."""

    op: str
    module: str | None = None
    module_class: str | None = None
    source: str | None = None
    source_line: str | None = None

    @property
    def where(self) -> str:
        """`in pool (AvgPool2d), models.py:14`, or as much of it as is known."""
        module = f"in {self.module} ({self.module_class})" if self.module else None
        if self.module_class and not self.module:
            module = f"in {self.module_class}"
        return ", ".join(part for part in (module, self.source) if part)

    @property
    def title(self) -> str:
        return f"{self.op} {self.where}".rstrip()

    @property
    def layer_key(self) -> object:
        """Equal for the ops of one module and source line. Those with neither go by their name."""
        return (self.module, self.source) if self.where else self.op


@dataclass(frozen=True, kw_only=True)
class CpuOp(Place):
    """One node outside the delegates."""

    decomposed_from: str | None = None
    reason: str | None = None
    method: str = "forward"
    allowed: bool = False


@dataclass(frozen=True, kw_only=True)
class DeviceFault(Place):
    """A step of the serialized program that the device's runtime would refuse, or get wrong."""

    kind: FaultKind
    problem: str
    decomposed_from: str | None = None
    method: str = "forward"


@dataclass(frozen=True, kw_only=True)
class StageError:
    stage: Stage
    message: str
    source: str | None = None
    source_line: str | None = None
    # It says nothing about the model, as after a time-out. `xfail` does not excuse it.
    inconclusive: bool = False


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One output on one sample: the lowered program against the quantized model."""

    output: int
    sample: str
    matches: bool
    max_steps: float
    limit_steps: float
    step_size: float
    elements: int
    elements_off: int
    worst_index: tuple[int, ...]
    # Text, because JSON has no NaN or infinity.
    expected: str
    actual: str
    channels_off: tuple[int, ...]
    # Every layer agreed on this sample, so the difference is rounding that has added up.
    covered_by_layers: bool = False

    @property
    def is_fault(self) -> bool:
        return not self.matches and not self.covered_by_layers


@dataclass(frozen=True, kw_only=True)
class Divergence(Place):
    """The first layer that the lowered program computes wrongly, on its worst sample."""

    sample: str
    max_steps: float
    limit_steps: float
    elements: int
    elements_off: int
    channels_off: tuple[int, ...]
    # How many layers were compared before it, and agree.
    layers_before: int


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """`max_steps` and `limit_steps` are those of the comparison that fared worst."""

    runner: str
    matches: bool
    max_steps: float
    limit_steps: float
    sqnr_db: float | None
    comparisons: tuple[Comparison, ...]
    layers_compared: int = 0
    layers_total: int = 0
    first_divergence: Divergence | None = None


@dataclass(frozen=True, kw_only=True)
class OutputAccuracy:
    """One output, or one part of it: the quantized model against the float model."""

    output: int
    # Such as "channels 4-9". None for the whole output.
    part: str | None
    sqnr_db: float
    # How many it was measured on, over all samples.
    values: int = 0
    # The one value that quantization left of it, as text.
    collapsed_to: str | None = None
    # The float output has itself vanished, or the only input is a constant.
    proves_little: bool = False

    @property
    def name(self) -> str:
        return f"output {self.output}, {self.part}" if self.part else f"output {self.output}"


@dataclass(frozen=True, kw_only=True)
class LayerLoss(Place):
    """What quantizing one activation or constant costs, when all before it is exact."""

    sqnr_db: float
    # Of the worst output, when nothing else is quantized. Measured only if that output is poor.
    output_sqnr_db: float | None = None
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    data: Literal["evaluation", "calibration", "example"]
    samples: int
    # Of the worst entry in `outputs`.
    sqnr_db: float | None
    agreement: float | None
    metric_float: float | None = None
    metric_quantized: float | None = None
    outputs: tuple[OutputAccuracy, ...] = ()
    worst_layers: tuple[LayerLoss, ...] = ()
    # The least exact activation of each module and source line, in the order of the graph.
    layers: tuple[LayerLoss, ...] = ()
    calibration_problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Shortfall:
    """A limit on accuracy that was missed."""

    name: str
    limit: float
    figure: float


@dataclass(frozen=True, kw_only=True)
class Estimate:
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    cycles: int


@dataclass(frozen=True, kw_only=True)
class Estimates(Estimate):
    per_delegate: tuple[Estimate, ...]


@dataclass(frozen=True, kw_only=True)
class LayerCost(Place):
    """All that one source line of one module runs on the NPU. `op` is its slowest function."""

    cycles: int
    # The most that is in use while it runs, by tensors of other layers too.
    sram_bytes: int
    weight_bytes: int


@dataclass(frozen=True, kw_only=True)
class DelegateMemory:
    """What the delegates need beyond the planned buffers. None where the program does not say."""

    scratch_bytes: int = 0
    cache_bytes: int | None = 0
    # What they keep from one call to the next.
    state_bytes: int = 0
    weight_bytes: int | None = None
    sram_weight_bytes: int | None = 0


@dataclass(frozen=True, kw_only=True)
class Memory(DelegateMemory):
    # All that is writable, or None if a part of it is unknown.
    ram_bytes: int | None
    pte_bytes: int
    planned_bytes: int
    # The part of the planned buffers that holds float inputs and outputs.
    float_io_bytes: int = 0
    # Inputs and outputs for which the firmware has to bring its own buffers.
    unplanned_io_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Budget:
    name: str
    limit: int
    figure: int

    @property
    def excess(self) -> int:
        return max(0, self.figure - self.limit)


@dataclass(frozen=True, kw_only=True)
class Change:
    """A figure that is not what it was."""

    figure: str
    before: int | float
    after: int | float


@dataclass(frozen=True, kw_only=True)
class LayerChange(Change):
    layer: str


@dataclass(frozen=True, kw_only=True)
class VersionChange:
    package: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class AgainstBaseline:
    has_entry: bool
    max_regression: float
    # Records this test in the baseline.
    command: str
    # The figures that have moved by more than `max_regression`.
    worse: tuple[str, ...] = ()
    better: tuple[str, ...] = ()
    # Those that only one of the two has.
    uncompared: tuple[str, ...] = ()
    grown_layers: tuple[LayerChange, ...] = ()
    changed_versions: tuple[VersionChange, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ExampleTensor:
    """An input as the model was exported with it."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    canonical_strides: tuple[int, ...]
    storage_offset: int
    is_contiguous: bool

    @property
    def is_canonical(self) -> bool:
        return self.strides == self.canonical_strides and not self.storage_offset


@dataclass(frozen=True, kw_only=True)
class ProgramTensor:
    """An input or output as the `.pte` states it."""

    shape: tuple[int, ...]
    dtype: str
    dim_order: tuple[int, ...]
    # Of a quantized one: real = (integer - zero_point) * scale.
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True, kw_only=True)
class GraphNode:
    """A box in the picture of the lowered graph; `inputs` are positions of earlier boxes."""

    kind: Literal["input", "output", "delegate", "kernel", "cpu"]
    label: str
    detail: str
    inputs: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What lowering showed, before `allow` and the budgets are applied. This is what is cached."""

    delegates: int | None = None
    # On a target without delegates: how many ops run as its optimized kernels.
    optimized_ops: int | None = None
    methods_without_delegate: tuple[str, ...] = ()
    cpu_ops: tuple[CpuOp, ...] = ()
    device_faults: tuple[DeviceFault, ...] = ()
    error: StageError | None = None
    numerics: Numerics | None = None
    accuracy: Accuracy | None = None
    estimates: Estimates | None = None
    layers: tuple[LayerCost, ...] = ()
    memory: Memory | None = None
    lost_buffer_updates: tuple[str, ...] = ()
    lost_initial_values: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    program_inputs: tuple[ProgramTensor | None, ...] = ()
    program_outputs: tuple[ProgramTensor | None, ...] = ()
    kernels: tuple[str, ...] = ()
    # Those of them that ExecuTorch does not come with.
    missing_kernels: tuple[str, ...] = ()
    graph: tuple[GraphNode, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Fix:
    """A change that was put through the whole check. The rewrites that help went together."""

    kind: Literal["rewrite", "setting"]
    summary: str
    code: str
    # The user's lines that `code` takes the place of.
    replaces: str | None = None
    # What `code` needs above it: imports, functions and constants.
    definitions: tuple[str, ...] = ()
    module: str | None = None
    source: str | None = None
    helps: bool
    # What the check then found.
    status: Status
    layout: str
    remaining: tuple[str, ...] = ()
    cycles: int | None = None
    ram_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    """The fewest ops that were found to fail as the model does."""

    ops: tuple[str, ...]
    # Of the first of them that has one.
    source: str | None
    places: tuple[Place, ...]
    ops_before: int
    cut_short: bool


@dataclass(frozen=True, kw_only=True)
class Result(Findings):
    """The findings and the verdict of one check. The attributes are the JSON report's keys."""

    target: str | None
    layout: str | None
    status: Status
    device: str | None = None
    model: str | None = None
    inputs: tuple[ExampleTensor, ...] = ()
    reused: bool = False
    allow: dict[str, int] = field(default_factory=dict, hash=False)
    budgets: tuple[Budget, ...] = ()
    shortfalls: tuple[Shortfall, ...] = ()
    changes: tuple[Change, ...] = ()
    baseline: AgainstBaseline | None = None
    layout_is_cause: bool | None = None
    # The layout that suits the target best, in which a failure is checked again to decide that.
    best_layout: str = "contiguous"
    batch_one_passes: bool | None = None
    artifacts: str | None = None
    fixes: tuple[Fix, ...] = ()
    # There was more to try than the limits on number and time allowed.
    fixes_cut_short: bool = False
    shrunk: Shrunk | None = None
