"""Run a finished program without its model: on seeded inputs, and on its own test vectors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import DamagedProgram
from ..findings import ProgramRun, ProgramTensor
from ..graphs import pte
from ..graphs.bpte import Vector
from ..runtime.calls import Finished, KernelFailed, NotRunnable, RunFailed, RunsMethods
from ..runtime.cpu import SkippingCpu
from ..wording import counted
from .file_boundary import conversions_of
from .quantization import Quantization

# Arm's compiler takes a bundle's outputs from the quantized PyTorch model, which rounds otherwise
# than the device, and a deep network spreads that. So one value may be off by this share of its
# output's span, and most values by the next. These few steps are always allowed.
_SHARE_FOR_ONE = 1 / 4
_SHARE_FOR_MOST = 1 / 16
_LEAST_STEPS = 2
# Of fewer values than this, most can be far off by chance.
_FEW_VALUES = 8


def run_alone(program: Finished, host: RunsMethods, cpu: SkippingCpu) -> ProgramRun:
    """`cpu` is the host's. Raises `NotRunnable` if it cannot tell whether the program works."""
    run = ProgramRun(runner=host.runner, matches=True)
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
            operations = max(run.npu_operations, host.npu_operations)
            run = replace(run, samples=run.samples + 1, npu_operations=operations)
        if len(errors) == len(samples) and host.runner == "runtime" and _takes_indices(samples[0]):
            # The runtime does not say whether the program or its input is at fault.
            raise NotRunnable(f"a method {plan.name} that takes none of the made-up inputs")
        # A made-up value can be no valid index, so most failures count only if no input is spared.
        for failure in errors:
            if isinstance(failure, RunFailed) and (
                failure.is_certain or len(errors) == len(samples)
            ):
                method = f"In the method {plan.name}: " if len(plans) > 1 else ""
                return replace(run, matches=False, problem=f"{method}{failure}", at_fault="run")
        if len(errors) == len(samples):
            raise errors[0]
    if cpu.skipped:
        # Its outputs come from made-up values, so no test vector can be held against them.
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
    run: ProgramRun, program: Finished, host: RunsMethods, vector: Vector, number: int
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
    """A program that writes to an input returns that first, and a vector may leave it out."""
    if len(vector.outputs) > len(outputs):
        raise DamagedProgram("a test vector has more outputs than its method")
    conversions, first = conversions_of(program, plan, "output"), len(outputs) - len(vector.outputs)
    for index, expected in enumerate(vector.outputs, first):
        if isinstance(expected, Tensor) and isinstance(outputs[index], Tensor) and expected.numel():
            yield index, expected, outputs[index], conversions[index]


def _difference(
    expected: Tensor, actual: Tensor, conversion: Quantization | None
) -> tuple[int | None, str | None]:
    """By how many steps they differ, if it has steps, and words on that if it is too much."""
    is_integer = not expected.is_floating_point()
    wanted, found = expected.double().nan_to_num(), actual.double().nan_to_num()
    distance, count = (wanted - found).abs(), expected.numel()
    if is_integer and not conversion and expected.dtype not in (torch.int8, torch.int16):
        # These are classes or truth values, of which a near tie can flip some.
        off = int(distance.count_nonzero())
        is_wrong = off > count * _SHARE_FOR_ONE
        return None, f"differs in {off:,} of {count:,} values" if is_wrong else None
    step = 1.0 if is_integer else conversion.scale if conversion else None
    zero = conversion.zero_point if conversion and is_integer else 0
    span = float(wanted.max().clamp(min=zero) - wanted.min().clamp(max=zero))
    least = (_LEAST_STEPS + 0.5) * (step or 0)
    limit = max(span * _SHARE_FOR_MOST, least)
    if count < _FEW_VALUES or distance.median() <= limit:
        limit = max(span * _SHARE_FOR_ONE, least)
    steps = None if step is None else round(min(float(distance.max()) / step, 1e9))
    if not (off := int((distance > limit).sum())):
        return steps, None
    amount = f"{float(distance.max()):.3g}" if steps is None else counted(steps, "step")
    return steps, f"is up to {amount} off, in {off:,} of {count:,} values"
