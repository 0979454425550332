"""The quantize stage: prepare, calibrate, convert and export again."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from ..backends.target import PreparesForQuantizing, Target
from ..core.errors import DelegationSetupError
from ..core.warning_codes import CaseWarning, WarningCode
from ..execute.graphs.exported import as_module, schema_of
from ..execute.graphs.quantization import Originals, clipped_only
from ..execute.graphs.runnable import RunnableGraph
from ..model.data import interleaved
from ..model.model import Method, Model, Recipe
from ..upstream.blame import call_out
from ..upstream.shortcuts import forward_compiled_on_use
from .case import Case
from .export import export_module
from .files import StageFiles
from .graphs import Exported, Quantized
from .stage_errors import errors_blamed_on, method_named


def quantize(
    exported: Mapping[str, Exported], model: Model, case: Case, root: Path, files: StageFiles
) -> dict[str, Quantized]:
    """Each method is quantized on its own, but all are calibrated together."""
    target, blamed = case.target, partial(errors_blamed_on, root=root)
    with blamed("lower"):
        spec = target.compile_spec(quantized=any(e.ends_up_quantized for e in exported.values()))
    # Copied now, because the quantizer folds a factor into the weights in place.
    found = {name: unchanged(each, spec) for name, each in exported.items()}
    if not (wanted := [name for name, each in exported.items() if each.needs_quantizing]):
        return found
    with blamed("quantize"):
        # torchao prints when first imported. Import it muted, before the user's function can.
        import_module("torchao.quantization.pt2e")
    quantizers, modules = {}, {}
    for name, method in model.methods.items():
        with method_named(method.label):
            if name in wanted:
                with blamed("quantize", mute=method.quantizer is None):
                    samples = method.calibration_arguments()
                    quantizers[name] = _checked(quantizer_of(method, target, spec, samples))
            with blamed("quantize"):
                program, quantizer = exported[name].program, quantizers.get(name)
                modules[name] = _prepared(program, quantizer, method, model.recipe, target)
    with blamed("quantize"):
        _calibrate(modules, model.methods)
    for name in wanted:
        method, float_graph = model.methods[name], found[name].graph
        with method_named(method.label), blamed("quantize"):
            module, before = _converted(modules[name], target)
            program = export_module(module, method, model.recipe)
            originals = before.originals(module) if case.measures_accuracy(model) else Originals()
        files.keep_program("quantized", program, method.label)
        found[name] = Quantized(
            exported=exported[name],
            program=program,
            compile_spec=spec,
            graph=RunnableGraph(program),
            float_graph=float_graph,
            originals=originals,
            unused_settings=unused_settings(quantizers[name], float_graph, module),
        )
    return found


def unchanged(exported: Exported, spec: Any) -> Quantized:
    graph = RunnableGraph(exported.program)
    return Quantized(
        exported=exported,
        program=exported.program,
        compile_spec=spec,
        graph=graph,
        unrounded=clipped_only(exported.program) if graph.is_quantized else None,
    )


def _checked(quantizer: Any) -> Any:
    if not hasattr(quantizer, "annotate"):
        raise DelegationSetupError(
            f"The quantizer function must return a quantizer, not {type(quantizer).__name__}."
        )
    return quantizer


def quantizer_of(method: Method, target: Target, spec: Any, samples: Iterable[Any]) -> Any:
    make: Callable[..., Any] = method.quantizer or target.default_quantizer
    data = {"samples": samples} if method.quantizer_takes_samples else {}
    return call_out(make, spec, **data)


def quantized_module(
    exported: ExportedProgram, quantizer: Any, method: Method, recipe: Recipe, target: Target
) -> tuple[GraphModule, BeforeConverting]:
    """Quantize one method alone, and do not export it again."""
    prepared = _prepared(exported, quantizer, method, recipe, target)
    _calibrate({method.name: prepared}, {method.name: method})
    return _converted(prepared, target)


def _prepared(
    exported: ExportedProgram, quantizer: Any, method: Method, recipe: Recipe, target: Target
) -> GraphModule:
    """Without a quantizer, the module only writes its buffers while the others are calibrated."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    if quantizer is None:
        return as_module(exported)
    if isinstance(target, PreparesForQuantizing):
        export_again = partial(export_module, method=method, recipe=recipe)
        exported = target.before_quantizing(exported, method.example, export_again)
    with forward_compiled_on_use():
        prepared: GraphModule = call_out(prepare_pt2e, as_module(exported), quantizer)
    return prepared


def _converted(prepared: GraphModule, target: Target) -> tuple[GraphModule, BeforeConverting]:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    before = BeforeConverting(prepared)
    return call_out(convert_pt2e, prepared, fold_quantize=target.traits.fold_quantize), before


def _calibrate(prepared: Mapping[str, GraphModule], methods: Mapping[str, Method]) -> None:
    """Reset the buffers afterwards, since a stateful model is compared from its first state."""
    buffers = {name: _buffers_read_by(module) for name, module in prepared.items()}
    initial = [(each, each.clone()) for own in buffers.values() for each in own.values()]
    samples = {name: each.calibration_samples() for name, each in methods.items()}
    with torch.no_grad():
        for name, sample in interleaved(samples):
            before = {key: each.clone() for key, each in buffers[name].items() if len(methods) > 1}
            sample.pass_to(prepared[name])
            # Each method has a copy of the model, so the others are told what this one wrote.
            for key in (k for k in before if not torch.equal(before[k], buffers[name][k])):
                for own in buffers.values():
                    if key in own:
                        own[key].copy_(buffers[name][key])
        for buffer, value in initial:
            if not torch.equal(buffer, value):
                buffer.copy_(value)


def _buffers_read_by(module: GraphModule) -> dict[str, Tensor]:
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    return {name: buffer for name, buffer in module.named_buffers() if name in read}


# Name a quantizer's settings that match nothing. Upstream ignores them in silence.


def unused_settings(
    quantizer: Any, exported: RunnableGraph, converted: GraphModule
) -> tuple[CaseWarning, ...]:
    """A warning for each. One quantizer may serve several models, so it is no error."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in exported.fx.nodes)
    paths = (path.removeprefix("L['self'].") for stack in stacks for path, _ in stack.values())
    existing = {
        "module": dict.fromkeys(paths),
        "node": dict.fromkeys(node.name for node in converted.graph.nodes),
    }
    return tuple(
        _warning(kind, name, existing[kind])
        for kind, name in dict.fromkeys(_names_in(quantizer))
        if name not in existing[kind]
    )


def _names_in(quantizer: Any) -> Iterator[tuple[str, str]]:
    """Arm's quantizer wraps one that has a finder for each setting. Older ones have a table."""
    fields = vars(quantizer)
    yield from (("module", name) for name in fields.get("module_name_config", ()))
    finder = fields.get("node_finder")
    yield from (("module", name) for name in getattr(finder, "module_names", ()))
    yield from (("node", name) for name in getattr(finder, "names", ()))
    for inner in (fields.get("quantizer"), *getattr(quantizer, "quantizers", ())):
        if inner is not None:
            yield from _names_in(inner)


def _warning(kind: str, name: object, existing: Collection[str]) -> CaseWarning:
    names = [each for each in existing if each]
    # The likeliest slip is to leave out the modules around it.
    nearest = [each for each in names if each.endswith(f".{name}")]
    nearest += get_close_matches(str(name), names, n=1, cutoff=0)
    advice = f" The nearest is {nearest[0]!r}." if nearest else ""
    return WarningCode.UNUSED_QUANTIZER_SETTING.saying(
        f"set_{kind}_name({name!r}) does nothing: no {kind} that runs has this name.{advice}"
    )


# Keep what converting discards: the float values of the constants, and the observers' floors.


# The name of a node, and the position of one of its tensor arguments.
Use = tuple[str, int]


class BeforeConverting:
    def __init__(self, prepared: GraphModule) -> None:
        self._constants = _constants_of(prepared)
        floors = (getattr(module, "eps", None) for module in prepared.modules())
        self.floors = frozenset(float(floor) for floor in floors if isinstance(floor, Tensor))

    def originals(self, converted: GraphModule) -> Originals:
        """Call it before lowering, which changes the tensors that it shares with `converted`."""
        constants = {
            constant_key(rounded): exact.clone()
            for use, rounded in _constants_of(converted).items()
            if (exact := self._constants.get(use)) is not None
            and exact.shape == rounded.shape
            and not torch.equal(exact, rounded)
        }
        return Originals(constants, self.floors)


def constant_key(rounded: Tensor) -> object:
    """Another export renames the nodes, so a constant is known by its values."""
    return rounded.shape, hashlib.sha256(rounded.detach().float().numpy().tobytes()).digest()


def _constants_of(module: GraphModule) -> dict[Use, Tensor]:
    """Converting keeps the names of the nodes that compute, so a use is the same after it."""
    values: dict[Node, Any] = {}
    uses = {}
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if node.op == "get_attr":
            values[node] = attrgetter(node.target)(module)
        elif node.op == "call_module" and sources and sources[0] in values:
            # An observer passes its input on.
            values[node] = values[sources[0]]
        elif _is_pure(node) and all(source in values for source in sources):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.no_grad():
                values[node] = node.target(*args, **kwargs)
        elif node.op == "call_function":
            for position, source in enumerate(sources):
                value = values.get(source)
                if isinstance(value, Tensor) and value.is_floating_point():
                    uses[node.name, position] = value.detach()
    return uses


def _is_pure(node: Node) -> bool:
    schema = schema_of(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return bool(schema) and not schema.is_mutable and not is_random
