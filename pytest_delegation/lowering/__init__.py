"""Export, quantize and lower a model, and read the result."""
