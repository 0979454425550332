"""Read and write a `.bpte`, which wraps a `.pte` together with test vectors for a board."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from executorch.devtools.bundled_program import schema, serialize
from executorch.devtools.bundled_program.version import BUNDLED_PROGRAM_SCHEMA_VERSION
from executorch.exir.tensor import get_scalar_type, scalar_type_enum
from torch import Tensor

from ..core.errors import DamagedProgram
from ..upstream.blame import call_out
from ..upstream.export_script import flatc_found
from .layouts import dim_order_of, from_memory, to_bytes
from .pte import damaged_if_refused, plan_named, tensor_of


@dataclass(frozen=True)
class Vector:
    """One call of a method from its initial state, and what that should return."""

    method: str
    inputs: list[Any]
    # Empty in a bundle that has inputs only.
    outputs: list[Any]


def read_bpte(data: bytes) -> tuple[bytes, list[Vector]]:
    """The `.pte` inside, and the test vectors."""
    with flatc_found(), damaged_if_refused():
        bundle = serialize.deserialize_from_flatbuffer_to_bundled_program(data)
        program = bytes(bundle.program)
        vectors = [
            Vector(suite.method_name, _values(case.inputs), _values(case.expected_outputs))
            for suite in bundle.method_test_suites or ()
            for case in suite.test_cases or ()
        ]
    # flatc reads on past the end of a truncated file.
    if not program or program not in data:
        raise DamagedProgram("the bundle ends inside its program")
    return program, vectors


def _values(stored: Sequence[Any] | None) -> list[Any]:
    return [_value(each.val) for each in stored or ()]


def _value(stored: Any) -> Any:
    if not isinstance(stored, schema.Tensor):
        return next(iter(vars(stored).values()))
    dtype, count = get_scalar_type(stored.scalar_type), math.prod(stored.sizes)
    # Upstream writes a tensor's whole storage, and the runner reads only its beginning.
    elements = torch.frombuffer(bytearray(stored.data), dtype=dtype, count=count) if count else None
    elements = torch.empty(0, dtype=dtype) if elements is None else elements
    return from_memory(elements, stored.sizes, list(map(int, stored.dim_order)))


def write_bpte(pte: bytes, program: Any, vectors: Sequence[Vector]) -> bytes:
    """`program` is the parsed `pte`. Arm's runner copies bytes, so each tensor gets its order."""
    cases: dict[str, list[Any]] = {}
    for vector in vectors:
        plan = plan_named(program, vector.method)
        inputs, outputs = (
            [_stored(value, plan.values[n].val) for value, n in zip(values, indices, strict=True)]
            for values, indices in ((vector.inputs, plan.inputs), (vector.outputs, plan.outputs))
        )
        cases.setdefault(vector.method, []).append(schema.BundledMethodTestCase(inputs, outputs))
    suites = [schema.BundledMethodTestSuite(name, own) for name, own in sorted(cases.items())]
    bundle = schema.BundledProgram(BUNDLED_PROGRAM_SCHEMA_VERSION, suites, pte)
    # Upstream's own class would take the dim order from the strides, which a dim of 1 leaves open.
    ready = SimpleNamespace(serialize_to_schema=lambda: bundle)
    with flatc_found():
        return bytes(call_out(serialize.serialize_from_bundled_program_to_flatbuffer, ready))


def _stored(value: Any, declared: Any) -> Any:
    if not isinstance(value, Tensor):
        kinds = {bool: schema.Bool, int: schema.Int, float: schema.Double}
        return schema.Value(kinds[type(value)](value))
    spec = tensor_of(declared)
    order = spec.dim_order if spec else dim_order_of(value.stride())
    content = to_bytes(value, order)
    tensor = schema.Tensor(scalar_type_enum(value.dtype), list(value.shape), content, list(order))
    return schema.Value(tensor)
