"""Run an Ethos-U delegate's commands on the host, as `EthosUBackend.cpp` has the NPU do."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from ...core.errors import ToolError
from ...core.findings import ProgramRun
from ...core.wording import counted
from ...execute.child import Child
from ...execute.compare import compare
from ...execute.emulator import DelegateCall, DelegateSite, Emulator, SkippingCpu
from ...execute.npu.errors import Symptom
from ...execute.npu.interpreter import Outcome, run
from ...execute.npu.memory import Array
from ...execute.program import Program
from ...execute.runner import KernelFailed, NotRunnable, RunFailed
from ..target import Call, CheckedCommands
from .first_wrong import first_wrong_operator
from .known_faults import bug_report, in_wrong_commands
from .payload import read_program, read_tables, why_not_bound
from .tosa_runner import TosaModel
from .vela import Compiled

_DAMAGED_WEIGHTS = "The weights are damaged: Vela's own decoder cannot read them."


class HostDelegate:
    """The payload's tables have to fit the call, which `faults_of_call` has seen to."""

    def __init__(self, payload: bytes, named_data: Mapping[str, bytes], child: Child) -> None:
        self.program, self.state = read_program(payload, named_data)
        self._rows = [entry.shape[-1] for entry in read_tables(payload)[1]]
        self._child = child

    def split(self, arguments: Sequence[Tensor]) -> tuple[list[Array], list[Array]]:
        """The memory of the inputs, and that of the outputs. Only the tables say which is which."""
        memories, count = [each.numpy() for each in arguments], len(self.program.inputs)
        return memories[:count], memories[count:]

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Outcome:
        contents = [each.tobytes() for each in inputs]
        try:
            outcome = self._child.call(
                "The NPU's commands", run, self.program, contents, self.state
            )
        except ToolError as error:
            # The decoder is the only code there that can end the process.
            if error.inconclusive or not error.transient:
                raise
            return Outcome(fault=_DAMAGED_WEIGHTS)
        self.state = outcome.state
        for memory, content, row in zip(outputs, outcome.outputs, self._rows, strict=False):
            elements = np.frombuffer(content, memory.dtype)
            if elements.size != memory.size:
                # The runtime cuts rows that are longer than the tensor's.
                elements = elements.reshape(-1, row)[:, : (1, *memory.shape)[-1]]
            memory[...] = elements.reshape(memory.shape)
        return outcome


class HostNpu:
    """Runs the delegates of a finished program, which come with no graph to hold them against."""

    def __init__(self, child: Child) -> None:
        self.operations = 0
        self._child = child

    def load(self, site: DelegateSite) -> DelegateCall:
        try:
            import_module("ethosu.vela")
        except ImportError:
            raise NotRunnable("weights that only Vela decodes: pip install ethos-u-vela") from None
        delegate = HostDelegate(site.payload, site.named_data, self._child)
        return partial(self._call, delegate, why_not_bound(site.payload, site.tensors))

    def _call(self, delegate: HostDelegate, misfit: str | None, arguments: list[Tensor]) -> None:
        if misfit:
            raise RunFailed(misfit, is_certain=True)
        outcome = delegate(*delegate.split(arguments))
        if outcome.unknown:
            raise NotRunnable(f"{outcome.unknown}, which this release cannot run")
        if outcome.fault:
            # One command can go astray on an index that is not valid.
            raise RunFailed(outcome.fault, is_certain=outcome.fault_at is None)
        self.operations += outcome.operations


# Run the `.pte`, and hold each of its delegates against the TOSA graph that it was made from.
# A delegate and its TOSA graph get the same integers, so they must agree exactly.


_RUNNER = "commands"


@dataclass(frozen=True)
class _WrongCall:
    site: DelegateSite
    delegate: HostDelegate
    state: bytes
    inputs: list[Array]
    expected: list[Array]
    # Empty if the commands did not get to their end.
    actual: list[Array]
    steps: int | None
    problem: str
    symptom: Symptom | None


class _Stopped(Exception):
    """A delegate has left no outputs, so the rest of the program cannot run."""


def check_commands(
    compiled: Mapping[str, Sequence[Compiled]],
    reference: TosaModel,
    child: Child,
    program: Program,
    samples: Sequence[Call],
) -> CheckedCommands:
    """`compiled` has each method's delegates in the order of their calls."""
    check = _Check(compiled, reference, child)
    try:
        outputs = check.run(program, samples)
    except NotRunnable as error:
        if not check.wrong_calls:
            return CheckedCommands(ProgramRun(runner=_RUNNER, problem=f"it has {error.need}"))
        outputs = {}
    figures = partial(
        ProgramRun,
        runner=_RUNNER,
        samples=check.samples,
        npu_operations=check.most_operations,
        skipped_kernels=tuple(check.cpu.skipped),
    )
    if not check.wrong_calls:
        return CheckedCommands(figures(matches=True, max_steps=0), outputs)
    # The user's own samples come first. The first is the one to show, though others may be worse.
    call = check.wrong_calls[0]
    source = compiled[call.site.method][call.site.number]
    run = figures(matches=False, max_steps=call.steps, problem=call.problem, at_fault="commands")
    run = replace(run, method=None if compiled.keys() == {"forward"} else call.site.method)
    position = None
    with suppress(ToolError):
        position = child.call(
            "The NPU's commands",
            first_wrong_operator,
            *(call.delegate.program, call.state, source.tosa, source.operator_up_to, call.inputs),
        )
    tensors = {"input": call.inputs, "expected": call.expected, "actual": call.actual}
    # The artifacts number the delegates through all methods.
    earlier = takewhile(lambda method: method != call.site.method, compiled)
    files = bug_report(sum(len(compiled[m]) for m in earlier) + call.site.number, source, tensors)
    fault = None if position is None else in_wrong_commands(source, position, call.symptom)
    return CheckedCommands(run, outputs, fault, files)


class _Check:
    def __init__(
        self, compiled: Mapping[str, Sequence[Compiled]], reference: TosaModel, child: Child
    ) -> None:
        self.wrong_calls: list[_WrongCall] = []
        self.samples = 0
        self.cpu = SkippingCpu()
        # In any one call of the program.
        self.most_operations = 0
        self._compiled, self._reference, self._child = compiled, reference, child
        self._operations = 0
        self._sample_name = ""

    def run(self, program: Program, samples: Sequence[Call]) -> dict[str, list[object]]:
        """The program's outputs, by the names of the samples on which it got to its end."""
        emulator = Emulator(program.file, self._load, self.cpu)
        outputs = {}
        for sample in samples:
            self._operations, self._sample_name = 0, sample.name
            try:
                outputs[sample.name] = emulator.run(sample.method, sample.inputs)
            except _Stopped:
                pass
            except (ToolError, KernelFailed) as error:
                # An input that is made up or already wrong can overflow, or be no valid index.
                may_be_invalid = sample.is_made_up or self.wrong_calls
                if not may_be_invalid or (isinstance(error, ToolError) and error.transient):
                    raise
                if not self.wrong_calls:
                    continue
            self.samples += 1
            self.most_operations = max(self.most_operations, self._operations)
        return outputs

    def _load(self, site: DelegateSite) -> DelegateCall:
        if site.number >= len(self._compiled.get(site.method, ())):
            raise NotRunnable("a delegate that the lowered graph does not have")
        return partial(self._call, site, HostDelegate(site.payload, site.named_data, self._child))

    def _call(self, site: DelegateSite, delegate: HostDelegate, arguments: list[Tensor]) -> None:
        inputs, outputs = delegate.split(arguments)
        # An output can take an input's place in memory.
        inputs, state = [each.flatten() for each in inputs], delegate.state
        results = self._reference.outputs(self._compiled[site.method][site.number].tosa, inputs)
        expected = [
            result.astype(output.dtype).reshape(output.shape)
            for result, output in zip(results, outputs, strict=True)
        ]
        outcome = delegate(inputs, outputs)
        if outcome.unknown:
            raise NotRunnable(f"{outcome.unknown}, which this release cannot run")
        self._operations += outcome.operations
        actual = [each.copy() for each in outputs] if outcome.outputs else []
        steps, difference = self._difference(site, expected, actual)
        if problem := "\n".join(filter(None, [difference, outcome.fault])):
            self.wrong_calls.append(
                _WrongCall(
                    site, delegate, state, inputs, expected, actual, steps, problem, outcome.symptom
                )
            )
        if not actual:
            raise _Stopped

    def _difference(
        self, site: DelegateSite, expected: Sequence[Array], actual: Sequence[Array]
    ) -> tuple[int | None, str | None]:
        """How many steps the worst output is off, and a sentence on that."""
        if not actual:
            return None, None
        pairs = zip(expected, actual, strict=True)
        differences = [compare(torch.tensor(one), torch.tensor(other)) for one, other in pairs]
        worst = max(range(len(differences)), key=lambda n: differences[n].largest)
        if not (steps := int(differences[worst].largest)):
            return 0, None
        name = site.names[worst - len(expected)] or f"output {worst} of delegate {site.number}"
        off = f"up to {counted(steps, 'step')} off"
        return steps, f"{name} is {off}, in {differences[worst].share}, on {self._sample_name}."
