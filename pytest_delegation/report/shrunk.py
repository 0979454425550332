"""The paragraph on the smallest part that fails alike, or on how to find it."""

from ..records.result import Result
from .wording import counted, indented

_MOST_LISTED = 10
_HOW = (
    "This names no op. To find the ops at fault, run again with --delegation-shrink "
    "(without pytest, the option shrink)."
)


def shrinking(result: Result) -> list[str]:
    shrunk = result.shrunk
    if shrunk is None:
        return [_HOW] * _names_no_op(result)
    count = len(shrunk.ops)
    lines = [f"It fails in the same way with only {count} of its {shrunk.ops_before} ops:"]
    if count == shrunk.ops_before:
        lines = [f"No smaller part than all of its {counted(count, 'op')} was found to fail alike:"]
    for place in shrunk.places[:_MOST_LISTED]:
        lines += indented([f"{place.op}  {place.where}".rstrip(), *indented([place.source_line])])
    if count > _MOST_LISTED:
        lines.append(f"    and {count - _MOST_LISTED} more")
    if shrunk.cut_short:
        lines.append("Shrinking stopped at its limit, so fewer may do.")
    return lines


def _names_no_op(result: Result) -> bool:
    # A finished program has no layout, and cannot be cut.
    if result.layout is None or result.cpu_ops:
        return False
    if error := result.error:
        is_lowering = error.stage in ("quantize", "lower", "serialize", "numerics")
        return is_lowering and not error.source and not error.inconclusive
    numerics = result.numerics
    return bool(numerics and not numerics.matches and not numerics.first_divergence)
