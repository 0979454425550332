"""Compare each layer of the lowered program with the quantized model's."""
