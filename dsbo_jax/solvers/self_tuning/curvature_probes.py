"""The second part of the convergence test: the Hessian of F, along conjugate directions.

Each product with the Hessian is a finite difference of two hypergradients, over a step that changes
F by a fraction of the tolerance. The directions are those of conjugate gradients with full
reorthogonalization. Their pairs fill the L-BFGS model, whose direction is then Newton's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from ...common.consensus import ConsensusVector, Reductions, map_entries, where
from ...common.pseudorandom import draw_uniform
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from .points import Trial
from .quasi_newton import QuasiNewton
from .scale_probes import SHORTENING

# The test vector has a component of about 1 along each eigenvector, which no residual can lose
# before that eigenvalue is found. This squared residual thus shows that none is left, unless the
# component was under 0.03 by chance.
_MAX_SQUARED_RESIDUAL = 1e-3
# The weight of the gradient in the test vector. A narrow valley is then found also by its gradient.
_GRADIENT_WEIGHT = 30
# The target and the maximum of s . y for a probe, relative to the target of the scale probes, and
# the minimum, relative to the probe's own target.
_ENERGY, _MAX_ENERGY, _MIN_ENERGY = 1 / 32, 4, 1 / 512
# Negative curvature is followed to this fraction of that target, at which F must decrease.
_ESCAPE_ENERGY = 1 / 4
# It must also keep this fraction of its curvature when it is made conjugate to the earlier ones.
_MIN_CONJUGATE_FRACTION = 0.1
# The least fraction of its squared length that it must keep in the same way.
_MIN_NEW_FRACTION = 0.01
# The probes for one direction, and the most that one may be longer or shorter than the last.
_MAX_ATTEMPTS, _MAX_RESCALING = 6, 30
# The least curvature that is resolved, relative to the diagonal and in units of rounding.
_MIN_CURVATURE = 0.1


class CurvatureProbes(NamedTuple):
    """The state of the measurement. Curvatures are relative to the inverse of `diagonal`.

    Attributes:
        diagonal: The preconditioner.
        test_residual: The residual of the test vector, which is random plus the gradient.
        offset: The step from the best point to the next probe.
        target: The value of s . y that the scale probes aimed at.
    """

    diagonal: ConsensusVector
    test_residual: ConsensusVector
    offset: ConsensusVector
    target: Scalar
    last_curvature: Scalar
    min_curvature: Scalar
    direction_count: Count

    @classmethod
    def init(
        cls,
        diagonal: ConsensusVector,
        gradient: ConsensusVector,
        target: Scalar,
        seed: Count,
        sums: Reductions,
    ) -> "CurvatureProbes":
        """Return the state before the first direction."""
        noise = map_entries(
            divide_or_zero, 3**0.5 * draw_uniform(diagonal, seed), map_entries(jnp.sqrt, diagonal)
        )
        energy = jnp.maximum(sums.dot(gradient, diagonal * gradient), target / SHORTENING**2)
        test_vector = noise + divide_or_zero(_GRADIENT_WEIGHT, jnp.sqrt(energy)) * gradient
        one = jnp.ones_like(target)
        return cls(diagonal, test_vector, diagonal.full(0), target, one, one, jnp.int32(0))

    def choose_direction(
        self,
        model: QuasiNewton,
        gradient: ConsensusVector,
        threshold: Scalar,
        restrict: Callable[[ConsensusVector], ConsensusVector],
        sums: Reductions,
    ) -> tuple["CurvatureProbes", Flag]:
        """Return the state with the next direction as its offset, and whether one is needed.

        None is needed once the spectrum has been covered, and the gradient outside the measured
        directions could not decrease F by `threshold` at the least curvature.
        """
        residuals = restrict(self.test_residual), model.split_gradient(gradient, sums)[1]
        test_energy, gradient_energy = (sums.dot(v, self.diagonal * v) for v in residuals)
        is_uncovered = test_energy > _MAX_SQUARED_RESIDUAL
        is_needed = is_uncovered | (gradient_energy > threshold * self.min_curvature)
        dimension = sums.sum(where(self.diagonal > 0, self.diagonal.full(1), 0))
        is_needed &= self.direction_count < jnp.minimum(dimension, len(model.inverse_products))

        residual = where(is_uncovered, *residuals)
        direction = model.make_conjugate(restrict(self.diagonal * residual), sums)
        energy = self.last_curvature * self._compute_squared_length(direction, sums)
        factor = divide_or_zero(
            jnp.sqrt(self._compute_target_energy(direction, sums)), jnp.sqrt(energy)
        )
        return self._set_offset(factor * direction, gradient, sums), is_needed

    def update(
        self,
        model: QuasiNewton,
        gradient: ConsensusVector,
        trial: Trial,
        attempt: Count,
        sums: Reductions,
    ) -> tuple["CurvatureProbes", tuple[ConsensusVector, ConsensusVector], Flag]:
        """Return the state after `trial`, a conjugate pair (s, y), and whether to store that pair.

        Unless `direction_count` has grown, the offset is that of another attempt, of a better
        direction and length.
        """
        known_step, y = model.split_gradient(trial.y, sums)
        s, y = where(trial.is_valid, trial.s - known_step, self.offset), where(trial.is_valid, y, 0)
        energy, squared_length = sums.dot(s, y), self._compute_squared_length(s, sums)
        min_energy = _MIN_CURVATURE * jnp.finfo(energy.dtype).eps * squared_length
        bounded = jnp.maximum(jnp.abs(energy), min_energy)
        is_negative = -energy > min_energy
        target_energy = jnp.where(
            is_negative, _ESCAPE_ENERGY * self.target, self._compute_target_energy(s, sums)
        )
        is_in_range = bounded > target_energy * jnp.where(is_negative, 0.5, _MIN_ENERGY)
        is_in_range &= bounded < _MAX_ENERGY * self.target
        is_conjugate = bounded >= _MIN_CONJUGATE_FRACTION * jnp.abs(sums.dot(trial.s, trial.y))
        is_final = trial.is_valid & is_in_range & is_conjugate | (attempt + 1 >= _MAX_ATTEMPTS)

        factor = jnp.clip(jnp.sqrt(target_energy / bounded), 1 / _MAX_RESCALING, _MAX_RESCALING)
        state = self._set_offset(
            jnp.where(trial.is_valid, factor, 1 / _MAX_RESCALING) * s, gradient, sums
        )
        # A step that the projection has bent into the span of the others shows nothing new.
        is_new = squared_length > _MIN_NEW_FRACTION * self._compute_squared_length(
            self.offset, sums
        )
        is_stored = is_final & is_new & (bounded > 0)
        curvature = jnp.where(is_stored, bounded / squared_length, self.last_curvature)
        y += divide_or_zero(bounded - energy, squared_length) * map_entries(
            divide_or_zero, s, self.diagonal
        )
        step_size = jnp.where(is_stored, sums.dot(s, self.test_residual) / bounded, 0)
        return (
            state._replace(
                test_residual=self.test_residual - where(is_stored, step_size * y, 0),
                last_curvature=curvature,
                min_curvature=jnp.minimum(self.min_curvature, curvature),
                direction_count=self.direction_count + is_final,
            ),
            (s, y),
            is_stored,
        )

    def _compute_target_energy(self, step: ConsensusVector, sums: Reductions) -> Scalar:
        """Return the value of s . y to aim at, so that no coordinate leaves its linear range."""
        energies = step * map_entries(divide_or_zero, step, self.diagonal)
        spread = divide_or_zero(sums.sum(energies), sums.size(step) * sums.max(energies))
        return _ENERGY * self.target * spread

    def _set_offset(
        self, step: ConsensusVector, gradient: ConsensusVector, sums: Reductions
    ) -> "CurvatureProbes":
        """Return the state whose offset is `step` or its opposite, whichever leads downhill."""
        return self._replace(offset=where(sums.dot(step, gradient) > 0, -step, step))

    def _compute_squared_length(self, step: ConsensusVector, sums: Reductions) -> Scalar:
        return sums.dot(step, map_entries(divide_or_zero, step, self.diagonal))
