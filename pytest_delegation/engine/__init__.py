"""Export, quantize, lower and run a model, and say what was found. It passes no verdict."""
