"""Changes to a quantizer that can bring accuracy back.

A fix shows the text of these functions, with the helpers and imports that they name, and that
text is what is tried. So they use nothing of this package. Each gives the quantizer a subclass,
through which it does its work inside `prepare_pt2e`.

Neither torchao nor ExecuTorch has any of these for PT2E graphs. NNCF corrects biases, but only
inside its own `quantize_pt2e`, which would take the place of the user's export script.
"""

import copy
import dataclasses
import operator
from typing import Any

import torch
from torchao.quantization.pt2e import MinMaxObserver


def watch(model: Any, samples: Any, look: Any) -> None:
    """Run a copy of the model, and call look(node, args, result) after each op."""

    class Watcher(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            look(node, self.fetch_args_kwargs_from_env(node)[0], result)
            return result

    watcher = Watcher(copy.deepcopy(model), graph=model.graph)
    with torch.no_grad():
        for sample in samples:
            watcher.run(*sample)


def op_of(node: Any) -> str:
    return getattr(node.target, "__name__", "").split(".")[0].rstrip("_")


def is_layer(node: Any) -> bool:
    """Whether it is a convolution or a linear layer with weights of its own."""
    is_own = (each.op == "get_attr" and len(each.users) == 1 for each in node.all_input_nodes[1:])
    return op_of(node) in ("conv1d", "conv2d", "linear") and all(is_own)


def by_channel(layer: Any, tensor: Any) -> Any:
    dim = {"linear": -1, "conv1d": -2, "conv2d": -3}[op_of(layer)]
    return tensor.movedim(dim, 0).reshape(tensor.shape[dim], -1)


def read(model: Any, node: Any) -> Any:
    return operator.attrgetter(node.target)(model).detach()


def write(model: Any, node: Any, tensor: Any) -> None:
    """Replace a weight or a bias. The float model keeps the old one."""
    path, _, name = node.target.rpartition(".")
    setattr(model.get_submodule(path), name, torch.nn.Parameter(tensor.contiguous()))


def factors_for(model: Any, samples: Any, layers: Any) -> Any:
    """What makes each channel of the layers' inputs half as loud as the loudest."""
    peaks: dict[Any, Any] = {}

    def look(node: Any, args: Any, result: Any) -> None:
        if node in layers:
            peak = by_channel(node, args[0]).abs().amax(1)
            peaks[node] = peak.maximum(peaks.get(node, peak))

    watch(model, samples, look)
    return {n: torch.where(p > 0, p.max() / p / 2, 1).clamp(1, 1024) for n, p in peaks.items()}


def divide_weights(model: Any, layer: Any, factors: Any) -> None:
    weight = read(model, layer.args[1])
    width = weight.shape[1]
    grouped = weight.reshape(len(factors) // width, -1, width, weight[0, 0].numel())
    write(model, layer.args[1], (grouped / factors.view(-1, 1, width, 1)).reshape(weight.shape))


def layer_before(layer: Any) -> Any:
    """The layer that only this one reads, if a factor can pass the ops between them."""
    node = layer.args[0]
    passes = ("relu", "relu6", "hardtanh", "leaky_relu", "dropout", f"max_pool{op_of(layer)[-2:]}")
    while op_of(node) in passes and len(node.users) == 1:
        node = node.args[0]
    is_alike = is_layer(node) and op_of(node) == op_of(layer)
    return node if is_alike and len(node.users) == 1 else None


def even_out_channels(quantizer: Any, samples: Any) -> None:
    """Make each layer's quiet channels louder, and let the next layer's weights undo that."""

    class Evened(type(quantizer)):  # type: ignore[misc]
        def transform_for_annotation(self, model: Any) -> Any:
            readers = set(filter(layer_before, filter(is_layer, model.graph.nodes)))
            for layer, factors in factors_for(model, samples, readers).items():
                divide_weights(model, layer, factors)
                for node in layer_before(layer).all_input_nodes[1:]:
                    write(model, node, (read(model, node).movedim(0, -1) * factors).movedim(-1, 0))
            return super().transform_for_annotation(model)

    quantizer.__class__ = Evened


def even_out_inputs(quantizer: Any, samples: Any) -> None:
    """Multiply an input's quiet channels, and let the first layer's weights undo that."""

    class Evened(type(quantizer)):  # type: ignore[misc]
        def transform_for_annotation(self, model: Any) -> Any:
            graph = model.graph
            firsts = {n for n in graph.nodes if is_layer(n) and n.args[0].op == "placeholder"}
            for layer, factors in factors_for(model, samples, firsts).items():
                divide_weights(model, layer, factors)
                x, name = layer.args[0], f"{layer.name}_factors"
                ones = [1] * (read(model, layer.args[1]).ndim - 2)
                model.register_buffer(name, factors.view(-1, *ones))
                with graph.inserting_before(layer):
                    constant = graph.get_attr(name)
                    product = graph.call_function(torch.ops.aten.mul.Tensor, (x, constant))
                constant.meta["val"] = x.meta["val"].new_empty(len(factors), *ones)
                product.meta["val"] = x.meta["val"]
                layer.replace_input_with(x, product)
            return super().transform_for_annotation(model)

    quantizer.__class__ = Evened


def level_norm_inputs(quantizer: Any) -> None:
    """Divide each row by its peak before a layer norm, so that no quiet row's squares round to 0.

    The norm undoes any such factor, and with it the factor's own rounding.
    """
    aten = torch.ops.aten

    class Levelled(type(quantizer)):  # type: ignore[misc]
        def transform_for_annotation(self, model: Any) -> Any:
            for norm in [node for node in model.graph.nodes if op_of(node) == "layer_norm"]:
                x, dims = norm.args[0], list(range(-len(norm.args[1]), 0))
                factors = x
                for op, *args in (
                    (aten.abs.default,),
                    (aten.amax.default, dims, True),
                    (aten.clamp.default, 2**-6),
                    (aten.reciprocal.default,),
                    # The variance then fills a 16-bit range, and so the table of its rsqrt.
                    (aten.mul.Tensor, 16.0),
                ):
                    factors = call_before(norm, op, factors, *args)
                norm.replace_input_with(x, call_before(norm, aten.mul.Tensor, x, factors))
            return super().transform_for_annotation(model)

    quantizer.__class__ = Levelled


def clamp_earlier(quantizer: Any) -> None:
    """Clamp a tensor where it is computed, so that its range covers only the values that last."""

    class Clamped(type(quantizer)):  # type: ignore[misc]
        def transform_for_annotation(self, model: Any) -> Any:
            for clamp in list(model.graph.nodes):
                if source := source_of_clamp(clamp):
                    (reader,) = source.users
                    early = call_before(
                        reader, torch.ops.aten.hardtanh.default, source, *limits_of(clamp)
                    )
                    early.meta = {**source.meta, "val": early.meta["val"]}
                    reader.replace_input_with(source, early)
            return super().transform_for_annotation(model)

    quantizer.__class__ = Clamped


def limits_of(node: Any) -> Any:
    """The two numbers between which the node clamps, if it does."""
    defaults = {"clamp": (None, None), "clip": (None, None), "hardtanh": (-1, 1), "relu6": (0, 6)}
    limits: Any = (*node.args[1:], *defaults.get(op_of(node), ())[len(node.args) - 1 :])
    is_clamp = op_of(node) in defaults and all(isinstance(n, int | float) for n in limits)
    return is_clamp and [float(n) for n in limits]


def source_of_clamp(clamp: Any) -> Any:
    """The op whose values reach a clamp through ops that only move them, or pick the largest."""
    moves = ["view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "slice"]
    moves += ["contiguous", "upsample_nearest2d", "pixel_shuffle", "max_pool2d", "dropout"]
    if not limits_of(clamp):
        return None
    node = clamp.args[0]
    while op_of(node) in moves and len(node.users) == 1:
        node = node.args[0]
    is_computed = node.op == "call_function" and len(node.users) == 1
    # Only behind a convolution, a linear layer or a sum does the quantizer fuse a hardtanh.
    is_late = node is not clamp.args[0] or op_of(clamp) in ("clamp", "clip")
    return node if is_computed and is_late and not limits_of(node) else None


def call_before(node: Any, op: Any, *args: Any) -> Any:
    """A new op, in the module of the node that follows it."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, args)
    with args[0].meta["val"].fake_mode:
        value = op(*torch.fx.map_arg(args, lambda each: each.meta["val"]))
    new.meta = {**node.meta, "val": value}
    return new


def correct_biases(quantizer: Any, samples: Any) -> None:
    """Round the weights now, and give each bias what that takes from its channel on average."""

    class Corrected(type(quantizer)):  # type: ignore[misc]
        def prepare_obs_or_fq_callback(self, model: Any, observers: Any) -> None:
            super().prepare_obs_or_fq_callback(model, observers)
            rounded = {}
            for node in filter(is_layer, model.graph.nodes):
                if any(node.args[2:3]) and (observer := observers.get((node.args[1], node))):
                    weight, most = observer(read(model, node.args[1])), observer.quant_max
                    scale = observer.calculate_qparams()[0].view(-1, *[1] * (weight.ndim - 1))
                    rounded[node] = (weight / scale).round().clamp(-most, most) * scale
            shifts: dict[Any, list[Any]] = {node: [] for node in rounded}

            def look(node: Any, args: Any, result: Any) -> None:
                if node in rounded:
                    lost = result - node.target(args[0], rounded[node], *args[2:], **node.kwargs)
                    shifts[node].append(by_channel(node, lost).mean(1))

            watch(model, samples, look)
            for node, weight in rounded.items():
                bias = read(model, node.args[2]) + torch.stack(shifts[node]).mean(0)
                write(model, node.args[1], weight)
                write(model, node.args[2], bias)

    quantizer.__class__ = Corrected


def lower_the_floor(quantizer: Any, floor: float) -> None:
    """Let scales be as small as this. Observers call it eps."""

    class Finer(type(quantizer)):  # type: ignore[misc]
        def prepare_obs_or_fq_callback(self, model: Any, observers: Any) -> None:
            for observer in observers.values():
                if hasattr(observer, "eps"):
                    observer.eps = observer.eps.clamp(max=floor)
            super().prepare_obs_or_fq_callback(model, observers)

    quantizer.__class__ = Finer


def share_scales(quantizer: Any, state: dict[int, int]) -> None:
    """Have each input in `state` take the scale of its output, which then covers both."""

    class Shared(type(quantizer)):  # type: ignore[misc]
        def prepare_obs_or_fq_callback(self, model: Any, observers: Any) -> None:
            super().prepare_obs_or_fq_callback(model, observers)
            inputs = model.graph.find_nodes(op="placeholder")
            outputs = model.graph.output_node().args[0]
            for given, returned in state.items():
                kept, node = observers[outputs[returned]], inputs[given]
                for place in (node, *((node, user) for user in node.users)):
                    own = observers.get(place, kept)
                    own.forward, own.calculate_qparams = kept.forward, kept.calculate_qparams

    quantizer.__class__ = Shared


class PercentileObserver(MinMaxObserver):  # type: ignore[misc]
    """Clips the highest and the lowest 0.1 % of the values."""

    def forward(self, x: Any) -> Any:
        values = x.detach().flatten()
        picks = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
        self.seen: Any = [*getattr(self, "seen", ()), values[picks[:4096]]]
        return x

    def calculate_qparams(self) -> Any:
        values = torch.cat(self.seen).sort().values
        rare = len(values) // 1000
        super().forward(values[[rare, -1 - rare]])
        return super().calculate_qparams()


def observe_with(quantizer: Any, observer: Any) -> None:
    """Have this observer find the range of each activation."""

    def changed(spec: Any, source: Any) -> Any:
        if source.op == "get_attr" or not hasattr(spec, "observer_or_fake_quant_ctr"):
            return spec
        eps = float(spec.observer_or_fake_quant_ctr().eps)
        return dataclasses.replace(spec, observer_or_fake_quant_ctr=observer.with_args(eps=eps))

    class Observed(type(quantizer)):  # type: ignore[misc]
        def annotate(self, model: Any) -> Any:
            super().annotate(model)
            for node in model.graph.nodes:
                if notes := node.meta.get("quantization_annotation"):
                    inputs = notes.input_qspec_map or {}
                    notes.input_qspec_map = {each: changed(inputs[each], each) for each in inputs}
                    notes.output_qspec = changed(notes.output_qspec, node)
            return model

    quantizer.__class__ = Observed
