"""Cut a failing program down to the fewest ops that fail in the same way.

torch's `fx_minifier` does not serve: it turns weights into inputs, which the NPU takes in few ops,
has no limit on its tries, and writes a file for each.
"""
