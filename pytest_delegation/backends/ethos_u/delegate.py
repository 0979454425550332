"""Call an Ethos-U delegate as ExecuTorch's `EthosUBackend.cpp` does, with the host for the NPU."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module

import numpy as np
from torch import Tensor

from ...errors import ToolError
from ...isolation.child import Child
from ...npu.interpreter import Outcome, run
from ...npu.memory import Array
from ...runtime.calls import NotRunnable, RunFailed
from ...runtime.loaded import DelegateCall, DelegateSite
from .payload import read_program, read_tables, why_not_bound

_DAMAGED_WEIGHTS = "The weights are damaged: Vela's own decoder cannot read them."


class HostDelegate:
    """Its tables have to fit its call, which `faults_of_call` has seen to."""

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
