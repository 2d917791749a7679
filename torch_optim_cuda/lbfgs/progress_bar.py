"""Shows the iterations and the loss of a run, or how many problems of a batch have finished."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._lbfgs_solver import Report
from .batch import BatchRun
from .run import Run


@contextmanager
def showing(run: Run) -> Iterator[None]:
    from tqdm.auto import tqdm  # In a notebook this import is slow, and may warn.

    total = run.unfinished() if isinstance(run, BatchRun) else None
    with tqdm(desc="minimize", total=total, unit=" problems" if total else "it", miniters=0) as bar:

        def watch(report: Report) -> None:
            if isinstance(run, BatchRun):
                bar.update((total or 0) - run.unfinished() - bar.n)
            else:
                bar.set_postfix(loss=f"{report.loss:.6g}", refresh=False)
                bar.update(int(report.iterations) - bar.n)

        run.watch = watch
        yield
