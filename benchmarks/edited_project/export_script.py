"""An export script that agreement.py edits, in a copy of this folder."""

import json
import logging
import os
from pathlib import Path

import export_helpers
import numpy as np
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

HERE = Path(__file__).parent
log = logging.getLogger(__name__)


def followed(model, example, flags=()):
    assert example.ndim == 4
    model.load_state_dict(torch.load(HERE / "weights.pt"))
    options = json.loads((HERE / "options.json").read_text())
    spec = EthosUCompileSpec(
        "ethos-u55-128",
        system_config="Doorbell_U55",
        memory_mode="Shared_Sram",
        config_ini=str(HERE / "board.ini"),
        extra_flags=[*flags, *options["flags"]],
    )
    per_channel = export_helpers.WEIGHTS is export_helpers.Scales.PER_CHANNEL
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config(per_channel))
    exported = torch.export.export(model.eval(), (example,), strict=True)
    prepared = prepare_pt2e(exported.module(check_guards=False), quantizer)
    for frame in torch.from_numpy(np.load(HERE / "frames.npy")).split(1):
        prepared(export_helpers.normalized(frame))
    log.info("Calibrated")
    edge = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(prepared), (example,), strict=True),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    if export_helpers.INTEGER_IO:
        edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    return edge.to_executorch(ExecutorchBackendConfig(segment_alignment=128))


def reads_the_environment(model, example):
    return followed(model, example, os.getenv("VELA_FLAGS", "").split())


def writes_its_file(model, example):
    program = followed(model, example)
    (HERE / "model.pte").write_bytes(program.buffer)
    return program
