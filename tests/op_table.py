"""One row for each registered op: random valid arguments, and the reference."""

import math
from collections.abc import Callable
from typing import NamedTuple

import op_references as expect
import torch
from arbitrary import FLOATING, REAL, state_dtype
from mirror_harness import MAPS, POSITIVE_MAPS, SIMPLEX_MAPS
from mirror_references import REMAINDERS

from torch_optim_cuda._lbfgs_solver import Loss, Phase, Settings, Solver, real_count, vector_dtype


class Row(NamedTuple):
    arguments: Callable
    reference: Callable | None
    """None where other tests hold the op to a reference. It is still compared with itself."""
    plain: tuple[str, ...] = ()
    """The arguments that must be contiguous and aligned."""
    values: tuple[str, ...] = ("tame", "special")
    """The kinds of values for which the reference holds."""


def stepped(s, params):
    return {
        "params": params,
        "grads": s.like(params),
        "compensations": s.compensations(params),
        "maximize": s.pick(False, True),
        **s.scheduled("lr", 0.0, 0.125, 0.5),
    }


UNPACKED = {"layout": None, "rows": []}


def with_scales(s, args, names=("lr_scales", "decay_scales")):
    scales = {name: s.pick(None, [s.pick(0.0, 0.5, 1.0) for _ in args["params"]]) for name in names}
    return args | UNPACKED | (scales if args["lr_tensor"] is None else {})


def accumulators(s, params):
    return {key: s.like(params, state=True, positive=True) for key in ("square_avgs", "acc_deltas")}


def adadelta_on(s, params):
    options = {"rho": s.pick(0.0, 0.9, 1.0), "eps": 1e-3, "weight_decay": s.pick(0.0, 0.1)}
    return stepped(s, params) | accumulators(s, params) | {"steps": s.counters(params)} | options


def adadelta(s):
    return with_scales(s, adadelta_on(s, s.tensors()))


def tables(s, dtypes=FLOATING):
    return s.tensors(dtypes, ranks=(1, 2, 2, 2, 3))


def lookups(s, params):
    def indices(param):
        count = min(s.pick(0, 1, 5, 40, 300), s.most_elements // max(math.prod(param.shape[1:]), 1))
        shape = s.pick([count], [1, count])
        return torch.randint(-1, len(param), shape, dtype=s.pick(torch.int32, torch.int64))

    return {"params": params, "indices": [indices(param) for param in params]}


def decay_logs(params):
    """Rows that were last touched at any time up to the present, which is -3."""
    times = [-3 * torch.rand(len(param), dtype=torch.float64) for param in params]
    return [torch.cat([time, time.new_tensor([-3, 0])]) for time in times]


def sparse_adadelta(s):
    params, lazy = tables(s), s.pick(False, False, True)
    args = adadelta_on(s, params) | lookups(s, params)
    pairs = list(zip(params, args["indices"], strict=True))
    return args | {
        "grads": [s.tensor([i.numel(), *param.shape[1:]], param.dtype) for param, i in pairs],
        "counts": s.pick([], [torch.randint_like(indices, 1, 5) for _, indices in pairs]),
        "decay_logs": [] if lazy else decay_logs(params),
        "lazy": lazy,
        "rho": s.pick(0.5, 0.9, 1.0),
    }


def settle_adadelta(s):
    params = tables(s)
    return accumulators(s, params) | {"decay_logs": decay_logs(params)}


def difference(s, params, *deltas):
    precisions = s.pick([], [s.pick(8, 11, 24, 53) for _ in params])
    return {"delta": s.pick(*deltas), "precisions": precisions}


def place_in_whole(s, shard):
    """The position of the shard's first element, and the strides of a somewhat larger tensor."""
    whole = [size + s.pick(0, 0, 1) for size in shard.shape]
    return [s.pick(0, 1, 127, 128, 300), *torch.empty(whole, device="meta").stride()]


def probe_key(s, params):
    return {
        "seed": s.random.randrange(-(2**63), 2**63),
        "draw": torch.tensor(s.random.getrandbits(32)),
        "sample": s.random.getrandbits(32),
        "streams": [s.random.getrandbits(32) for _ in params],
        "places": s.pick([], [number for param in params for number in place_in_whole(s, param)]),
    }


def fill_probe(s):
    probes = s.tensors()
    return {"probes": probes, "size": s.pick(1.0, 0.25)} | probe_key(s, probes)


def restore(s):
    params = s.tensors()
    return {"params": params, "saved": s.like(params)}


def perturb(s):
    args = restore(s)
    return args | probe_key(s, args["params"]) | difference(s, args["params"], 2**-10, 0.5)


def add_curvature(s):
    params = s.tensors()
    return {
        "sums": s.like(params, state=True),
        "params": params,
        "curvatures": s.pick([], s.like(params), s.like(params)),
        "grads": s.pick([], s.like(params), s.like(params)),
        "weight": 0.25,
        **probe_key(s, params),
        **difference(s, params, None, 0.5),
    }


def adahessian(s):
    params = s.tensors()
    args = {
        "curvatures": s.pick([], s.like(params), s.like(params, state=True)),
        "exp_avgs": s.like(params, state=True),
        "exp_hessian_diag_sqs": s.like(params, state=True, positive=True),
        "steps": s.counters(params),
        "hessian_steps": s.counters(params),
        "beta2": s.pick(0.5, 0.99),
        "eps": 1e-2,
        "weight_decay": s.pick(0.0, 0.1),
        "hessian_power": s.pick(1.0, 0.5),
        "block": s.pick(None, None, 1, 3, 64, 4099, 2**40),
        "max_update": s.pick(0.1, 10.0, math.inf),
        "bias_correction": s.pick(False, True),
        "skip_non_finite": False,
        **s.scheduled("beta1", 0.0, 0.875),
        **difference(s, params, None, 0.5),
        **stepped(s, params),
    }
    return with_scales(s, args)


def mirror_descent(s):
    mirror_map = s.pick(*MAPS, *SIMPLEX_MAPS)
    on_simplex = mirror_map in SIMPLEX_MAPS and s.pick(False, True, True)
    params = s.tensors(REAL if on_simplex else FLOATING, positive=mirror_map in POSITIVE_MAPS)
    rank, momentum = max(min(param.dim() for param in params), 1), s.pick(0.0, 0.5)
    zeros = [torch.zeros_like(param, dtype=state_dtype(param.dtype)) for param in params]
    args = {
        "momentum_buffers": s.like(params, state=True) if momentum else [],
        "remainders": zeros if mirror_map in REMAINDERS else [],
        "mirror_map": mirror_map,
        "simplex_dim": s.random.randrange(-rank, rank) if on_simplex else None,
        "weight_decay": s.pick(0.0, 0.1),
        "floor": s.pick(0.0, 0.1) if on_simplex else 0.0,
        "p": 1.5,
        "l1": 0.25,
        **stepped(s, params),
        **s.scheduled("lr", 0.0, 2**-5),  # Well short of a barrier's pole.
        **(s.scheduled("momentum", 0.5) if momentum else {"momentum": 0, "momentum_tensor": None}),
    }
    return with_scales(s, args)


def delta_rule(s):
    params = s.tensors()
    previous = {"previous_grads": s.like(params, state=True), "momentum": s.pick(0.5, 2.0)}
    return with_scales(s, stepped(s, params) | previous, ["lr_scales"])


def factored_delta_rule(s):
    weight = s.tensor(s.shape(2), s.pick(*REAL))
    rows = s.pick(0, 1, 2, 5, 17)
    room = rows + s.pick(0, 0, 3)
    factors = {
        prefix + name: s.tensor([count, size], weight.dtype)
        for prefix, count in [("", rows), ("previous_", room)]
        for name, size in zip(("output_grads", "inputs"), weight.shape, strict=True)
    }
    return {
        "weight": [weight],
        "previous_rows": torch.tensor(float(s.random.randint(0, room))),
        "compensation": next(iter(s.compensations([weight])), None),
        "momentum": s.pick(0.5, 2.0),
        "maximize": s.pick(False, True),
        **s.scheduled("lr", 0.125),
        **factors,
    }


def delta_forward(s):
    weight = s.tensor(s.shape(2), s.pick(*REAL))
    return {
        "weight": [weight],
        "input": s.tensor([s.pick(0, 1, 2, 5, 17), weight.shape[1]], weight.dtype) / 64,
        "bias": s.pick(None, s.tensor([len(weight)], weight.dtype)),
        "activation": s.pick(0, 1, 2, 3),
    }


def evaluated(s, batch):
    """A solver that has seen a few evaluations, and one more evaluation for it."""
    params = s.tensors()
    if batch:
        params = [s.tensor([*batch, s.pick(1, 3, 8, 33, 130)], s.pick(*FLOATING))]
    length, dtype = sum(map(real_count, params)) // math.prod(batch), vector_dtype(params)
    history_dtype = dtype if batch else s.pick(dtype, torch.bfloat16, torch.float16)
    solver = Solver.create(
        length, s.pick(1, 3), dtype, history_dtype, params[0].device, batch=batch
    )
    if s.pick(False, True):
        solver.limits = torch.tensor([[-9], [9], [s.pick(0, 0.125)]], dtype=dtype)
        solver.limits = solver.limits.repeat(1, solver.direction.shape[-1])
    settings = Settings(lr=0.5, max_iter=9, line_search=s.pick(False, True))
    earlier = s.pick(0, 1, 2, 5)
    for index in range(earlier + 1):
        phase = Phase.TRIAL if index else Phase.ENTRY
        grads = [(p * torch.rand(p.shape).add(1)).to(p.dtype) for p in params]
        loss = Loss(0.0, torch.full(batch, 0.5**index))
        if index < earlier:
            solver.advance(params, grads, loss, phase, settings, move=True)
    return {
        "params": params,
        "grads": grads if s.values == "tame" else s.like(params),
        "limits": solver.limits,
        "report": None if batch else s.pick(None, torch.zeros(64, dtype=torch.float64)),
        **dict(zip(("loss", "loss_tensor", "loss_epsilon"), loss, strict=True)),
        "phase": int(phase),
        "move": s.pick(False, True, True),
        **solver.tensors,
        **settings._asdict(),
    }


def survey_of(args):
    totals = torch.zeros(18 + 4 * (len(args["scales"]) + 1), dtype=torch.float64)
    names = ("params", "grads", "vectors", "machine", "limits", "history")
    return {name: args[name] for name in (*names, "line_search", "maximize")} | {"totals": totals}


def lbfgs_survey(s):
    return survey_of(evaluated(s, []))


def lbfgs_advance(s):
    batch = s.pick([], [], [], [s.pick(1, 3, 40)])
    args = evaluated(s, batch) | {"totals": None}
    if not batch and s.pick(False, False, True):
        torch.ops.torch_optim_cuda.lbfgs_survey_(**(survey := survey_of(args)))
        args["totals"] = survey["totals"]
    return args


def lbfgs_move(s):
    args = lbfgs_advance(s)
    return {name: args[name] for name in ("params", "vectors", "machine", "limits")}


def two_loop(s):
    like = s.tensors((torch.float32, torch.float64, torch.complex64))[0]
    steps = [s.tensor(like.shape, like.dtype) for _ in range(s.pick(0, 1, 3))]
    direction = s.tensor(like.shape, torch.promote_types(like.dtype, torch.float64))
    return {
        "written": [direction, torch.zeros(len(steps) + 1, 2, dtype=torch.float64)],
        "steps": steps,
        "changes": [step * (1 + torch.rand(step.shape)) for step in steps],
    }


SOLVER = ("vectors", "machine", "limits", "history", "gram", "scales", "totals")
FACTORS = ("output_grads", "inputs", "previous_output_grads", "previous_inputs")

TABLE = {
    "adadelta_": Row(adadelta, expect.adadelta),
    "sparse_adadelta_": Row(sparse_adadelta, expect.sparse_adadelta, ("decay_logs",)),
    "settle_adadelta_": Row(settle_adadelta, expect.settle_adadelta, ("decay_logs",)),
    "check_lookups": Row(lambda s: lookups(s, tables(s)), expect.check_lookups),
    "adahessian_": Row(adahessian, expect.adahessian),
    "fill_probe_": Row(fill_probe, expect.fill_probe),
    "perturb_": Row(perturb, expect.perturb),
    "restore_": Row(restore, expect.restore),
    "add_curvature_": Row(add_curvature, expect.add_curvature),
    # test_mirror_maps.py and test_mirror_simplex.py have the guards at the extremes.
    "mirror_descent_": Row(mirror_descent, expect.mirror_descent, values=("tame",)),
    "delta_rule_": Row(delta_rule, expect.delta_rule),
    "factored_delta_rule_": Row(
        factored_delta_rule, expect.factored_delta_rule, ("weight", "compensation", *FACTORS)
    ),
    "delta_forward": Row(delta_forward, expect.delta_forward, ("weight", "input", "bias")),
    "lbfgs_advance_": Row(lbfgs_advance, None, (*SOLVER, "report", "loss_tensor")),
    "lbfgs_survey_": Row(lbfgs_survey, None, SOLVER),
    "lbfgs_move_": Row(lbfgs_move, None, SOLVER),
    "two_loop_": Row(two_loop, None, ("written",)),
    "find_overlap": Row(lambda s: {"params": s.tensors()}, expect.find_overlap),
    "capture_id": Row(lambda s: {"like": s.tensors()[0]}, expect.capture_id),
}
