"""Plain float64 implementations that share no code with the package."""

import math

import torch


def wide(tensor):
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def reals(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def block_means(sizes, length):
    blocks = sizes.flatten().split(length)
    return torch.cat([block.mean().expand_as(block) for block in blocks]).view_as(sizes)


class AdaHessian(torch.optim.Optimizer):
    def __init__(self, params, **options):
        defaults = {
            "lr": 0.15,
            "betas": (0.9, 0.999),
            "eps": 1e-4,
            "weight_decay": 0,
            "hessian_power": 1.0,
            "average": "kernel",
            "max_update": 1.0,
            "bias_correction": True,
            "maximize": False,
        }
        super().__init__(params, defaults | options)

    @torch.no_grad()
    def step(self, hessian=None):
        pairs = [(group, param) for group in self.param_groups for param in group["params"]]
        for index, (group, param) in enumerate(pairs):
            if param.grad is not None:
                self._update(group, param, None if hessian is None else hessian[index])

    def _update(self, group, param, hessian):
        state = self.state[param]
        if not state:
            state.update(step=0, hessian_step=0)
            state.update(
                exp_avg=torch.zeros_like(param), exp_hessian_diag_sq=torch.zeros_like(param)
            )
        beta1, beta2 = group["betas"]
        theta, m, v = map(reals, (param, state["exp_avg"], state["exp_hessian_diag_sq"]))

        state["step"] += 1
        m.copy_(beta1 * m + (1 - beta1) * reals(-param.grad if group["maximize"] else param.grad))
        if hessian is not None:
            length = (
                math.prod(param.shape[2:]) if group["average"] == "kernel" else group["average"]
            )
            d = reals(hessian).abs()
            if param.numel() > 1 and (length or 1) > 1:
                d = block_means(d, length * (2 if param.is_complex() else 1))
            state["hessian_step"] += 1
            v.copy_(beta2 * v + (1 - beta2) * d**2)

        if group["bias_correction"]:
            m = m / (1 - beta1 ** state["step"])
            v = v / (1 - beta2 ** state["hessian_step"])
        update = m / (v ** (group["hessian_power"] / 2) + group["eps"])
        if group["max_update"] is not None:
            limit = group["max_update"] * theta.abs().clamp(min=1)
            update = update.clamp(-limit, limit)
        theta.copy_((1 - group["lr"] * group["weight_decay"]) * theta - group["lr"] * update)


def philox(counter, key):
    counter, key, mask = list(counter), list(key), 2**32 - 1
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) & mask, (key[1] + 0xBB67AE85) & mask]
    return counter


def probe(shape, *, seed=0, draw=0, sample=0, stream=0, first_block=0):
    count = math.prod(shape)
    words = [
        word
        for block in range(first_block, first_block + math.ceil(count / 128))
        for word in philox((block, stream, sample, draw), (seed % 2**32, seed >> 32))
    ]
    signs = [1 - 2 * (words[i // 32] >> i % 32 & 1) for i in range(count)]
    return torch.tensor(signs, dtype=torch.float64).view(shape)


def hutchinson(loss, params, *, n_samples=1, **key):
    """The mean of z·Hz by double backward."""
    grads = torch.autograd.grad(loss, params, create_graph=True)
    totals = [torch.zeros_like(param) for param in params]
    for sample in range(n_samples):
        signs = [
            probe(param.shape, sample=sample, stream=stream, **key).to(param)
            for stream, param in enumerate(params)
        ]
        products = torch.autograd.grad(grads, params, signs, retain_graph=True)
        for total, sign, product in zip(totals, signs, products, strict=True):
            total += sign * product / n_samples
    return totals


def two_loop(grad, steps, changes):
    """The L-BFGS direction as Nocedal and Wright give it."""
    q, pairs = (
        -wide(grad).flatten(),
        [(wide(s).flatten(), wide(y).flatten()) for s, y in zip(steps, changes, strict=True)],
    )
    alphas = []
    for s, y in reversed(pairs):
        alphas.append(s @ q / (s @ y))
        q = q - alphas[-1] * y
    if pairs:
        s, y = pairs[-1]
        q = q * (s @ y) / (y @ y)
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        q = q + (alpha - y @ q / (s @ y)) * s
    return q.view(grad.shape)


class DeltaRule(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5, momentum=1.0, maximize=False):
        super().__init__(params, {"lr": lr, "momentum": momentum, "maximize": maximize})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state, sign = self.state[param], 1 if group["maximize"] else -1
                change, previous = sign * param.grad, sign * state.get("previous_grad", 0)
                param += group["lr"] * (change + group["momentum"] * previous)
                state["previous_grad"] = param.grad.clone()
