"""Step sizes that depend on the step index.

These schedules are modules with array fields, so changing their constants causes no recompilation.
Any function from the step index to a value, such as an optax schedule, also works, but each new
function is compiled again.
"""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .common.checks import validate_integer, validate_scalar, wrap_as_pytree

Setting = ArrayLike | Callable[[Any], Any]


class Schedule(eqx.Module):
    """A function from the step index to a value."""

    @abc.abstractmethod
    def __call__(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        """Return the value at `step`."""


class _Function(Schedule):
    function: Callable[[Any], Any]

    def __call__(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        return self.function(step)


class Constant(Schedule):
    """A schedule that returns `value` at every step. Solvers convert a plain number to this."""

    value: Float[Array, ""]

    def __call__(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        return self.value


class PolynomialDecay(Schedule):
    """The schedule `initial / (1 + step / timescale) ** power`.

    Examples:
        >>> float(PolynomialDecay(1.0, timescale=100)(300))
        0.5
    """

    initial: Float[Array, ""]
    timescale: Float[Array, ""]
    power: Float[Array, ""]

    def __init__(self, initial: ArrayLike, timescale: ArrayLike = 1000, power: ArrayLike = 0.5):
        self.initial = validate_scalar(initial, "initial")
        self.timescale = validate_scalar(timescale, "timescale", positive=True)
        self.power = validate_scalar(power, "power")

    def __call__(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        return self.initial * jnp.power(1 + step / self.timescale, -self.power)


class PolynomialGrowth(PolynomialDecay):
    """The schedule `initial * (1 + step / timescale) ** power`, for the weight of a penalty."""

    def __init__(self, initial: ArrayLike, timescale: ArrayLike = 100, power: ArrayLike = 0.49):
        super().__init__(initial, timescale, power)

    def __call__(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        return self.initial * jnp.power(1 + step / self.timescale, self.power)


class CappedInverse(Schedule):
    """The schedule `min(cap, scale / step)`, as in the paper's policy evaluation.

    Examples:
        >>> [float(CappedInverse(0.5, 50)(step)) for step in (0, 100, 200)]
        [0.5, 0.5, 0.25]
    """

    cap: Float[Array, ""]
    scale: Float[Array, ""]

    def __init__(self, cap: ArrayLike, scale: ArrayLike):
        self.cap = validate_scalar(cap, "cap")
        self.scale = validate_scalar(scale, "scale", positive=True)

    def __call__(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        return jnp.minimum(self.cap, jnp.divide(self.scale, step))


def nonconvex(agents: int, steps: int, scale: ArrayLike = 1.0) -> dict[str, Schedule]:
    """Return the paper's schedules for a nonconvex F, as keyword arguments for a solver.

    With K = `agents` and T = `steps`, alpha = C0 sqrt(K/T) and beta = gamma = sqrt(K/T).
    `scale` is C0.
    """
    rate = math.sqrt(
        validate_integer(agents, "agents") / validate_integer(steps, "steps", min_value=agents)
    )
    return {
        "upper_step": as_schedule(rate * validate_scalar(scale, "scale"), "upper_step"),
        "lower_step": as_schedule(rate, "lower_step"),
        "averaging": as_schedule(rate, "averaging"),
    }


def polyak_lojasiewicz(convexity: ArrayLike, offset: ArrayLike) -> dict[str, Schedule]:
    """Return the paper's schedules under the PL condition, as keyword arguments for a solver.

    alpha = 2 / (mu (C1 + t)) and beta = gamma = C1 / (C1 + t), where `convexity` is the PL
    constant mu and `offset` is C1. gamma starts at 1, so scale g to a curvature below 2/3.
    """
    mu = validate_scalar(convexity, "convexity", positive=True)
    c1 = validate_scalar(offset, "offset", positive=True)
    return {
        "upper_step": PolynomialDecay(2 / (mu * c1), timescale=c1, power=1),
        "lower_step": PolynomialDecay(1, timescale=c1, power=1),
        "averaging": PolynomialDecay(1, timescale=c1, power=1),
    }


def neumann_depth(steps: int, smoothness: float, convexity: float) -> int:
    """Return the paper's depth b = 3 ceil(log T / log(1 / (1 - kappa))) for `DenseDSBO`.

    T is `steps`, and kappa = `convexity` / `smoothness`.

    Examples:
        >>> neumann_depth(20_000, smoothness=10, convexity=1)
        282
    """
    max_curvature = validate_scalar(smoothness, "smoothness", positive=True)
    kappa = (
        validate_scalar(convexity, "convexity", positive=True, max_value=max_curvature)
        / max_curvature
    )
    if kappa == 1:
        return 1
    return 3 * math.ceil(
        math.log(validate_integer(steps, "steps", min_value=2)) / -math.log1p(-kappa)
    )


def as_schedule(setting: Setting, name: str = "a step size", most: float = math.inf) -> Schedule:
    """Convert `setting`, a number or a function of the step index, to a `Schedule`.

    This can serve as the converter of a module's field.

    Args:
        setting: The number, function or schedule.
        name: The parameter's name, for error messages.
        most: The maximum value of a number.
    """
    if isinstance(setting, Schedule):
        return setting
    if callable(setting):
        return _Function(wrap_as_pytree(setting, name))
    return Constant(validate_scalar(setting, name, max_value=most))
