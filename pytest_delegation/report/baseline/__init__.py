"""Is the program no worse than before? The baseline file, and comparisons with it."""
