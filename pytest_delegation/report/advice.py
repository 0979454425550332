"""What mends a failure only by changing the model's inputs or outputs, and so cannot be tried."""

from collections.abc import Iterator

from ..records.faults import unwanted_ops
from ..records.policy import op_family
from ..records.result import FLOAT_STATE, Result
from .wording import indented

_MASKING = {"aten.where", "aten.masked_fill", "aten.logical_not", "aten.bitwise_not"}


def untried_advice(result: Result) -> list[str]:
    is_mended = any(fix.kind == "rewrite" and fix.status == "delegated" for fix in result.fixes)
    advice = [] if is_mended else indented(_advice(result))
    return (
        ["Not tried, since it changes what the model takes or returns:", *advice] if advice else []
    )


def _advice(result: Result) -> Iterator[str]:
    unwanted = unwanted_ops(result)
    names = {op_family(op.op) for op in unwanted} | {op.decomposed_from for op in unwanted}
    is_converted = any(str(op.reason).endswith(FLOAT_STATE) for op in unwanted)
    if is_converted or result.lost_buffer_updates or result.lost_initial_values:
        yield "Take the state as an input, and return the new state as an output."
    if names & {"embedding", "aten.embedding"}:
        yield (
            "Look the embedding up before the model, or take one-hot rows and use a Linear. "
            "A U85 also takes ids of dtype int32."
        )
    if names & _MASKING and any(tensor.dtype == "bool" for tensor in result.inputs):
        yield (
            "Take the mask as floats of 0 and 1, and multiply by it. Before a softmax, add "
            "(mask - 1) * 20: a larger number would use up the range of int8."
        )
    if names & {"aten.argmax", "aten.argmin"}:
        yield "Return the scores, and let the firmware find the best of them."
