"""Compare what a lowered program computes with the quantized model."""
