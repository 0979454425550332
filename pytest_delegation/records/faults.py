"""What a result says is at fault in a program."""

from .result import CpuOp, Divergence, Result


def is_broken(result: Result) -> bool:
    """Whether some of its ops are to blame. Accuracy and budgets belong to the whole model."""
    return result.status in ("fallback", "mismatch", "error")


def unwanted_ops(result: Result) -> tuple[CpuOp, ...]:
    """Those on the CPU that `allow` does not cover."""
    return tuple(op for op in result.cpu_ops if not op.allowed)


def wrong_layer(result: Result) -> Divergence | None:
    return result.numerics.first_divergence if result.numerics else None
