"""Sparse gradients, and a run on them beside torch's dense Adadelta in float64."""

import torch
from harness import ADADELTA, Twins, make_params, random_like
from references import wide


def sparse_gradient(param, indices, values=None):
    indices = torch.as_tensor(indices, dtype=torch.int64, device=param.device)
    if values is None:
        values = random_like(param.new_empty(len(indices), *param.shape[1:]))
    return torch.sparse_coo_tensor(indices[None], values, param.shape, check_invariants=False)


def densified(grad):
    """Duplicates are summed in float64."""
    if not grad.is_sparse:
        return wide(grad)
    values = wide(grad._values())
    return values.new_zeros(grad.shape).index_put_(tuple(grad._indices().cpu()), values, True)


class SparseTwins(Twins):
    def __init__(self, params, **options):
        super().__init__(ADADELTA, params, **options)

    def give_gradients(self, lookups=6):
        for param in self.params:
            param.grad = sparse_gradient(param, torch.randint(len(param), (lookups,)))

    def step(self, run=None):
        """With the gradients that the parameters have."""
        for param, twin in zip(self.params, self.copies, strict=True):
            twin.grad = None if param.grad is None else densified(param.grad)
        (run or self.optimizer.step)()
        self.reference.step()

    def train(self, steps, lookups=6, run=None):
        for _ in range(steps):
            self.give_gradients(lookups)
            self.step(run)

    def set_options(self, **options):
        for optimizer in (self.optimizer, self.reference):
            optimizer.param_groups[0].update(options)

    def check(self):
        """Compares the exported state, which has no log and owes no decay."""
        live = self.optimizer.state
        exported = self.optimizer.state_dict()["state"]
        self.optimizer.state = {self.params[key]: entry for key, entry in exported.items()}
        super().check()
        self.optimizer.state = live


TABLES = [(20, 8), (13, 3), (9,), (7, 2, 2), (5, 0)]


def make_twins(device, dtype=torch.float32, shapes=TABLES, **options):
    return SparseTwins(make_params(device, dtype, shapes), **options)


def give(twins, kind):
    for param in twins.params:
        param.grad = {
            "sparse": lambda p: sparse_gradient(p, torch.randint(len(p), (4,))),
            "empty": lambda p: sparse_gradient(p, []),
            "elements": lambda p: random_like(p).relu().to_sparse(),
            "dense": random_like,
            "none": lambda p: None,
        }[kind](param)
