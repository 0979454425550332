"""The upstream recipe as an export script has it, with no part of the plugin."""

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def as_tuple(inputs):
    return inputs if isinstance(inputs, tuple) else (inputs,)


def quantize(model, example, spec, calibration=None, config=None):
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(config or get_symmetric_quantization_config())
    exported = torch.export.export(model, as_tuple(example), strict=True)
    prepared = prepare_pt2e(exported.module(check_guards=False), quantizer)
    for sample in [example] if calibration is None else calibration:
        prepared(*as_tuple(sample))
    return convert_pt2e(prepared)


def lower(model, example, target, *, calibration=None, config=None, quantized_io=False, **board):
    """Return the `EdgeProgramManager`. `board` holds the other arguments of the compile spec."""
    spec = EthosUCompileSpec(target, **board)
    quantized = quantize(model, example, spec, calibration, config)
    edge = to_edge_transform_and_lower(
        torch.export.export(quantized, as_tuple(example), strict=True),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    if quantized_io:
        edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    return edge
