"""Mirror descent, on the orthant and the simplex."""

from .optimizer import MirrorDescent

__all__ = ["MirrorDescent"]
