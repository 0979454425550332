"""A fault in Arm's backends, so that tests of a mismatch need no real upstream bug.

It imports nothing of the plugin's, so it can be put under a `repro.py` as well.
"""

import functools
import pkgutil

import torch


def _reversed(weights):
    return weights.flip(0)


def _one_weight_zeroed(weights):
    weights = weights.clone(memory_format=torch.contiguous_format)
    weights.view(-1)[weights.int().abs().argmax()] = 0
    return weights


# By the name of a layer: what happens to the weights of its convolution.
FAULTS = {"miscompiled": _reversed, "nicked": _one_weight_zeroed}


def _spoil(program):
    for node in program.graph.nodes:
        for layer, fault in FAULTS.items():
            if "convolution" in node.name and layer in str(node.meta.get("nn_module_stack")):
                name = program.graph_signature.inputs_to_buffers[node.args[1].args[0].name]
                values = program.state_dict if name in program.state_dict else program.constants
                values[name] = fault(values[name])
    return program


@functools.cache
def inject(backend="executorch.backends.arm.ethosu:EthosUBackend"):
    """From now on, the backend changes the weights of the layers with those names."""
    backend = pkgutil.resolve_name(backend)
    preprocess = backend.preprocess
    backend.preprocess = staticmethod(lambda program, specs: preprocess(_spoil(program), specs))


def inject_into_vgf():
    inject("executorch.backends.arm.vgf:VgfBackend")


@functools.cache
def inject_into_cortex_m():
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager

    run = CortexMPassManager.__call__
    CortexMPassManager.__call__ = lambda passes, program, *rest: run(passes, _spoil(program), *rest)
