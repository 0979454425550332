"""Run a lowered program and compare it with the quantized model."""
