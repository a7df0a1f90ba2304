"""The outer optimizer for a minimum at which F is not differentiable: Shor's r-algorithm.

Each line search follows the direction until the derivative changes its sign. The space is then
contracted along the change of the gradient, which is the normal of any kink in between. Only
gradients are used, and the iterate need not descend. Directions in which no sign has changed keep
their full length, so a small predicted decrease holds for a neighborhood and not only for a line.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...common.branching import select_first_key, select_tree
from ...common.consensus import ConsensusVector, Reductions, map_entries, where
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from .quasi_newton import combine_rows

# The metric is dense in a subspace of bounded dimension, which holds the gradients so far.
_MIN_SLOTS, _MAX_SLOTS, _MAX_BASIS_FLOATS = 4, 256, 2**18
_CONTRACTION = 1 / 3
# From the third step of a line search on, each is this many times longer than the last.
_EXPANSION = 1.5
# The iterate is stationary after so many line searches that predict this fraction of the threshold.
_STATIONARY_SEARCHES, _NEGLIGIBLE_FRACTION = 3, 1 / 16
# The trials in one search, for each slot and besides those.
_TRIALS_PER_SLOT, _EXTRA_TRIALS = 60, 100


class Outcome(IntEnum):
    """The status of one search."""

    RUNNING = 0
    STATIONARY = 1
    BLOCKED = 2
    EXHAUSTED = 3


class Dilation(NamedTuple):
    """The state of the search. Its metric is B B^T, for B = diag(`radii`) `basis`^T `factor`.

    Attributes:
        iterate: The last point with a value. It may be infeasible, and F is then taken at its
            projection.
        direction: The next trial is `iterate` plus `step_size` times this.
        basis: Orthonormal rows, of which the first `rank` are in use.
        gradient: The gradient from which `direction` was computed, in that basis.
        last_decrease: The decrease that the gradient predicted over the last step of this line.
        line_count: The trials of the current line search.
        stationary_count: The consecutive line searches that predicted a negligible decrease.
    """

    iterate: ConsensusVector
    direction: ConsensusVector
    radii: ConsensusVector
    basis: ConsensusVector
    factor: Float[Array, "slots slots"]
    gradient: Float[Array, " slots"]
    step_size: Scalar
    last_decrease: Scalar
    rank: Count
    line_count: Count
    stationary_count: Count

    @classmethod
    def init(cls, x: ConsensusVector, size: int) -> "Dilation":
        """Return the state before any search, for an x with `size` entries."""
        slots = min(size, max(min(_MAX_SLOTS, _MAX_BASIS_FLOATS // size), _MIN_SLOTS))
        basis = map_entries(lambda v: jnp.zeros((*v.shape[:-1], slots, v.shape[-1]), v.dtype), x)
        factor, counts = jnp.eye(slots, dtype=x.dtype), [jnp.int32(0)] * 3
        return cls(
            x,
            x.full(0),
            x.full(1),
            basis,
            factor,
            0 * factor[0],
            factor[0, 0],
            0 * factor[0, 0],
            *counts,
        )

    @property
    def trial(self) -> ConsensusVector:
        """The next point, before its projection."""
        return self.iterate + self.step_size * self.direction

    def update(
        self,
        x: ConsensusVector,
        gradient: ConsensusVector,
        is_valid: Flag,
        trial_count: Count,
        threshold: Scalar,
        sums: Reductions,
    ) -> tuple["Dilation", Count]:
        """Return the state and its `Outcome`, given the `gradient` at `x`, the projected trial."""
        eps, slots = jnp.finfo(x.dtype).eps, len(self.gradient)
        # Outside the set, this is the gradient of an exact penalty on the distance.
        normal = where(abs(self.trial - x) > 4 * eps * abs(x), self.trial - x, 0)
        gradient += divide_or_zero(2 * sums.norm(gradient), sums.norm(normal)) * normal
        gradient = where(is_valid, gradient, 0)
        decrease, negligible = (
            -self.step_size * sums.dot(gradient, self.direction),
            _NEGLIGIBLE_FRACTION * threshold,
        )
        # A line that only approaches a plateau ends there, or else the step size would overflow.
        is_descending = decrease > jnp.where(decrease < self.last_decrease, negligible, 0)
        moved = self._replace(
            iterate=where(is_valid, self.trial, self.iterate), line_count=self.line_count + 1
        )
        extended = moved._replace(
            last_decrease=decrease,
            step_size=jnp.where(moved.line_count >= 2, _EXPANSION, 1) * self.step_size,
        )
        updated, is_exhausted = moved._update_metric(self.radii * gradient, is_valid, sums)
        predicted = updated.step_size * jnp.linalg.norm(updated.gradient @ updated.factor)
        is_stationary = predicted <= negligible
        updated = updated._replace(stationary_count=is_stationary * (self.stationary_count + 1))

        has_converged = ~is_descending & (updated.stationary_count >= _STATIONARY_SEARCHES)
        outcomes = {
            Outcome.BLOCKED: has_converged & ~is_valid,
            Outcome.STATIONARY: has_converged,
            Outcome.EXHAUSTED: ~is_descending & is_exhausted
            | (trial_count >= _TRIALS_PER_SLOT * slots + _EXTRA_TRIALS),
        }
        outcome = select_first_key(outcomes, Outcome.RUNNING)
        return select_tree(is_descending, extended, updated), outcome

    def _update_metric(
        self, scaled_gradient: ConsensusVector, is_valid: Flag, sums: Reductions
    ) -> tuple["Dilation", Any]:
        """Return the state with a new metric and direction, and whether a slot was missing."""
        residual, gradient = scaled_gradient, 0 * self.gradient
        # The second pass restores the orthogonality that rounding loses in the first.
        for _ in range(2):
            weights = sums.dot_rows(self.basis, residual)
            residual -= map_entries(combine_rows, weights, self.basis)
            gradient += weights
        length, slots = sums.norm(residual), jnp.arange(len(gradient))
        is_new = length > 4 * jnp.finfo(length.dtype).eps * jnp.linalg.norm(gradient)
        is_slot = is_new & (slots == self.rank)
        unit = divide_or_zero(1, length) * residual
        basis = map_entries(
            lambda rows, v: jnp.where(is_slot[:, None], v[..., None, :], rows), self.basis, unit
        )
        gradient = jnp.where(is_valid, jnp.where(is_slot, length, gradient), self.gradient)

        # A trial with no value contracts the space along its own direction.
        change = _normalize(jnp.where(is_valid, gradient - self.gradient, gradient) @ self.factor)
        change *= self.rank > 0
        factor = self.factor - (1 - _CONTRACTION) * jnp.outer(self.factor @ change, change)
        weights = -factor @ _normalize(gradient @ factor)
        return self._replace(
            direction=self.radii * map_entries(combine_rows, weights, basis),
            basis=basis,
            factor=factor,
            gradient=gradient,
            rank=self.rank + is_slot.any(),
            last_decrease=0 * self.last_decrease,
            line_count=jnp.int32(0),
        ), is_new & ~is_slot.any() & (len(slots) < sums.size(residual))


def _normalize(v: Array) -> Array:
    v = divide_or_zero(v, jnp.abs(v).max())
    return v * lax.rsqrt(jnp.maximum(v @ v, 1))
