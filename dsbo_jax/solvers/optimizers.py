"""An optax optimizer applied to each agent's copy of a variable, as the user's pytree."""

import jax
import jax.numpy as jnp
from optax import GradientTransformation, OptState

from ..bilevel.problem import Problem
from ..bilevel.variables import Space
from ..common.vectors import Vector, divide_or_zero, make_irregular_rows


def init_optimizer(optimizer: GradientTransformation, space: Space, variable: Vector) -> OptState:
    """Return each agent's initial state of `optimizer` for `variable`, which lies in `space`."""
    return jax.vmap(optimizer.init)(space.unpack(variable, constants=False))


def apply_optimizer(
    optimizer: GradientTransformation,
    space: Space,
    gradient: Vector,
    state: OptState,
    variable: Vector,
) -> tuple[Vector, OptState]:
    """Return each agent's `variable` and `state` after one update of `optimizer` on `gradient`."""
    gradient, params = (space.unpack(v, constants=False) for v in (gradient, variable))
    update, state = jax.vmap(optimizer.update)(gradient, state, params)
    return variable + space.repack(update), state


def project_gradient(gradient: Vector, x: Vector, problem: Problem) -> Vector:
    """Remove the part of `gradient` that the constraints block at `x` (the gradient mapping).

    An optimizer that rescales entries would otherwise stop where the projection cancels its
    update, as Adam does anywhere on a simplex if all entries of the gradient have one sign. If
    that part stays blocked when its entries are rescaled, as in a box, it is kept: it holds x
    exactly on its bounds.
    """
    if problem.projection is None:
        return gradient
    distance = jnp.finfo(problem.spaces[0].dtype).eps ** 0.5 * (1 + x.norm())
    trial = x - gradient * divide_or_zero(distance, gradient.norm())
    nearest = problem.project(trial)
    blocked = trial - nearest
    rescaled = blocked.map_elementwise(lambda v: v * (1 + 0.9 * make_irregular_rows(v)))
    is_coupled = (problem.project(nearest + rescaled) - nearest).norm() > 1e-3 * blocked.norm()
    return gradient + blocked * (is_coupled * gradient.norm() / distance)
