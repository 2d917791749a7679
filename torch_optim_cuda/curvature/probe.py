"""One draw of random ±1 vectors over a list of parameters, and the kernels that use them.

Lists of tensors here have one entry for each parameter, with None where there is nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._distributed.ranks import Ranks, world_size
from .._distributed.shards import is_sharded, local, part, place, to_write
from .._optimizer import PerParam
from .._tensors import STATE_DTYPE, first_positions

_add_curvature = _ops.in_place("add_curvature_")
_fill_probe = _ops.in_place("fill_probe_")
_perturb = _ops.in_place("perturb_")
_restore = _ops.in_place("restore_")

# More significant bits than any dtype has, so the parameter's own dtype decides.
FULL_PRECISION = 64


class _Site(NamedTuple):
    """The parameters that one op call can serve."""

    positions: list[int]
    delta: float
    draw: Tensor
    sharded: bool


def _pick(values: Sequence[Any], positions: list[int]) -> list[Any]:
    return [values[position] for position in positions]


class Probe:
    """A sign depends on the seed, the draw, the sample, and the parameter's and element's index.

    That is the element's index in the whole parameter. Of a DTensor, the results are shards.
    """

    def __init__(
        self, params: list[Tensor], deltas: Sequence[float], seed: int, draw: Tensor, n_samples: int
    ) -> None:
        self.params = params
        distributed = enumerate(params) if world_size() else ()
        self._place = {i: place(param) for i, param in distributed if is_sharded(param)}
        self.shards = list(map(local, params)) if self._place else params
        self.deltas = deltas
        self.n_samples = n_samples
        self.positions = [i for i in first_positions(params) if params[i].requires_grad]
        self.precisions = [FULL_PRECISION] * len(params)
        self._draw = draw
        self._seed = seed - 2**64 if seed >= 2**63 else seed  # An op's integers are signed.
        sites = defaultdict(list)
        for position in self.positions:
            sites[params[position].device, deltas[position], position in self._place].append(
                position
            )
        self._sites = [
            _Site(positions, delta, draw.to(device), sharded)
            for (device, delta, sharded), positions in sites.items()
        ]

    def is_shared_by(self, ranks: Ranks) -> bool:
        if not ranks.groups:
            return True
        own = [*divmod(self._seed, 2**32), int(self._draw)]
        return not ranks.any(ranks.least(own) != own)

    def _key(self, site: _Site, sample: int, positions: list[int]) -> tuple[Any, ...]:
        return self._seed, site.draw, sample, positions

    def _places(self, positions: list[int]) -> list[int]:
        return [n for i in positions for n in self._place.get(i, ())] if self._place else []

    def _parts(self, values: PerParam | None, positions: list[int]) -> Sequence[Tensor | None]:
        if values is None:
            return ()
        if self._place:
            return [part(values[i], self.params[i]) for i in positions]
        return _pick(values, positions)

    def signs(self, sample: int, size: float) -> list[Tensor | None]:
        """The vector itself, times `size`."""
        signs: list[Tensor | None] = [None] * len(self.params)
        for site in self._sites:
            for position in site.positions:
                signs[position] = torch.empty_like(self.params[position])
            key = self._key(site, sample, site.positions)
            _fill_probe(_pick(signs, site.positions), *key, size)
        return signs

    def moved_copies(self, sample: int) -> Iterator[tuple[int, Tensor]]:
        """Each parameter's position and θ + δz, one at a time."""
        for site in self._sites:
            for position in site.positions:
                moved = self.shards[position].detach().clone()
                key = self._key(site, sample, [position])
                options = site.delta, [self.precisions[position]], self._places([position])
                _perturb([moved], [torch.empty_like(moved)], *key, *options)
                yield position, moved

    @contextmanager
    def perturbed(self, sample: int) -> Iterator[None]:
        """Moves the parameters to θ + δz, and back bit for bit."""
        saved = {position: torch.empty_like(self.shards[position]) for position in self.positions}
        moved = []
        try:
            for site in self._sites:
                own = _pick(self.params, site.positions)
                lists = to_write(own) if site.sharded else own, [saved[i] for i in site.positions]
                key = self._key(site, sample, site.positions)
                precisions = _pick(self.precisions, site.positions)
                _perturb(*lists, *key, site.delta, precisions, self._places(site.positions))
                moved.append(lists)
            # Inside an enclosing autocast region the 16-bit copies of the weights are cached.
            torch.clear_autocast_cache()
            yield
        finally:
            for lists in moved:
                _restore(*lists)
            torch.clear_autocast_cache()

    def add(
        self,
        sums: list[Tensor | None],
        sample: int,
        *,
        measured: PerParam | None = None,
        grads: PerParam | None = None,
        size: float | None = None,
    ) -> None:
        """Adds a sample's share of z·(measured − grads) / δ to `sums`, creating any that are None.

        With `size`, `measured` is the Hessian's product with `signs(sample, size)` instead.
        """
        present: Any = grads if measured is None else measured
        for site in self._sites:
            positions = [i for i in site.positions if present[i] is not None]
            for position in positions:
                if sums[position] is None:
                    param = self.shards[position]
                    sums[position] = torch.zeros_like(param, dtype=STATE_DTYPE[param.dtype])
            _add_curvature(
                _pick(sums, positions),
                _pick(self.shards, positions),
                self._parts(measured, positions),
                self._parts(grads, positions),
                *self._key(site, sample, positions),
                site.delta if size is None else None,
                _pick(self.precisions, positions),
                1 / (self.n_samples * (size or 1)),
                self._places(positions),
            )

    def differences(
        self, positions: list[int], measured: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> list[Tensor]:
        """z·(measured − grads) / δ of a single sample, for the parameters at these positions."""

        def spread(values: Sequence[Tensor]) -> list[Tensor | None]:
            given = dict(zip(positions, values, strict=False))
            return list(map(given.get, range(len(self.params))))

        sums = spread(())
        self.add(sums, 0, measured=spread(measured), grads=spread(grads))
        return _pick(sums, positions)
