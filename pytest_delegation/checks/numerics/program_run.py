"""Run the `.pte` as a whole: against the lowered graph, or alone if it came finished.

The backend holds each delegate in the program against its own graph.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...backends.on_host import host_runner, rounding_limits
from ...backends.target import Call, CheckedCommands
from ...build.graphs import graphs_of
from ...build.producers import Build, FileBuild, SourceBuild
from ...build.reference import fixed_shapes_assumed
from ...build.stage_errors import not_run
from ...core.errors import DamagedProgram
from ...core.findings import Findings, ProgramRun, ProgramTensor
from ...core.warning_codes import WarningCode
from ...core.wording import counted, in_method, of_method
from ...execute import pte
from ...execute.bpte import Vector
from ...execute.compare import Tolerance, agree, compare
from ...execute.emulator import SkippingCpu
from ...execute.graphs.quantization import Quantization, Span
from ...execute.graphs.runnable import RunnableGraph
from ...execute.program import Program
from ...execute.pte import conversions_of
from ...execute.runner import KernelFailed, NotRunnable, RunFailed, Runner, model_outputs

_WHOLE_RANGE = "an input that spans the whole integer range"
# ExecuTorch 1.1 writes a scale with twelve decimals. This is less than a step of any 16-bit value.
_DIGITS = 1e-5

_KERNELS_SKIPPED = (
    "The host has no code for {}. So the delegates after that were run on made-up values, and "
    "the program's own outputs were not compared."
)


_SIMULATOR_DISAGREES = (
    "The simulator and the host's run of the NPU's commands disagree: {}. The verdict goes by the "
    "simulator. Please report this to pytest-delegation, with the case's artifacts."
)


def is_worth_running(build: SourceBuild, findings: Findings) -> bool:
    """With a buffer that the methods do not share, wrong numbers would only hide the cause."""
    return bool(build.expected.calls) and findings.uses_the_device and not findings.unshared_buffers


def check_program_run(build: Build, findings: Findings) -> Findings:
    """Where the host runs a graph in the place of each delegate, run the `.pte` itself as well."""
    if not isinstance(build, SourceBuild) or not is_worth_running(build, findings):
        return findings
    outputs = [each for each, _ in build.results]
    # The case fails for these already, and such a file's numbers would mean nothing.
    if not build.lowered.check_commands or findings.device_faults or findings.lost_initial_values:
        return findings
    graphs, calls = graphs_of(build.quantized), list(build.expected.calls)
    with build.blamed_on("numerics"), fixed_shapes_assumed(*graphs.values()):
        for name, graph in graphs.items():
            leaves = spanning_the_range(graph, next(c.inputs for c in calls if c.method == name))
            title = of_method(_WHOLE_RANGE, name if findings.methods else None)
            calls.append(Call(name, title, leaves, is_made_up=True))
        calls = [replace(c, inputs=build.boundaries[c.method].to_program(c.inputs)) for c in calls]
        checked = build.lowered.check_commands(build.program, calls)
        build.files.keep(checked.files)
        return _with_checked_commands(build, findings, checked, calls[: len(outputs)], outputs)


def _with_checked_commands(
    build: SourceBuild,
    findings: Findings,
    checked: CheckedCommands,
    calls: Sequence[Call],
    outputs: Sequence[list[Any]],
) -> Findings:
    """`outputs` are those of the lowered graph or of the simulator, one list for each call."""
    run, is_simulated = checked.run, build.case.options.numerics == "fvp"
    if run.matches is None and is_simulated:
        # The simulator has run the file.
        return replace(findings, program_run=run)
    if run.matches is None or (run.matches and run.skipped_kernels):
        return with_program_run(findings, run)

    @cache
    def limits() -> list[list[float]]:
        # Without CPU ops nothing rounds otherwise, and wrong commands may not run to their end.
        if findings.cpu_ops and checked.run.matches:
            return rounding_limits(build.program, build.child, calls)
        return [[0.0] * len(checked.outputs.get(call.name, ())) for call in calls]

    def difference_in(number: int) -> str | None:
        name = calls[number].name
        if name not in checked.outputs:
            return f"only the simulator got to the end, on {name}"
        words = first_difference(outputs[number], checked.outputs[name], lambda: limits()[number])
        return words and f"{words}, on {name}"

    difference = next(filter(None, map(difference_in, range(len(calls)))), None)
    if is_simulated:
        run = replace(run, simulator_agrees=not difference)
        if difference:
            text = _SIMULATOR_DISAGREES.format(difference)
            findings = findings.with_warnings(WarningCode.SIMULATOR_DISAGREES.saying(text))
    elif run.matches and difference:
        run = replace(run, matches=False, max_steps=None, problem=f"{difference}.", at_fault="file")
    findings = replace(findings, program_run=run)
    return (
        replace(findings, compiler_fault=checked.compiler_fault) if findings.wrong_run else findings
    )


def with_program_run(findings: Findings, run: ProgramRun) -> Findings:
    findings = replace(findings, program_run=run)
    if run.matches is None:
        return findings.with_error(not_run(str(run.problem)))
    if run.skipped_kernels:
        text = _KERNELS_SKIPPED.format(", ".join(run.skipped_kernels))
        return findings.with_warnings(WarningCode.KERNELS_SKIPPED.saying(text))
    return findings


def spanning_the_range(graph: RunnableGraph, leaves: Sequence[Any]) -> list[Any]:
    """The sample, with each quantized input's values spread evenly over all that it can hold.

    Real data seldom reaches the ends, where sums overflow and tables have their last entries.
    """
    generator = torch.Generator().manual_seed(0)

    def spread(leaf: Any, quantization: Quantization | None) -> Any:
        if quantization is None:
            return leaf
        integers = torch.linspace(quantization.lowest, quantization.highest, leaf.numel()).round()
        shuffled = integers[torch.randperm(leaf.numel(), generator=generator)]
        return quantization.dequantize(shuffled).reshape(leaf.shape).to(leaf.dtype)

    return list(map(spread, leaves, map(Quantization.of_input, graph.inputs)))


def first_difference(
    expected: Sequence[Any], actual: Sequence[Any], rounding: Callable[[], Sequence[float]]
) -> str | None:
    """Words on the first output that differs.

    `rounding` gives how far each of `actual` may be off. It is called only if one differs at all.
    """
    positions = model_outputs(range(len(actual)), len(expected))
    for index, (wanted, position) in enumerate(zip(expected, positions, strict=True)):
        if not isinstance(wanted, Tensor):
            continue
        tolerance = Tolerance(relative=_DIGITS if wanted.is_floating_point() else 0)
        if not agree(wanted, actual[position], tolerance):
            found = compare(
                wanted, actual[position], replace(tolerance, absolute=rounding()[position])
            )
            if found.elements_off:
                return f"output {index} differs in {found.share}"
    return None


# Run a finished program without its model: on seeded inputs, and on its own test vectors.


# Arm's compiler takes a bundle's outputs from the quantized PyTorch model, which rounds otherwise
# than the device, and a deep network spreads that. So one value may be off by this share of its
# output's span, and most values by the next. These few steps are always allowed.
_SHARE_FOR_ONE = 1 / 4
_SHARE_FOR_MOST = 1 / 16
_LEAST_STEPS = 2
# Of fewer values than this, most can be far off by chance.
_FEW_VALUES = 8


def check_runs_alone(build: Build, findings: Findings) -> Findings:
    is_wanted = build.given is not None or build.case.options.numerics != "off"
    # The case fails for device faults already, and the program's numbers would mean nothing.
    is_sound = findings.uses_the_device and not findings.device_faults
    if not (isinstance(build, FileBuild) and is_wanted and is_sound):
        return findings
    with build.reading_the_program():
        try:
            cpu = SkippingCpu()
            run = _run_alone(build.program, host_runner(build.program, build.child, cpu), cpu)
        except NotRunnable as error:
            run = ProgramRun(runner="none", problem=f"it has {error.need}")
    return with_program_run(findings, run)


def _run_alone(program: Program, host: Runner, cpu: SkippingCpu) -> ProgramRun:
    """`cpu` is the host's. Raises `NotRunnable` if it cannot tell whether the program works."""
    run = ProgramRun(runner=host.name, matches=True)
    plans = pte.computing_plans(program.file.program)
    for plan in plans:
        errors: list[RunFailed | KernelFailed] = []
        samples = seeded_inputs(program.file.program, plan)
        for inputs in samples:
            try:
                host.reset()
                host.run(plan.name, inputs)
            except (RunFailed, KernelFailed) as error:
                errors.append(error)
                continue
            operations = max(run.npu_operations, host.trace.npu_operations)
            run = replace(run, samples=run.samples + 1, npu_operations=operations)
        if len(errors) == len(samples) and host.name == "runtime" and _takes_indices(samples[0]):
            # The runtime does not say whether the program or its input is at fault.
            raise NotRunnable(f"a method {plan.name} that takes none of the made-up inputs")
        # A made-up value can be no valid index, so most failures count only if no input is spared.
        for failure in errors:
            if isinstance(failure, RunFailed) and (
                failure.is_certain or len(errors) == len(samples)
            ):
                problem = in_method(plan.name if len(plans) > 1 else None, str(failure))
                return replace(run, matches=False, problem=problem, at_fault="run")
        if len(errors) == len(samples):
            raise errors[0]
    if cpu.skipped:
        # The outputs come from made-up values, so no test vector can be held against them.
        return replace(run, skipped_kernels=tuple(cpu.skipped))
    for number, vector in enumerate(program.vectors):
        run = _with_vector(run, program, host, vector, number)
        if not run.matches:
            break
    return run


def _takes_indices(inputs: list[Any]) -> bool:
    return any(getattr(x, "dtype", torch.int64) in (torch.int32, torch.int64) for x in inputs)


def seeded_inputs(program: Any, plan: Any) -> list[list[Any]]:
    """Calls of the method: with values from all of each input's range, with ones, with zeros."""
    generator = torch.Generator().manual_seed(0)
    values = [plan.values[index].val for index in plan.inputs]
    calls: list[list[Any]] = [[], [], []]
    for value, conversion in zip(values, conversions_of(program, plan, "input"), strict=True):
        if (spec := pte.tensor_of(value)) is None:
            # Export has fixed its value.
            made_up = [pte.plain_value(value)] * len(calls)
        else:
            spread = _spread(spec, conversion, generator)
            made_up = [spread, torch.ones_like(spread), torch.zeros_like(spread)]
        for call, each in zip(calls, made_up, strict=True):
            call.append(each)
    return calls


def varies(inputs: Sequence[Any]) -> bool:
    """An example of zeros proves little."""
    return any(isinstance(x, Tensor) and x.numel() and bool(x.min() < x.max()) for x in inputs)


def _spread(
    spec: ProgramTensor, conversion: Quantization | None, generator: torch.Generator
) -> Tensor:
    dtype = getattr(torch, spec.dtype)
    share = torch.rand(spec.shape, generator=generator, dtype=torch.float32)
    if dtype.is_floating_point or dtype.is_complex:
        low, high = conversion.float_range if conversion else (-1.0, 1.0)
        return (low + share * (high - low)).to(dtype)
    # Wide integers are mostly indices.
    is_narrow = dtype != torch.bool and dtype.itemsize <= 2
    low, high = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_narrow else (0, 1)
    return (low + share * (high - low)).round().to(dtype)


def _with_vector(
    run: ProgramRun, program: Program, host: Runner, vector: Vector, number: int
) -> ProgramRun:
    def failed(problem: str) -> ProgramRun:
        return replace(run, matches=False, problem=problem, at_fault="vectors")

    parsed, name = program.file.program, f"test vector {number}"
    if vector.method not in (plan.name for plan in parsed.execution_plan):
        raise DamagedProgram(f"{name} is for the method {vector.method}, which it does not have")
    plan = pte.plan_named(parsed, vector.method)
    if problem := pte.why_not_taken(plan, vector.inputs):
        return failed(f"{name} does not fit: {problem}.")
    try:
        host.reset()
        outputs = host.run(vector.method, vector.inputs)
    except RunFailed as error:
        return failed(f"On {name}: {error}")
    run = replace(run, samples=run.samples + 1, vectors=run.vectors + bool(vector.outputs))
    for index, expected, actual, conversion in _paired(vector, outputs, parsed, plan):
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            found, wanted = map(pte.described, (actual, expected))
            return failed(f"output {index} is {found}, and {name} expects {wanted}.")
        steps, difference = _difference(expected, actual, conversion)
        if steps is not None:
            run = replace(run, max_steps=max(steps, run.max_steps or 0))
        if difference:
            return failed(f"output {index} {difference}, on {name}.")
    return run


def _paired(
    vector: Vector, outputs: list[Any], program: Any, plan: Any
) -> Iterator[tuple[int, Tensor, Tensor, Quantization | None]]:
    """A vector may have only the model's own outputs."""
    if len(vector.outputs) > len(outputs):
        raise DamagedProgram("a test vector has more outputs than its method")
    conversions = conversions_of(program, plan, "output")
    positions = model_outputs(range(len(outputs)), len(vector.outputs))
    for index, expected in zip(positions, vector.outputs, strict=True):
        if isinstance(expected, Tensor) and isinstance(outputs[index], Tensor) and expected.numel():
            yield index, expected, outputs[index], conversions[index]


def _difference(
    expected: Tensor, actual: Tensor, conversion: Quantization | None
) -> tuple[int | None, str | None]:
    """By how many steps they differ, if it has steps, and words on that if it is too much."""
    is_integer, count = not expected.is_floating_point(), expected.numel()
    if is_integer and not conversion and expected.dtype not in (torch.int8, torch.int16):
        # The values are classes or truth values, of which a near tie can flip some.
        found = compare(expected, actual)
        is_wrong = found.elements_off > count * _SHARE_FOR_ONE
        return None, f"differs in {found.share}" if is_wrong else None
    step = 1.0 if is_integer else conversion.scale if conversion else None
    zero = conversion.zero_point if conversion and is_integer else 0
    span = (Span.of(expected.double()) | Span(zero, zero)).width
    least = (_LEAST_STEPS + 0.5) * (step or 0)
    found = compare(expected, actual, Tolerance(absolute=max(span * _SHARE_FOR_MOST, least)))
    if count < _FEW_VALUES or found.elements_off <= count // 2:
        found = compare(expected, actual, Tolerance(absolute=max(span * _SHARE_FOR_ONE, least)))
    steps = None if step is None else round(min(found.largest / step, 1e9))
    if not found.elements_off:
        return steps, None
    amount = f"{found.largest:.3g}" if steps is None else counted(steps, "step")
    return steps, f"is up to {amount} off, in {found.share}"
