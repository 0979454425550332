"""Findings of earlier lowerings, and the keys under which they are valid."""
