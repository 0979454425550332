"""A digest of what a model computes: its ops and weights, without names, lines or layouts."""

import platform
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from ..cache.fingerprint import digest
from ..cache.opaque import Opaque
from ..graphs.exported import all_nodes, called_op, updated_buffers
from ..graphs.method import own_name
from ..isolation.blame import is_our_bug
from ..isolation.global_state import seed_all
from ..model import ModelUnderTest, in_eval_mode
from ..runtime.calls import ModelDigest
from .export import export_module


def model_digest(model: ModelUnderTest) -> ModelDigest | None:
    """None for a model that cannot be exported in the one way that all digests share."""
    methods = model.in_layout("contiguous").by_method
    try:
        programs = {name: _exported(methods[name]) for name in sorted(methods)}
    except Exception as error:
        if is_our_bug(error):
            raise
        return None
    names = model.buffer_names
    state = {own_name(name, names) for each in programs.values() for name in updated_buffers(each)}
    try:
        sha256 = digest({name: _described(each, state, names) for name, each in programs.items()})
    except Opaque:
        return None
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return ModelDigest(sha256, f"torch {torch.__version__}, {cpu}")


def _exported(model: ModelUnderTest) -> ExportedProgram:
    recipe = replace(model.recipe, strict=False)
    # Lazy layers draw their weights here.
    seed_all()
    model = replace(model, recipe=recipe, dynamic_dims=(), gradients=True)
    return export_module(in_eval_mode(model.module), model)


def _described(program: ExportedProgram, state: set[str], names: list[str]) -> Iterator[object]:
    values = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known: dict[Node, str] = {}
    inputs = calls = 0
    for node in all_nodes(program):
        target = targets.get(node.name) if node.graph is program.graph else None
        if node.op == "placeholder" and target:
            # A buffer that the model updates holds whatever its last call has left.
            name = own_name(target, names)
            known[node] = name if name in state else digest(values[target])
        elif node.op == "placeholder":
            known[node], inputs = f"input {inputs}", inputs + 1
        else:
            known[node], calls = f"call {calls}", calls + 1
            yield node.op, called_op(node), map_arg((node.args, node.kwargs), known.__getitem__)
