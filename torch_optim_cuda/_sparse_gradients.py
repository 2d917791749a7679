"""Sorts sparse gradients from dense ones, and takes them apart for the row-sparse op."""

from operator import attrgetter

from torch import Tensor

from . import functional
from ._elementwise import Batch
from ._tensors import check_like
from .functional import Packed

is_sparse = attrgetter("is_sparse")


def _has_even_rows(tensor: Tensor) -> bool:
    return (tensor.dim() <= 2 and not tensor.is_complex()) or tensor.is_contiguous()


def _is_row_sparse(param: Tensor, grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1 and _has_even_rows(param)


def indices_of(grad: Tensor) -> Tensor:
    return grad._indices()[0]  # indices() and values() insist on coalesce().


def rows_of(grad: Tensor) -> Tensor:
    rows = grad._values()
    return rows if _has_even_rows(rows) else rows.contiguous()


def check_sparse_gradient(owner: str, param: Tensor, grad: Tensor, position: int) -> None:
    what = f"gradient of parameter {position}"
    check_like(owner, what, grad, param, "the parameter", or_sparse=True)
    if _is_row_sparse(param, grad):
        try:
            functional.check_lookups([param], [indices_of(grad)])
        except RuntimeError as error:
            raise RuntimeError(f"{owner}: stopped at the {what}. {error}") from None


def split(owner: str, batch: Batch) -> list[Batch]:
    """Batches whose gradients are all row-sparse or all dense. Other sparse ones are made dense."""
    for position, param, grad in zip(batch.positions, batch.params, batch.grads, strict=True):
        if grad.is_sparse and grad.shape != param.shape:  # The op never sees this shape.
            check_sparse_gradient(owner, param, grad, position)
    by_rows = list(map(_is_row_sparse, batch.params, batch.grads))
    if all(by_rows):
        return [batch]
    dense = _select(batch, [i for i, chosen in enumerate(by_rows) if not chosen])
    for i, grad in enumerate(dense.grads):
        if not grad.is_sparse:
            continue
        if batch.group["sparse_decay"] == "lazy":
            raise ValueError(
                f"{owner}: sparse_decay='lazy' needs a gradient with one sparse dimension and a "
                f"contiguous parameter, but parameter {dense.positions[i]} has strides "
                f"{list(dense.params[i].stride())} and its gradient {grad.sparse_dim()} sparse "
                "dimensions. Use sparse_decay='exact'."
            )
        dense.grads[i] = grad.to_dense()
    tables = [i for i, chosen in enumerate(by_rows) if chosen]
    return [dense, _select(batch, tables)] if tables else [dense]


def _select(batch: Batch, chosen: list[int]) -> Batch:
    rows = batch.packed.rows
    return batch._replace(
        positions=[batch.positions[i] for i in chosen],
        params=[batch.params[i] for i in chosen],
        grads=[batch.grads[i] for i in chosen],
        packed=Packed(batch.packed.layout, [rows[i] for i in chosen] if rows else chosen),
    )
