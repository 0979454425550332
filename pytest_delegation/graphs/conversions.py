"""How the names of the ops begin that convert between floats and integers.

Arm's compiler and export recipes put the Cortex-M kernels in place of the generic ones.
"""

QUANTIZE_OPS = ("quantized_decomposed.quantize_", "cortex_m.quantize_per_")
DEQUANTIZE_OPS = ("quantized_decomposed.dequantize_", "cortex_m.dequantize_per_")
