"""L-BFGS: the optimizer class, and the solver that it drives."""

from .optimizer import LBFGS
from .result import Result

__all__ = ["LBFGS", "Result"]
