"""Digests of everything that can change a finding."""

import dataclasses
import hashlib
import json
import platform
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...graphs.exported import all_nodes, called_op
from ...graphs.sizes import traced_size
from ...inputs.dim_order import dim_order_of

_CORE_TOOLS = {name: name for name in ("executorch", "torch", "torchao", "numpy", "flatbuffers")}
# An op in any other namespace is the user's own. Its code can change unseen, so it is not cached.
_UPSTREAM_NAMESPACES = {
    "aten",
    "prims",
    "quantized_decomposed",
    "higher_order",
    "operator",
    "torch",
}
# Their `repr` says all there is to them.
PLAIN_TYPES = (
    type(None), type(...), bool, int, float, complex, str, bytes, torch.dtype, torch.device,
    torch.layout, torch.memory_format, torch.qscheme,
)  # fmt: skip
_WRITTEN_OUT = (*PLAIN_TYPES, slice, torch.SymInt, torch.SymFloat, torch.SymBool)


class Opaque(Exception):
    """The value cannot be fingerprinted soundly."""


def digest(*parts: object) -> str:
    """Hash nested plain values, tensors (by value, not by strides), iterators and dataclasses."""
    hasher = hashlib.sha256()

    def feed(value: Any) -> None:
        if isinstance(value, _WRITTEN_OUT):
            hasher.update(f"{value!r};".encode(errors="backslashreplace"))
        elif isinstance(value, Tensor):
            if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
                raise Opaque
            feed(f"{value.dtype}{tuple(value.shape)}")
            dense = value.detach().clone(memory_format=torch.contiguous_format)
            hasher.update(dense.view(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, list | tuple | Iterator):
            hasher.update(b"[")
            for item in value:
                feed(item)
            hasher.update(b"]")
        elif isinstance(value, Mapping):
            feed(iter(value.items()))
        elif dataclasses.is_dataclass(value):
            feed(vars(value))
        else:
            raise Opaque

    feed(parts)
    return hasher.hexdigest()


def code_and_weights(program: ExportedProgram) -> str:
    """The graph, its module names and its weights. No source lines: they change no finding."""
    state = {**program.state_dict, **program.constants}
    first_name: dict[int, str] = {}
    weights = [
        (name, value, value.stride(), first_name.setdefault(value.data_ptr(), name))
        if isinstance(value, Tensor)
        else (name, value)
        for name, value in state.items()
    ]
    interface = f"{program.graph_signature}{program.call_spec}{program.range_constraints}"
    return digest(interface, map(_describe, all_nodes(program)), weights)


def traced_strides(program: ExportedProgram, by_dim_order: Collection[Node] = ()) -> str:
    """Strides and offset of every value in the graph.

    Of the inputs in `by_dim_order`, only the dim order counts. That is all the `.pte` keeps.
    """

    def strides(node: Node) -> list[object]:
        tensors = [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, Tensor)]
        if node in by_dim_order and all(traced := [*map(traced_size, tensors[0].stride())]):
            return [dim_order_of(traced)]
        return [(tensor.stride(), tensor.storage_offset()) for tensor in tensors]

    return digest(map(strides, all_nodes(program)))


def _describe(node: Node) -> tuple[object, ...]:
    op = called_op(node)
    if op and op.partition(".")[0] not in _UPSTREAM_NAMESPACES:
        raise Opaque
    attribute = None
    if node.op == "get_attr":
        attribute = getattr(node.graph.owning_module, str(node.target), object())
    values = tree_leaves(node.meta.get("val"))
    return (
        node.op,
        node.name,
        op or str(node.target),
        torch.fx.map_arg((node.args, node.kwargs), lambda source: ("node", source.name)),
        None if isinstance(attribute, GraphModule) else attribute,
        [(v.dtype, tuple(v.shape)) for v in values if isinstance(v, Tensor)],
        # Quantizers select nodes by these, and diagnoses quote them.
        [str(entry) for entry in (node.meta.get("nn_module_stack") or {}).values()],
        [_name(function) for _, function in node.meta.get("source_fn_stack") or ()],
        node.meta.get("torch_fn"),
        node.meta.get("custom"),
    )


def _name(function: object) -> str:
    return str(getattr(function, "__qualname__", function))


def tool_versions(target_tools: Mapping[str, str]) -> list[str] | None:
    """The versions of all tools, or None if one is editable and so can change at any time."""
    versions = [_released_version(*tool) for tool in (_CORE_TOOLS | dict(target_tools)).items()]
    known = [version for version in versions if version]
    system = [platform.python_version(), platform.system(), platform.machine()]
    return [*known, *system, _own_source()] if len(known) == len(versions) else None


@cache
def _released_version(distribution: str, module: str) -> str | None:
    try:
        installed = metadata.distribution(distribution)
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    spec = util.find_spec(module)
    home = Path(str(installed.locate_file(module.replace(".", "/")))).resolve()
    folders = {
        Path(folder).resolve() for folder in (spec and spec.submodule_search_locations) or ()
    }
    if origin.get("dir_info", {}).get("editable") or folders != {home}:
        return None
    # RECORD lists each file's hash, which tells two builds of one version apart.
    return digest(distribution, installed.version, _package_files(installed))


def _package_files(installed: metadata.Distribution) -> str:
    lines = (installed.read_text("RECORD") or "").splitlines()
    # Scripts and the installer's own files differ from one installation to the next.
    own = (line for line in lines if not line.startswith("..") and ".dist-info/" not in line)
    return "\n".join(sorted(line for line in own if "sha256=" in line))


@cache
def _own_source() -> str:
    return digest(file.read_bytes() for file in sorted(Path(__file__).parents[2].rglob("*.py")))
