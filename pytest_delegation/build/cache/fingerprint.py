"""Digests of everything that can change a finding."""

import dataclasses
import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from importlib import metadata, util
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

from ...core.errors import InternalError, Uncacheable
from ...execute.graphs.exported import all_nodes, called_op, is_quantize, traced_size, user_inputs
from ...execute.layouts import dim_order_of
from ...upstream.blame import is_our_bug

_CORE_TOOLS = {name: name for name in ("executorch", "torch", "torchao", "numpy", "flatbuffers")}
# An op in any other namespace is the user's own. Its code can change unseen, so it is not cached.
_UPSTREAM_NAMESPACES = {
    "aten",
    "dim_order_ops",
    "prims",
    "quantized_decomposed",
    "higher_order",
    "operator",
    "torch",
}
# The `repr` of such a value says all there is to it.
PLAIN_TYPES = (
    type(None), type(...), bool, int, float, complex, str, bytes, torch.dtype, torch.device,
    torch.layout, torch.memory_format, torch.qscheme,
)  # fmt: skip
_WRITTEN_OUT = (*PLAIN_TYPES, slice, torch.SymInt, torch.SymFloat, torch.SymBool)
_ODD_TENSOR = "The model or its data has a tensor that is not a plain one on the CPU"


def digest(*parts: object) -> str:
    """Hash nested plain values, tensors (by value, not by strides), iterators and dataclasses."""
    hasher = hashlib.sha256()

    def feed(value: Any) -> None:
        if type(value) is bytes:
            hasher.update(b"%d bytes:%b" % (len(value), value))
        elif isinstance(value, _WRITTEN_OUT):
            hasher.update(f"{value!r};".encode(errors="backslashreplace"))
        elif isinstance(value, Tensor):
            if not is_plain(value):
                raise Uncacheable(_ODD_TENSOR)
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
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            feed({each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)})
        else:
            kind = type(value).__name__
            raise Uncacheable(
                f"The model or its data holds a {kind}, which the cache cannot compare"
            )

    feed(parts)
    return hasher.hexdigest()


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, its dtype and its shape say all about it."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and _is_dense(tensor)
    return is_ordinary and tensor.is_cpu and not tensor.is_quantized


def require_dense(tensor: Tensor) -> None:
    """Any other has no strides."""
    if not _is_dense(tensor):
        raise Uncacheable(_ODD_TENSOR)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def code_and_weights(program: ExportedProgram) -> str:
    """The graph, its module names and its weights. No source lines: they change no finding."""
    state = {**program.state_dict, **program.constants}
    first_name: dict[int, str] = {}
    weights = [
        (name, digest(value), value.stride(), first_name.setdefault(value.data_ptr(), name))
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
        for tensor in tensors:
            require_dense(tensor)
        # An input may be a plain number.
        by_order = tensors and node in by_dim_order
        if by_order and all(traced := [*map(traced_size, tensors[0].stride())]):
            return [dim_order_of(traced)]
        return [(tensor.stride(), tensor.storage_offset()) for tensor in tensors]

    return digest(map(strides, all_nodes(program)))


def as_lowered(program: ExportedProgram) -> str:
    """Many layouts are alike in this, since an input's quantize op makes its output dense."""
    inputs = user_inputs(program)
    only_quantized = [node for node in inputs if node.users and all(map(is_quantize, node.users))]
    return digest(code_and_weights(program), traced_strides(program, by_dim_order=only_quantized))


def _describe(node: Node) -> tuple[object, ...]:
    op = called_op(node)
    if op and op.partition(".")[0] not in _UPSTREAM_NAMESPACES:
        raise Uncacheable(f"The model calls the custom op {op}")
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


def unreleased_tools(target_tools: Mapping[str, str]) -> list[str]:
    tools = _CORE_TOOLS | dict(target_tools)
    return [name for name, module in tools.items() if not _released_version(name, module)]


@cache
def library_version(package: str) -> str | None:
    """None for the user's own code, and for a library that is editable."""
    return _released_version(package, package) if package.isidentifier() else None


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


# The settings of the process that can change a lowering, though no graph shows them.

_CONFIGS = (
    "torch._dynamo.config",
    "torch._export.config",
    "torch._functorch.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
_VARIABLES = ("TORCH", "PYTORCH_", "EXECUTORCH_", "FLATC_", "ONEDNN_", "DNNL_", "MKL_")
_SMALLEST_FLOAT = 1e-45


def ambient_settings() -> list[object]:
    """The process's settings. The user's export script shares them, so they are not pinned."""
    # A function or dispatch mode can change what any op does. `torch.set_default_device` is one.
    if torch.overrides.has_torch_function((torch.empty(0),)) or is_in_torch_dispatch_mode():
        raise Uncacheable(
            "A torch function or dispatch mode is on, as after torch.set_default_device"
        )
    attention = torch.backends.cuda
    mkldnn: Any = torch.backends.mkldnn
    return [
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        # Despite their home, these choose the CPU's attention kernel too.
        (attention.flash_sdp_enabled(), attention.math_sdp_enabled()),
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.quantized.engine,
        # The next settings change how floats are rounded, and so the ranges that calibration finds.
        (mkldnn.enabled, [op.fp32_precision for op in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn)]),
        (torch.get_num_threads(), torch.backends.cpu.get_cpu_capability(), _flushes_denormals()),
        # Upstream rejects much with `assert`.
        sys.flags.optimize,
        [_changed_settings(name) for name in _CONFIGS],
        sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(_VARIABLES) and not name.endswith(("_DIR", "_HOME"))
        ),
    ]


def _flushes_denormals() -> bool:
    return not (torch.tensor(_SMALLEST_FLOAT, dtype=torch.float32) * 1).item()


def _changed_settings(name: str) -> list[str]:
    # Nobody can have changed it without importing it.
    if (config := sys.modules.get(name)) is None:
        return []
    return [
        f"{key}={value!r}"
        for key, entry in config._config.items()
        if entry.alias is None and (value := getattr(config, key)) != entry.default
    ]


# Why something has no key, in words for the user.


class Origin(NamedTuple):
    """The last place in the user's code on the way to something."""

    # What a sentence about it begins with, such as `Detector.forward`.
    subject: str
    line: tuple[str, int] | None = None
    # What that line names, such as `os.getenv`.
    name: str | None = None

    def uncacheable(self, predicate: str) -> Uncacheable:
        return Uncacheable(f"{self.subject} {predicate}", self.line)


def origin_in(code: CodeType, line: int, name: str | None = None) -> Origin:
    function = code.co_qualname.rpartition("<locals>.")[2]
    subject = "A lambda" if function.endswith("<lambda>") else function
    return Origin(subject, (code.co_filename, line), name)


def cache_key(describe: Callable[[], object]) -> str | Uncacheable:
    """The digest of what `describe` gives, or why that cannot be pinned down."""
    try:
        return digest(describe())
    except Uncacheable as reason:
        # Without its traceback, the reason keeps no copy of the model alive.
        return Uncacheable(str(reason), reason.line)
    except Exception as error:
        if isinstance(error, InternalError) or is_our_bug(error):
            raise
        # If the model is at fault, its own stage will say so better.
        return Uncacheable(f"Copying or running the model raised {type(error).__name__}")


# These entries of a node's `meta` change with a moved line, or from one export to the next.
_FLEETING = ("stack_trace", "seq_nr")


def node_marks(program: ExportedProgram) -> list[object]:
    """What the function may have written on the nodes, for a partitioner or a pass to read."""
    return [
        {
            str(key): value if type(value) in PLAIN_TYPES else None
            for key, value in sorted(node.meta.items(), key=lambda entry: str(entry[0]))
            if key not in _FLEETING
        }
        for node in all_nodes(program)
    ]
