"""The user's own `lower` function, in place of the quantize and lower stages."""
