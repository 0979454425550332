"""The baseline in a pytest run: comparing with it, updating it, and its unused entries."""
