"""Search for the cheapest way to get back the accuracy that quantization has taken."""
