"""Two backends that have no name among the targets. Each function imports what only it needs."""

from pytest_delegation import Backend


def openvino_partitioner():
    from executorch.backends.openvino import OpenvinoPartitioner
    from executorch.exir.backend.backend_details import CompileSpec

    return OpenvinoPartitioner([CompileSpec("device", b"CPU")])


def openvino_quantizer():
    from executorch.backends.openvino import OpenVINOQuantizer

    return OpenVINOQuantizer()


def core_ml_partitioner():
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    return CoreMLPartitioner()


# These need `pip install openvino nncf`, and run on the host.
OPENVINO = Backend("openvino", partitioner=openvino_partitioner)
OPENVINO_INT8 = Backend(
    "openvino-int8",
    partitioner=openvino_partitioner,
    quantizer=openvino_quantizer,
    fold_quantize=False,
)
# Outside macOS it only lowers.
CORE_ML = Backend("core-ml", partitioner=core_ml_partitioner)
