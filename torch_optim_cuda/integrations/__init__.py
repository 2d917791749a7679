"""AdaHessian inside training libraries. Each module imports its library when it is first used."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import lightning as lightning
    from . import transformers as transformers


def __getattr__(name: str) -> ModuleType:
    if name in ("lightning", "transformers"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
