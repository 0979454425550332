"""The layouts' names, apart from `layouts` so that collection needs no torch."""

LAYOUT_NAMES = (
    "given",
    "contiguous",
    "permute",
    "repacked",
    "channels_last",
    "transpose",
    "batch_slice",
    "crop_slice",
    "step_slice",
)
