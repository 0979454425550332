"""Hold a finished program against the model that it should have been made from."""

from dataclasses import replace
from functools import cache, partial

from ...backends.on_host import rounding_limits
from ...backends.target import Call, HasSimulator
from ...build.graphs import graphs_of
from ...build.producers import Build, FileBuild
from ...build.reference import fixed_shapes_assumed
from ...build.requantize import requantized_per_tensor
from ...core.errors import ToolError
from ...core.findings import Findings
from ..interface import can_be_compared
from ..numerics.program_run import first_difference
from .calls import ComparedCalls
from .evidence import exact_evidence, with_evidence
from .outputs import SameModel


def check_same_model(build: Build, findings: Findings) -> Findings:
    is_compared = can_be_compared(build, findings) and not findings.unshared_buffers
    if not isinstance(build, FileBuild) or not is_compared:
        return findings
    quantized, references = build.quantized, graphs_of(build.quantized)
    floats = {name: each.as_exported for name, each in quantized.items()}
    with build.reading_the_program(), fixed_shapes_assumed(*references.values()):
        verdicts = SameModel(
            build,
            floats if any(each.float_graph for each in quantized.values()) else None,
            references,
            partial(requantized_per_tensor, build.calibrated_model, build.case, build.root),
            ComparedCalls(build),
        ).verdicts()
        evidence = exact_evidence(build)
        for name, method in build.model.methods.items():
            verdict = replace(with_evidence(verdicts[name], evidence), method=method.label)
            findings = findings.with_method(name, against_model=verdict)
            if findings.against_model is None or findings.against_model.matches:
                findings = replace(findings, against_model=verdict)
        return (
            _with_simulator(build, findings) if build.case.options.numerics == "fvp" else findings
        )


def _with_simulator(build: FileBuild, findings: Findings) -> Findings:
    """The simulator is too slow for the data. It confirms the host's run on the example."""
    program, target = build.program, build.case.target
    assert isinstance(target, HasSimulator)
    assert findings.program_run is not None
    inputs = build.boundaries["forward"].to_program(build.model.methods["forward"].example.leaves)
    simulated = target.find_simulator(build.session.options)(program).run("forward", inputs)
    build.host.reset()
    on_host = build.host.run("forward", inputs)
    calls = [Call("forward", "the example", inputs)]
    limits = cache(lambda: rounding_limits(program, build.child, calls)[0])
    if difference := first_difference(simulated, on_host, limits):
        raise ToolError(
            f"The simulator and the host's run of {program.name} disagree: {difference}. "
            "So the host's figures do not speak for it. Please report this to pytest-delegation.",
            inconclusive=True,
        )
    return replace(findings, program_run=replace(findings.program_run, simulator_agrees=True))
