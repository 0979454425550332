"""Compare the quantized model with the float model, and find what a loss comes from."""
