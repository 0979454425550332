"""The messages of torch, ExecuTorch and Vela that the package acts on. No other code reads them."""

from ..core.findings import Cause

# A part of each message. Tests have the real tools produce every one.
_MESSAGES = {
    # ExecuTorch's partitioner, for a write to a buffer in the middle of a partition.
    "dependency cycles": Cause.BUFFER_CYCLE,
    # ExecuTorch's passes, for the submodule that `ExportedProgram.module()` adds.
    "call_module is not supported": Cause.EXPORT_GUARDS,
    # torch's allocator, which raises a plain `RuntimeError`.
    "can't allocate memory": Cause.OUT_OF_MEMORY,
    # Vela, for a lookup table that it places past the end of the NPU's own RAM.
    "memory 'shram'": Cause.TABLE_OUTSIDE_RAM,
    # Batch norm in training mode, on a batch of one value for each channel.
    "when training": Cause.TRAINING_MODE,
    # Arm's partitioner, for an op that it has no rule for.
    "Not included in BaseTOSASupportList": Cause.UNSUPPORTED_OP,
    # `Tensor.view`.
    "view size is not compatible": Cause.VIEW_STRIDES,
}


def cause_in(message: str) -> Cause | None:
    return next((cause for part, cause in _MESSAGES.items() if part in message), None)
