"""Gossip solvers on a lower problem with a term r from `lower_prox`.

The agents update v, the input of the proximal operator, and y = prox(v) for a step size T.
v descends the normal map grad_y g(y) + (v - y) / T, whose second term is a subgradient of r.
Its root solves the lower problem for any T. If T is v's own step size, this is a proximal gradient
step. A larger T averages the subgradient over several steps, so noise does not change the zeros.
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..bilevel.lower_term import LowerTerm
from ..bilevel.problem import Problem
from ..common.vectors import Vector, divide_or_zero, split_vectors_like
from ..schedules import Schedule

# The steps at which a schedule is evaluated to find its maximum.
_PROBED_STEPS = np.geomspace(1, 2**20, 81).astype(np.int32) - 1
# T as a multiple of the largest step size, if g is sampled. A larger one finds more of the zeros,
# but y then overreacts to a change of a weight that depends on x.
_SAMPLED_HORIZON = 10


class ProxInput(NamedTuple):
    """Each agent's v, and the step size T of each entry."""

    point: Vector
    step: Vector

    @classmethod
    def from_agent_steps(cls, point: Vector, steps: Float[Array, " agents"]) -> Self:
        """Return the input `point` with one of `steps` for all entries of each agent."""
        return cls(point, point.map_elementwise(jnp.ones_like) * steps)


class NormalMapState(NamedTuple):
    """The inputs from which y and z result, r's term of Dx, and T, which is 0 before any step."""

    inputs: tuple[Vector, ...]
    upper_direction: Vector
    step: Float[Array, " agents"]


class NormalMap(eqx.Module):
    """The change of variables for a single-loop method, with the constant step size T = `step`."""

    step: Float[Array, ""]

    @classmethod
    def from_problem(cls, problem: Problem, lower_step: Schedule) -> Self | None:
        """Return the map for `problem` and the schedule `lower_step`, or None with no term."""
        if problem.lower_prox is None:
            return None
        max_step = jax.vmap(lower_step.__call__)(_PROBED_STEPS).max()
        is_sampled = getattr(problem.lower_data, "batch_size", None) or problem.sources[1].is_random
        return cls(_SAMPLED_HORIZON * max_step if is_sampled else max_step)

    def init(self, w: tuple[Vector, ...]) -> NormalMapState:
        """Return the state at step 0, for the variables `w` = (x, y, z)."""
        return NormalMapState(w[1:], w[0].zeros(), jnp.zeros_like(w[0].norm()))

    def descend_subgradients(
        self, w: tuple[Vector, ...], step_size: Array, state: NormalMapState
    ) -> tuple[Vector, ...]:
        """Return the inputs of `w`'s y and z after a step of `step_size` along (v - y) / T.

        That term has the curvature 1 / T, at which gradient tracking would be unstable. The agents
        agree on it, so it can stay out of the exchange's direction.
        """
        remainder = 1 - divide_or_zero(step_size, self.step)
        return tuple(y + (v - y) * remainder for y, v in zip(w[1:], state.inputs, strict=True))

    def apply_prox(
        self, direction: Any, x: Vector, inputs: tuple[Vector, ...], t: Array, problem: Problem
    ) -> tuple[Vector, Vector, NormalMapState]:
        """Return y, z and the state for the new `inputs`, by the rule of `direction`."""
        dx, y, z = direction.apply_prox((x, *inputs), self.step, t, problem.lower_term)
        return y, z, NormalMapState(inputs, dx, self.step * jnp.ones_like(x.norm()))


class OptimizerProx(NamedTuple):
    """The state of a proximal step through an optax optimizer, which each agent takes alone.

    An entry's T is `get_horizon` times the optimizer's effective step size: the ratio of the mean
    magnitudes of a trial update and of the gradient that caused it. T may change at any step,
    because the state holds the `subgradient` (v - y) / T and not v.
    """

    subgradient: Vector
    mean_update: Vector
    mean_gradient: Vector

    def get_input(self, y: Vector, term: LowerTerm) -> ProxInput:
        """Return v and T at `y`."""
        ratios = self.mean_update.map_elementwise(
            lambda a, b: jnp.where(b > 0, divide_or_zero(a, b), 1), self.mean_gradient
        )
        step = split_vectors_like(term.restrict_steps(ratios), y)
        return ProxInput(y + step.map_elementwise(jnp.multiply, self.subgradient), step)

    def update_steps(self, update: Vector, gradient: Vector, t: Array) -> "OptimizerProx":
        """Return the state after the trial `update` on `gradient` at step `t`."""

        # The weights grow linearly with t, so T stays positive if the learning rate decays to 0.
        def update_mean(mean: Vector, value: Vector) -> Vector:
            return mean + (value.map_elementwise(jnp.abs) - mean) * (2 / (t.astype(float) + 2))

        mean_update = update_mean(self.mean_update, update * get_horizon(t))
        return OptimizerProx(
            self.subgradient, mean_update, update_mean(self.mean_gradient, gradient)
        )

    def apply_prox(self, x: Vector, y: Vector, term: LowerTerm) -> tuple[Vector, "OptimizerProx"]:
        """Return the new y and state, given the `y` that the optimizer has updated."""
        point, step = self.get_input(y, term)
        y, shift = split_vectors_like(term.decompose(x, point, step), (y, y))
        return y, self._replace(subgradient=shift.map_elementwise(divide_or_zero, step))


def get_horizon(t: Array) -> Array:
    """Return the number of steps over which `OptimizerProx` averages a subgradient at step `t`."""
    return 2 * jnp.cbrt(t.astype(float) + 1)


def linearize_prox(term: LowerTerm, x: Vector, v: Vector, step: Any) -> tuple[Vector, Any]:
    """Return prox(v), and a function from u to the gradients of u . prox in `x` and in `v`.

    The latter is P u for a symmetric P, which is 0 along the active constraints.
    """
    y, pull_back = jax.vjp(lambda x, v: term.apply_prox(x, v, step), x, v)
    return y, lambda u: pull_back(split_vectors_like(u, y))


def accepts_lower_prox(component: Any) -> bool:
    """Return whether a solver or part declares `supports_lower_prox` within its own package."""
    owner = next(cls for cls in type(component).__mro__ if "supports_lower_prox" in vars(cls))
    packages = {cls.__module__.partition(".")[0] for cls in (owner, type(component))}
    return len(packages) == 1 and component.supports_lower_prox


def check_lower_prox(problem: Problem, solver: Any, **parts: Any) -> None:
    """Raise ValueError if `solver` or its `parts` would ignore the `lower_prox` of `problem`."""
    if problem.lower_prox is None:
        return
    for role, component in ({"": solver} | parts).items():
        if accepts_lower_prox(component):
            continue
        name = type(component).__name__
        subject = f"{type(solver).__name__} with the {role} {name}" if role else name
        is_custom = not type(component).__module__.startswith(__name__.partition(".")[0] + ".")
        advice = f" If {name} handles it, set supports_lower_prox = True in its class." * is_custom
        raise ValueError(
            f"The problem has a lower_prox, which {subject} does not support. Use the default "
            "solver SelfTuning, or Sparkle, MEHA, or Composed or Alternating with their default "
            f"parts.{advice}"
        )
