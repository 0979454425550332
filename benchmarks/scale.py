"""With SMOKE=1, every benchmark runs on the least work that still takes all its steps.

Its figures mean nothing then. tests/test_benchmarks.py does this, so that no script rots.
"""

import os


def scaled(in_full, as_smoke_test):
    return as_smoke_test if os.getenv("SMOKE") else in_full
