"""Names the extra that brings a missing library."""

from importlib.util import find_spec


def require(extra: str, *libraries: str) -> None:
    for library in libraries:
        if find_spec(library) is None:
            raise ModuleNotFoundError(
                f"torch_optim_cuda.integrations.{extra} needs {library}, which is not installed. "
                f'Install it, or from a clone the extra: pip install ".[{extra}]"',
                name=library,
            )
