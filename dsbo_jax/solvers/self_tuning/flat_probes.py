"""The part of the convergence test that looks past the edges of a region where F is constant.

Such a region arises where y is zero or at its bounds. F often decreases just past an edge and
increases farther on, so each probe direction is first extended and then bisected to that edge.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ...common.branching import select_tree
from ...common.consensus import ConsensusVector, Reductions, where
from ...common.pseudorandom import draw_uniform
from ...common.scalars import Count, Flag, Scalar
from .points import Trial

# The distances, in radii, grow by this factor up to the maximum.
_EXPANSION, _MAX_DISTANCE = 4, 256
_MAX_BISECTIONS = 12
# A probe that changes F by at most this many thresholds is at the edge.
_EDGE_CHANGE = 16


class FlatProbes(NamedTuple):
    """A search along one direction.

    Attributes:
        direction_index: 0 and 1 move all flat coordinates down and up. 2 and 3 are a random
            direction and its opposite.
        bracket_low: The longest distance at which F was constant.
        bracket_high: The shortest at which it was not.
        is_excluded: The coordinates that raise F along this direction, and would mask the others.
    """

    direction_index: Count
    bracket_low: Scalar
    bracket_high: Scalar
    bisection_count: Count
    is_excluded: ConsensusVector

    @classmethod
    def init(cls, like: ConsensusVector, direction_index: Any = 0) -> "FlatProbes":
        """Return the state before the first probe of a direction."""
        zero, mask = jnp.zeros((), like.dtype), like.full(0) > 0
        return cls(jnp.int32(direction_index), zero, zero + jnp.inf, jnp.int32(0), mask)

    @property
    def distance(self) -> Scalar:
        """The distance of the next probe, in radii."""
        low, high = self.bracket_low, self.bracket_high
        return jnp.where(high < jnp.inf, (low + high) / 2, jnp.maximum(_EXPANSION * low, 1))

    def compute_step(
        self, gradient: ConsensusVector, radii: ConsensusVector, seed: Any, sums: Reductions
    ) -> ConsensusVector:
        """Return the step along the coordinates with no derivative, or with none along all."""
        is_flat, index = gradient.equals(0), self.direction_index
        direction = where(index < 2, radii, draw_uniform(radii, seed) * radii)
        distance = jnp.where(index % 2, self.distance, -self.distance)
        return where((is_flat | ~sums.any(is_flat)) & ~self.is_excluded, distance * direction, 0)

    def update(
        self, gradient: ConsensusVector, trial: Trial, threshold: Scalar, sums: Reductions
    ) -> tuple["FlatProbes", Flag]:
        """Return the state after a `trial` that was no lower, and whether the search has ended."""
        change = jnp.abs(trial.value_decrease) - trial.error
        change = jnp.where(
            trial.is_valid, jnp.maximum(change, jnp.abs(trial.final_decrease)), jnp.inf
        )
        is_flat = change <= threshold
        state = self._replace(
            bracket_low=jnp.where(is_flat, self.distance, self.bracket_low),
            bracket_high=jnp.where(is_flat, self.bracket_high, self.distance),
            bisection_count=self.bisection_count + (self.bracket_high < jnp.inf),
        )
        has_no_region = (state.bracket_low == 0) & ~sums.any(gradient.equals(0))
        is_at_edge = ~is_flat & (change <= _EDGE_CHANGE * threshold) & (trial.final_decrease < 0)
        is_done = has_no_region | is_at_edge | (state.bracket_low >= _MAX_DISTANCE)
        is_done |= state.bisection_count >= _MAX_BISECTIONS
        state = select_tree(is_done, self.init(gradient, self.direction_index + 1), state)
        derivatives = trial.s * trial.point.gradient
        is_masked = (
            trial.is_valid
            & ~is_flat
            & sums.any(derivatives < -threshold)
            & sums.any(derivatives > 0)
        )
        is_masked &= ~has_no_region & (self.bisection_count < _MAX_BISECTIONS)
        repeated = self._replace(
            bisection_count=self.bisection_count + 1,
            is_excluded=self.is_excluded | (derivatives > 0),
        )
        state = select_tree(is_masked, repeated, state)
        return state, state.direction_index >= (2 if sums.size(gradient) == 1 else 4)
