"""Whether a part or a variant of a program fails as the program itself does."""

import re

from ..records.faults import faults_to_mend, unwanted_ops
from ..records.result import Result


def fails_alike(whole: Result, part: Result) -> bool:
    if whole.error:
        return _error(whole) == _error(part)
    if whole.status == "fallback":
        wanted, found = (
            [(op.title, op.reason) for op in unwanted_ops(result)] for result in (whole, part)
        )
        return wanted[0] in found if wanted else part.status == "fallback" and not found
    if faults := faults_to_mend(whole):
        return (faults[0].title, faults[0].kind) in [(f.title, f.kind) for f in part.device_faults]
    # Any wrong layer will do: in the whole, a fault may show only a few layers after its cause.
    is_wrong = part.status == "mismatch" and not part.device_faults
    return is_wrong and _lost_state(whole) == _lost_state(part)


def _error(result: Result) -> object:
    # Sizes, and the numbers in the names of nodes, change as ops are taken away.
    error = result.error
    return error and (error.stage, re.sub(r"_?\d+", "", error.message.splitlines()[0]))


def _lost_state(result: Result) -> object:
    return result.lost_buffer_updates, result.lost_initial_values
