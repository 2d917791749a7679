"""Sorts sparse gradients from dense ones, and takes them apart for the row-sparse op."""

from torch import Tensor

from . import functional
from ._batch import Batch
from ._tensors import check_like


def _has_even_rows(tensor: Tensor) -> bool:
    return (tensor.dim() <= 2 and not tensor.is_complex()) or tensor.is_contiguous()


def _is_row_sparse(param: Tensor, grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1 and _has_even_rows(param)


def rows_of(grad: Tensor) -> Tensor:
    rows = grad._values()
    return rows if _has_even_rows(rows) else rows.contiguous()


def check_sparse_gradient(owner: str, param: Tensor, grad: Tensor, position: int) -> None:
    what = f"gradient of parameter {position}"
    check_like(owner, what, grad, param, "the parameter", or_sparse=True)
    if _is_row_sparse(param, grad):
        try:
            functional.check_lookups([param], [grad._indices()])
        except RuntimeError as error:
            raise RuntimeError(f"{owner}: stopped at the {what}. {error}") from None


def split_by_layout(owner: str, batches: list[Batch]) -> list[Batch]:
    """Batches whose gradients are all dense or all row-sparse. Other sparse ones become dense."""
    parts = [part for batch in batches for part in _split(owner, batch)]
    # The op checks the first batch, which spares Python. A sparse gradient's check is the slower.
    return sorted(parts, key=lambda part: -len(part.grads) * (5 if part.grads[0].is_sparse else 1))


def _split(owner: str, batch: Batch) -> list[Batch]:
    dense, tables = [], []
    for i, grad in enumerate(batch.grads):
        if not grad.is_sparse:
            dense.append(i)
            continue
        param, position = batch.params[i], batch.positions[i]
        if grad.shape != param.shape:  # The op never sees this shape.
            check_sparse_gradient(owner, param, grad, position)
        if _is_row_sparse(param, grad):
            tables.append(i)
        elif batch.group["sparse_decay"] == "lazy":
            raise ValueError(
                f"{owner}: sparse_decay='lazy' needs a gradient with one sparse dimension and a "
                f"contiguous parameter, but parameter {position} has strides "
                f"{list(param.stride())} and its gradient {grad.sparse_dim()} sparse dimensions. "
                "Use sparse_decay='exact'."
            )
        else:
            batch.grads[i] = grad.to_dense()
            dense.append(i)
    if dense and tables:
        return [batch.select(dense), *batch.select(tables).split()]
    return batch.split() if tables else [batch]  # The sparse op has one set of rates.
