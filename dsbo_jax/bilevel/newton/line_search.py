"""A search for the minimum of a convex function along a line, guided by its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...common.scalars import Count, Flag, Scalar

# The fraction of the initial derivative that may remain, after a full step and after any other.
# The second is strict so that a search ends inside a narrow region of high curvature.
_FULL_STEP_DERIVATIVE, _OTHER_STEP_DERIVATIVE = 0.25, 0.02
# A bracket this narrow, relative to the step size, holds a nondifferentiable point.
_MIN_BRACKET = 2e-3
# Enough to shrink a step by 1e-40, or to grow it by 1e19.
_MAX_TRIALS, _EXPANSION = 42, 3
# Rounding noise can make the derivative this large, relative to the initial one.
_NOISE_DERIVATIVE = 2


class LineSearch(NamedTuple):
    """A bracket on the minimum. Derivatives are scaled so that the initial one is -1.

    Attributes:
        step_size: The accepted step size, or else the next to try.
        result: The auxiliary output of `evaluate_trial` at the last trial.
    """

    step_size: Scalar
    bracket_low: Scalar
    bracket_high: Scalar
    derivative_low: Scalar
    derivative_high: Scalar
    trial_count: Count
    is_accepted: Flag
    result: Any


def search_line(
    evaluate_trial: Callable[[Scalar], tuple[Scalar, Scalar, Any]],
    max_value: Scalar,
    is_near_rounding: Flag,
    result: Any,
) -> LineSearch:
    """Find a step size at which the derivative is small and the value at most `max_value`.

    Args:
        evaluate_trial: Gives the value, the scaled derivative and any result for a step size.
        max_value: The initial value plus its rounding error.
        is_near_rounding: Whether the decrease is too small for values to show it.
        result: The result at step size 0.
    """

    def run_trial(search: LineSearch) -> LineSearch:
        step_size, low, high, derivative_low, derivative_high, count, *_ = search
        value, derivative, result = evaluate_trial(step_size)
        is_noise = is_near_rounding & (jnp.abs(derivative) <= _NOISE_DERIVATIVE)
        is_lower = jnp.isfinite(value + derivative) & ((value <= max_value) | is_noise)
        max_derivative = jnp.where(count == 0, _FULL_STEP_DERIVATIVE, _OTHER_STEP_DERIVATIVE)
        is_stationary = (jnp.abs(derivative) <= max_derivative) | (
            high - low < _MIN_BRACKET * step_size
        )
        # A long step past the minimum may only mirror the start, and Newton's method would cycle.
        is_overshoot = (step_size > _EXPANSION) & (derivative > 0)
        is_accepted = is_lower & (is_stationary | is_noise & (count >= 2) & ~is_overshoot)

        is_short = is_lower & (derivative < 0) | (value == -jnp.inf)
        low, high = jnp.where(is_short, step_size, low), jnp.where(is_short, high, step_size)
        derivative_low = jnp.where(is_short, derivative, derivative_low)
        positive_derivative = jnp.where(derivative > 0, derivative, jnp.inf)
        derivative_high = jnp.where(is_short, derivative_high, positive_derivative)
        # The secant is trusted twice. After that the bracket is at least halved from above.
        max_fraction = jnp.where(count < 2, 0.9, jnp.where(low > 0, 0.5, 0.1))
        fraction = jnp.clip(derivative_low / (derivative_low - derivative_high), 0.1, max_fraction)
        next_step_size = jnp.where(high < jnp.inf, low + fraction * (high - low), _EXPANSION * low)
        bracket = low, high, derivative_low, derivative_high
        count = jnp.where(value == -jnp.inf, _MAX_TRIALS, count + 1)
        step_size = jnp.where(is_accepted, step_size, next_step_size)
        return LineSearch(step_size, *bracket, count, is_accepted, result)

    max_trials = jnp.where(jnp.isfinite(max_value), _MAX_TRIALS, 0)
    scalars = (jnp.asarray(v, max_value.dtype) for v in (1, 0, jnp.inf, -1, jnp.inf))
    start = LineSearch._make((*scalars, jnp.int32(0), jnp.bool_(False), result))
    return lax.while_loop(
        lambda search: ~search.is_accepted & (search.trial_count < max_trials), run_trial, start
    )
