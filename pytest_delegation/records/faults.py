"""What a result says is at fault in a program."""

from .policy import op_family
from .result import CpuOp, DeviceFault, Divergence, Findings, Result


def is_broken(result: Result) -> bool:
    """Whether some of its ops are to blame. Accuracy and budgets belong to the whole model."""
    return result.status in ("fallback", "mismatch", "error")


def target_has_delegates(findings: Findings) -> bool:
    """False for one that has optimized kernels in their place."""
    return findings.optimized_ops is None


def uses_the_device(findings: Findings) -> bool:
    """Whether any of the program runs in a delegate or an optimized kernel."""
    return bool(findings.delegates or findings.optimized_ops)


def unwanted_ops(result: Result) -> tuple[CpuOp, ...]:
    """Those on the CPU that `allow` does not cover."""
    return tuple(op for op in result.cpu_ops if not op.allowed)


def allowed_families(findings: Findings) -> set[str]:
    """Of the ops on the CPU that `allow` covers."""
    return {op_family(op.op) for op in findings.cpu_ops if op.allowed}


def faults_to_mend(findings: Findings) -> tuple[DeviceFault, ...]:
    """The device faults, less those of ops that have to leave the CPU anyway."""
    unwanted = {op_family(op.op) for op in findings.cpu_ops if not op.allowed}
    return tuple(
        fault
        for fault in findings.device_faults
        # The op of a delegate's lost tensor is on the NPU, whatever others of its name are.
        if fault.kind == "interface" or op_family(fault.op) not in unwanted
    )


def wrong_layer(result: Result) -> Divergence | None:
    return result.numerics.first_divergence if result.numerics else None
