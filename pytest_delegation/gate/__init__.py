"""From findings to a verdict: pure functions of records."""
