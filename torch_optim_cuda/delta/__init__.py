"""The delta rule: its optimizer, its layer, and the factored gradient that passes between them."""

from .optimizer import DeltaRule

__all__ = ["DeltaRule"]
