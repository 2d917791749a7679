"""L-BFGS: the optimizer class, `minimize`, and the solver that they drive."""

from .minimize import minimize
from .optimizer import LBFGS
from .result import Result

__all__ = ["LBFGS", "Result", "minimize"]
