"""Layers."""

from .delta.layer import DeltaLinear

__all__ = ["DeltaLinear"]
