"""Make the files of one bundle."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from ...backends import installed_versions
from ...backends.on_host import host_runner, rounding_limits
from ...backends.target import Call, Target
from ...checks.costs import delegates_of
from ...checks.numerics.program_run import seeded_inputs, varies
from ...core.errors import DelegationSetupError, ToolError
from ...core.figures import all_figures
from ...core.result import Result
from ...core.warning_codes import WarningCode
from ...execute import pte
from ...execute.arms_runner import method_run_by_arms_runner, why_not_on_arms_runner
from ...execute.bpte import Vector, write_bpte
from ...execute.child import Child
from ...execute.float_io import Boundary
from ...execute.layouts import to_bytes
from ...execute.program import ModelDigest, Program
from ...execute.pte import conversions_of
from ...execute.runner import KernelFailed, NotRunnable, RunFailed, Runner
from .folders import Bundles
from .header import header, main_method_of, vectors_header

_NO_VECTORS = "The bundle has no model.bpte, since {}."


def with_bundle(
    result: Result,
    bundles: Bundles,
    program: Program,
    target: Target,
    child: Child,
    example: Mapping[str, Sequence[Any]],
    made_from: ModelDigest | None,
) -> Result:
    """Hand `bundles` the files for a result that has passed. `example` has each method's input."""
    inputs = {}
    for method, leaves in example.items():
        specs = result.interface_of(method).program_inputs
        inputs[method] = Boundary.of_inputs(specs).to_program(leaves)
    files = program.as_files()
    test, why_none, vectors = None, why_no_board_test(program), []
    try:
        vectors = _golden_vectors(program, host_runner(program, child), inputs)
        if why_none is None:
            test = board_test(program, child, vectors)
            files["model.bpte"] = write_bpte(program.pte, program.file.program, vectors)
    except NotRunnable as error:
        if why_none is None:
            why_none = f"the program does not run on the host: it has {error.need}"
            warning = WarningCode.NO_TEST_VECTORS.saying(_NO_VECTORS.format(why_none))
            result = result.with_warnings(warning)
    except ToolError as error:
        raise DelegationSetupError(f"The bundle's test vectors cannot be made. {error}") from None
    listed, raw = _as_files(program, vectors)
    files |= {**raw, "vectors.h": vectors_header(listed, raw).encode()} if raw else {}
    files["model.h"] = header(program, result, bundles.next_name(result), inputs).encode()
    manifest = _manifest(program, target, result, made_from) | {
        "test_vectors": len(vectors) if test else 0,
        "vectors": listed,
        "board_test": test and {"method": test.method, "atol": test.atol, "rtol": test.rtol},
        "no_board_test": why_none,
    }
    return bundles.add(result, files, manifest)


def _as_files(
    program: Program, vectors: Sequence[Vector]
) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
    """For teams with their own runner: each vector's file names, and the files' bytes."""
    listed, files = [], {}
    for number, vector in enumerate(vectors):
        entry: dict[str, Any] = {"method": vector.method, "inputs": [], "outputs": []}
        for side, values, specs in (
            ("input", vector.inputs, program.file.inputs_of(vector.method)),
            ("output", vector.outputs, program.file.outputs_of(vector.method)),
        ):
            for position, (value, spec) in enumerate(zip(values, specs, strict=True)):
                name = f"vector{number}_{side}{position}.bin"
                if spec and value.numel():
                    files[name] = to_bytes(value, spec.dim_order)
                entry[f"{side}s"].append(name if name in files else None)
        listed.append(entry)
    return listed, files


def _manifest(
    program: Program, target: Target, result: Result, made_from: ModelDigest | None
) -> dict[str, Any]:
    found, main = asdict(result), main_method_of(program)
    interface = asdict(result.interface_of(main))
    clock = {"clock_mhz": result.estimates.clock_mhz} if result.estimates else {}
    return {
        "model": result.model,
        "model_digest": made_from and asdict(made_from),
        "target": result.target,
        "layout": result.layout,
        "versions": installed_versions(),
        "board": target.board(delegates_of(program.file.program)) | clock,
        "figures": all_figures(result),
        "main_method": main,
        **{key: interface[key] for key in ("program_inputs", "program_outputs")},
        "methods": [
            {key: each[key] for key in ("name", "cycles", "program_inputs", "program_outputs")}
            for each in found["methods"]
        ],
        **{
            key: found[key]
            for key in (
                *("kernels", "missing_kernels", "memory"),
                *("program_run", "firmware", "against_model", "state", "warnings"),
            )
        },
    }


# The `.bpte` with which Arm's runner tests a board, and the tolerances that it needs.


# The runner's build takes 0 for "not set", and then uses 0.01.
_RTOL = 1e-6
# For a float output without steps, as a share of its largest value.
_FLOAT_SHARE = 1e-4


@dataclass(frozen=True)
class BoardTest:
    """The runner makes the first call of `method`, and compares floats within these."""

    method: str
    atol: float
    rtol: float


def why_no_board_test(program: Program) -> str | None:
    """Why Arm's runner could never pass the program, or would pass it with a dead NPU."""
    plan = method_run_by_arms_runner(program)
    first = f"Arm's runner tests only the first method, {plan.name}, which"
    outputs = [pte.tensor_of(plan.values[index].val) for index in plan.outputs]
    if not outputs or None in outputs:
        return f"{first} returns something else than tensors"
    if not (plan.delegates or any(op.name.startswith("cortex_m::") for op in plan.operators)):
        return f"{first} runs nothing on the device"
    return why_not_on_arms_runner(program)


def board_test(program: Program, child: Child, vectors: Sequence[Vector]) -> BoardTest:
    plan = method_run_by_arms_runner(program)
    tested = next(each for each in vectors if each.method == plan.name)
    conversions = conversions_of(program.file.program, plan, "output")
    (rounding,) = rounding_limits(
        program, child, [Call(plan.name, "the test vector", tested.inputs)]
    )
    # By float output: what shows a single wrong step, and what another CPU's rounding can do.
    finest, needed = [], [0.0]
    for output, conversion, limit in zip(tested.outputs, conversions, rounding, strict=True):
        if output.is_floating_point() and output.numel():
            largest = float(output.nan_to_num(0.0, 0.0, 0.0).abs().max())
            finest.append(conversion.scale / 2 if conversion else _FLOAT_SHARE * largest)
            needed.append(limit if conversion else max(limit, finest[-1]))
    atol = max(min(finest, default=0.0), *needed) or _RTOL
    return BoardTest(plan.name, float(f"{atol:.3g}"), _RTOL)


def _golden_vectors(
    program: Program, host: Runner, example: Mapping[str, list[Any]]
) -> list[Vector]:
    """None of the user's data but the example goes in, since the bundle is handed on."""
    parsed, vectors = program.file.program, []
    for plan in pte.computing_plans(parsed):
        calls: Sequence[list[Any]] = seeded_inputs(parsed, plan)
        # A board runs the first vector only, and an example of zeros would prove little.
        if (own := example.get(plan.name)) is not None:
            calls = [own, calls[0]] if varies(own) else [calls[0], own]
        found: list[Vector] = []
        for inputs in calls:
            host.reset()
            # A made-up value can be no valid index.
            with suppress(*(() if inputs is own else (RunFailed, KernelFailed))):
                found.append(Vector(plan.name, inputs, host.run(plan.name, inputs)))
        if not found:
            raise NotRunnable(f"a method {plan.name} that takes none of the made-up inputs")
        vectors += found[:2]
    # A method without outputs returns None, and leaves nothing to compare.
    vectors = [each for each in vectors if any(output is not None for output in each.outputs)]
    for vector in vectors:
        if not all(isinstance(x, Tensor | int | float) for x in (*vector.inputs, *vector.outputs)):
            raise NotRunnable("an input or output that is no tensor or number")
    return vectors
