"""What the stages found out about a program. These records hold no graphs or tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Literal, Self

from .warning_codes import CaseWarning
from .wording import in_method, module_name

Stage = Literal[
    "setup", "internal", "eager", "export", "quantize", "lower", "serialize", "numerics"
]
# A tensor that the NPU does not exchange as its call does; a dim order that a kernel cannot take;
# code that was made for another core or NPU; and any other reason for which a kernel refuses.
FaultKind = Literal["interface", "layout", "core", "kernel"]
# Who has to mend a fault. "file" is a finished program, of which the check does not know the maker.
# "lowering" is ExecuTorch or the user's own passes, function or backend, which ran inside it.
Culprit = Literal[
    "model", "executorch", "vela", "file", "firmware", "lowering", "settings", "tolerance"
]
# What takes longest in an operation of the NPU: to compute, to fetch weights, or to move tensors.
Bottleneck = Literal["arithmetic", "weights", "activations"]


# How the names of the ops begin that convert between floats and integers. Arm's compiler and export
# recipes put the Cortex-M kernels in place of the generic ones.
QUANTIZE_OPS = ("quantized_decomposed.quantize_", "cortex_m.quantize_per_")
DEQUANTIZE_OPS = ("quantized_decomposed.dequantize_", "cortex_m.dequantize_per_")


# The part of an output that is its values in the last calls of a run with state.
LATE_STEPS = "late steps"


class Cause(StrEnum):
    """What is known of why a stage failed or an op fell back. Advice and fixes depend on it."""

    # `upstream/messages.py` finds these in the messages of torch, ExecuTorch and Vela.
    BUFFER_CYCLE = "buffer_cycle"
    EXPORT_GUARDS = "export_guards"
    OUT_OF_MEMORY = "out_of_memory"
    TABLE_OUTSIDE_RAM = "table_outside_ram"
    TRAINING_MODE = "training_mode"
    UNSUPPORTED_OP = "unsupported_op"
    VIEW_STRIDES = "view_strides"
    # The placement check finds these in the graph.
    DIM_ORDER = "dim_order"
    FLOAT_BIAS = "float_bias"
    INT64_INPUT = "int64_input"
    UINT8_CAST = "uint8_cast"


def op_family(op: str) -> str:
    """An op's name without its overload: `aten.mean` for `aten.mean.dim` and `aten::mean.out`."""
    return ".".join(op.replace("::", ".").split(".")[:2])


def main_method(names: Iterable[str]) -> str:
    """The method whose inputs and outputs stand for the program's: `forward`, or else the first."""
    return min(names, key=lambda name: name != "forward")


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
        module = f"in {self.module_class}" if self.module_class else None
        if self.module:
            module = f"in {module_name(self.module)} ({self.module_class})"
        return ", ".join(part for part in (module, self.source) if part)

    @property
    def title(self) -> str:
        return f"{self.op} {self.where}".rstrip()

    def bare(self) -> "Place":
        """The place alone, without the fields that a subclass adds."""
        return Place(**{each.name: getattr(self, each.name) for each in fields(Place)})

    @property
    def layer_key(self) -> object:
        """Equal for the ops of one module and source line. Those with neither go by their name."""
        return (self.module, self.source) if self.where else self.op


@dataclass(frozen=True, kw_only=True)
class CpuOp(Place):
    """One node outside the delegates."""

    decomposed_from: str | None = None
    reason: str | None = None
    cause: Cause | None = None
    method: str = "forward"
    allowed: bool = False
    # The buffer that this op only converts between float and integers, on every call.
    buffer: str | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceFault(Place):
    """A step of the serialized program that the device's runtime would refuse, or get wrong."""

    kind: FaultKind
    problem: str
    # For a fault of the kind "core", the settings are to blame whatever this says.
    culprit: Culprit = "executorch"
    decomposed_from: str | None = None
    method: str = "forward"


@dataclass(frozen=True, kw_only=True)
class StageError:
    stage: Stage
    message: str
    cause: Cause | None = None
    source: str | None = None
    source_line: str | None = None
    # The error says nothing about the model, as after a time-out. `xfail` does not excuse it.
    inconclusive: bool = False
    # In a program with several methods, the one that failed, if that is known.
    method: str | None = None


class TransientError(StageError):
    """A crash, a time-out or the like. A second try might end otherwise, so it is never cached."""


def _output_name(position: int, buffer: str | None) -> str:
    return f"the buffer {buffer}" if buffer else f"output {position}"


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
    # The two values are text, because JSON has no NaN or infinity.
    expected: str
    actual: str
    channels_off: tuple[int, ...]
    # Every layer agreed on this sample, so the difference is rounding that has added up.
    covered_by_layers: bool = False
    # The buffer of which this is the next value, if it is none of the method's own outputs.
    buffer: str | None = None

    @property
    def name(self) -> str:
        return _output_name(self.output, self.buffer)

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
    # The layer is a function of 16-bit values, whose table has too few entries for it.
    is_coarse_table: bool = False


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
    # The numbers match by the default limits, and miss only the user's `tolerance`.
    is_rounding: bool = False


@dataclass(frozen=True, kw_only=True)
class ProgramRun:
    """The run of the serialized `.pte`: against the lowered graph, or alone if it came finished."""

    runner: str
    samples: int = 0
    # How many operations the NPU ran in one call.
    npu_operations: int = 0
    # None if it could not be run. `problem` then says why.
    matches: bool | None = None
    # Of the first delegate call that is wrong. None where no steps could be counted.
    max_steps: int | None = None
    problem: str | None = None
    # The commands of a delegate, or the rest of the file around them. A finished program fails
    # as it runs, or differs from its own test vectors.
    at_fault: Literal["commands", "file", "run", "vectors"] | None = None
    # With a simulator: whether that gave the same outputs as this run.
    simulator_agrees: bool | None = None
    # The kernels that the host lacks. The delegates after them were run on made-up values.
    skipped_kernels: tuple[str, ...] = ()
    # How many test vectors of a `.bpte` were compared.
    vectors: int = 0
    # In a program with several methods, the one whose commands are wrong.
    method: str | None = None


@dataclass(frozen=True, kw_only=True)
class FirmwareRun:
    """The run of the `.pte` in firmware, against the host's run of the same file."""

    # "qemu", "fvp" or "device".
    runner: str
    # None if the host could not run the file.
    matches: bool | None = None
    samples: int = 0
    problem: str | None = None
    # How far the outputs differ. None where no steps can be counted, as after an error.
    max_steps: int | None = None
    first_wrong: Place | None = None
    # If the search on a board could not single out one op: those that it has left, and why.
    suspects: tuple[Place, ...] = ()
    search_problem: str | None = None
    # The peaks of the runtime's two allocators.
    method_pool_bytes: int | None = None
    temp_pool_bytes: int | None = None
    # These are of one inference. Only QEMU counts instructions, and only the FVP counts cycles.
    cpu_instructions: int | None = None
    npu_cycles: int | None = None


@dataclass(frozen=True, kw_only=True)
class AgainstModel:
    """A finished program's outputs against its model's. The figures are the worst output's."""

    program: str
    matches: bool
    # How the program's inputs or outputs differ from the model's, if they do.
    problem: str | None = None
    output: int | None = None
    samples: int = 0
    # The program's SQNR against the model, that of the model quantized anew, and the limit.
    sqnr_db: float | None = None
    fresh_sqnr_db: float | None = None
    least_sqnr_db: float | None = None
    # The program matches only because quantization's own noise is about as large as the output.
    proves_little: bool = False
    # Some of the samples that are too far off each on its own, the worst first.
    worst_samples: tuple[str, ...] = ()
    # What shows exactly whether it is up to date: the digest in its bundle's manifest, the same
    # bytes from the user's `lower`, or integer weights that are no rounding of the `stale_layer`'s.
    known_by: Literal["digest", "bytes", "weights"] | None = None
    stale_layer: Place | None = None
    # How far any output is from the model quantized anew. The user's `tolerance` limits this.
    max_steps: float | None = None
    tolerance: float | None = None
    # In a program with several methods, the one that this is of.
    method: str | None = None


@dataclass(frozen=True, kw_only=True)
class CompilerFault(Place):
    """The op at which the device's compiler first goes wrong."""

    # What the manual's list of known faults calls it.
    known_as: str | None = None
    # A supported release of the compiler that lacks this fault, as pip takes it.
    absent_from: str | None = None


@dataclass(frozen=True)
class Distances:
    """How far the elements of a tensor are off, in just the detail that any limit needs."""

    # Each number of steps, and how many elements are off by it.
    counts: tuple[tuple[float, int], ...]
    largest_by_channel: tuple[float, ...]

    def elements_beyond(self, limit: float) -> int:
        return sum(count for steps, count in self.counts if steps > limit)

    def channels_beyond(self, limit: float) -> tuple[int, ...]:
        return tuple(n for n, steps in enumerate(self.largest_by_channel) if steps > limit)


@dataclass(frozen=True)
class MeasuredOutput:
    # The comparison goes by the default limit, which comes from quantization's own error.
    comparison: Comparison
    distances: Distances
    limit_was_capped: bool


@dataclass(frozen=True)
class LayerFault:
    # The least tolerance under which this layer passes.
    tolerated_from: float
    # The layer's position in the order of the graph.
    position: int
    # The divergence goes by the layer's own limit.
    divergence: Divergence
    distances: Distances


@dataclass(frozen=True)
class CoarseTable:
    """A table that is as exact as it can be, and still less exact than 8 bits."""

    divergence: Divergence
    # Of the worst output on that sample: lowered against quantized.
    sqnr_db: float


@dataclass(frozen=True)
class MeasuredLayers:
    total: int
    # The fewest layers that were compared on any sample, if all faults are tolerated.
    compared: int = 0
    # For each sequence of calls, its first fault under ever wider tolerances.
    faults: tuple[tuple[LayerFault, ...], ...] = ()
    # The samples on which the layers account for all that the program returns.
    covered: tuple[str, ...] = ()
    # The worst of each sample that has one.
    coarse_tables: tuple[CoarseTable, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """What `Numerics` is made from. It suits any tolerance, so a new one needs no new lowering."""

    runner: str
    sqnr_db: float | None
    outputs: tuple[MeasuredOutput, ...]
    layers: MeasuredLayers


@dataclass(frozen=True, kw_only=True)
class Outlier:
    """A sample whose SQNR is far below the median."""

    # Each row of a batch counts as a sample.
    sample: int
    sqnr_db: float


@dataclass(frozen=True, kw_only=True)
class OutputAccuracy:
    """One output, or one part of it: the quantized model against the float model."""

    output: int
    # A name such as "channels 4-9", or None for the whole output.
    part: str | None
    sqnr_db: float
    # How many values it was measured on, over all samples.
    values: int = 0
    # The worst first. No other sample can be far below a limit that the median meets.
    outliers: tuple[Outlier, ...] = ()
    # The one value that quantization left of it, as text.
    collapsed_to: str | None = None
    # The float output has itself vanished, or the only input is a constant.
    proves_little: bool = False
    # The buffer of which this is the next value, if it is none of the method's own outputs.
    buffer: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (_output_name(self.output, self.buffer), self.part)))


@dataclass(frozen=True, kw_only=True)
class LayerLoss(Place):
    """What quantizing one activation or constant costs, when all before it is exact."""

    sqnr_db: float
    # The worst output's SQNR when only this is quantized. In a large model, only the worst have it.
    output_sqnr_db: float | None = None
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    data: Literal["evaluation", "calibration", "example"]
    # A model that came converted is held against itself, with its activations only clipped.
    against: Literal["float", "unrounded"] = "float"
    samples: int
    # The lowest SQNR among `outputs`.
    sqnr_db: float | None
    agreement: float | None
    # The first output is a softmax or an argmax. Scores alone could as well be coordinates.
    has_classes: bool = False
    metric_float: float | None = None
    metric_quantized: float | None = None
    outputs: tuple[OutputAccuracy, ...] = ()
    worst_layers: tuple[LayerLoss, ...] = ()
    # The least exact activation of each module and source line, in the order of the graph.
    layers: tuple[LayerLoss, ...] = ()
    calibration_problem: str | None = None
    # In a program with several methods, the one that this is of.
    method: str | None = None

    @property
    def judged_output(self) -> OutputAccuracy | None:
        """The output whose SQNR stands for the model's: the worst of those that prove anything."""
        judged = (output for output in self.outputs if not output.proves_little)
        return min(judged, key=lambda output: output.sqnr_db, default=None)

    @property
    def charted_layers(self) -> list[LayerLoss]:
        """The layers whose harm is known. The worst stand in for their modules and lines."""
        rows: dict[object, list[LayerLoss]] = {layer.layer_key: [] for layer in self.layers}
        for layer in self.worst_layers:
            rows.setdefault(layer.layer_key, []).append(layer)
        for layer in self.layers:
            rows[layer.layer_key] = rows[layer.layer_key] or [layer]
        return [each for row in rows.values() for each in row if each.output_sqnr_db is not None]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    cycles: int


@dataclass(frozen=True, kw_only=True)
class Estimates(Estimate):
    per_delegate: tuple[Estimate, ...]
    # The cycles as time, at this clock. Reports of earlier releases have neither.
    milliseconds: float | None = None
    clock_mhz: float | None = None


@dataclass(frozen=True, kw_only=True)
class LayerCost(Place):
    """All that one source line of one module runs on the NPU. `op` is its slowest function."""

    cycles: int
    # The most that is in use while it runs, by tensors of other layers too.
    sram_bytes: int
    weight_bytes: int
    # What its slowest operation spends its cycles on. Reports of earlier releases do not say.
    waits_for: Bottleneck | None = None


@dataclass(frozen=True, kw_only=True)
class GroupCost:
    """The NPU's operations of one kind of op, or of one block of the model."""

    name: str
    cycles: int
    sram_bytes: int
    weight_bytes: int
    # What most of its cycles are spent on.
    waits_for: Bottleneck | None = None


@dataclass(frozen=True, kw_only=True)
class DelegateMemory:
    """What the delegates need beyond the planned buffers. None where the program does not say."""

    scratch_bytes: int = 0
    cache_bytes: int | None = 0
    # What the delegates keep from one call to the next.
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
    # The most that a CPU kernel takes from the temp allocator, which also holds the NPU's scratch.
    kernel_temp_bytes: int = 0

    @property
    def temp_bytes(self) -> int:
        """The runtime empties the temp allocator after each instruction."""
        return max(self.scratch_bytes, self.kernel_temp_bytes)


@dataclass(frozen=True, kw_only=True)
class ProgramTensor:
    """An input or output as the `.pte` states it."""

    shape: tuple[int, ...]
    dtype: str
    dim_order: tuple[int, ...]
    # For a quantized tensor: real = (integer - zero_point) * scale.
    scale: float | None = None
    zero_point: int | None = None

    @property
    def order_in_memory(self) -> tuple[int, ...]:
        """The dim order, less the dims of size 1, whose place changes no byte."""
        return tuple(dim for dim in self.dim_order if self.shape[dim] != 1)


@dataclass(frozen=True, kw_only=True)
class FedBack:
    """An output that the firmware copies to an input of the next call."""

    method: str | None = None
    input: int
    output: int
    # The output's position in the `.pte`, which returns the inputs that it writes to first.
    program_output: int | None = None
    # The data shows it, and `state` was not given.
    inferred: bool = False
    # The input and the output as the `.pte` states them.
    takes: ProgramTensor | None = None
    returns: ProgramTensor | None = None

    @property
    def changes_scale(self) -> bool:
        if self.takes is None or self.returns is None:
            return False
        one, other = ((t.dtype, t.scale, t.zero_point) for t in (self.takes, self.returns))
        return one != other and bool(self.takes.scale or self.returns.scale)

    @property
    def changes_order(self) -> bool:
        """A layout applies to an input that is not named as state, so its order shows nothing."""
        if self.takes is None or self.returns is None or self.inferred:
            return False
        return self.takes.order_in_memory != self.returns.order_in_memory


@dataclass(frozen=True, kw_only=True)
class UnsharedBuffer:
    """A buffer that a method does not share with the others, as it does in the model."""

    buffer: str
    method: str
    # The method has a constant in its place. Otherwise it has a copy of its own.
    is_constant: bool


@dataclass(frozen=True, kw_only=True)
class MethodFindings:
    """One of several methods of a program."""

    name: str
    delegates: int
    cycles: int | None = None
    program_inputs: tuple[ProgramTensor | None, ...] = ()
    program_outputs: tuple[ProgramTensor | None, ...] = ()
    numerics: Numerics | None = None
    accuracy: Accuracy | None = None
    against_model: AgainstModel | None = None


@dataclass(frozen=True, kw_only=True)
class GraphNode:
    """A box in the picture of the lowered graph; `inputs` are positions of earlier boxes."""

    kind: Literal["input", "output", "delegate", "kernel", "cpu"]
    label: str
    detail: str
    inputs: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The part of the findings that a `Result` has too."""

    delegates: int | None = None
    # On a target without delegates: how many ops run as its optimized kernels.
    optimized_ops: int | None = None
    methods_without_delegate: tuple[str, ...] = ()
    cpu_ops: tuple[CpuOp, ...] = ()
    device_faults: tuple[DeviceFault, ...] = ()
    error: StageError | None = None
    numerics: Numerics | None = None
    program_run: ProgramRun | None = None
    firmware: FirmwareRun | None = None
    against_model: AgainstModel | None = None
    compiler_fault: CompilerFault | None = None
    accuracy: Accuracy | None = None
    estimates: Estimates | None = None
    layers: tuple[LayerCost, ...] = ()
    # The same costs, added up. The slowest come first.
    op_kinds: tuple[GroupCost, ...] = ()
    blocks: tuple[GroupCost, ...] = ()
    memory: Memory | None = None
    lost_buffer_updates: tuple[str, ...] = ()
    lost_initial_values: tuple[str, ...] = ()
    unshared_buffers: tuple[UnsharedBuffer, ...] = ()
    state: tuple[FedBack, ...] = ()
    # Empty for a program that has only `forward`. The fields above are of the whole program, or
    # of the method that fares worst.
    methods: tuple[MethodFindings, ...] = ()
    warnings: tuple[str, ...] = ()
    # The code of each warning, in the same order.
    warning_codes: tuple[str, ...] = ()
    program_inputs: tuple[ProgramTensor | None, ...] = ()
    program_outputs: tuple[ProgramTensor | None, ...] = ()
    kernels: tuple[str, ...] = ()
    # The kernels among them that ExecuTorch does not come with.
    missing_kernels: tuple[str, ...] = ()
    graph: tuple[GraphNode, ...] = ()
    # Whether the findings came from the cache.
    reused: bool = False
    # Why a rerun cannot take them from there at once, with the line.
    not_cached: str | None = None

    @property
    def target_has_delegates(self) -> bool:
        """False for a target that has optimized kernels in the place of delegates."""
        return self.optimized_ops is None

    @property
    def uses_the_device(self) -> bool:
        """Whether any of the program runs in a delegate or an optimized kernel."""
        return bool(self.delegates or self.optimized_ops)

    @property
    def unwanted_ops(self) -> tuple[CpuOp, ...]:
        """The ops on the CPU that `allow` does not cover."""
        return tuple(op for op in self.cpu_ops if not op.allowed)

    def has_cause(self, cause: Cause) -> bool:
        """Whether the error, or an op on the CPU that `allow` does not cover, has this cause."""
        return any(each and each.cause == cause for each in (self.error, *self.unwanted_ops))

    @property
    def allowed_families(self) -> set[str]:
        return {op_family(op.op) for op in self.cpu_ops if op.allowed}

    @property
    def faults_to_mend(self) -> tuple[DeviceFault, ...]:
        """The device faults, less those of ops that have to leave the CPU anyway."""
        unwanted = {op_family(op.op) for op in self.unwanted_ops}
        return tuple(
            fault
            for fault in self.device_faults
            # The op of a delegate's lost tensor is on the NPU, whatever others of its name are.
            if fault.kind == "interface" or op_family(fault.op) not in unwanted
        )

    @property
    def has_dropped_output(self) -> bool:
        """Whether a delegate does not exchange the tensors that its call does."""
        return any(fault.kind == "interface" for fault in self.device_faults)

    @property
    def wrong_layer(self) -> Divergence | None:
        return self.numerics.first_divergence if self.numerics else None

    @property
    def wrong_outputs(self) -> list[Comparison]:
        """The comparisons that are faults, one for each output and sample."""
        comparisons = self.numerics.comparisons if self.numerics else ()
        return [comparison for comparison in comparisons if comparison.is_fault]

    @property
    def wrong_run(self) -> ProgramRun | None:
        """The run of the `.pte`, if it shows a fault. A simulator that disagrees knows better."""
        run = self.program_run
        return run if run and run.matches is False and run.simulator_agrees is not False else None

    @property
    def wrong_firmware(self) -> FirmwareRun | None:
        """The firmware's run, if it shows a fault. Where `numerics` ran on it, that decides."""
        run, judged_on = self.firmware, self.numerics and self.numerics.runner
        return run if run and run.matches is False and run.runner != judged_on else None

    @property
    def is_of_another_model(self) -> bool:
        return self.against_model is not None and not self.against_model.matches

    @property
    def ran_in_full(self) -> bool:
        """Whether the host has run every instruction of the `.pte`, without a fault."""
        run = self.program_run
        return bool(run and run.matches and not run.skipped_kernels)

    @property
    def mismatched_state(self) -> list[FedBack]:
        """The state whose bytes mean something else as an input than they did as an output."""
        return [each for each in self.state if each.changes_scale or each.changes_order]

    @property
    def loses_state(self) -> bool:
        lost = self.lost_buffer_updates or self.lost_initial_values or self.unshared_buffers
        return bool(lost or self.mismatched_state)

    @property
    def accuracies(self) -> list[Accuracy]:
        """Each method's accuracy, the worst first. Only the first has the user's metric."""
        worst = self.accuracy
        others = (method.accuracy for method in self.methods)
        return [worst, *(a for a in others if a and a.method != worst.method)] if worst else []

    def interface_of(self, method: str) -> "MethodFindings | Self":
        """What has the method's `program_inputs` and `program_outputs`."""
        return next((each for each in self.methods if each.name == method), self)

    def with_interface(
        self,
        method: str,
        inputs: tuple[ProgramTensor | None, ...],
        outputs: tuple[ProgramTensor | None, ...],
    ) -> Self:
        """The main method's inputs and outputs are the whole program's too."""
        found = self.with_method(method, program_inputs=inputs, program_outputs=outputs)
        if method != main_method([each.name for each in self.methods] or [method]):
            return found
        return replace(found, program_inputs=inputs, program_outputs=outputs)

    def with_method(self, name: str, **fields: Any) -> Self:
        methods = (replace(each, **fields) if each.name == name else each for each in self.methods)
        return replace(self, methods=tuple(methods))

    def with_error(self, error: StageError) -> Self:
        """The first error stays, since later ones mostly follow from it."""
        return replace(self, error=self.error or error)

    @property
    def coded_warnings(self) -> list[CaseWarning]:
        return list(map(CaseWarning, self.warning_codes, self.warnings))

    def with_warnings(self, *warnings: CaseWarning, method: str | None = None) -> Self:
        """A warning that is there already is not added again."""
        new = (CaseWarning(code, in_method(method, text)) for code, text in warnings)
        codes = {text: code for code, text in (*self.coded_warnings, *new)}
        return replace(self, warnings=tuple(codes), warning_codes=tuple(codes.values()))


@dataclass(frozen=True, kw_only=True)
class Findings(Facts):
    """What the stages measured, before any of the user's limits is applied. This is cached."""

    # By method. The verdict turns them into `numerics`, under the user's tolerance.
    measurements: dict[str, Measurement] = field(default_factory=dict, hash=False)
    # The accuracy lacks the layers that lose the most, since nobody was going to read them.
    lacks_blame: bool = False
    # Where the cache has the `.pte`, if a bundle has needed it.
    program_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class Shortfall:
    """A limit on accuracy that was missed."""

    name: str
    limit: float
    figure: float
    method: str | None = None


@dataclass(frozen=True, kw_only=True)
class Budget:
    name: str
    limit: int | float
    figure: int | float
    # A budget of time holds for each method. This is the slowest.
    method: str | None = None

    @property
    def excess(self) -> float:
        return max(0, self.figure - self.limit)
