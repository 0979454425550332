"""A fault in the Arm backend, so that tests of a mismatch need no real upstream bug.

It imports nothing of the plugin's, so it can be put under a `repro.py` as well.
"""

import functools

import torch

# Only a delegate that holds a layer of this name is touched.
LAYER = "miscompiled"


@functools.cache
def inject():
    """From now on, the backend reverses the output channels of that layer's weights."""
    from executorch.backends.arm.ethosu import EthosUBackend

    preprocess = EthosUBackend.preprocess

    def faulty_preprocess(program, compile_specs):
        if any(LAYER in str(node.meta.get("nn_module_stack")) for node in program.graph.nodes):
            for values in (program.state_dict, program.constants):
                for name, value in values.items():
                    if value.dtype == torch.int8 and value.ndim == 4:
                        values[name] = value.flip(0)
        return preprocess(program, compile_specs)

    EthosUBackend.preprocess = staticmethod(faulty_preprocess)
