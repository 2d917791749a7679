"""Fused CUDA and CPU optimizers for PyTorch."""

from . import functional
from .adadelta import Adadelta
from .adahessian import AdaHessian
from .curvature import hessian_diagonal
from .lbfgs import LBFGS, Result, minimize

__all__ = [
    "LBFGS",
    "AdaHessian",
    "Adadelta",
    "Result",
    "functional",
    "hessian_diagonal",
    "minimize",
]
