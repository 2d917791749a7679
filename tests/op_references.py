"""What each op computes, in place on float64 copies of its arguments.

`a` has the arguments as attributes. A 16-bit parameter arrives with its compensation added, and
`a.given` has the arguments in their own dtypes.
"""

import math

import mirror_references
import references
import torch
from references import reals


def option(a, name):
    tensor = getattr(a, f"{name}_tensor")
    return getattr(a, name) if tensor is None else tensor.item()


def rates(a, index):
    """Of one parameter. Not every op has scales or weight decay."""
    lr, decay = ((getattr(a, f"{n}_scales", None) or {index: 1})[index] for n in ("lr", "decay"))
    return {"lr": option(a, "lr") * lr, "weight_decay": getattr(a, "weight_decay", 0) * decay}


def each(*lists):
    return zip(*([reals(tensor) for tensor in tensors] for tensors in lists), strict=True)


def sign(a):
    return -1 if a.maximize else 1


def adadelta_update(a, param, grad, square_avg, acc_delta, *, lr, weight_decay):
    grad = sign(a) * grad + (weight_decay * param if weight_decay else 0)
    square_avg = a.rho * square_avg + (1 - a.rho) * grad**2
    delta = (acc_delta + a.eps).sqrt() / (square_avg + a.eps).sqrt() * grad
    return param - lr * delta, square_avg, a.rho * acc_delta + (1 - a.rho) * delta**2


def adadelta(a):
    lists = each(a.params, a.grads, a.square_avgs, a.acc_deltas, a.steps)
    for index, (param, grad, *state, step) in enumerate(lists):
        results = adadelta_update(a, param, grad, *state, **rates(a, index))
        param[...], state[0][...], state[1][...] = results
        step += 1


def settle_adadelta(a):
    for square_avg, acc_delta, log in each(a.square_avgs, a.acc_deltas, a.decay_logs):
        for moment in (square_avg, acc_delta):
            moment.movedim(0, -1).mul_(2 ** (log[-2] - log[:-2]))
        log.zero_()


def sparse_adadelta(a):
    """The logs are compared through `settle_adadelta`, which the test applies to both results."""
    if not a.lazy:
        settle_adadelta(a)
    lists = each(a.params, a.indices, a.grads, a.square_avgs, a.acc_deltas, a.steps)
    for table, (param, indices, rows, *state, step) in enumerate(lists):
        if a.counts:
            rows = (rows.movedim(0, -1) / a.counts[table].flatten()).movedim(-1, 0)
        real = indices.flatten() >= 0
        indices = indices.flatten()[real].long()
        grad = torch.zeros_like(param).index_add_(0, indices, rows[real])
        results = adadelta_update(a, param, grad, *state, **rates(a, table))
        stepped = indices.unique() if a.lazy or not a.weight_decay else slice(None)
        for moment in [] if a.lazy else state:
            moment *= a.rho
        for tensor, result in zip((param, *state), results, strict=True):
            tensor[stepped] = result[stepped]
        step += 1


def perturbation(a, index):
    """The size of each weight's move, which its own dtype must be able to hold."""
    param = reals(a.given["params"][index])
    bits = min([1 - round(math.log2(torch.finfo(param.dtype).eps)), *a.precisions[index:][:1]])
    size = param.abs().to(torch.promote_types(param.dtype, torch.float32))
    wanted = (size * (4 if bits < 24 else 32) * 2.0 ** (1 - bits)).clamp(min=a.delta)
    held = (size + wanted).to(param.dtype).double() - size
    return held.where(held.isfinite(), a.delta)


def curvature(a, index):
    measured = reals(a.curvatures[index]) if a.curvatures else 0
    grad = reals(a.grads[index]) if a.grads else 0
    return measured if a.delta is None else (measured - grad) / perturbation(a, index)


def signs(a, tensors, index):
    key = {"seed": a.seed % 2**64, "draw": a.draw.item() % 2**32, "sample": a.sample}
    tensor, key["stream"] = tensors[index], a.streams[index]
    if not a.places or tensor.numel() == 0:
        return references.probe(reals(tensor).shape, **key)
    first, *strides = a.places[sum(1 + t.dim() for t in tensors[:index]) :][: 1 + tensor.dim()]
    count = first + 1 + sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
    if not tensor.is_complex():
        return references.probe([count], **key).as_strided(tensor.shape, strides, first)
    pairs = torch.view_as_complex(references.probe([count, 2], **key))
    return reals(pairs.as_strided(tensor.shape, strides, first))


def fill_probe(a):
    for index, probe in enumerate(a.probes):
        reals(probe).copy_(a.size * signs(a, a.probes, index))


def perturb(a):
    for index, (param, saved) in enumerate(each(a.params, a.saved)):
        saved.copy_(param)
        param += signs(a, a.params, index) * perturbation(a, index)


def restore(a):
    for param, saved in each(a.params, a.saved):
        param.copy_(saved)


def add_curvature(a):
    for index, total in enumerate(a.sums):
        reals(total).add_(a.weight * signs(a, a.params, index) * curvature(a, index))


def adahessian(a):
    for index, param in enumerate(a.params):
        optimizer = references.AdaHessian(
            [param],
            **rates(a, index),
            betas=(option(a, "beta1"), a.beta2),
            average=a.block or "kernel",
            **{name: getattr(a, name) for name in ("eps", "hessian_power")},
            **{name: getattr(a, name) for name in ("max_update", "bias_correction", "maximize")},
        )
        optimizer.state[param] = {
            "step": a.steps[index].view(()),
            "hessian_step": a.hessian_steps[index].view(()),
            "exp_avg": a.exp_avgs[index],
            "exp_hessian_diag_sq": a.exp_hessian_diag_sqs[index],
        }
        param.grad, hessian, start = a.grads[index], torch.empty_like(param), param.clone()
        reals(hessian)[...] = curvature(a, index)
        optimizer.step([hessian] if a.curvatures else None)
        if a.hessian_steps[index] == 0:  # It waits for its first measurement.
            param.copy_(start)


def mirror_descent(a):
    names = ("mirror_map", "simplex_dim", "floor", "p", "l1", "maximize")
    options = {name: getattr(a, name) for name in names}
    options["momentum"] = option(a, "momentum")
    if a.momentum_buffers:  # The op fills a buffer that it is given, even without momentum.
        options["momentum"] += 1e-300
    for index, param in enumerate(a.params):
        optimizer = mirror_references.MirrorDescent([param], **options, **rates(a, index))
        if a.momentum_buffers:
            optimizer.state[param]["momentum_buffer"] = a.momentum_buffers[index]
        if name := mirror_references.REMAINDERS.get(a.mirror_map):
            optimizer.state[param][name] = a.remainders[index]
        param.grad = a.grads[index]
        optimizer.step()


def delta_rule(a):
    for index, (param, grad, previous) in enumerate(each(a.params, a.grads, a.previous_grads)):
        param -= sign(a) * rates(a, index)["lr"] * (grad + a.momentum * previous)
        previous.copy_(grad)


def factored_delta_rule(a):
    if a.weight[0].numel() == 0:
        return
    old, new = int(a.previous_rows), len(a.inputs)
    previous = a.previous_output_grads[:old].T @ a.previous_inputs[:old]
    blend = a.output_grads.T @ a.inputs + a.momentum * previous
    a.weight[0] -= sign(a) * option(a, "lr") * blend
    a.previous_output_grads[:new], a.previous_inputs[:new] = a.output_grads, a.inputs
    a.previous_rows.fill_(new)


def delta_forward(a):
    activate = [torch.clone, torch.tanh, torch.sigmoid, torch.relu][a.activation]
    return activate(a.input @ a.weight[0].T + (0 if a.bias is None else a.bias))


def find_overlap(a):
    return []  # The copies share nothing. test_layouts.py has the other answers.


def capture_id(a):
    return 0


def check_lookups(a):
    for param, indices in zip(a.params, a.indices, strict=True):
        assert ((indices >= -1) & (indices < len(param))).all()
