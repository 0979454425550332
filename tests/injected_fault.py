"""A fault in the Arm backend, so that tests of a mismatch need no real upstream bug.

It imports nothing of the plugin's, so it can be put under a `repro.py` as well.
"""

import functools


def _reversed(weights):
    return weights.flip(0)


def _one_weight_zeroed(weights):
    weights = weights.clone()
    weights.view(-1)[weights.int().abs().argmax()] = 0
    return weights


# By the name of a layer: what happens to the weights of its convolution.
FAULTS = {"miscompiled": _reversed, "nicked": _one_weight_zeroed}


@functools.cache
def inject():
    """From now on, the backend changes the weights of the layers with those names."""
    from executorch.backends.arm.ethosu import EthosUBackend

    preprocess = EthosUBackend.preprocess

    def faulty_preprocess(program, compile_specs):
        for node in program.graph.nodes:
            for layer, fault in FAULTS.items():
                if "convolution" in node.name and layer in str(node.meta.get("nn_module_stack")):
                    name = program.graph_signature.inputs_to_buffers[node.args[1].args[0].name]
                    values = program.state_dict if name in program.state_dict else program.constants
                    values[name] = fault(values[name])
        return preprocess(program, compile_specs)

    EthosUBackend.preprocess = staticmethod(faulty_preprocess)
