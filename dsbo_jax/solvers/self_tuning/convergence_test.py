"""The convergence test: probes around the best point, until one refutes it or none can."""

import dataclasses
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...bilevel.passes import LinearTerms
from ...common.branching import select_first_key, select_tree
from ...common.consensus import ConsensusVector, Reductions, map_entries, maximum, minimum, where
from ...common.pseudorandom import draw_uniform
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from .curvature_probes import CurvatureProbes
from .descent import Descent
from .dilation import Dilation
from .failures import Failure
from .feasible_set import FeasibleSet
from .flat_probes import FlatProbes
from .points import Trial
from .quasi_newton import compute_initial_radii
from .scale_probes import SHORTENING, ScaleProbes

# The value of s . y that a scale probe aims at, in thresholds. It is large enough for the gradient
# at a nondifferentiable point to stand out from that near a smooth minimum.
_PROBE_ENERGY = 64
# The least such value, relative to the error of F on a face. A short probe must exceed that error.
_FACE_ROUNDING = 4 * SHORTENING**2
# The Newton steps on x after a measurement, and the tests in a row that may gain nothing.
_MAX_NEWTON_STEPS, _MAX_FAILED_TESTS = 3, 2
# After a test that gained nothing the target grows by this factor, in case noise was the cause.
_RETRY_GROWTH = 32.0
# After Newton steps that gain this fraction of the probes' target, F is measured again.
_MAX_NEWTON_GAIN = 0.25
# The relative error of the trapezoidal rule from which F does not count as quadratic.
_MAX_TRAPEZOID_ERROR = 0.05
# F has a step if it changes with no gradient between two probes whose distances have this ratio.
_ADJACENT_FRACTION = 0.7
# The test is repeated with longer probes if this fraction of the derivatives jump.
_NOISY_FRACTION = 0.25
# Below this relative curvature, a failed Newton step is attributed to rounding.
_ILL_CONDITIONED = 1e-4
# The consecutive tests that must find a nondifferentiable point before the space is dilated.
# Rounding in a narrow valley can look like one in a few tests.
_NONSMOOTH_TESTS = 10
# The longest Newton step on a piecewise smooth F, in the initial radii at x.
_MAX_NEWTON_RADII = 30
# A coordinate is flat if its derivative is still 0 at this fraction of the first probe's distance.
_FLATNESS_FRACTION = 1 / 256
# The distant probes, as multiples of x - x0, of x, and of a random vector of the initial radii.
_DISTANT_PROBES = (-1, 0, 0), (0, 0, 3), (-0.25, 0, 0), (1, 0, 0), (0, -0.5, 0), (0, -1, 0)
# Those that are added for a piecewise smooth F, whose pieces may each have a local minimum.
_PIECEWISE_PROBES = tuple((0, 0, sign * size) for size in (1, 3, 6, 12) for sign in (1, -1))
# The precision of a distant probe, relative to the scale of F. A larger increase is a barrier.
COARSE_FRACTION = 0.01
# The probes back along saturated coordinates, each this many times farther.
_REVERSE_PROBES, _REVERSE_EXPANSION = 5, 4
# The other sets of batches with which a batched loss must agree.
_RESHUFFLES = 3
# F must vary by this multiple of its error for the distant probes to tell anything.
_MIN_VARIATION = 10


class Phase(IntEnum):
    """The purpose of the next trial. Phases from `REFINE` on belong to the convergence test."""

    EVALUATE = 0
    DESCEND = 1
    EXTEND = 2
    REFINE = 3
    SCALE = 4
    LINEARITY = 5
    CURVATURE = 6
    NEWTON = 7
    DILATE = 8
    FLAT = 9
    DISTANT = 10
    REVERSE = 11
    RESHUFFLE = 12
    ENDED = 13


class SearchState(NamedTuple):
    """The state of the search for x.

    Attributes:
        terms: Cancel the residuals of y and z at the point that is being tested.
        trial_count: The trials of this phase, or of this direction or line search.
        failure: Why the search has ended, unless the test has passed.
        tested_decrease: The decrease of F when the last test began.
        tested_iteration: The iteration at which the last test began or the sample changed.
        failed_test_count: The consecutive tests between which F did not decrease.
        newton_count: The Newton steps on x in this test.
        kink_decrease: The predicted decrease along the coordinates in which F is not quadratic.
        is_noisy: Whether many derivatives jumped between the short probe and the long one.
        variation: The largest change of F at a distant probe, by the gradients.
        nonsmooth_count: The consecutive tests that found a nondifferentiable point, or in the phase
            `DILATE` the consecutive searches that failed.
    """

    descent: Descent
    scale_probes: ScaleProbes
    curvature_probes: CurvatureProbes
    flat_probes: FlatProbes
    dilation: Dilation
    terms: LinearTerms
    phase: Count
    trial_count: Count
    failure: Count
    tested_decrease: Scalar
    tested_iteration: Count
    failed_test_count: Count
    newton_count: Count
    kink_decrease: Scalar
    is_noisy: Flag
    variation: Scalar
    nonsmooth_count: Count

    @classmethod
    def init(cls, descent: Descent, size: int) -> "SearchState":
        """Return the state before the first estimate, for an x with `size` entries."""
        zero, count, flat = descent.decrease, jnp.int32(0), descent.best.x.full(0)
        probes = (
            ScaleProbes.init(flat, flat),
            CurvatureProbes(flat, flat, flat, zero, zero, zero, count),
        )
        return cls(
            descent,
            *probes,
            FlatProbes.init(flat),
            Dilation.init(flat, size),
            LinearTerms.init(*descent.best[:2]),
            count,
            count,
            count,
            zero - jnp.inf,
            count,
            count,
            count,
            zero,
            jnp.bool_(False),
            zero,
            count,
        )

    @property
    def is_probing(self) -> Flag:
        """Whether the next trial is near the point that is being tested."""
        return (self.phase >= Phase.SCALE) & (self.phase <= Phase.NEWTON)

    def get_active_terms(self) -> LinearTerms:
        """Return the terms for the next trial, which are 0 unless it is a probe."""
        return select_tree(self.is_probing, self.terms, LinearTerms.init(*self.terms[:2]))

    def enter_phase(self, phase: Any) -> "SearchState":
        """Return the state at the beginning of `phase`."""
        return self._replace(phase=jnp.int32(phase), trial_count=jnp.int32(0))

    def end_on_failure(self, failure: Any) -> "SearchState":
        """Return the state, which has ended unless `failure` is `NONE`."""
        phase = jnp.where(failure == Failure.NONE, self.phase, Phase.ENDED)
        return self._replace(phase=jnp.int32(phase), failure=jnp.int32(failure))


@dataclasses.dataclass(frozen=True)
class ConvergenceTest:
    """The transitions of the convergence test. Each `update_` method handles one phase.

    Attributes:
        origin: x0.
        threshold: The decrease of F that is too small to count.
        resolution: The relative rounding of x in the losses.
        is_sampled: Whether F changes with the sample, so that its decrease must be measured again.
        has_fixed_batches: Whether F depends on how rows are grouped into batches.
    """

    sums: Reductions
    feasible_set: FeasibleSet
    origin: ConsensusVector
    seed: Any
    tolerance: Scalar
    threshold: Scalar
    resolution: float
    is_sampled: bool
    has_fixed_batches: bool

    def start_probes(self, state: SearchState) -> SearchState:
        """Return the state with the first probe around the best point."""
        descent, (best, model, *_) = state.descent, state.descent
        has_failed = descent.decrease - state.tested_decrease < self._compute_min_gain(state)
        state = state._replace(failed_test_count=has_failed * (state.failed_test_count + 1))
        gradient = best.reduced_gradient
        energy = self._compute_target(state, best.x.full(0)) / self.sums.size(best.x)
        diagonal = model.bound_diagonal(abs(gradient), self.threshold / self.sums.size(best.x))
        distances = minimum(model.radii, map_entries(jnp.sqrt, diagonal) * jnp.sqrt(energy))
        # Unequal distances keep the terms of a symmetric F from cancelling.
        jitter = 1 + draw_uniform(gradient, self.seed + 1) / 4
        distances = jitter * maximum(distances, self._compute_min_distances(best.x))
        uphill = where(gradient.equals(0), draw_uniform(gradient, self.seed), gradient)
        offset = where(uphill > 0, -distances, distances)
        offset = offset if best.face is None else where(best.face.is_fixed, 0, offset)
        if self.expects_kinks:
            offset = where(best.gradient.equals(0), _FLATNESS_FRACTION * offset, offset)
        return state._replace(
            scale_probes=ScaleProbes.init(offset, diagonal),
            tested_decrease=descent.decrease,
            tested_iteration=descent.iteration,
            newton_count=jnp.int32(0),
            variation=descent.decrease,
        ).enter_phase(Phase.SCALE)

    def is_refuted(self, state: SearchState, trial: Trial) -> Any:
        """Return whether a probe has found a lower point, from which the descent goes on."""
        phase, certain_decrease = state.phase, trial.value_decrease - trial.error
        # Where F is a convex quadratic, the Newton step will do better.
        is_concave = trial.final_decrease > trial.predicted_decrease
        is_nonlinear = (
            jnp.abs(trial.trapezoid_decrease - trial.decrease)
            > _MAX_TRAPEZOID_ERROR * trial.decrease
        )
        is_near = (phase == Phase.SCALE) & (is_concave | is_nonlinear) | (
            phase == Phase.CURVATURE
        ) & is_concave
        is_near |= phase == Phase.EXTEND
        is_far = (phase >= Phase.FLAT) & (phase <= Phase.REVERSE)
        # Over a long distance only the values can be trusted.
        decrease = jnp.where(is_far, certain_decrease, trial.decrease)
        return (is_near | is_far) & trial.is_valid & (decrease > 2 * self.threshold)

    def update_scale(self, state: SearchState, trial: Trial) -> SearchState:
        """Return the state after a scale probe."""
        descent, best, sums = state.descent, state.descent.best, self.sums
        target = self._compute_target(state, state.scale_probes.diagonal)
        probes, is_done = state.scale_probes.update(
            best, trial, target, state.trial_count - 1, sums
        )
        is_flat = best.gradient.equals(0) & trial.point.gradient.equals(0)
        if self.expects_kinks:
            # The flat probes search these coordinates, which would otherwise move without bound.
            probes = probes.exclude_coordinates(is_flat & (state.trial_count == 1))
        is_constant = ~sums.any(~is_flat)
        has_stepped = jnp.abs(trial.value_decrease) > self.threshold + trial.error
        is_adjacent = sums.any(
            probes.bracket_low > _ADJACENT_FRACTION * abs(state.scale_probes.offset)
        )
        is_adjacent &= sums.any(probes.bracket_high.equals(abs(state.scale_probes.offset)))
        causes = {
            Failure.BLOCKED: ~trial.is_valid & descent.is_blocked & (state.nonsmooth_count == 0),
            Failure.NOT_DIFFERENTIABLE: trial.is_valid & is_constant & has_stepped & is_adjacent,
        }
        state = state._replace(scale_probes=probes)
        state = select_tree(is_done, state.enter_phase(Phase.LINEARITY), state)
        return state.end_on_failure(select_first_key(causes, Failure.NONE))

    def update_linearity(self, state: SearchState, trial: Trial) -> SearchState:
        """Return the state after the short probe, ready to measure the other coordinates.

        All that F does along a plateau coordinate is near the tolerance, and has been probed.
        """
        descent, probes, gradient = (
            state.descent,
            state.scale_probes,
            state.descent.best.reduced_gradient,
        )
        is_nonlinear, is_jumping, is_plateau = probes.classify_coordinates(gradient, trial.y)
        diagonal = where(is_plateau, 0, probes.diagonal)
        model = descent.model.clear_pairs()._replace(
            diagonal=where(diagonal > 0, diagonal, descent.model.diagonal),
            max_pairs=jnp.int32(len(descent.model.inverse_products)),
        )
        is_noisy = self.sums.sum(where(is_jumping, 1, 0)) > _NOISY_FRACTION * self.sums.size(
            gradient
        )
        # At a smooth minimum the gradient vanishes. At a nondifferentiable point it only jumps.
        kink_decrease = self.sums.dot(gradient, where(is_nonlinear, probes.diagonal * gradient, 0))
        has_cancellation = descent.best.noise > descent.best.error / 2
        is_noisy |= has_cancellation & self.sums.any(is_nonlinear)
        if self.sums.size(gradient) == 1:
            # On a line, two derivatives of opposite signs enclose a minimum, smooth or not.
            is_enclosed = (trial.final_decrease <= 0) & (
                trial.predicted_decrease <= 4 * self.threshold
            )
            diagonal, kink_decrease = (
                where(is_enclosed, 0, diagonal),
                jnp.where(is_enclosed, 0, kink_decrease),
            )
            is_noisy &= ~is_enclosed
        seed, target = (
            self.seed + descent.iteration.astype(jnp.uint32),
            self._compute_target(state, diagonal),
        )
        return state._replace(
            descent=descent._replace(model=model),
            curvature_probes=CurvatureProbes.init(diagonal, gradient, target, seed, self.sums),
            kink_decrease=kink_decrease,
            is_noisy=is_noisy,
        ).enter_phase(Phase.CURVATURE)

    def update_newton(self, state: SearchState, trial: Trial) -> SearchState:
        """Return the state after a Newton step on x. One that fails is the last."""
        descent, is_lower = state.descent, trial.is_valid & (trial.decrease > 0)
        return state._replace(
            descent=select_tree(
                is_lower,
                descent.finish_iteration(trial.point, trial.decrease, self.threshold),
                descent,
            ),
            newton_count=jnp.where(is_lower, state.newton_count + 1, _MAX_NEWTON_STEPS),
        ).enter_phase(Phase.CURVATURE)

    def choose_phase(self, state: SearchState) -> SearchState:
        """Return the state in its next phase: curvature, Newton step, distant probes or descent."""
        descent, sums, threshold = state.descent, self.sums, self.threshold
        gradient, face, model = descent.best.reduced_gradient, descent.best.face, descent.model
        probes, needs_direction = state.curvature_probes.choose_direction(
            model,
            gradient,
            threshold / 4,
            lambda v: self.feasible_set.restrict_to_face(face, v),
            sums,
        )
        newton_step = -model.apply_inverse(gradient, probes.diagonal, sums)
        decrement = -sums.dot(gradient, newton_step) / 2
        # What several tests have failed to gain may be below the resolution of their probes.
        has_failed = state.failed_test_count >= _MAX_FAILED_TESTS
        min_gain, gain = self._compute_min_gain(state), descent.decrease - state.tested_decrease
        resolution = min_gain * (_PROBE_ENERGY / SHORTENING**2)
        # Near F = 0 the threshold is far stricter than the tolerance on the whole decrease.
        allowance = has_failed * self.tolerance * descent.decrease / 4
        max_decrement = jnp.maximum(
            2 * threshold,
            jnp.maximum(allowance, has_failed * jnp.minimum(resolution, descent.best.error)),
        )
        is_smooth = state.kink_decrease <= jnp.maximum(
            2 * jnp.maximum(threshold, resolution), allowance / SHORTENING**2
        )
        is_noisy = state.is_noisy & ~has_failed
        if self.expects_kinks:
            # A Newton step far beyond x comes from differences across kinks.
            radii = self.compute_local_radii(descent.best.x)
            is_smooth &= ~is_noisy & (
                needs_direction | ~sums.any(abs(newton_step) > _MAX_NEWTON_RADII * radii)
            )
            newton_step = where(is_smooth, newton_step, 0)
        # A Newton step on a face can show that a constraint with a small multiplier is inactive.
        is_face_checked = (face is None) | (state.newton_count > 0)
        # On a nonsmooth network the quadratic model fails, and the decrement is noise. A sampled
        # loss passes without it if the mean of |f| is within the tolerance of the decrease.
        has_no_model = ~is_smooth | is_noisy | (state.newton_count >= _MAX_NEWTON_STEPS)
        is_negligible = self.is_sampled & has_no_model
        is_negligible &= descent.best.magnitude <= 2 * self.tolerance * descent.decrease
        phases = {
            Phase.DESCEND: (gain > _MAX_NEWTON_GAIN * probes.target) | ~is_smooth | is_noisy,
            Phase.CURVATURE: needs_direction,
            Phase.DISTANT: (decrement <= max_decrement) & is_face_checked,
            Phase.NEWTON: state.newton_count < _MAX_NEWTON_STEPS,
        }
        phase = jnp.where(is_negligible, Phase.DISTANT, select_first_key(phases, Phase.DESCEND))
        phase = jnp.int32(phase)
        is_resumed = phase == Phase.DESCEND
        descent = descent._replace(
            model=model._replace(radii=maximum(model.radii, is_resumed * abs(newton_step))),
            last_progress=descent.iteration,
            cautious_until=descent.iteration + len(model.inverse_products),
        )
        probes = probes._replace(offset=where(phase == Phase.NEWTON, newton_step, probes.offset))
        state = state._replace(descent=descent, curvature_probes=probes).enter_phase(phase)
        state = select_tree(phase == Phase.DISTANT, self.leave_neighborhood(state), state)
        is_stuck = is_resumed & has_failed & (gain < min_gain)
        is_ill_conditioned = is_stuck & is_smooth & (probes.min_curvature < _ILL_CONDITIONED)
        is_nonsmooth = is_resumed & ~is_smooth
        count = jnp.where(
            is_resumed, is_nonsmooth * (state.nonsmooth_count + 1), state.nonsmooth_count
        )
        # Along a kink, each descent may gain a little and so never count as stuck.
        is_small = sums.size(gradient) <= len(state.dilation.gradient)
        needs_dilation = is_nonsmooth & (
            self.expects_kinks | is_small & (count >= _NONSMOOTH_TESTS)
        )
        needs_dilation &= not self.is_sampled
        state = state._replace(nonsmooth_count=count)
        dilating = state._replace(nonsmooth_count=0 * count).enter_phase(Phase.DILATE)
        state = select_tree(is_stuck | needs_dilation, dilating, state)
        is_ill_conditioned &= not self.expects_kinks
        return state.end_on_failure(is_ill_conditioned * Failure.ILL_CONDITIONED)

    @property
    def expects_kinks(self) -> bool:
        """Whether F is only piecewise smooth, and flat where y is entirely at its constraints."""
        return self.feasible_set.problem.lower_prox is not None

    def compute_local_radii(self, x: ConsensusVector) -> ConsensusVector:
        """Return the larger of the initial trust radii at x0 and at `x`."""
        return maximum(compute_initial_radii(self.origin), compute_initial_radii(x))

    def leave_neighborhood(self, state: SearchState) -> SearchState:
        """Return the state once no point near the best one is lower."""
        if not self.expects_kinks:
            return self._enter_distant_phase(state)
        probes = FlatProbes.init(state.descent.best.gradient)
        return state._replace(flat_probes=probes).enter_phase(Phase.FLAT)

    def update_flat(self, state: SearchState, trial: Trial) -> SearchState:
        """Return the state after a flat probe that found nothing lower."""
        if not self.expects_kinks:
            return state
        gradient = state.descent.best.gradient
        probes, is_done = state.flat_probes.update(gradient, trial, self.threshold, self.sums)
        state = state._replace(flat_probes=probes)
        return select_tree(is_done, self._enter_distant_phase(state), state)

    def _enter_distant_phase(self, state: SearchState) -> SearchState:
        # The probe at x0 is skipped unless the sample has changed.
        return state.enter_phase(Phase.DISTANT)._replace(trial_count=jnp.int32(not self.is_sampled))

    def compute_step(self, state: SearchState) -> ConsensusVector:
        """Return the step from the best point to the next probe, or 0 if the phase has none."""
        x, probes, radii = (
            state.descent.best.x,
            state.scale_probes,
            compute_initial_radii(self.origin),
        )
        weights = jnp.array(self._list_distant_probes(), x.dtype)[state.trial_count]
        path_weight, x_weight, noise_weight = weights
        noise, local_radii = (
            radii * draw_uniform(x, self.seed),
            self.compute_local_radii(x),
        )
        if self.expects_kinks:
            # Consecutive probes are opposite, and the farthest reach the size of x.
            seed = self.seed + (state.trial_count // 2).astype(jnp.uint32)
            noise = draw_uniform(x, seed)
            noise = local_radii * noise / self.sums.max(abs(noise))
        distances = _REVERSE_EXPANSION ** state.trial_count.astype(x.dtype) * local_radii
        steps = {
            Phase.EXTEND: state.curvature_probes.offset,
            Phase.SCALE: probes.offset,
            Phase.LINEARITY: probes.step / SHORTENING,
            Phase.CURVATURE: state.curvature_probes.offset,
            Phase.NEWTON: state.curvature_probes.offset,
            Phase.DISTANT: path_weight * (x - self.origin) + x_weight * x + noise_weight * noise,
            Phase.REVERSE: where(
                probes.diagonal.equals(0), -map_entries(jnp.sign, probes.offset) * distances, 0
            ),
        }
        if self.expects_kinks:
            gradient = state.descent.best.gradient
            steps[Phase.FLAT] = state.flat_probes.compute_step(
                gradient, local_radii, self.seed, self.sums
            )
        step = x.full(0)
        for phase, candidate in steps.items():
            step = where(state.phase == phase, candidate, step)
        return step

    def update_distant(self, state: SearchState, trial: Trial) -> SearchState:
        """Return the state after a probe of the last three phases that found nothing lower."""
        before, sums, phase, count = state.descent, self.sums, state.phase, state.trial_count
        # The decreases on earlier samples were partly chance.
        is_origin = (phase == Phase.DISTANT) & (count == 1) & trial.is_valid
        bounds = -trial.value_decrease - trial.error, -trial.value_decrease + trial.error
        decrease = jnp.maximum(jnp.clip(before.decrease, *bounds), 0)
        descent = before._replace(decrease=jnp.where(is_origin, decrease, before.decrease))

        probes, barrier = state.scale_probes, COARSE_FRACTION * descent.objective_scale
        # A coordinate at a barrier would mask the decrease along the others, so it is excluded,
        # unless no other coordinate remains.
        is_at_barrier = (trial.s * trial.point.gradient > barrier) & (phase == Phase.REVERSE)
        is_at_barrier &= sums.any(probes.diagonal.equals(0) & ~is_at_barrier)
        is_at_barrier |= ~trial.is_valid & (phase == Phase.REVERSE)
        probes = probes._replace(diagonal=where(is_at_barrier, 1, probes.diagonal))
        change = (jnp.abs(trial.predicted_decrease) + jnp.abs(trial.final_decrease)) / 2
        variation = jnp.maximum(state.variation, jnp.where(trial.is_valid, change, 0))
        state = state._replace(descent=descent, scale_probes=probes, variation=variation)

        has_saturated = sums.any(probes.diagonal.equals(0) & ~probes.offset.equals(0))
        lengths = jnp.array(
            [len(self._list_distant_probes()), has_saturated * _REVERSE_PROBES, _RESHUFFLES]
        )
        next_phase = phase + 1 + ((phase == Phase.DISTANT) & ~has_saturated)
        has_passed = next_phase >= Phase.RESHUFFLE + self.has_fixed_batches
        is_phase_done = count >= lengths[phase - Phase.DISTANT]
        state = select_tree(
            is_phase_done, state.enter_phase(jnp.where(has_passed, Phase.ENDED, next_phase)), state
        )
        is_below_rounding = (variation > 0) & (variation < _MIN_VARIATION * descent.best.error)
        causes = {Failure.ROUNDING: is_phase_done & has_passed & is_below_rounding}
        if self.has_fixed_batches:
            # The curvature probes give the coordinates that they left out a diagonal of 0.
            step = descent.model.apply_inverse(trial.y, descent.model.diagonal, sums)
            # The difference of two estimates has twice the variance of one.
            is_noisy = sums.dot(trial.y, step) / 4 > jnp.maximum(4 * self.threshold, trial.error)
            causes[Failure.BATCH_NOISE] = (phase == Phase.RESHUFFLE) & is_noisy
        state = state.end_on_failure(select_first_key(causes, Failure.NONE))
        return select_tree(
            descent.objective_scale < before.objective_scale / 2,
            state.enter_phase(Phase.DESCEND),
            state,
        )

    def _list_distant_probes(self) -> tuple[tuple[float, float, float], ...]:
        return _DISTANT_PROBES + _PIECEWISE_PROBES * self.expects_kinks

    def _compute_min_distances(self, x: ConsensusVector) -> ConsensusVector:
        """Return the shortest probe whose finite differences are far above the rounding of x."""
        return self.resolution**0.5 * abs(x)

    def _compute_target(self, state: SearchState, diagonal: ConsensusVector) -> Scalar:
        """Return the value of s . y that a scale probe aims at, given the inverse curvatures."""
        best = state.descent.best
        distances = self._compute_min_distances(best.x)
        rounding = best.error + _FACE_ROUNDING * best.face_error
        rounding += self.sums.dot(distances, map_entries(divide_or_zero, distances, diagonal))
        target = jnp.maximum(_PROBE_ENERGY * self.threshold, rounding)
        return target * _RETRY_GROWTH ** state.failed_test_count.astype(self.origin.dtype)

    def _compute_min_gain(self, state: SearchState) -> Scalar:
        """Return the least decrease that the last test's finite differences could resolve."""
        target = state.curvature_probes.target / _RETRY_GROWTH ** state.failed_test_count.astype(
            self.origin.dtype
        )
        return jnp.maximum(self.threshold, target / _PROBE_ENERGY)
