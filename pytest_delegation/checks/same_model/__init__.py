"""Hold a finished program against the model that it should have been made from."""

from dataclasses import replace
from functools import partial

from ...build.graphs import graphs_of
from ...build.producers import Build, FileBuild
from ...build.reference import fixed_shapes_assumed
from ...build.requantize import requantized_per_tensor
from ...core.findings import Findings
from ..interface import can_be_compared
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
        return findings
