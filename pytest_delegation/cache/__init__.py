"""Findings of earlier cases and runs, and the keys that say when they still hold."""
