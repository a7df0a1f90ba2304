"""Detecting that a run has diverged."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..common import cpu
from ..common.branching import select_tree
from ..common.errors import DivergenceError
from ..solvers import Solver

MAX_GROWTH = 1e10
# The steps in which the variables reach their natural scale.
CALIBRATION_STEPS = 4


class Monitor(NamedTuple):
    """Compares the magnitudes of a solver's variables with those of the first steps.

    A variable that is still 0 after those steps takes its scale when it first changes. The limit
    is relative to the largest scale of all, so a variable that starts near 0 does not trigger it.

    Attributes:
        scales: The early magnitude of each variable.
        last_valid_step: The last step that passed the check, or -1 if the start is invalid.
        divergence_step: The step at which a divergence was detected, or -1.
        magnitudes: The variables' magnitudes at `divergence_step`.
        error_code: The solver's own error code at `divergence_step`, or 0.
    """

    scales: Float[Any, " variables"]
    last_valid_step: Int[Any, ""]
    divergence_step: Int[Any, ""]
    magnitudes: Float[Array, " variables"]
    error_code: Int[Any, ""]

    @classmethod
    def init(cls, variables: dict[str, Any], has_error: Any) -> "Monitor":
        """Return the monitor at step 0, which is invalid if `has_error` or a variable is NaN."""
        magnitudes = _compute_magnitudes(variables)
        monitor = cls(magnitudes, jnp.int32(0), jnp.int32(-1), magnitudes, jnp.int32(0))
        return monitor.invalidate_if(has_error | jnp.any(magnitudes == jnp.inf))

    @property
    def diverged(self) -> Bool[Array, ""]:
        """Whether a divergence has been detected. It is never reset during a run."""
        return self.divergence_step >= 0

    def update(self, solver: Solver, state: Any, step: Int[Array, ""]) -> "Monitor":
        """Return the monitor after it has checked the `state` that `solver` has at `step`."""
        magnitudes = self._bound_magnitudes(solver.watched(state), step)
        error_code = jnp.int32(solver.get_status(state).error_code)
        sets_scale = jnp.isfinite(magnitudes) & ((step <= CALIBRATION_STEPS) | (self.scales == 0))
        scales = jnp.where(sets_scale, jnp.maximum(self.scales, magnitudes), self.scales)
        has_diverged = jnp.any(magnitudes / MAX_GROWTH > scales.max(initial=0)) | (error_code != 0)
        invalid = self._replace(divergence_step=step, magnitudes=magnitudes, error_code=error_code)
        valid = self._replace(scales=scales, last_valid_step=step)
        return select_tree(self.diverged, self, select_tree(has_diverged, invalid, valid))

    def _bound_magnitudes(self, variables: dict[str, Any], step: Array) -> Array:
        """Return the magnitudes of `variables`, or upper bounds that `update` treats the same."""
        if not cpu.is_large(variables):
            return _compute_magnitudes(variables)

        def compute_norm(variable: Any) -> Array:
            leaves = filter(eqx.is_inexact_array, jax.tree.leaves(jax.lax.stop_gradient(variable)))
            return jnp.sqrt(sum(jnp.sum(v * v) for v in leaves)).astype(self.scales.dtype)

        # On a CPU the Euclidean norm takes a sixth of the time of the largest absolute value.
        norms = jnp.stack(list(map(compute_norm, variables.values())))
        has_scales = (step > CALIBRATION_STEPS) & jnp.all((self.scales > 0) | (norms == 0))
        is_valid = has_scales & jnp.all(norms / MAX_GROWTH <= self.scales.max())
        return jax.lax.cond(is_valid, lambda: norms, lambda: _compute_magnitudes(variables))

    def invalidate_if(self, has_error: Any) -> "Monitor":
        """Return the monitor of a run that has no valid step if `has_error` is true."""
        invalid = self._replace(last_valid_step=jnp.int32(-1), divergence_step=jnp.int32(0))
        return select_tree(has_error, invalid, self)

    def build_error(self, solver: Solver, state: Any, last_valid_solution: Any) -> Exception:
        """Return the exception for a run of `solver` that has diverged."""
        if self.last_valid_step < 0:
            return ValueError(
                "x0 is not finite after the projection, or y0 is not finite after lower_prox. "
                "At x0, each weight of lower_prox must be nonnegative, and each low <= high."
            )
        if self.error_code:
            variable, reason = solver.describe_error(int(self.error_code))
        else:
            pairs = list(zip(solver.watched(state), self.magnitudes.tolist(), strict=True))
            variable, largest = max(pairs, key=lambda pair: pair[1])
            growth = f"{variable} grew to {largest:.3g}, from {max(self.scales):.3g} or less"
            if names := [name for name, magnitude in pairs if magnitude == jnp.inf]:
                growth = f"{', '.join(names)} stopped being finite"
            reason = solver.divergence(variable, growth)
        message = (
            f"The run diverged by step {self.divergence_step}: {reason}. "
            f"The last valid step is {self.last_valid_step}."
        )
        return DivergenceError(message, int(self.divergence_step), variable, last_valid_solution)


def _compute_magnitudes(variables: dict[str, Any]) -> Float[Array, " variables"]:
    """Return the largest absolute value in each of `variables`. NaN counts as infinite."""

    def compute_max_abs(array: Array) -> Array:
        if not cpu.is_large(array):
            return jnp.max(jnp.where(jnp.isnan(array), jnp.inf, jnp.abs(array)), initial=0)
        # A CPU would materialize `abs(array)`. Its maximum can drop a NaN, but a sum cannot.
        return jnp.where(jnp.isnan(array.sum()), jnp.inf, jnp.maximum(array.max(), -array.min()))

    def compute_magnitude(variable: Any) -> Array:
        leaves = filter(eqx.is_inexact_array, jax.tree.leaves(variable))
        return jnp.max(jnp.array(list(map(compute_max_abs, leaves))), initial=0)

    return jnp.array(list(map(compute_magnitude, jax.lax.stop_gradient(list(variables.values())))))
