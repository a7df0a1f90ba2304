"""The baselines: gossip solvers on pytrees as one jitted scan, without the library."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .workloads import ALPHA, BETA, GAMMA, Loss, Workload

_MAX_DENSE_AGENT_COUNT = 1024
# The step size of the proximal operator, as a multiple of GAMMA.
_PROX_HORIZON = 10


class Variant(NamedTuple):
    """A way to write the scan.

    Attributes:
        uses_roll: Whether gossip is two `jnp.roll`s instead of a product with the dense W.
        draws_ahead: Whether all row indices are drawn before the loop instead of in each step.
        unroll: The argument of `lax.scan`.
    """

    uses_roll: bool
    draws_ahead: bool = True
    unroll: int = 1

    def __str__(self) -> str:
        gossip = "roll" if self.uses_roll else "dense W"
        sampling = "drawn ahead" if self.draws_ahead else "keys in step"
        return f"{gossip}, {sampling}" + f", unroll={self.unroll}" * (self.unroll > 1)


def list_variants(agent_count: int, unroll: int, tries_all: bool = True) -> list[Variant]:
    """Return the variants that may be fastest. With `unroll` 1, sampling is a negligible cost.

    Without `tries_all`, indices are always drawn ahead, and only `jnp.roll` is also unrolled.
    """
    gossips = [True, False] if agent_count <= _MAX_DENSE_AGENT_COUNT else [True]
    variants = [Variant(uses_roll) for uses_roll in gossips]
    if unroll > 1 and not tries_all:
        variants.append(Variant(uses_roll=True, unroll=unroll))
    elif unroll > 1:
        variants += [Variant(g, *loop) for g in gossips for loop in ((True, unroll), (False, 1))]
    return variants


class State(NamedTuple):
    """The variables and a rule's own state, as pytrees with a leading agent axis."""

    x: Any
    y: Any
    z: Any
    auxiliary: Any


class DSBO:
    """The rule of `dsbo.DSBO`. Its auxiliary state is the average m of the direction of x."""

    def init(self, x0: Any, y0: Any, agent_count: int) -> State:
        x, y = jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, [agent_count]), (x0, y0))
        return State(x, y, *jax.tree.map(jnp.zeros_like, (y, x)))

    def update(self, state: State, directions: Any, mix: Callable[[Any], Any]) -> State:
        (x, y, z, m), (dx, dy, dz) = state, directions
        return State(
            jax.tree.map(lambda v, d: mix(v) - ALPHA * d, x, m),
            *jax.tree.map(lambda v, d: mix(v) - GAMMA * d, (y, z), (dy, dz)),
            jax.tree.map(lambda v, d: (1 - BETA) * mix(v) + BETA * d, m, dx),
        )

    def compute_answer(self, state: State) -> Any:
        return jax.tree.map(partial(jnp.mean, axis=0), (state.x, state.y))


class ExactDiffusion(DSBO):
    """The rule of `dsbo.Composed` where x and y are arrays, with an optional L1 penalty on y.

    The auxiliary state holds the dual variables and, with a penalty, the inputs from which the
    proximal operator gives y and z.
    """

    def __init__(self, l1_weight: float | None = None):
        self._threshold = l1_weight and _PROX_HORIZON * GAMMA * l1_weight

    def init(self, x0: Any, y0: Any, agent_count: int) -> State:
        x, y, z, zeros = super().init(x0, y0, agent_count)
        return State(x, y, z, ([zeros, z, z], (y, z) if self._threshold else None))

    def update(self, state: State, directions: Any, mix: Callable[[Any], Any]) -> State:
        x, y, z, (duals, inputs) = state
        if inputs:
            y, z = jax.tree.map(lambda w, v: v + (w - v) / _PROX_HORIZON, (y, z), inputs)
        terms = zip((x, y, z), (ALPHA, GAMMA, GAMMA), directions, duals, strict=True)
        points = [w - step_size * direction + dual for w, step_size, direction, dual in terms]
        # Without centering, the duals accumulate the rounding of W, and a long run drifts.
        centered = [point - point[:1] for point in points]
        corrections = [(mix(point) - point) / 2 for point in centered]
        (x, y, z), duals = jax.tree.map(jnp.add, (points, duals), (corrections, corrections))
        if inputs:
            is_nonzero = jnp.abs(y) >= self._threshold
            return State(x, self._shrink(y), z * is_nonzero, (duals, (y, z)))
        return State(x, y, z, (duals, None))

    def compute_answer(self, state: State) -> Any:
        (x, y), (_, inputs) = super().compute_answer(state), state.auxiliary
        return x, self._shrink(inputs[0].mean(axis=0)) if inputs else y

    def _shrink(self, values: jax.Array) -> jax.Array:
        return values - jnp.clip(values, -self._threshold, self._threshold)


def mix_on_ring(uses_roll: bool, values: jax.Array) -> jax.Array:
    """Return W times `values`, for a ring of at least three agents."""
    if uses_roll:
        return (values + jnp.roll(values, 1, axis=0) + jnp.roll(values, -1, axis=0)) / 3
    weights = sum(np.roll(np.eye(len(values), dtype=np.float32), i, 0) for i in (-1, 0, 1)) / 3
    # A CPU's default precision is already the highest, and is faster.
    precision = None if jax.default_backend() == "cpu" else "highest"
    return jnp.tensordot(weights, values, axes=1, precision=precision)


def compute_directions(upper: Loss, lower: Loss, x: Any, y: Any, z: Any, batches: Any) -> Any:
    """Return one agent's directions of x, y and z."""
    grad_x_f, grad_y_f = jax.grad(upper, (0, 1))(x, y, batches[0])
    grad_y_g, multiply = jax.vjp(lambda x, y: jax.grad(lower, 1)(x, y, batches[1]), x, y)
    jacobian_z, hessian_z = multiply(z)
    dx, dz = jax.tree.map(jnp.subtract, (grad_x_f, hessian_z), (jacobian_z, grad_y_f))
    return dx, grad_y_g, dz


def build_step(workload: Workload, uses_roll: bool, rule: DSBO) -> Callable[..., State]:
    """Return `step(state, data, indices)`. `indices` has axes (levels, agents, batch)."""
    mix, agents = partial(mix_on_ring, uses_roll), np.arange(workload.agent_count)[:, None]
    compute_all_directions = jax.vmap(partial(compute_directions, workload.upper, workload.lower))

    def step(state: State, data: Any, indices: jax.Array) -> State:
        batches = [tuple(array[agents, indices[i]] for array in data[i]) for i in (0, 1)]
        return rule.update(state, compute_all_directions(*state[:3], batches), mix)

    return step


def draw_indices(workload: Workload, key: jax.Array, *leading_shape: int) -> jax.Array:
    shape = *leading_shape, 2, workload.agent_count, workload.batch_size
    return jax.random.randint(key, shape, 0, workload.training[0].shape[1])


def put_inputs(workload: Workload) -> Any:
    """Return x0, y0 and the data of both levels on the device."""
    return jax.device_put((workload.x0, workload.y0, (workload.validation, workload.training)))


def build_scan(
    workload: Workload, variant: Variant, steps: int, rule: DSBO | None = None
) -> Callable[..., Any]:
    """Return the jitted function from `put_inputs(workload)` and a key to the mean x and y."""
    rule = rule or DSBO()
    step = build_step(workload, variant.uses_roll, rule)

    @jax.jit
    def run_scan(inputs: Any, key: jax.Array) -> Any:
        x0, y0, data = inputs

        def run_step(state: State, drawn: jax.Array) -> tuple[State, None]:
            indices = drawn if variant.draws_ahead else draw_indices(workload, drawn)
            return step(state, data, indices), None

        draw = partial(draw_indices, workload) if variant.draws_ahead else jax.random.split
        state = rule.init(x0, y0, workload.agent_count)
        state, _ = jax.lax.scan(run_step, state, draw(key, steps), unroll=variant.unroll)
        return rule.compute_answer(state)

    return run_scan
