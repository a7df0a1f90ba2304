"""The loss of an agent on its batch, built from the user's loss on one sample."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..common import cpu
from ..common.devices import Layout
from ..common.trees import Container
from ..common.vectors import Vector
from .data import Source
from .data.source import Batch
from .model_state import Roles, call
from .problem import Loss, Problem
from .variables import Space


class Level(Container):
    """The upper or lower level of a problem, as functions of one agent's vectors and batch.

    No argument of a method has an agent axis.
    """

    name: str = eqx.field(static=True)
    loss: Loss
    data: Source
    spaces: tuple[Space, Space]
    roles: Roles = eqx.field(static=True)
    is_random: bool = eqx.field(static=True)
    is_on_cpu: bool = eqx.field(static=True)

    def compute_agent_loss(self, x: Vector, y: Vector, batch: Batch) -> Float[Array, ""]:
        """Return the weighted sum of the losses on the samples of `batch`."""
        return jnp.sum(self.compute_sample_losses(x, y, batch))

    def compute_agent_gradients(self, x: Vector, y: Vector, batch: Batch) -> tuple[Vector, Vector]:
        """Return the gradients of `compute_agent_loss` with respect to `x` and `y`."""
        return jax.grad(self.compute_agent_loss, argnums=(0, 1))(x, y, batch)

    def compute_sample_losses(self, x: Vector, y: Vector, batch: Batch) -> Float[Array, " batch"]:
        """Return the loss on each sample of `batch`, multiplied by the sample's weight."""
        if self.is_on_cpu:
            return cpu.rewrite_for_cpu(self._map_loss, x, y, batch)
        return self._map_loss(x, y, batch)

    def _map_loss(self, x: Vector, y: Vector, batch: Batch) -> Float[Array, " batch"]:
        point, dtype = self._unpack_point(x, y), self.spaces[0].dtype

        def compute_weighted_loss(sample: PyTree, weight: Array) -> Array:
            value, _ = self.call_loss(point, self.data.decode_sample(sample))
            if not eqx.is_array_like(value) or jnp.ndim(value) != 0:
                actual = f"shape {value.shape}" if eqx.is_array(value) else type(value).__name__
                raise ValueError(
                    f"The {self.name} loss must return a scalar for one sample, or with "
                    f"batched=True for one batch, but returned {actual}."
                )
            return weight.astype(dtype) * jnp.asarray(value, dtype)

        if len(batch.weights) == 1:
            # Under vmap, the gradient of a product would contract over two axes, the sample's and
            # the rows', and XLA would transpose both operands to merge them.
            sample = jax.tree.map(lambda leaf: leaf[0], batch.samples)
            return compute_weighted_loss(sample, batch.weights[0])[None]
        return jax.vmap(compute_weighted_loss)(batch.samples, batch.weights)

    def call_loss(self, point: tuple[PyTree, PyTree], sample: PyTree) -> tuple[Any, list[Any]]:
        """Return the loss on `sample`, and the leaves of `point` with the state that it updated."""
        sample, key = sample if self.is_random else (sample, None)
        return call(self.loss, self.roles, point, sample, key)

    def compute_state_changes(
        self, indices: list[int], x: Vector, y: Vector, batch: Batch
    ) -> list[Array]:
        """Return the loss's mean change, over `batch`, to the leaves of (x, y) at `indices`."""
        point, dtype = self._unpack_point(x, y), self.spaces[0].dtype
        old = jax.tree.leaves(point)

        def compute_weighted_changes(sample: PyTree, weight: Array) -> list[Array]:
            _, new = self.call_loss(point, self.data.decode_sample(sample))
            # Multiplying by 1 converts booleans to integers, which can be subtracted.
            return [weight * jnp.asarray(1 * new[n] - 1 * old[n], dtype) for n in indices]

        changes = jax.vmap(compute_weighted_changes)(batch.samples, batch.weights)
        return [change.sum(axis=0) for change in changes]

    def _unpack_point(self, x: Vector, y: Vector) -> tuple[PyTree, PyTree]:
        return self.spaces[0].unpack(x), self.spaces[1].unpack(y)


def build_levels(problem: Problem, layout: Layout | None = None) -> tuple[Level, Level]:
    """Return the upper and lower level of `problem`, optimized for the platform of `layout`."""
    (upper, lower), spaces, roles = problem.sources, problem.spaces, problem.roles
    is_on_cpu = layout is not None and layout.platform == "cpu"
    return (
        Level("upper", problem.upper, upper, spaces, roles, problem.usage[0].is_random, is_on_cpu),
        Level("lower", problem.lower, lower, spaces, roles, problem.usage[1].is_random, is_on_cpu),
    )
