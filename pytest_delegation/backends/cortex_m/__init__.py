"""A Cortex-M without an NPU. CMSIS-NN's kernels take the place of ops, with no delegate."""
