"""Hold the interpreter against TensorFlow Lite's reference kernels, which share nothing with TOSA.

Vela compiles `.tflite` files too, and Arm aims at the bits of those kernels. The models are drawn
from seeds, and any files that are named are added. It needs: pip install ai-edge-litert
"""

import argparse
import random
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from commands import PRODUCTS
from pytest_delegation.backends.ethos_u import vela
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.child import Child
from pytest_delegation.execute.npu.interpreter import NpuProgram, run

COMPILERS = {
    "U55-128": ("u55", 128, []),
    "U55-128, legacy core": ("u55", 128, ["--debug-force-legacy-core"]),
    "U65-512": ("u65", 512, []),
    "U85-256": ("u85", 256, []),
}
OPS = [
    *("CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
    *("ADD", "SUB", "MUL", "LEAKY_RELU", "SOFTMAX"),
]
ONLY_INT8 = ["LOGISTIC", "TANH", "HARD_SWISH"]


def filled(record, **fields):
    vars(record).update(fields)
    return record


class Drawn:
    """A chain of a few quantized ops, as a `.tflite` file."""

    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.is_wide = self.draw.random() < 0.3
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [tfl.BufferT()]
        sizes = [self.draw.choice([3, 8, 13, 20]) for _ in range(2)]
        self.values = [self.activation([1, *sizes, self.draw.choice([1, 3, 16, 21, 40])])]
        for _ in range(self.draw.randint(1, 4)):
            self.append(self.draw.choice(OPS if self.is_wide else OPS + ONLY_INT8))

    def tensor(self, shape, dtype, scales, zero_point=0, content=None, axis=0):
        quantization = filled(tfl.QuantizationParametersT(), scale=list(scales))
        filled(quantization, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis)
        self.buffers.append(tfl.BufferT())
        if content is not None:
            self.buffers[-1].data = np.frombuffer(content.astype(dtype).tobytes(), np.uint8)
        tensor = filled(tfl.TensorT(), shape=list(shape), quantization=quantization)
        filled(tensor, type=getattr(tfl.TensorType, dtype.upper()), name=f"t{len(self.tensors)}")
        self.tensors.append(filled(tensor, buffer=len(self.buffers) - 1))
        return len(self.tensors) - 1

    def activation(self, shape, scale=None, zero_point=None):
        if scale is None:
            scale = self.draw.uniform(0.02, 0.1) / (256 if self.is_wide else 1)
            zero_point = 0 if self.is_wide else self.draw.randint(-40, 40)
        return self.tensor(shape, "int16" if self.is_wide else "int8", [scale], zero_point)

    def append(self, op):
        x, draw = self.values[-1], self.draw
        shape, given = list(self.tensors[x].shape), self.tensors[x].quantization
        inputs, options, fixed = [x], None, ()
        if "2D" in op:
            kernel, stride = draw.choice([1, 2, 3]), draw.choice([1, 1, 2])
            shape[1:3] = [-(-size // stride) for size in shape[1:3]]
            options = tfl.Pool2DOptionsT()
            if "CONV" in op:
                options = tfl.Conv2DOptionsT() if op == "CONV_2D" else tfl.DepthwiseConv2DOptionsT()
                inputs += self.weights(op, shape, kernel, given.scale[0])
            else:
                fixed = given.scale[0], given.zeroPoint[0]
            filled(options, strideW=stride, strideH=stride, depthMultiplier=1)
            filled(options, filterWidth=kernel, filterHeight=kernel)
        elif op in ("ADD", "SUB", "MUL"):
            inputs.append(draw.choice([v for v in self.values if self.tensors[v].shape == shape]))
            options = filled(getattr(tfl, f"{op.title()}OptionsT")(), potScaleInt16=False)
        elif op == "LEAKY_RELU":
            options = filled(tfl.LeakyReluOptionsT(), alpha=0.2)
        elif op == "SOFTMAX":
            options = filled(tfl.SoftmaxOptionsT(), beta=1.0)
            fixed = (2**-15, 0) if self.is_wide else (2**-8, -128)
        else:
            fixed = {"LOGISTIC": (2**-8, -128), "TANH": (2**-7, 0)}.get(op, ())
        self.values.append(self.activation(shape, *fixed))
        code = getattr(tfl.BuiltinOperator, op)
        self.codes.append(filled(tfl.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=code))
        operator = filled(tfl.OperatorT(), inputs=inputs, outputs=self.values[-1:])
        if options:
            kind = getattr(tfl.BuiltinOptions, type(options).__name__.removesuffix("T"))
            filled(operator, builtinOptions=options, builtinOptionsType=kind)
        self.operators.append(filled(operator, opcodeIndex=len(self.codes) - 1))

    def weights(self, op, shape, kernel, input_scale):
        """The weights and the bias. `shape` gets the output's channels."""
        own, axis = (1, kernel, kernel, shape[3]), 3
        if op == "CONV_2D":
            own, axis = (self.draw.choice([1, 8, 19, 48]), *own[1:]), 0
        shape[3] = channels = own[axis]
        scales = self.numbers.uniform(0.5, 1, channels) / 100 / (np.prod(own) / channels) ** 0.5
        weights = self.numbers.integers(-127, 128, own)
        bias, bias_type = self.numbers.integers(-999, 999, channels), ["int32", "int64"]
        return [
            self.tensor(own, "int8", scales, content=weights, axis=axis),
            self.tensor([channels], bias_type[self.is_wide], scales * input_scale, content=bias),
        ]

    def __bytes__(self):
        graph = filled(tfl.SubGraphT(), tensors=self.tensors, operators=self.operators, name="main")
        filled(graph, inputs=self.values[:1], outputs=self.values[-1:])
        model = filled(tfl.ModelT(), version=3, subgraphs=[graph], buffers=self.buffers)
        builder = flatbuffers.Builder()
        builder.Finish(filled(model, operatorCodes=self.codes).Pack(builder), b"TFL3")
        return bytes(builder.Output())


def on_reference_kernels(content):
    """Seeded inputs over their whole range, and the outputs for them, as bytes."""
    model = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    model.allocate_tensors()
    numbers, inputs = np.random.default_rng(0), []
    for each in model.get_input_details():
        limits = np.iinfo(each["dtype"])
        inputs.append(numbers.integers(limits.min, limits.max, each["shape"], each["dtype"]))
        model.set_tensor(each["index"], inputs[-1])
    model.invoke()
    outputs = [model.get_tensor(each["index"]) for each in model.get_output_details()]
    return [each.tobytes() for each in inputs], outputs


def verdict(child, content, product, macs, flags):
    inputs, expected = on_reference_kernels(content)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.tflite")).write_bytes(content)
        arguments = [
            *(f"--accelerator-config=ethos-{product}-{macs}", "--config=Arm/vela.ini", *flags),
            *(f"--system-config={PRODUCTS[product][2]}", "--memory-mode=Shared_Sram"),
            *("--output-format=raw", f"--output-dir={folder}", str(file)),
        ]
        try:
            child.call("Vela", vela.run_vela, arguments)
        except ToolError:
            return "not all on the NPU", None
        compiled = list(Path(folder).glob("*.npz"))
        if len(compiled) != 1 or "CPU operators = 0" not in child.output:
            return "not all on the NPU", None
        outcome = run(NpuProgram.from_vela(compiled[0]), inputs)
    if outcome.unknown or outcome.fault:
        return ("FAULT" if outcome.fault else "not run"), outcome.unknown or outcome.fault
    steps = max(
        np.abs(np.frombuffer(found, wanted.dtype) - wanted.ravel().astype(np.int64)).max()
        for found, wanted in zip(outcome.outputs, expected, strict=True)
    )
    return ("DIFFERS", f"by {steps} steps") if steps else ("exact", None)


def main(models, files):
    contents = {f"seed {seed}": bytes(Drawn(seed)) for seed in range(models)}
    contents |= {file.name: file.read_bytes() for file in files}
    with closing(Child(timeout=300)) as child:
        for compiler, settings in COMPILERS.items():
            counts = Counter()
            for name, content in contents.items():
                found, words = verdict(child, content, *settings)
                counts[found] += 1
                if words:
                    print(f"    {name}: {found} {words}", flush=True)
            print(f"{compiler}:", ", ".join(f"{n} {found}" for found, n in counts.most_common()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="quantized .tflite files")
    parser.add_argument("--models", type=int, default=200, help="how many are drawn")
    arguments = parser.parse_args()
    main(arguments.models, arguments.files)
