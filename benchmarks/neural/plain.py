"""The baseline in plain JAX: one jitted scan that does not use the library's solvers.

y takes AdamW steps, each followed by gossip. After every `LOWER_STEPS` of them, x takes an Adam
step along grad_x f - grad_x (grad_y g . z), where z is grad_y f after one round of gossip. For a
shared x, the agents track the mean of that direction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .tasks import LOWER_STEPS, Task

# The norm of the perturbation of y in a finite difference.
_PERTURBATION_NORM = 0.01


class _Level(NamedTuple):
    parameters: Any
    optimizer_state: Any

    @classmethod
    def init(cls, optimizer: Any, parameters: Any, agent_count: int) -> "_Level":
        level = cls(parameters, optimizer.init(parameters))
        return jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, [agent_count]), level)

    def apply_gradients(self, optimizer: Any, gradients: Any) -> "_Level":
        updates, state = jax.vmap(optimizer.update)(
            gradients, self.optimizer_state, self.parameters
        )
        return _Level(optax.apply_updates(self.parameters, updates), state)


def _differentiate_forward(loss: Callable[[Any], jax.Array], y: Any, z: Any) -> jax.Array:
    return jax.jvp(loss, [y], [z])[1]


def _differentiate_numerically(loss: Callable[[Any], jax.Array], y: Any, z: Any) -> jax.Array:
    scale = _PERTURBATION_NORM / optax.tree.norm(z)
    after, before = (loss(optax.tree.add_scale(y, sign * scale, z)) for sign in (1, -1))
    return (after - before) / (2 * scale)


def build_plain_solver(
    task: Task,
    derivative: Literal["forward", "numerical"] | None = "forward",
    seed: int = 0,
) -> partial[tuple[Any, Any]]:
    """Return a function from a step count, a multiple of `LOWER_STEPS`, to the final x and y.

    `derivative` is the method for grad_y g . z. With None x stays fixed, which is AdamW alone.
    """
    mixing_matrix = np.asarray(task.build_network().W, np.float32)
    agent_count = len(mixing_matrix)
    upper_optimizer, lower_optimizer = task.build_upper_optimizer(), task.build_lower_optimizer()
    upper_loss, lower_loss = task.upper_loss, task.lower_loss
    differentiate = (
        _differentiate_forward if derivative == "forward" else _differentiate_numerically
    )

    def gossip(tree: Any) -> Any:
        mix_leaf = partial(jnp.einsum, "ij,j...->i...", mixing_matrix, precision="highest")
        return jax.tree.map(mix_leaf, tree) if agent_count > 1 else tree

    def gossip_level(level: _Level) -> _Level:
        return level._replace(parameters=gossip(level.parameters))

    def sample_batches(data: Any, key: jax.Array) -> Any:
        rows = jax.random.randint(key, (agent_count, task.batch_size), 0, data[0].shape[1])
        return jax.tree.map(lambda array: jax.vmap(lambda a, i: a[i])(array, rows), data)

    @jax.vmap
    @jax.grad
    def compute_mixed_product(x: Any, y: Any, z: Any, batch: Any) -> jax.Array:
        return differentiate(lambda y: lower_loss(x, y, batch), y, z)

    @partial(jax.jit, static_argnums=1)
    def run_scan(inputs: Any, steps: int) -> tuple[Any, Any]:
        x0, y0, validation, training, root_key = inputs

        def update_y(x: Any, lower: _Level, key: jax.Array) -> tuple[_Level, None]:
            batches = sample_batches(training, key)
            gradients = jax.vmap(jax.grad(lower_loss, argnums=1))(x, lower.parameters, batches)
            return gossip_level(lower.apply_gradients(lower_optimizer, gradients)), None

        def run_cycle(carry: Any, keys: jax.Array) -> tuple[Any, None]:
            upper, lower, tracking_error = carry
            x = upper.parameters
            lower, _ = jax.lax.scan(partial(update_y, x), lower, keys[:LOWER_STEPS])
            if derivative is None:
                return (upper, lower, tracking_error), None
            y, batches = lower.parameters, sample_batches(validation, keys[-2])
            grad_x, grad_y = jax.vmap(jax.grad(upper_loss, argnums=(0, 1)))(x, y, batches)
            batches = sample_batches(training, keys[-1])
            local = grad_x - compute_mixed_product(x, y, gossip(grad_y), batches)
            if task.is_x_private:
                return (upper.apply_gradients(upper_optimizer, local), lower, tracking_error), None
            tracked = gossip(local + tracking_error)
            upper = gossip_level(upper.apply_gradients(upper_optimizer, tracked))
            return (upper, lower, tracked - local), None

        upper = _Level.init(upper_optimizer, x0, agent_count)
        lower = _Level.init(lower_optimizer, y0, agent_count)
        keys = jax.random.split(root_key, (steps // LOWER_STEPS, LOWER_STEPS + 2))
        carry = upper, lower, jnp.zeros_like(upper.parameters)
        (upper, lower, _), _ = jax.lax.scan(run_cycle, carry, keys)
        x, y = jax.tree.map(partial(jnp.mean, axis=0), (upper.parameters, lower.parameters))
        return upper.parameters if task.is_x_private else x, y

    inputs = task.x0, task.y0, task.validation, task.training, jax.random.key(seed)
    return partial(run_scan, jax.device_put(inputs))
