"""Other ways to write an op, which give the same floats. Importing a module registers its own."""

# ruff: noqa: F401
from . import aliases, constants, convolution, elementwise, pooling, recurrent, reductions, shapes
from .barriers import BARRIERS, COPIES
from .registry import REWRITES, Rewrite, RewriteCode

__all__ = ["BARRIERS", "COPIES", "REWRITES", "Rewrite", "RewriteCode"]
