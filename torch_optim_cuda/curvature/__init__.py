"""Estimates of the Hessian's diagonal by Hutchinson's method."""

from .diagonal import hessian_diagonal

__all__ = ["hessian_diagonal"]
