"""optax's L-BFGS, wholly under jax.jit."""

import os
import time
from collections.abc import Callable
from typing import Any

# Leaves the GPU's memory to torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

import jax
import jax.numpy as jnp
import optax
from torch import Tensor

jax.config.update("jax_default_matmul_precision", "highest")  # As torch's default: no TF32.


def to_jax(tensor: Tensor) -> jax.Array:
    device = jax.devices("gpu" if tensor.is_cuda else "cpu")[0]
    return jax.device_put(tensor.detach().cpu().numpy(), device)


class Solver:
    """Compiles once. `loss` takes the parameters and the data, of one problem if `batched`."""

    def __init__(
        self, loss: Callable[[Any, Any], jax.Array], history: int, *, batched: bool = False
    ) -> None:
        self.optimizer = optax.lbfgs(memory_size=history)
        self._init = jax.jit(jax.vmap(self.optimizer.init)) if batched else self.optimizer.init

        def run(carry: Any, data: Any, iterations: int) -> Any:
            def value(params: Any) -> jax.Array:
                return loss(params, data)

            def iterate(_: int, carry: Any) -> Any:
                params, state = carry
                found, grad = optax.value_and_grad_from_state(value)(params, state=state)
                updates, state = self.optimizer.update(
                    grad, state, params, value=found, grad=grad, value_fn=value
                )
                return optax.apply_updates(params, updates), state

            return jax.lax.fori_loop(0, iterations, iterate, carry)

        self._run = jax.jit(jax.vmap(run, (0, None, None)) if batched else run, donate_argnums=0)

    def solve(self, params: Any, data: Any, warm_up: int, iterations: int) -> tuple[float, float]:
        """The seconds that `iterations` take after `warm_up` others, and the median loss."""
        carry = jax.tree.map(jnp.copy, (params, self._init(params)))
        for count in (warm_up, 0):  # The second call compiles again if the first changed a type.
            carry = jax.block_until_ready(self._run(carry, data, count))
        start = time.perf_counter()
        carry = jax.block_until_ready(self._run(carry, data, iterations))
        return time.perf_counter() - start, float(jnp.median(optax.tree.get(carry[1], "value")))


def quadratic(x: jax.Array, curvatures: jax.Array) -> jax.Array:
    return jnp.vdot(curvatures * x, x) / 2


def rosenbrock(x: jax.Array, _: None) -> jax.Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def burgers(viscosity: float) -> Callable[[Any, Any], jax.Array]:
    def loss(params: list[jax.Array], points: Any) -> jax.Array:
        def model(values: jax.Array) -> jax.Array:
            for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
                values = jnp.tanh(values @ weight.T + bias)
            return values @ params[-2].T + params[-1]

        inside, edge, edge_values = points
        slopes = jax.grad(lambda values: model(values).sum())
        u_t, u_x = slopes(inside).T
        u_xx = jax.grad(lambda values: slopes(values)[:, 1].sum())(inside)[:, 1]
        residual = u_t + model(inside)[:, 0] * u_x - viscosity * u_xx
        return jnp.mean(residual**2) + jnp.mean((model(edge) - edge_values) ** 2)

    return loss
