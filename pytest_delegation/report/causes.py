"""The paragraphs of a failure that blame or clear the input's layout and batch size."""

from ..records.result import Result

_CANONICAL_COPY = "x.clone(memory_format=torch.contiguous_format)"


def layout_cause(result: Result) -> list[str]:
    if result.layout_is_cause is None or not (result.layout_is_cause or _suspects_input(result)):
        return []
    if result.best_layout == "channels_last":
        return _against_channels_last(result)
    odd = [(n, tensor) for n, tensor in enumerate(result.inputs) if not tensor.is_canonical]
    if not result.layout_is_cause:
        why = "it fails with canonical strides too" if odd else "the strides are canonical"
        return [f"The input's layout is not the cause: {why}."]
    lines = [f"The input's layout causes this: with canonical strides {_passes(result)}."]
    for position, tensor in odd:
        offset = f", storage offset {tensor.storage_offset}" if tensor.storage_offset else ""
        lines += [
            f"    input {position}, shape {tensor.shape}:",
            f"    strides {tensor.strides}{offset}, canonical {tensor.canonical_strides}",
        ]
    if any(tensor.is_contiguous for _, tensor in odd):
        lines.append("    .contiguous() leaves these strides as they are.")
    return [*lines, f"    Export with {_CANONICAL_COPY}."]


def _against_channels_last(result: Result) -> list[str]:
    if not result.layout_is_cause:
        too = " too" * (result.layout != "channels_last")
        return [f"The input's layout is not the cause: it fails in channels_last{too}."]
    lines = [f"The input's layout causes this: in channels_last {_passes(result)}."]
    for position, tensor in enumerate(result.inputs):
        if len(tensor.shape) == 4:
            mended = "x.to(memory_format=torch.channels_last)"
        elif not tensor.is_canonical:
            mended = _CANONICAL_COPY
        else:
            continue
        lines += [
            f"    input {position}, shape {tensor.shape}, strides {tensor.strides}:",
            f"    Export with {mended}.",
        ]
    return lines


def batch_cause(result: Result) -> list[str]:
    if result.batch_one_passes is None:
        return []
    if result.batch_one_passes:
        return [f"The batch size causes this: with batch 1 {_passes(result)}. Export with x[:1]."]
    return ["The batch size is not the cause: it fails with batch 1 too."] * _suspects_input(result)


def _suspects_input(result: Result) -> bool:
    """Whether a reader might blame the input, so that clearing it is worth a line."""
    # A device fault names its own cause, which can be a dim order that the input has no part in.
    if result.status == "over_budget" or (result.status == "mismatch" and result.device_faults):
        return False
    return not (result.error and result.error.stage == "export")


def _passes(result: Result) -> str:
    return "the model passes, accuracy aside" if result.shortfalls else "the model passes"
