"""Run a lowered program on the host."""
