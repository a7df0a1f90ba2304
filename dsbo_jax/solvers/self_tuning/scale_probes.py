"""The first part of the convergence test: a scale for each coordinate of x.

All coordinates move downhill at once, each farther until the gradient shows its curvature. That
equilibrates the Hessian of F in any units, and follows a plateau to its edge. A last, short probe
then finds the coordinates along which F is not quadratic.
"""

from typing import NamedTuple

import jax.numpy as jnp

from ...common.consensus import ConsensusVector, Reductions, map_entries, maximum, minimum, where
from ...common.scalars import Count, Flag, Scalar
from .points import Point, Trial
from .quasi_newton import compute_initial_radii

# The short probe, and the finite differences that follow, are this many times shorter.
SHORTENING = 32
_EXPANSION = 4
# Enough to cross 20 orders of magnitude and then bisect.
_MAX_PROBES = 40
# A curvature is measured once s_i y_i is this fraction of a coordinate's part of the target.
_MIN_ENERGY = 1 / 16
# A move is too long if s_i y_i is this multiple of the whole target. Only the first probes are
# shortened for that alone, so that a target of 0 does not shrink them to nothing.
_MAX_ENERGY, _SHRINKING_PROBES = 64, 2
# A derivative has vanished if it falls to this fraction.
_VANISHED_FRACTION = 0.1
# The consecutive probes that show a vanished derivative, or none from the start, to be saturated.
# The latter count only beyond the radius at which a descent would start.
_VANISHED_PROBES, _ZERO_GRADIENT_PROBES = 2, 4
# Bisection ends at this width, relative to the distance.
_MIN_BRACKET = 1 / 32
# A coordinate is nonlinear if the short probe predicts the long one with this relative error.
_MAX_MISMATCH = 0.5
# A derivative that changes by less than this fraction at the short probe is constant there.
_CONSTANT_FRACTION = 0.005
# A coordinate is on a plateau if its curvature is this fraction of that over the long probe.
_PLATEAU_RATIO = 1 / 8


class Linearity(NamedTuple):
    """How the derivative along each coordinate changes with the distance.

    Attributes:
        is_nonlinear: The derivative does not change in proportion.
        is_jumping: The derivative is piecewise constant, from rounding or nondifferentiability.
        is_plateau: The derivative changes exponentially, so F is nearly constant on one side.
    """

    is_nonlinear: ConsensusVector
    is_jumping: ConsensusVector
    is_plateau: ConsensusVector


class ScaleProbes(NamedTuple):
    """A search for the distance at which each coordinate's curvature shows.

    Attributes:
        offset: The step from the best point to the next probe.
        bracket_low: The longest distance that was too short.
        bracket_high: The shortest that was too long.
        flat_counts: The consecutive probes at which the coordinate had no derivative.
        is_open: Whether the distance of the coordinate is still being searched for.
        diagonal: The inverse curvature of the coordinate, or 0 if F has saturated along it.
        step: The step of the last probe, after any projection.
        gradient_change: The change of the gradient over `step`.
    """

    offset: ConsensusVector
    bracket_low: ConsensusVector
    bracket_high: ConsensusVector
    flat_counts: ConsensusVector
    is_open: ConsensusVector
    diagonal: ConsensusVector
    step: ConsensusVector
    gradient_change: ConsensusVector

    @classmethod
    def init(cls, offset: ConsensusVector, diagonal: ConsensusVector) -> "ScaleProbes":
        """Return the first probe. A coordinate with no offset keeps its entry of `diagonal`."""
        zeros = offset.full(0)
        return cls(
            offset, zeros, offset.full(jnp.inf), zeros, ~offset.equals(0), diagonal, zeros, zeros
        )

    def update(
        self, best: Point, trial: Trial, target: Scalar, probe_count: Count, sums: Reductions
    ) -> tuple["ScaleProbes", Flag]:
        """Return the state after `trial`, and whether the search has ended.

        `target` is the value of s . y that a probe aims at.
        """
        gradient = best.reduced_gradient
        distances, low, is_open = abs(self.offset), self.bracket_low, self.is_open
        energies, min_energy = self.offset * trial.y, _MIN_ENERGY * target / sums.size(gradient)
        is_flat = abs(gradient + trial.y) <= _VANISHED_FRACTION * abs(gradient)
        # A coordinate may jump over a valley onto a higher plateau, where it has no derivative.
        has_risen = -trial.value_decrease > _MAX_ENERGY * target + trial.error
        may_shrink = (low > 0) | (probe_count < _SHRINKING_PROBES)
        is_long = (abs(energies) > _MAX_ENERGY * target) | is_flat & (low > 0) & has_risen
        is_long = is_open & (is_long & may_shrink | ~trial.is_valid)
        # One long move disturbs the derivatives of all the others.
        is_reliable = is_open & ~sums.any(is_long)
        # A derivative that steepens may be leaving a plateau, so only positive curvature counts.
        is_measured = is_reliable & ~is_flat & (energies >= min_energy)
        is_short = is_reliable & ~is_measured

        is_counted = ~gradient.equals(0) | (distances >= compute_initial_radii(best.x))
        flat_counts = where(
            is_reliable, (self.flat_counts + 1) * is_flat * is_counted, self.flat_counts
        )
        is_saturated = flat_counts >= where(
            gradient.equals(0), _ZERO_GRADIENT_PROBES, _VANISHED_PROBES
        )
        is_saturated &= self.bracket_high.equals(jnp.inf)
        # A coordinate with no derivative that then overflows has nothing more to show.
        has_overflowed = is_open & (flat_counts > 0) & ~trial.is_valid
        is_saturated |= has_overflowed | self.diagonal.equals(0)
        # A trial with no value does not show which coordinate went too far.
        is_retreating = is_long & low.equals(0) & ~trial.is_valid
        low = where(is_short, distances, low)
        high = where(is_long & ~is_retreating, distances, self.bracket_high)
        diagonal = distances * (distances / maximum(abs(energies), min_energy))
        diagonal = where(is_saturated, 0, where(is_reliable, diagonal, self.diagonal))
        is_open &= ~(is_measured | is_saturated | (low > (1 - _MIN_BRACKET) * high))
        bisected = where(low > 0, (low + high) / 2, high / SHORTENING)
        next_distances = where(is_short, _EXPANSION * distances, distances)
        next_distances = where(next_distances >= high, bisected, next_distances)
        next_distances = where(is_retreating, distances / SHORTENING, next_distances)
        is_done = ~sums.any(is_open) & trial.is_valid | (probe_count + 1 >= _MAX_PROBES)
        next_distances = where(
            is_open, next_distances, where((low > 0) & ~trial.is_valid, low, distances)
        )
        offset = where(is_done, self.offset, map_entries(jnp.sign, self.offset) * next_distances)
        return ScaleProbes(
            offset, low, high, flat_counts, is_open, diagonal, trial.s, trial.y
        ), is_done

    def exclude_coordinates(self, mask: ConsensusVector) -> "ScaleProbes":
        """Return the state in which no probe moves the coordinates in `mask`."""
        offset, diagonal = (where(mask, 0, v) for v in (self.offset, self.diagonal))
        return self._replace(offset=offset, diagonal=diagonal, is_open=self.is_open & ~mask)

    def classify_coordinates(
        self, gradient: ConsensusVector, short_change: ConsensusVector
    ) -> Linearity:
        """Compare each derivative's change at the last probe with that at the short one."""
        long_change, extrapolated = self.gradient_change, SHORTENING * short_change
        expected_change = maximum(abs(self.offset) / self.diagonal, abs(long_change))
        is_linear = abs(long_change - extrapolated) <= _MAX_MISMATCH * expected_change
        is_nonlinear = ~is_linear & ~self.offset.equals(0) & (self.diagonal > 0)
        has_turned = self.offset * (gradient + long_change) > 0
        is_early = has_turned & (abs(extrapolated) > abs(long_change))
        is_late = abs(short_change) < _CONSTANT_FRACTION * minimum(abs(gradient), abs(long_change))
        is_jumping = is_nonlinear & (is_early | is_late)
        is_locally_flat = abs(extrapolated) < _PLATEAU_RATIO * expected_change
        has_decayed = abs(gradient + long_change) < abs(gradient) / 2
        is_plateau = is_nonlinear & ~is_jumping & (is_locally_flat | has_decayed)
        return Linearity(is_nonlinear, is_jumping, is_plateau)
