"""The patches that watch or change the steps of an export script, from export to serializing.

Scripts import the public functions by name, so most patches sit one call further in.
"""

import copy
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, partialmethod
from importlib.resources import files
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from .blame import call_out
from .global_state import environment_restored
from .patch import attribute_replaced, patched

Function = Callable[..., Any]


def exports_through(around: Function) -> AbstractContextManager[Any]:
    """Send each `torch.export.export` through `around(export, module, *args, **kwargs)`."""
    return patched("torch.export._trace:_export", lambda export: partial(around, export))


def modules_without_guards() -> AbstractContextManager[Any]:
    """Have `ExportedProgram.module()` leave out the submodule that ExecuTorch's passes refuse."""
    return patched(
        "torch.export:ExportedProgram.module",
        lambda module: partialmethod(module, check_guards=False),
    )


@contextmanager
def quantizing_through(prepare: Function, convert: Function) -> Iterator[None]:
    """The last steps of `prepare_pt2e` and `convert_pt2e`. Each gets the original first."""
    with (
        patched("torchao.quantization.pt2e.quantize_pt2e:prepare", lambda f: partial(prepare, f)),
        patched(
            "torchao.quantization.pt2e.quantize_pt2e:_convert_to_reference_decomposed_fx",
            lambda f: partial(convert, f),
        ),
    ):
        yield


def copy_of_quantizer(quantizer: Any) -> Any:
    """A quantizer that was used before holds that graph's nodes, which cannot be copied."""
    with attribute_replaced(Node, "__deepcopy__", lambda node, memo: node):
        return call_out(copy.deepcopy, quantizer)


_QUANTIZER_METHODS = (
    "transform_for_annotation",
    "annotate",
    "validate",
    "prepare_obs_or_fq_callback",
)


@contextmanager
def quantizer_changed(change: Callable[[Any], Any], position: int = 0) -> Iterator[None]:
    """Have the `prepare_pt2e` at this position work with `change(a copy of its quantizer)`."""
    calls = count()

    def changing(fuse: Function) -> Function:
        def change_and_fuse(module: GraphModule) -> Any:
            if next(calls) == position:
                # Fusing is the last that `prepare_pt2e` does before it turns to its quantizer.
                own = sys._getframe(1).f_locals["quantizer"]
                changed = change(copy_of_quantizer(own))
                for name in _QUANTIZER_METHODS:
                    undo.enter_context(attribute_replaced(own, name, getattr(changed, name)))
            return call_out(fuse, module)

        return change_and_fuse

    with (
        ExitStack() as undo,
        patched("torchao.quantization.pt2e.quantize_pt2e:_fuse_conv_bn_", changing),
    ):
        yield


@contextmanager
def lowerings_reported(report: Callable[[str, ExportedProgram], None]) -> Iterator[None]:
    """Call `report` with each method that `to_edge` or `to_edge_transform_and_lower` is given."""

    def report_outermost(method: str, program: ExportedProgram) -> None:
        # XNNPACK's backend lowers patterns of its own, inside `to_backend`.
        if all(frame.f_code.co_name != "to_backend" for frame, _ in traceback.walk_stack(None)):
            report(method, program)

    def before_partitioning(make_manager: Function) -> Function:
        def report_and_make(partitioner: Any, aten_programs: Any, *args: Any, **kwargs: Any) -> Any:
            for method, program in aten_programs.items():
                report_outermost(method, program)
            return call_out(make_manager, partitioner, aten_programs, *args, **kwargs)

        return report_and_make

    def before_decomposing(decompose: Function) -> Function:
        def report_and_decompose(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
            # Decomposing is the first thing that `to_edge` does with its program.
            if (caller := sys._getframe(1)).f_code.co_name == "to_edge":
                report_outermost(caller.f_locals["name"], program)
            return call_out(decompose, program, *args, **kwargs)

        return report_and_decompose

    with (
        patched(
            "executorch.exir.program._program:_gen_edge_manager_for_partitioners",
            before_partitioning,
        ),
        patched("torch.export:ExportedProgram.run_decompositions", before_decomposing),
    ):
        yield


_META_KEY = "pytest_delegation_rejection"


def rejection_of(node: Node) -> str:
    """The reason on one line, or "" if none was noted."""
    return " ".join(node.meta.get(_META_KEY, "").split())


@contextmanager
def rejections_noted() -> Iterator[None]:
    """Keep a partitioner's first reason against a node, which upstream only logs."""

    def noting(report: Callable[..., None]) -> Callable[..., None]:
        def note(reporter: object, node: Node, reason: str) -> None:
            node.meta.setdefault(_META_KEY, str(reason))
            report(reporter, node, reason)

        return note

    with (
        patched("executorch.exir.backend.utils:WhyNoPartitionReporter.report_reject", noting),
        patched("executorch.exir.backend.utils:WhyNoPartition.__call__", noting),
    ):
        yield


def partitions_reported(report: Callable[[ExportedProgram], None]) -> AbstractContextManager[Any]:
    """Call `report` with the tagged program, long before the backend has compiled its part."""

    def reporting(partition: Function) -> Function:
        def partition_and_report(partitioner: Any, program: ExportedProgram) -> Any:
            result = call_out(partition, partitioner, program)
            report(result.tagged_exported_program)
            return result

        return partition_and_report

    return patched("executorch.exir.backend.partitioner:Partitioner.__call__", reporting)


class Serialization(NamedTuple):
    edge: Any
    # Serializing changes `edge` in place, into ops that torch cannot run.
    edge_before: Any
    manager: Any


def copy_of_edge(edge: Any) -> Any:
    """Serializing changes an `EdgeProgramManager` in place, into ops that torch cannot run."""
    values: list[Any] = []
    copies: dict[int, Any] = {}
    for program in map(edge.exported_program, edge.methods):
        # A delegate holds the graph that it was made from, which nothing changes.
        modules = program.graph_module.modules()
        copies |= {id(m): copy.copy(m) for m in modules if hasattr(m, "processed_bytes")}
        values += [*program.state_dict.values(), *program.constants.values()]
        values += tree_leaves([list(node.meta.values()) for node in program.graph.nodes])
    # A buffer that was written to with gradients on can be copied only without its history.
    tracked = (each for each in values if isinstance(each, Tensor) and not each.is_leaf)
    return copy.deepcopy(edge, copies | {id(each): each.detach().clone() for each in tracked})


def serializations_reported(report: Callable[[Serialization], None]) -> AbstractContextManager[Any]:
    """Call `report` after each `to_executorch`, with the edge program as it was before."""

    def reporting(serialize: Function) -> Function:
        def serialize_and_report(edge: Any, *args: Any, **kwargs: Any) -> Any:
            before = copy_of_edge(edge)
            manager = call_out(serialize, edge, *args, **kwargs)
            report(Serialization(edge, before, manager))
            return manager

        return serialize_and_report

    return patched("executorch.exir:EdgeProgramManager.to_executorch", reporting)


# The compiler with which ExecuTorch reads and writes `.pte` files.


@contextmanager
def flatc_found() -> Iterator[None]:
    """ExecuTorch 1.1 looks for its own `flatc` on PATH, so only in an activated venv."""
    bundled = files("executorch.data.bin") / "flatc"
    with environment_restored():
        if bundled.is_file():
            os.environ.setdefault("FLATC_EXECUTABLE", str(bundled))
        yield
