"""L-BFGS in compact form, with a step size and a trust radius for each coordinate of x."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...common.consensus import ConsensusVector, Reductions, map_entries, maximum, minimum, where
from ...common.scalars import Count, Scalar
from ...common.vectors import divide_or_zero

# The pairs that a descent uses until the first test. Older ones describe points that it has left.
DESCENT_PAIRS = 10
# The convergence test adds a pair for each direction that it measures, within these limits.
_MAX_PAIRS, _MAX_HISTORY_FLOATS = 256, 2**18
# The first radius of a coordinate that starts at 0, and of any other as a fraction of its start.
_RADIUS_AT_ZERO, _RADIUS_FRACTION = 0.3, 0.1
# A pair is stored if the directional derivative changes by this fraction. Less may be noise.
_MIN_CURVATURE = 1e-3
# A derivative that keeps this fraction over a step shows that its step size is too small.
_PERSISTENT_RATIO = 0.7
# A derivative that grows more than this in one step is leaving a plateau, so its radius stays.
_STEEPENING_RATIO = 7.0
# The most that one update may multiply a step size by, after the common scaling.
_MAX_GROWTH = 10


def compute_initial_radii(x: ConsensusVector) -> ConsensusVector:
    """Return the trust radii at the start `x`. An entry within rounding of 0 counts as 0."""
    largest = map_entries(lambda part: jnp.abs(part).max(axis=-1, keepdims=True), x)
    is_zero = abs(x) <= 16 * jnp.finfo(x.dtype).eps * largest
    return where(is_zero, _RADIUS_AT_ZERO, _RADIUS_FRACTION * abs(x))


def combine_rows(weights: Array, rows: Array) -> Array:
    """Return the sum of `rows`, on their last axis but one, times `weights`."""
    return jnp.einsum("m,...mn->...n", weights, rows)


class QuasiNewton(NamedTuple):
    """A model of the inverse Hessian of F (Byrd, Nocedal and Schnabel, 1994).

    Attributes:
        diagonal: The initial inverse Hessian: a step size for each coordinate.
        radii: How far each coordinate may move in one step.
        s_history: Steps of x, in a ring buffer on the last axis but one.
        y_history: The changes of the gradient over them.
        inverse_products: The inverse of R, where R[i, j] = s_i . y_j unless pair i is newer than
            pair j. The row and the column of an empty slot are 0.
        newest: The slot of the newest pair.
        max_pairs: The maximum number of stored pairs.
    """

    diagonal: ConsensusVector
    radii: ConsensusVector
    s_history: ConsensusVector
    y_history: ConsensusVector
    inverse_products: Float[Array, "slots slots"]
    newest: Count
    max_pairs: Count

    @classmethod
    def init(cls, x: ConsensusVector, size: int) -> "QuasiNewton":
        """Return the model whose first step takes each of `size` coordinates to its radius."""
        slots = min(size + DESCENT_PAIRS, _MAX_PAIRS, _MAX_HISTORY_FLOATS // size)
        slots = max(slots, DESCENT_PAIRS)
        history = map_entries(lambda v: jnp.zeros((*v.shape[:-1], slots, v.shape[-1]), v.dtype), x)
        diagonal, products = x.full(jnp.finfo(x.dtype).max), jnp.zeros((slots, slots), x.dtype)
        counts = jnp.int32(0), jnp.int32(DESCENT_PAIRS)
        return cls(diagonal, compute_initial_radii(x), history, history, products, *counts)

    def clear_pairs(self, condition: Any = True) -> "QuasiNewton":
        """Return the model with no pairs, if `condition` holds."""
        return self._replace(inverse_products=jnp.where(condition, 0, self.inverse_products))

    def append_pair(
        self, s: ConsensusVector, y: ConsensusVector, sums: Reductions
    ) -> "QuasiNewton":
        """Return the model with the pair (s, y), for which s . y must be positive."""
        slots = jnp.arange(len(self.inverse_products), dtype=jnp.int32)
        newest, rho = (self.newest + 1) % len(slots), 1 / sums.dot(s, y)
        age = (newest - slots) % len(slots)
        # A trailing block of a triangular matrix's inverse is the inverse of its trailing block.
        is_kept = (age > 0) & (age < self.max_pairs)
        retained = jnp.where(is_kept[:, None] & is_kept[None], self.inverse_products, 0)
        column = jnp.where(age == 0, rho, -rho * (retained @ sums.dot_rows(self.s_history, y)))

        def write_row(history: Array, v: Array) -> Array:
            return lax.dynamic_update_index_in_dim(history, v, newest, history.ndim - 2)

        return self._replace(
            s_history=map_entries(write_row, self.s_history, s),
            y_history=map_entries(write_row, self.y_history, y),
            inverse_products=jnp.where(age[None] == 0, column[:, None], retained),
            newest=newest,
        )

    def split_gradient(
        self, gradient: ConsensusVector, sums: Reductions
    ) -> tuple[ConsensusVector, ConsensusVector]:
        """Return the Newton step for `gradient` within the stored steps' span, and its residual."""
        alpha = self.inverse_products @ sums.dot_rows(self.s_history, gradient)
        step, explained = (
            map_entries(combine_rows, alpha, v) for v in (self.s_history, self.y_history)
        )
        return step, gradient - explained

    def make_conjugate(self, direction: ConsensusVector, sums: Reductions) -> ConsensusVector:
        """Return `direction`, less the stored steps that make it conjugate to all of them."""
        beta = sums.dot_rows(self.y_history, direction) @ self.inverse_products
        return direction - map_entries(combine_rows, beta, self.s_history)

    def apply_inverse(
        self, gradient: ConsensusVector, diagonal: ConsensusVector, sums: Reductions
    ) -> ConsensusVector:
        """Return the inverse Hessian times `gradient`, with `diagonal` as the initial one."""
        inverse = self.inverse_products
        alpha = inverse @ sums.dot_rows(self.s_history, gradient)
        step = diagonal * (gradient - map_entries(combine_rows, alpha, self.y_history))
        beta = divide_or_zero(alpha, jnp.diagonal(inverse)) - sums.dot_rows(self.y_history, step)
        return step + map_entries(combine_rows, beta @ inverse, self.s_history)

    def bound_diagonal(
        self, gradient_sizes: ConsensusVector, negligible: Scalar
    ) -> ConsensusVector:
        """Return the step sizes, cut so that `gradient_sizes` move nothing past its radius."""
        return minimum(self.diagonal, self.radii / maximum(gradient_sizes, negligible / self.radii))

    def compute_direction(
        self, gradient: ConsensusVector, negligible: Scalar, keeps_direction: Any, sums: Reductions
    ) -> ConsensusVector:
        """Return a descent direction within the radii.

        A coordinate with only a `negligible` decrease within its radius stays, so it cannot drift.
        Clipping lets independent coordinates advance separately, but leaves a narrow valley, so
        with `keeps_direction` the step is shortened as a whole.
        """
        is_active = abs(gradient) * self.radii > negligible
        diagonal = where(is_active, self.bound_diagonal(abs(gradient), negligible), 0)
        step = where(is_active | keeps_direction, self.apply_inverse(gradient, diagonal, sums), 0)
        step /= jnp.where(keeps_direction, jnp.maximum(1, sums.max(abs(step) / self.radii)), 1)
        step = map_entries(jnp.clip, step, -self.radii, self.radii)
        return -where(sums.dot(step, gradient) > 0, step, diagonal * gradient)

    def adapt_scales(
        self,
        s: ConsensusVector,
        y: ConsensusVector,
        gradient: ConsensusVector,
        step_size: Scalar,
        is_successful: Any,
        negligible: Scalar,
        sums: Reductions,
    ) -> tuple["QuasiNewton", Array]:
        """Return the model with new step sizes and radii, and whether to store the pair (s, y).

        The step `s` started at `gradient`, and was `step_size` times the direction.
        `is_successful` tells that it was a full step whose decrease was about as predicted.
        """
        ratio, curvature = (gradient + y) / gradient, sums.dot(s, y)
        is_curved = curvature > _MIN_CURVATURE * jnp.abs(sums.dot(s, gradient))
        # The diagonal of the BFGS update, after scaling (Gilbert and Lemarechal, 1989).
        diagonal = self.bound_diagonal(maximum(abs(gradient), abs(gradient + y)), negligible)
        scaled = diagonal * divide_or_zero(curvature, sums.dot(y, diagonal * y))
        energies = s * (s / scaled)
        divisor = 1 + scaled * y * (y / curvature) - energies / sums.sum(energies)
        diagonal = where(is_curved, scaled / maximum(divisor, 1 / _MAX_GROWTH), 2 * diagonal)

        radii = self.radii * jnp.maximum(step_size, 0.25)
        is_limiting = (abs(s) >= self.radii / 2) & ((ratio > 0.5) | is_successful)
        return self._replace(
            diagonal=where(ratio > _PERSISTENT_RATIO, 2 * diagonal, diagonal),
            radii=where(is_limiting & ~(ratio > _STEEPENING_RATIO), 2 * radii, radii),
        ), is_curved

    def admit_step(self, step: ConsensusVector, gradient: ConsensusVector) -> "QuasiNewton":
        """Return the model with no pairs, and with scales that allow half of `step` again."""
        half = abs(step) / 2
        diagonal = where(half > 0, maximum(self.diagonal, half / abs(gradient)), self.diagonal)
        diagonal = minimum(diagonal, jnp.finfo(step.dtype).max)
        return self._replace(diagonal=diagonal, radii=maximum(self.radii, half)).clear_pairs()
