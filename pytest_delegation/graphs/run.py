"""Run an exported program's graph without changing the program or its inputs."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from ..inputs.layouts import exact_copy
from ..isolation.blame import call_out
from .exported import is_quantized, size_ranges, updated_buffers, user_inputs, user_outputs


class Program:
    """A copy of an exported program. Each later stage changes the graph or weights that it gets."""

    def __init__(self, program: ExportedProgram) -> None:
        signature = program.graph_signature
        copies: dict[Node, Node] = {}
        self.module = program.graph_module
        self.graph = Graph()
        self.graph.output(self.graph.graph_copy(program.graph, copies))
        self.inputs = [copies[node] for node in user_inputs(program)]
        self.outputs: list[Any] = [copies.get(n, n) for n in user_outputs(program)]
        self.is_quantized = is_quantized(program)
        self.size_ranges = size_ranges(program)
        self.out_spec = program.call_spec.out_spec

        values = {**program.state_dict, **program.constants}
        placeholders = self.graph.find_nodes(op="placeholder")
        stored = {
            node: str(spec.target)
            for node, spec in zip(placeholders, signature.input_specs, strict=True)
            if spec.kind != InputKind.USER_INPUT
        }
        self.stored = {node: _copied(values[name]) for node, name in stored.items()}
        parameters = set(signature.parameters)
        self.writable = [node for node, name in stored.items() if name not in parameters]
        updated = updated_buffers(program)
        # The buffers that one call leaves changed for the next.
        self.state = [node for node, name in stored.items() if name in updated]
        # A functional graph returns a buffer's next value, where any other writes to the buffer.
        nodes = {node.name: copy for node, copy in copies.items()}
        self.by_name = {name: node for node, name in stored.items()}
        self.next_state = {
            nodes[result]: self.by_name[name]
            for result, name in signature.buffers_to_mutate.items()
        }

    def values_of(self, leaves: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
        """What the nodes compute in a first call."""
        return Run(self).values_of(leaves, nodes)

    def constant_arguments(self, node: Node) -> list[Any]:
        """The node's arguments, with each stored tensor in the place of its node."""
        return [
            self.stored.get(each, each) if isinstance(each, Node) else each for each in node.args
        ]


class ModuleProgram(Program):
    """A copy of a converted module. It saves an export, and its nodes keep their names."""

    def __init__(self, module: GraphModule, like: Program) -> None:
        """`like` is the program that the module was made from."""
        self.module = module
        self.graph = Graph()
        self.graph.output(self.graph.graph_copy(module.graph, {}))
        self.inputs = self.graph.find_nodes(op="placeholder")
        self.outputs = tree_leaves(self.graph.output_node().args)
        self.is_quantized, self.size_ranges, self.out_spec = True, like.size_ranges, like.out_spec
        read = {n: attrgetter(n.target)(module) for n in self.graph.find_nodes(op="get_attr")}
        self.stored = {node: value for node, value in read.items() if isinstance(value, Tensor)}
        self.writable = list(self.stored) if like.state else []
        self.state, self.next_state, self.by_name = [], {}, {}


class Run:
    """Calls of a program, one after another, from its initial state."""

    def __init__(self, program: Program, interpreter: Interpreter | None = None) -> None:
        self.env: dict[Node, Any] = {}
        self.program = program
        self._interpreter = interpreter or Interpreter(program.module, graph=program.graph)
        self.stored = program.stored | {n: _copied(program.stored[n]) for n in program.writable}

    def steps(self, leaves: Sequence[Any]) -> Iterator[Node]:
        """Make one call. Each node is yielded once computed, and its `env` may be changed."""
        program = self.program
        self.env = self.stored | dict(zip(program.inputs, map(_copied, leaves), strict=True))
        self._interpreter.env = self.env
        for node in program.graph.nodes:
            if node.op == "output":
                break
            if node not in self.env:
                with torch.no_grad():
                    self.env[node] = call_out(self._interpreter.run_node, node)
            yield node
            if node in program.next_state:
                self.stored[program.next_state[node]] = self.env[node]
            for finished in self._interpreter.user_to_last_uses.get(node, ()):
                del self.env[finished]

    def values_of(self, leaves: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
        """Make one call, and return what the nodes compute in it. Constants stay as they are."""
        wanted = {node for node in nodes if isinstance(node, Node)}
        values = {node: self.env[node] for node in self.steps(leaves) if node in wanted}
        # A value may be a buffer, which the next call writes to.
        return [_copied(values[node]) if isinstance(node, Node) else node for node in nodes]


def _copied(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return exact_copy(value) if is_plain else value.detach().clone()
