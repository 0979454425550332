"""Explain a failure by evaluating variants of the model and the case."""
