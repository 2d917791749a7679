"""Fused CUDA and CPU optimizers for PyTorch."""

from . import functional
from .adadelta import Adadelta
from .adahessian import AdaHessian
from .curvature import hessian_diagonal
from .lbfgs import LBFGS, Result, minimize
from .mirror import MirrorDescent

__all__ = [
    "LBFGS",
    "AdaHessian",
    "Adadelta",
    "MirrorDescent",
    "Result",
    "functional",
    "hessian_diagonal",
    "minimize",
]
