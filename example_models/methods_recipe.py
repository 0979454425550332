"""The upstream recipe for a program with several methods, with no part of the plugin."""

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Method(torch.nn.Module):
    """Only a `forward` can be exported."""

    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, *inputs):
        return getattr(self.model, self.name)(*inputs)


@torch.no_grad()
def lower(model, methods, target, *, calibration, shares_buffers=True):
    """Return the `ExecutorchProgramManager`. A method without calibration stays in float."""
    spec, programs = EthosUCompileSpec(target), {}
    for name, inputs in methods.items():
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        module = Method(model, name)
        if name in calibration:
            quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
            exported = torch.export.export(module, inputs, strict=True)
            prepared = prepare_pt2e(exported.module(check_guards=False), quantizer)
            for sample in calibration[name]:
                prepared(*sample)
            module = convert_pt2e(prepared)
        programs[name] = torch.export.export(module, inputs, strict=True)
    edge = to_edge_transform_and_lower(
        programs,
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    planning = MemoryPlanningPass(share_mutable_buffers=shares_buffers)
    return edge.to_executorch(
        ExecutorchBackendConfig(memory_planning_pass=planning, emit_mutable_buffer_names=True)
    )
