"""Fused CUDA and CPU optimizers for PyTorch."""

from . import functional, integrations, nn
from .adadelta import Adadelta
from .adahessian import AdaHessian
from .curvature import hessian_diagonal
from .delta import DeltaRule
from .lbfgs import LBFGS, Result, minimize
from .mirror import MirrorDescent

__version__ = "0.1.0"

__all__ = [
    "LBFGS",
    "AdaHessian",
    "Adadelta",
    "DeltaRule",
    "MirrorDescent",
    "Result",
    "functional",
    "hessian_diagonal",
    "integrations",
    "minimize",
    "nn",
]
