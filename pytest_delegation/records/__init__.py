"""Plain data that every layer shares. Nothing here imports torch or pytest."""
