"""Stochastic steps, for an x with so many entries that it could overfit a small sample."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from ...common.branching import select_tree
from ...common.consensus import ConsensusVector, Reductions, where
from ...common.scalars import Count, Flag, Scalar
from .points import Point

# The iterations of the first round, and the rounds that may gain too little.
_FIRST_ROUND, _MAX_FAILURES = 32, 2
# The first learning rate, relative to the root mean square of x0, or to this size if x0 is 0.
_RELATIVE_RATE, _SIZE_AT_ZERO = 0.2, 0.1
# A round must add this fraction to the decrease so far.
_MIN_GAIN = 0.02
# The factors on the learning rate after a round that did so, and after one that did not.
_SUCCESS_DECAY, _FAILURE_DECAY = 0.5**0.5, 0.25
# With so small an epsilon, the steps do not depend on the units of f.
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-30)


class WarmUp(NamedTuple):
    """Adam's steps, each on a new sample, in rounds that are judged by their mean of F.

    Attributes:
        remaining: The iterations of this round that are still to come.
        total: The sum of F over the completed iterations of this round.
        value: The lowest mean of F over a round, or at first F(x0).
        decrease: How far `value` is below F(x0).
        anchor: The x at the end of the round with the lowest mean.
    """

    adam: Any
    learning_rate: Scalar
    round_length: Count
    remaining: Count
    total: Scalar
    value: Scalar
    decrease: Scalar
    anchor: ConsensusVector
    failure_count: Count

    @classmethod
    def init(cls, x: ConsensusVector, sums: Reductions) -> "WarmUp":
        """Return the state before the first step from `x`."""
        size = sums.norm(x) / sums.size(x) ** 0.5
        zero, length = 0 * size, jnp.int32(_FIRST_ROUND)
        rate = _RELATIVE_RATE * jnp.where(size > 0, size, _SIZE_AT_ZERO)
        return cls(_ADAM.init(x), rate, length, length, zero, zero + jnp.inf, zero, x, jnp.int32(0))

    @property
    def is_over(self) -> Flag:
        """Whether the Adam steps have stopped decreasing F."""
        return self.failure_count >= _MAX_FAILURES

    def update(
        self, point: Point, is_valid: Flag, is_last: Any
    ) -> tuple["WarmUp", ConsensusVector]:
        """Return the state and the next x. With `is_last`, a round that ends now is the last."""
        direction, adam = _ADAM.update(point.gradient, self.adam)
        # Where the square of a gradient underflows, Adam divides by its epsilon alone.
        direction = where(adam.nu > 0, direction, 0)
        x = point.x - self.learning_rate * direction
        state = self._replace(
            adam=adam,
            remaining=self.remaining - 1,
            total=jnp.where(is_valid, self.total + point.value, jnp.inf),
            value=jnp.where(is_valid & (self.value == jnp.inf), point.value, self.value),
        )
        return select_tree(
            is_valid & (state.remaining > 0), (state, x), state._end_round(x, is_last)
        )

    def _end_round(self, x: ConsensusVector, is_last: Any) -> tuple["WarmUp", ConsensusVector]:
        """Return the state and the x for the next round. A round that raised F is undone."""
        value = self.total / self.round_length.astype(x.dtype)
        gain = self.value - value
        is_successful = gain > _MIN_GAIN * self.decrease
        improved = self._replace(value=value, decrease=self.decrease + gain, anchor=x)
        state = select_tree(gain > 0, improved, self._replace(adam=_ADAM.init(x)))
        length = jnp.where(is_successful, 2, 1) * self.round_length
        return state._replace(
            learning_rate=self.learning_rate
            * jnp.where(is_successful, _SUCCESS_DECAY, _FAILURE_DECAY),
            round_length=length,
            remaining=length,
            total=0 * self.learning_rate,
            failure_count=jnp.where(is_last, _MAX_FAILURES, self.failure_count + ~is_successful),
        ), state.anchor
