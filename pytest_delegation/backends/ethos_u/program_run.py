"""Run the `.pte`, and hold each of its delegates against the TOSA graph that it was made from.

Both get the same integers and have no reason to round differently, so they must agree exactly.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
from torch import Tensor

from ...errors import ToolError
from ...findings import ProgramRun
from ...graphs import pte
from ...isolation.child import Child
from ...npu.memory import Array
from ...runtime.calls import KernelFailed, NotRunnable, Serialized
from ...runtime.cpu import SkippingCpu
from ...runtime.loaded import DelegateCall, DelegateSite, load_methods
from ...wording import counted
from ..target import FileRun, FileSample
from .bug_report import bug_report
from .delegate import HostDelegate
from .first_wrong import first_wrong_operator
from .known_faults import in_wrong_commands
from .tosa_runner import ReferenceModel
from .vela import Compiled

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


class _Stopped(Exception):
    """A delegate has left no outputs, so the rest of the program cannot run."""


def run_file(
    compiled: Mapping[str, Sequence[Compiled]],
    reference: ReferenceModel,
    child: Child,
    program: Serialized,
    samples: Sequence[FileSample],
) -> FileRun:
    """`compiled` has each method's delegates in the order of their calls."""
    check = _Check(compiled, reference, child)
    try:
        outputs = check.run(program, samples)
    except NotRunnable as error:
        if not check.wrong_calls:
            return FileRun(ProgramRun(runner=_RUNNER, problem=f"it has {error}"))
        outputs = {}
    figures = partial(
        ProgramRun,
        runner=_RUNNER,
        samples=check.samples,
        npu_operations=check.most_operations,
        skipped_kernels=tuple(check.cpu.skipped),
    )
    if not check.wrong_calls:
        return FileRun(figures(matches=True, max_steps=0), outputs)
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
    miscompiled = None if position is None else in_wrong_commands(source, position, call.problem)
    return FileRun(run, outputs, miscompiled, files)


class _Check:
    def __init__(
        self, compiled: Mapping[str, Sequence[Compiled]], reference: ReferenceModel, child: Child
    ) -> None:
        self.wrong_calls: list[_WrongCall] = []
        self.samples = 0
        self.cpu = SkippingCpu()
        # In any one call of the program.
        self.most_operations = 0
        self._compiled, self._reference, self._child = compiled, reference, child
        self._operations = 0
        self._sample_name = ""

    def run(self, program: Serialized, samples: Sequence[FileSample]) -> dict[str, list[object]]:
        """The program's outputs, by the names of the samples on which it got to its end."""
        methods = load_methods(pte.open_file(program.pte, program.ptds), self._load, self.cpu)
        outputs = {}
        for sample in samples:
            self._operations, self._sample_name = 0, sample.name
            try:
                outputs[sample.name] = methods[sample.method](sample.inputs)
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
                _WrongCall(site, delegate, state, inputs, expected, actual, steps, problem)
            )
        if not actual:
            raise _Stopped

    def _difference(
        self, site: DelegateSite, expected: Sequence[Array], actual: Sequence[Array]
    ) -> tuple[int | None, str | None]:
        """How many steps the worst output is off, and a sentence on that."""
        if not actual:
            return None, None
        distances = [np.abs(a.astype(np.int64) - e) for a, e in zip(actual, expected, strict=True)]
        largest = [int(each.max(initial=0)) for each in distances]
        if not (steps := max(largest)):
            return 0, None
        worst = largest.index(steps)
        name = site.names[worst - len(expected)] or f"output {worst} of delegate {site.number}"
        share = f"{np.count_nonzero(distances[worst]):,} of {distances[worst].size:,} values"
        off = f"up to {counted(steps, 'step')} off"
        return steps, f"{name} is {off}, in {share}, on {self._sample_name}."
