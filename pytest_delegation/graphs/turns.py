"""Run the methods of one program in turn, on the buffers that they share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .exported import called_op
from .method import own_name
from .run import Program, Run

Buffers = Mapping[str, Tensor]


class Turns:
    """`names` are those of the model's buffers. Without them, each goes by its name in a graph."""

    def __init__(self, runs: Mapping[str, Run], names: Collection[str] = ()) -> None:
        self._runs = runs
        self._nodes = {method: _buffers_of(run.program, names) for method, run in runs.items()}
        # The buffers that any method updates. A call replaces this, and changes no tensor in it.
        self.buffers: Buffers = {
            name: run.program.stored[node]
            for method, run in runs.items()
            for name, node in self._nodes[method].items()
            if node in run.program.state
        }

    @classmethod
    def of(cls, programs: Mapping[str, Program], names: Collection[str]) -> "Turns":
        return cls({method: Run(program) for method, program in programs.items()}, names)

    def values_of(self, method: str, leaves: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
        run, own = self._runs[method], self._nodes[method]
        run.stored |= {own[name]: self.buffers[name].clone() for name in self.used_by(method)}
        values = run.values_of(leaves, nodes)
        updated = {name: run.stored[own[name]] for name in self.updated_by(method)}
        self.buffers = {**self.buffers, **updated}
        return values

    def used_by(self, method: str) -> list[str]:
        own, updated = self._nodes[method], self.updated_by(method)
        return [n for n in self.buffers if n in updated or (n in own and own[n].users)]

    def updated_by(self, method: str) -> list[str]:
        state = self._runs[method].program.state
        return [name for name, node in self._nodes[method].items() if node in state]


def _buffers_of(program: Program, names: Collection[str]) -> dict[str, Node]:
    return {own_name(name, names): node for name, node in program.by_name.items()}


class Opened(Program):
    """A method without state: its buffers are further inputs, and their next values outputs.

    So one call of it can be compared and measured alone, like a call of any other model.
    """

    def __init__(
        self, program: Program, used: Buffers, updated: Sequence[str], names: Collection[str]
    ) -> None:
        copies: dict[Any, Node] = {}
        vars(self).update(vars(program), graph=Graph(), state=[], next_state={}, by_name={})
        self.graph.graph_copy(program.graph, copies)
        own = {name: copies[node] for name, node in _buffers_of(program, names).items()}
        for name in used.keys() - own.keys():
            # Converting has made a constant of it, which is a finding of its own.
            own[name] = self.graph.placeholder(f"buffer_{len(own)}")
            own[name].meta["val"] = used[name]
        returned = {copies[buffer]: copies[node] for node, buffer in program.next_state.items()}
        self.inputs = [*(copies[node] for node in program.inputs), *(own[name] for name in used)]
        self.outputs = [
            *(copies[node] if isinstance(node, Node) else node for node in program.outputs),
            *(returned.get(own[name]) or self._last_value(own[name]) for name in updated),
        ]
        self.graph.output(self.outputs)
        self.stored = {
            copies[n]: v for n, v in program.stored.items() if copies[n] not in self.inputs
        }
        self.writable = [copies[node] for node in program.writable if copies[node] in self.stored]

    def _last_value(self, buffer: Node) -> Node:
        """What the call leaves in a buffer that it writes in place."""
        *_, last = (node for node in self.graph.nodes if node is buffer or node in buffer.users)
        if called_op(last) == "aten.copy_.default" and last.args[0] is buffer and not last.users:
            source: Node = last.all_input_nodes[-1]
            like = buffer.meta["val"]
            if (source.meta["val"].shape, source.meta["val"].dtype) == (like.shape, like.dtype):
                # This node says how the value is quantized.
                return source
        copy = self.graph.call_function(torch.ops.aten.clone.default, (buffer,))
        copy.meta["val"] = buffer.meta["val"]
        return copy
