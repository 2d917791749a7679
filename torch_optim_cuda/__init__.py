"""Fused CUDA and CPU optimizers for PyTorch."""

from . import functional
from .adadelta import Adadelta
from .adahessian import AdaHessian
from .curvature import hessian_diagonal

__all__ = ["AdaHessian", "Adadelta", "functional", "hessian_diagonal"]
