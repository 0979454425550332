"""Read the nodes, inputs, outputs and buffers of an exported program."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import SymInt, Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from ...core.findings import DEQUANTIZE_OPS, QUANTIZE_OPS
from ...upstream.blame import call_out


class SizeRange(NamedTuple):
    least: int
    # None if it has no bound.
    most: int | None


# For each input tensor, by the position of the dim. Empty if all sizes are fixed.
SizeRanges = Sequence[Mapping[int, SizeRange]]


def as_module(program: ExportedProgram) -> GraphModule:
    # The guards are a `call_module` node, which the Arm passes cannot handle.
    return call_out(program.module, check_guards=False)


def programs_of(manager: Any) -> dict[str, ExportedProgram]:
    """The methods of an `EdgeProgramManager` or `ExecutorchProgramManager`, in a fixed order."""
    return {name: manager.exported_program(name) for name in sorted(manager.methods)}


def all_nodes(program: ExportedProgram) -> Iterator[Node]:
    """The nodes of the graph and of its submodules, such as the branches of `torch.cond`."""
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def downstream(*sources: Node) -> set[Node]:
    """The nodes themselves, and all that are computed from them."""
    return _reached(sources, lambda node: node.users)


def upstream(*results: Node) -> set[Node]:
    """The nodes themselves, and all that they are computed from."""
    return _reached(results, lambda node: node.all_input_nodes)


def _reached(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    reached, waiting = set(), list(starts)
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += neighbours(node)
    return reached


def schema_of(node: Node) -> Any:
    """The operator schema of a call, or None for anything else."""
    return getattr(node.target, "_schema", None)


def op_name(schema: Any) -> str:
    """`aten.mean.dim`, in the ATen and the Edge dialect alike."""
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def _op_name(node: Node) -> str:
    if schema := schema_of(node):
        return op_name(schema)
    namespace = getattr(node.target, "namespace", None) or node.target.__module__
    return f"{namespace.lstrip('_')}.{getattr(node.target, '__name__', node.target)}"


def called_op(node: object) -> str:
    """The name of the op that a node calls, or "" for anything else."""
    is_call = isinstance(node, Node) and node.op == "call_function"
    return _op_name(node) if is_call else ""  # type: ignore[arg-type]


def short_name(node: object) -> str:
    """`relu` for a call of `aten.relu.default` or `aten.relu_.default`."""
    return [*called_op(node).split("."), ""][1].rstrip("_")


def is_quantize(node: object) -> bool:
    return called_op(node).startswith(QUANTIZE_OPS)


def is_dequantize(node: object) -> bool:
    return called_op(node).startswith(DEQUANTIZE_OPS)


def is_float(node: object) -> bool:
    dtype = getattr(getattr(node, "meta", {}).get("val"), "dtype", None)
    return bool(dtype and dtype.is_floating_point)


def is_quantized(program: ExportedProgram) -> bool:
    return any(is_quantize(node) or is_dequantize(node) for node in all_nodes(program))


def user_inputs(program: ExportedProgram) -> list[Node]:
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    """Nodes, and plain values where the model returns a constant."""
    outputs: Any = program.graph.output_node().args[0]
    specs = zip(outputs, program.graph_signature.output_specs, strict=True)
    return [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]


def root_class(program: ExportedProgram) -> str | None:
    """The name of the class that was exported, if any node remembers it."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in program.graph.nodes)
    roots = (kind for stack in stacks for path, kind in stack.values() if not path)
    return next(filter(None, map(_class_name, roots)), None)


def module_of(node: Node) -> tuple[str | None, str | None]:
    """Path and class name of the innermost module that made the node. The root has no path."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    if not stack:
        return None, None
    path, kind = stack[-1]
    # Inside a branch of `torch.cond`, paths begin with torch's name for the model.
    path = path.removeprefix("_export_root").lstrip(".")
    return registered_path(path) or None, _class_name(kind)


_model: ContextVar[nn.Module | None] = ContextVar("model", default=None)
_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")


@contextmanager
def modules_named_as_in(model: nn.Module) -> Iterator[None]:
    """The graphs keep their own paths, since a quantizer's `set_module_name` goes by those."""
    token = _model.set(model)
    try:
        yield
    finally:
        _model.reset(token)


def registered_path(path: str) -> str:
    """The path that `get_submodule` takes.

    A strict export names a module as the code reached it, as in `block.forward.__self__.conv`.
    """
    if (model := _model.get()) is None:
        return path
    with suppress(AttributeError):
        model.get_submodule(path)
        return path
    # The path may be one of a wrapper that the user's `lower` has put around the model.
    with suppress(AttributeError, LookupError, SyntaxError, TypeError, ValueError):
        found: Any = model
        for attribute, index in _STEP.findall(f".{path}"):
            found = getattr(found, attribute) if attribute else found[ast.literal_eval(index)]
        return next((name for name, each in model.named_modules() if each is found), path)
    return path


def _class_name(kind: object) -> str | None:
    name = getattr(kind, "__name__", str(kind)).rpartition(".")[2]
    # The root of a second export is torch's own wrapper, which tells the user nothing.
    return None if "GraphModule" in name else name


def updated_buffers(program: ExportedProgram) -> set[str]:
    return {*program.graph_signature.buffers_to_mutate.values(), *buffer_writes(program).values()}


def buffer_writes(program: ExportedProgram) -> dict[Node, str]:
    """Before functionalization an update is an in-place op, maybe on a view of the buffer."""
    buffers, writes = program.graph_signature.inputs_to_buffers, {}
    for node in program.graph.nodes:
        arguments = named_arguments(node)
        for argument in schema_of(node).arguments if arguments else ():
            if argument.alias_info and argument.alias_info.is_write:
                name = getattr(_base_of(arguments.get(argument.name)), "name", None)
                if name in buffers:
                    writes[node] = buffers[name]
    return writes


def _base_of(value: Any) -> Any:
    while isinstance(value, Node):
        schema = schema_of(value)
        is_view = schema and schema.arguments and schema.arguments[0].alias_info
        if not is_view and value.target is not operator.getitem:
            break
        value = value.args[0]
    return value


def named_arguments(node: Node) -> dict[str, Any]:
    schema = schema_of(node)
    if schema is None:
        return {}
    return dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs


# The sizes in a graph, which are symbols where they may change from call to call.


def traced_size(size: int | SymInt) -> int:
    """The size for the example input, or -1 if it depends on the data."""
    if isinstance(size, int):
        return size
    return -1 if size.node.hint is None else int(size.node.hint)


def traced_shape(value: object) -> tuple[int, ...] | None:
    """A tensor's shape as it was traced, or None if that depends on the data."""
    if not isinstance(value, Tensor):
        return None
    shape = tuple(map(traced_size, value.shape))
    return None if -1 in shape else shape


def size_ranges(program: ExportedProgram) -> SizeRanges:
    values = (node.meta.get("val") for node in user_inputs(program))
    shapes: list[Any] = [value.shape for value in values if isinstance(value, Tensor)]
    ranges = [
        {
            dim: _range(size.node.expr, program.range_constraints)
            for dim, size in enumerate(shape)
            if isinstance(size, SymInt) and size.node.expr.free_symbols
        }
        for shape in shapes
    ]
    return ranges if any(ranges) else ()


def _range(size: Any, constraints: dict[Any, Any]) -> SizeRange:
    """An input's size grows with its symbols, as in `2 * n + 1`. None of them is taken as 0."""
    bounds = {symbol: constraints[symbol] for symbol in size.free_symbols}
    least = int(size.subs({symbol: max(1, each.lower) for symbol, each in bounds.items()}))
    if any(float(each.upper) == math.inf for each in bounds.values()):
        return SizeRange(least, None)
    return SizeRange(least, int(size.subs({s: each.upper for s, each in bounds.items()})))


# What becomes of the buffers that a program updates.


def buffers_without_values(methods: Collection[ExportedProgram]) -> dict[str, Tensor]:
    """The updated buffers whose initial values the `.pte` lacks, with those values.

    A buffer that any method replaces whole, without reading it, needs no value to start with.
    """
    lacking, filled = {}, set()
    for emitted in methods:
        signature, values = emitted.graph_signature, {**emitted.state_dict, **emitted.constants}
        for node in emitted.graph.find_nodes(op="placeholder"):
            name = signature.inputs_to_buffers.get(node.name, "")
            if name not in signature.buffers_to_mutate.values():
                continue
            if all(_overwrites(user, node) for user in node.users):
                filled.add(name)
            elif not node.meta.get("et_init_buffer"):
                lacking[name] = values[name]
    return {name: value for name, value in lacking.items() if name not in filled}


def _overwrites(user: Node, buffer: Node) -> bool:
    if short_name(user) in ("full_like", "zeros_like"):
        return True
    return called_op(user).startswith("aten.copy") and user.args[1] is not buffer


def state_conversions(program: ExportedProgram) -> dict[Node, str]:
    """The ops that quantize such a buffer or dequantize its next value, with its name."""
    signature = program.graph_signature
    found: dict[Node, str] = {}
    for node in program.graph.nodes:
        name = signature.inputs_to_buffers.get(node.name, "")
        if name in signature.buffers_to_mutate.values():
            found |= dict.fromkeys(filter(is_quantize, node.users), name)
            # Serializing adds a copy of the next value into the buffer.
            for copy in (user for user in node.users if _overwrites(user, node)):
                found |= dict.fromkeys(filter(is_dequantize, copy.all_input_nodes), name)
        if name := signature.buffers_to_mutate.get(node.name, ""):
            found |= dict.fromkeys(filter(is_dequantize, [node, *node.all_input_nodes]), name)
    return found


# The delegates of a lowered graph.

CALL_DELEGATE = "higher_order.executorch_call_delegate"


def delegates_by_method(edge: Any) -> dict[str, list[Any]]:
    """The delegates of an `EdgeProgramManager`, in the order of their calls."""
    return {
        name: list(map(delegate_of, delegate_calls(program.graph_module)))
        for name, program in programs_of(edge).items()
    }


def delegate_of(call: Node) -> Any:
    """The `LoweredBackendModule` that a delegate call runs."""
    return getattr(call.graph.owning_module, call.args[0].target)  # type: ignore[union-attr,arg-type]


def delegate_calls(module: GraphModule) -> Iterator[Node]:
    return (node for node in calls_in_order(module) if called_op(node) == CALL_DELEGATE)


def calls_in_order(module: GraphModule) -> Iterator[Node]:
    """The calls of a graph, with those of each branch in the place of the branch."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            yield node
        elif branch := submodule_of(node):
            yield from calls_in_order(branch)


def submodule_of(node: Node) -> GraphModule | None:
    if node.op != "get_attr":
        return None
    value = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return value if isinstance(value, GraphModule) else None
