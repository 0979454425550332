"""The layouts' names, apart from `inputs.layouts` so that reading options needs no torch."""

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
