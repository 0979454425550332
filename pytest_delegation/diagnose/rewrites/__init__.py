"""Other ways to write an op, which give the same floats. Importing a module registers its own."""

# ruff: noqa: F401
from . import (
    activations,
    aliases,
    arithmetic,
    constants,
    convolution,
    normalization,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
)
from .barriers import BARRIERS
from .copies import COPIES
from .registry import REWRITES, Code, Rewrite

__all__ = ["BARRIERS", "COPIES", "REWRITES", "Code", "Rewrite"]
