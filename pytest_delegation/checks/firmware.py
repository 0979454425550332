"""Run the `.pte` in firmware, and hold its outputs against the host's run of the same file."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from executorch.exir import schema
from torch import Tensor

from ..backends.on_host import host_runner, rounding_limits
from ..backends.target import Call
from ..build.producers import Build, SourceBuild
from ..core import progress
from ..core.errors import ToolError
from ..core.findings import Findings, FirmwareRun, Place, TransientError
from ..core.wording import counted
from ..execute import pte
from ..execute.child import Child
from ..execute.compare import compare
from ..execute.firmware.base import METHOD, CannotTake, Firmware
from ..execute.float_io import Boundary
from ..execute.graphs.quantization import Quantization
from ..execute.program import Program
from ..execute.runner import KernelFailed, RunFailed
from ..upstream.output import muted
from .numerics.program_run import first_difference, seeded_inputs, varies
from .placement.instructions import Origins, read_method


def check_firmware(build: Build, findings: Findings) -> Findings:
    """The firmware that `numerics` asks for. The user's board has its turn after the cache."""
    if build.simulator is None or findings.error or not findings.uses_the_device:
        return findings
    if isinstance(build, SourceBuild) and build.has_finished("results"):
        _, trace = build.results[0]
        if trace.firmware:
            # The numbers were compared on this firmware, and the host has been held against it.
            agrees = findings.program_run.simulator_agrees if findings.program_run else None
            run = replace(trace.firmware, matches=agrees, samples=len(build.results))
            return replace(findings, firmware=run)
    # The case fails for these already, and the host has no outputs to offer.
    if findings.wrong_run or findings.loses_state or findings.is_of_another_model:
        return findings
    with build.reading_the_program():
        findings = with_run_in(build.simulator, build, findings)
    build.keep_log(build.simulator)
    if findings.firmware and findings.firmware.runner == "fvp" and findings.program_run:
        agrees = findings.firmware.matches
        return replace(findings, program_run=replace(findings.program_run, simulator_agrees=agrees))
    return findings


def with_run_in(firmware: Firmware, build: Build, findings: Findings) -> Findings:
    """Figures that only an earlier firmware has measured stay."""
    program = build.program
    try:
        if METHOD not in [plan.name for plan in pte.computing_plans(program.outline.program)]:
            raise CannotTake("The firmware", f"it calls only {METHOD}, which the program lacks")
        calls = list(islice(_calls(build, findings), firmware.most_calls))
        with progress.stage(f"running in firmware ({firmware.name})"):
            run = _held_against_host(firmware, program, calls, build)
    except ToolError as error:
        lost = TransientError(stage="numerics", message=str(error), inconclusive=error.inconclusive)
        return findings.with_error(lost)
    # A board can go wrong inside a delegate too. Parts of the model show that, where there is one.
    if not run.matches and not (firmware.name == "device" and isinstance(build, SourceBuild)):
        with suppress(ToolError):
            run = replace(run, first_wrong=_first_wrong(firmware, build, calls[: run.samples]))
    known = {name: value for name, value in vars(run).items() if value is not None}
    return replace(findings, firmware=replace(findings.firmware or run, **known))


def _calls(build: Build, findings: Findings) -> Iterator[Call]:
    """The user's samples. Made-up ones follow if they are missing, or would prove little."""
    parsed = build.program.outline.program
    plan = pte.plan_named(parsed, METHOD)
    conversions, has_variety = pte.conversions_of(parsed, plan, "input"), False
    boundary = Boundary.of_inputs(findings.interface_of(METHOD).program_inputs)
    samples = build.given.methods[METHOD].compared_samples() if build.given else {}
    for name, sample in samples.items():
        inputs = [*map(_on_the_grid, boundary.to_program(sample.leaves), conversions)]
        has_variety |= varies(inputs)
        yield Call(METHOD, name, inputs)
    for leaves in () if has_variety else seeded_inputs(parsed, plan):
        inputs = [*map(_on_the_grid, leaves, conversions)]
        yield Call(METHOD, "a made-up input", inputs, is_made_up=True)


def _on_the_grid(value: Any, conversion: Quantization | None) -> Any:
    """A float between two steps can round either way in another CPU's quantize kernel."""
    is_converted = conversion and isinstance(value, Tensor) and value.dtype == torch.float32
    return conversion.rounded(value.detach()) if conversion and is_converted else value


def _held_against_host(
    firmware: Firmware, program: Program, calls: Sequence[Call], build: Build
) -> FirmwareRun:
    """It ends at the first call that differs. The figures are those of the first call."""
    child, tolerance = build.child, build.case.options.tolerance
    calls, expected = _on_host(program, calls, child, keeps_state=firmware.keeps_state)

    @cache
    def limits(number: int) -> list[float]:
        first = 0 if firmware.keeps_state else number
        return rounding_limits(program, child, calls[first : number + 1])[-1]

    run = FirmwareRun(runner=firmware.name)
    with closing(firmware.run(program, [call.inputs for call in calls])) as results:
        for number, (call, wanted) in enumerate(zip(calls, expected, strict=True)):
            try:
                outputs, figures = next(results)
            except RunFailed as error:
                problem = f"It fails on {call.name}:\n{error}"
                return replace(run, matches=False, samples=number + 1, problem=problem)
            run = replace(run if number else figures, matches=True, samples=number + 1)
            if words := first_difference(outputs, wanted, partial(limits, number)):
                steps = _steps_apart(program, wanted, outputs)
                if steps is not None and tolerance is not None and steps <= tolerance:
                    run = replace(run, max_steps=max(steps, run.max_steps or 0))
                    continue
                amount = f", by up to {counted(steps, 'step')}" if steps else ""
                problem = f"{words}{amount}, on {call.name}."
                return replace(run, matches=False, max_steps=steps, problem=problem)
    return run


def _on_host(
    program: Program, calls: Sequence[Call], child: Child, *, keeps_state: bool
) -> tuple[list[Call], list[list[Any]]]:
    """The calls that the host has run, and its outputs for them."""
    taken, outputs = list[Call](), []
    with muted():
        host = host_runner(program, child)
        for call in calls:
            try:
                outputs.append(host.run(METHOD, call.inputs))
                taken.append(call)
            except (RunFailed, KernelFailed):
                # A made-up value can be no valid index.
                if not call.is_made_up or (call is calls[-1] and not taken):
                    raise
            if not keeps_state:
                host.reset()
    return taken, outputs


def _steps_apart(program: Program, expected: Sequence[Any], actual: Sequence[Any]) -> int | None:
    """None if an output that differs has no steps."""
    parsed, most = program.outline.program, 0.0
    conversions = pte.conversions_of(parsed, pte.plan_named(parsed, METHOD), "output")
    for wanted, found, conversion in zip(expected, actual, conversions, strict=True):
        if found is None or not (largest := compare(wanted, found).largest):
            continue
        if found.is_floating_point() and conversion:
            largest /= conversion.scale
        elif found.dtype not in (torch.int8, torch.uint8, torch.int16):
            return None
        most = max(most, largest)
    return round(most) if most < 2**16 else None


def _first_wrong(firmware: Firmware, build: Build, calls: Sequence[Call]) -> Place | None:
    """Bisect over the program's instructions, by running it only up to one of them."""
    program, file = build.program, build.program.file
    plan = pte.plan_named(file.program, METHOD)
    steps = pte.instructions(plan)
    if not all(isinstance(each, schema.KernelCall | schema.DelegateCall) for each in steps):
        return None

    def is_wrong(last: int) -> bool:
        cut = Program(program.name, pte.cut_after(program.pte, METHOD, last), program.ptds)
        return not _held_against_host(firmware, cut, calls, build).matches

    # The whole program is known to be wrong.
    wrong = steps[bisect_left(range(len(steps) - 1), True, key=is_wrong)]
    if isinstance(wrong, schema.DelegateCall):
        return Place(op=f"delegate.{plan.delegates[wrong.delegate_index].id}")
    origins = Origins(program.graphs.get(METHOD), build.root)
    method = read_method(file.program, plan, build.case.target, origins, file.named_data)
    ops = (call.op for call in method.kernel_calls if call.instruction is wrong)
    return next(ops, Place(op=pte.op_of(plan, wrong))).bare()
