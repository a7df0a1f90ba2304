"""Chooses each x to try: by the outer optimizer until it stalls, then by the convergence test."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...bilevel.newton import Estimate, Precision, Status
from ...common.branching import cond, select_first_key, select_tree, switch
from ...common.consensus import ConsensusVector, maximum, where
from ...common.scalars import Flag, Scalar
from ...common.vectors import divide_or_zero
from .convergence_test import COARSE_FRACTION, ConvergenceTest, Phase, SearchState
from .descent import Descent
from .dilation import Dilation, Outcome
from .failures import Failure
from .points import Point, Trial
from .quasi_newton import compute_initial_radii

# The Newton steps on y at the best point, and at a trial, which can be abandoned.
MAX_BEST_STEPS, _MAX_TRIAL_STEPS = 100, 30
# An estimate whose y was not solved still counts if its error is this fraction of the mean of |f|.
_MAX_UNSOLVED_ERROR = 0.01
# The evaluations of the best point after which its y is taken as it is.
_MAX_EVALUATIONS = 3
# The descent has stalled after this part of its iterations, and at least 2, with no progress.
_STALL_DIVISOR = 5
# The iterations after which the test begins in any case, besides two for each entry of x.
_TEST_INTERVAL = 50
# A step of the line search this short measures the noise of F, which then decays at this rate.
_SHORT_STEP, _NOISE_DECAY = 0.01, 0.9
# Each step along a line that has refuted the test is this many times longer than the last.
_EXTENSION = 3
# The relative residual of the solves at a probe, and so the error of a Hessian product.
_PROBE_FORCING = 0.03
# The fraction of the lower tolerance to which z is refined before the finite differences.
_REFINEMENT_MARGIN = 0.3
# The finite differences along one direction within which a piecewise smooth F must look quadratic.
_MAX_SMOOTH_ATTEMPTS = 4
# The searches by dilation that may fail, and the factor on the radii after each.
_MAX_FAILED_DILATIONS, _DILATION_SHRINKAGE = 3, 1 / 8
# The least decrease that such a search resolves, relative to that from the rounding of x.
_DILATION_ROUNDING = 16


class Goal(NamedTuple):
    """The stopping criteria of a search.

    Attributes:
        tolerance: The fraction of the objective's scale that may remain to be gained.
        lower_tolerance: The least relative error of y and z in the test, or 0 for inexact ones.
        is_testing: Whether a stall starts the whole test. Otherwise it ends the search.
        last_iteration: The iteration from which the descent counts as stalled.
    """

    tolerance: Any
    lower_tolerance: Any
    is_testing: Any
    last_iteration: Any

    def compute_threshold(self, descent: Descent) -> Scalar:
        """Return the decrease that is too small to count: a quarter of the tolerance."""
        numbers, scale = jnp.finfo(descent.decrease.dtype), descent.objective_scale
        # Gradients resolve a decrease of about eps^2, unless it underflows.
        rounding = 1e3 * numbers.eps**2 * jnp.maximum(descent.best.magnitude, scale)
        rounding += 2 * descent.best.face_error
        return jnp.maximum(self.tolerance * scale / 4, rounding) + 1e4 * numbers.tiny


@dataclasses.dataclass(frozen=True)
class OuterSearch:
    """The transitions of the search for x."""

    goal: Goal
    test: ConvergenceTest

    def update(self, state: SearchState, x: ConsensusVector, estimate: Estimate) -> SearchState:
        """Return the state after the finished estimate at the trial `x`."""
        test, sums, trial = self.test, self.test.sums, self._build_trial(state, x, estimate)
        state, trial = self._record_noise(state._replace(trial_count=state.trial_count + 1), trial)

        def add_no_pair(update: Any) -> Any:
            return lambda: (update(state, trial), (trial.s, trial.y), jnp.bool_(False))

        def update_curvature() -> Any:
            descent, attempt = state.descent, state.trial_count - 1
            probes, pair, is_stored = state.curvature_probes.update(
                descent.model, descent.best.reduced_gradient, trial, attempt, sums
            )
            trial_count = state.trial_count * (
                probes.direction_count == state.curvature_probes.direction_count
            )
            # A direction that needs many attempts crosses a kink, so the measurement is abandoned.
            is_kinked = test.expects_kinks & (trial_count >= _MAX_SMOOTH_ATTEMPTS)
            after = state._replace(
                curvature_probes=probes,
                trial_count=~is_kinked * trial_count,
                kink_decrease=jnp.where(is_kinked, jnp.inf, state.kink_decrease),
            )
            return after, pair, is_stored

        branches = [
            add_no_pair(self._update_evaluation),
            lambda: self._update_descent(state, trial),
            add_no_pair(lambda state, _: state.enter_phase(Phase.DESCEND)),
            add_no_pair(functools.partial(self._update_refinement, estimate=estimate)),
            add_no_pair(test.update_scale),
            add_no_pair(test.update_linearity),
            update_curvature,
            add_no_pair(test.update_newton),
            add_no_pair(self._update_dilation),
            add_no_pair(test.update_flat),
            add_no_pair(test.update_distant),
            add_no_pair(self._accept_probe),
        ]
        index = jnp.minimum(state.phase, Phase.DISTANT)
        after, pair, has_pair = switch(
            jnp.where(test.is_refuted(state, trial), len(branches), index), branches
        )
        model = after.descent.model
        has_pair &= sums.dot(*pair) > jnp.finfo(trial.error.dtype).tiny
        model = cond(has_pair, lambda: model.append_pair(pair[0], pair[1], sums), lambda: model)
        after = after._replace(descent=after.descent._replace(model=model))
        is_undecided = (after.phase == Phase.CURVATURE) & (after.trial_count == 0)
        return cond(is_undecided, lambda: test.choose_phase(after), lambda: after)

    def propose_trial(self, state: SearchState) -> tuple[ConsensusVector, Precision]:
        """Return the next trial, and the precision that it needs."""
        descent, phase, test = state.descent, state.phase, self.test
        best, is_descending = descent.best, phase == Phase.DESCEND

        def compute_descent_step() -> ConsensusVector:
            limits = self._compute_negligible(), descent.iteration < descent.cautious_until
            return descent.model.compute_direction(best.reduced_gradient, *limits, test.sums)

        step = cond(is_descending, compute_descent_step, lambda: test.compute_step(state))
        is_probe = state.is_probing
        if best.face is not None:
            on_face = where(
                phase == Phase.LINEARITY, step, test.feasible_set.restrict_to_face(best.face, step)
            )
            on_face += best.face.push
            step = where(is_descending | is_probe, on_face, step)
        is_dilating = phase == Phase.DILATE
        x = best.x + jnp.where(is_descending, descent.step_size, 1) * step
        x = test.feasible_set.project(
            where(is_dilating & (state.trial_count > 0), state.dilation.trial, x)
        )

        is_accurate = (phase == Phase.REFINE) | (phase == Phase.RESHUFFLE) | is_dilating
        coarse_error = COARSE_FRACTION * descent.objective_scale
        max_error = jnp.where(
            is_accurate | is_probe, test.threshold, jnp.maximum(test.threshold, coarse_error)
        )
        predicted = jnp.abs(test.sums.dot(best.gradient, x - best.x))
        # The error of the hypergradient must predict a decrease far below the threshold.
        tolerance = jnp.sqrt(divide_or_zero(test.threshold, best.magnitude)) / 2
        tolerance = jnp.clip(
            tolerance, self.goal.lower_tolerance, 10 * self.goal.lower_tolerance
        ).astype(x.dtype)
        return x, Precision(
            forcing=jnp.minimum(descent.forcing, jnp.where(is_probe, _PROBE_FORCING, 1)),
            tolerance=is_accurate * tolerance,
            max_error=jnp.where(is_descending, predicted / 2, max_error),
            max_steps=jnp.int32(
                jnp.where(is_accurate | (phase == Phase.EVALUATE), MAX_BEST_STEPS, _MAX_TRIAL_STEPS)
            ),
            margin=jnp.asarray(_REFINEMENT_MARGIN, x.dtype),
        )

    def _compute_negligible(self) -> Scalar:
        """Return a decrease so small that all coordinates together stay far below the threshold."""
        negligible = self.test.threshold * (1e-3 / self.test.sums.size(self.test.origin))
        return jnp.maximum(negligible, 1e3 * jnp.finfo(negligible.dtype).tiny)

    def _build_trial(self, state: SearchState, x: ConsensusVector, estimate: Estimate) -> Trial:
        (best, model, *_), sums, feasible_set = (
            state.descent,
            self.test.sums,
            self.test.feasible_set,
        )
        scale = maximum(abs(x), compute_initial_radii(self.test.origin))
        lower, z, y_scale, gradient, value, error, magnitude, *_ = estimate
        noise = _NOISE_DECAY * best.noise
        face, reduced = feasible_set.find_face(x, gradient, model.diagonal, scale)
        point = Point._make(
            (
                x,
                lower.y,
                z,
                y_scale,
                value,
                error + noise,
                magnitude,
                noise,
                gradient,
                reduced,
                face,
            )
        )
        y = gradient - best.gradient
        if face is not None:
            # The Hessian of the Lagrangian has the face's curvature too, times its multiplier.
            s = x - best.x
            rise = jnp.maximum(
                sums.dot(best.gradient - best.reduced_gradient, s) - best.face_error, 0
            )
            face = select_tree(state.phase == Phase.DESCEND, face, best.face)
            y = feasible_set.restrict_to_face(
                face, y + divide_or_zero(2 * rise, sums.dot(s, s)) * s
            )
        is_near = estimate.error <= _MAX_UNSOLVED_ERROR * estimate.magnitude
        # On a face where H is singular, the correction of F can be far larger than F.
        limit = Status.ILL_CONDITIONED if self.test.expects_kinks else Status.STEP_LIMIT
        is_valid = (lower.status < limit) | (lower.status <= Status.STEP_LIMIT) & is_near
        return Trial.from_points(best, point, lower.status, is_valid, y, sums)

    def _record_noise(self, state: SearchState, trial: Trial) -> tuple[SearchState, Trial]:
        """Return `state` and `trial` with larger errors, if a short step shows noise in F."""
        descent, phase, best = state.descent, state.phase, state.descent.best
        is_short = (phase == Phase.LINEARITY) | (phase == Phase.DESCEND) & (
            descent.step_size < _SHORT_STEP
        )
        excess = jnp.maximum(2 * is_short * trial.unexplained_change - best.error, 0)
        if self.test.is_sampled:
            # A nondifferentiable point also changes F, and an error of that size would let an
            # increase pass as a decrease.
            excess = jnp.minimum(excess, COARSE_FRACTION * descent.objective_scale)
        best, point = (
            v._replace(error=v.error + excess, noise=v.noise + excess) for v in (best, trial.point)
        )
        state = state._replace(descent=descent._replace(best=best))
        return state, trial._replace(point=point, error=trial.error + 2 * excess)

    def _update_evaluation(self, state: SearchState, trial: Trial) -> SearchState:
        has_value = trial.status < Status.UNBOUNDED
        is_done = trial.is_valid | (state.trial_count > _MAX_EVALUATIONS)
        best = select_tree(has_value, trial.point, state.descent.best)
        state = select_tree(is_done, state.enter_phase(Phase.DESCEND), state)
        state = state._replace(descent=state.descent._replace(best=best))
        return state.end_on_failure(jnp.where(has_value, Failure.NONE, trial.status))

    def _update_descent(self, state: SearchState, trial: Trial) -> tuple[SearchState, Any, Flag]:
        before, goal = state.descent, self.goal
        # Gains that the values cannot show are left to the test, which resolves them better.
        threshold = jnp.maximum(self.test.threshold, goal.is_testing * before.best.error)
        descent, has_pair = before.update(
            trial, threshold, self._compute_negligible(), self.test.sums
        )
        untested_count, size = (
            descent.iteration - state.tested_iteration,
            self.test.sums.size(trial.s),
        )
        has_stalled = descent.iteration - descent.last_progress >= jnp.maximum(
            2, untested_count // _STALL_DIVISOR
        )
        if size <= len(descent.model.inverse_products):
            # The test then measures the whole Hessian, which ends a slow descent along a valley.
            has_stalled |= goal.is_testing & (untested_count >= _TEST_INTERVAL + 2 * size)
        has_stalled |= (descent.iteration >= goal.last_iteration) | self._is_unbounded(descent)
        # Two rejections in a row may be due to the best point's own y and z, if they were inexact.
        needs_reevaluation = (state.trial_count == 2) & (before.forcing > _PROBE_FORCING / 3)
        state = state._replace(descent=descent)
        advanced = state.enter_phase(jnp.where(has_stalled, Phase.REFINE, Phase.DESCEND))
        retrying = select_tree(needs_reevaluation, state.enter_phase(Phase.EVALUATE), state)
        return (
            select_tree(descent.iteration > before.iteration, advanced, retrying),
            (trial.s, trial.y),
            has_pair,
        )

    def _is_unbounded(self, descent: Descent) -> Flag:
        """Return whether F still decreases where x or F is about to overflow."""
        limit = jnp.finfo(descent.decrease.dtype).max ** 0.4
        is_huge = self.test.sums.any(
            abs(descent.best.x) > limit * maximum(abs(self.test.origin), 1)
        )
        is_decreasing = descent.iteration == descent.last_progress
        return self.goal.is_testing & is_decreasing & (is_huge | (descent.best.value < -(limit**2)))

    def _update_refinement(
        self, state: SearchState, trial: Trial, estimate: Estimate
    ) -> SearchState:
        best = select_tree(trial.status < Status.UNBOUNDED, trial.point, state.descent.best)
        terms = estimate.cancel_residuals(best.x, self.test.sums)
        state = self.test.start_probes(
            state._replace(descent=state.descent._replace(best=best), terms=terms)
        )
        failure = jnp.where(self._is_unbounded(state.descent), Failure.NO_MINIMUM, Failure.NONE)
        state = state.enter_phase(jnp.where(self.goal.is_testing, state.phase, Phase.ENDED))
        return state.end_on_failure(jnp.where(trial.status == Status.SOLVED, failure, trial.status))

    def _update_dilation(self, state: SearchState, trial: Trial) -> SearchState:
        """Return the state after a trial of the r-algorithm, whose first is the best point."""
        descent, test, sums, point = state.descent, self.test, self.test.sums, trial.point
        x, is_first = point.x, state.trial_count == 1
        radii = test.compute_local_radii(x)
        radii *= _DILATION_SHRINKAGE ** state.nonsmooth_count.astype(x.dtype)
        start = Dilation.init(x, sums.size(x))._replace(radii=radii)
        dilation = select_tree(is_first, start, state.dilation)
        # A smaller change of F than this is below the rounding of x.
        rounding = test.resolution * sums.dot(abs(point.gradient), maximum(abs(x), dilation.radii))
        threshold = jnp.maximum(test.threshold, _DILATION_ROUNDING * jnp.nan_to_num(rounding))
        dilation, outcome = dilation.update(
            x, point.gradient, trial.is_valid, state.trial_count, threshold, sums
        )
        is_lower = trial.is_valid & (is_first | (trial.value_decrease > 0))
        lower = descent.finish_iteration(point, ~is_first * trial.value_decrease, test.threshold)
        # The gradients show a minimum at the iterate, and the values that no lower point was seen.
        max_excess = 2 * threshold + trial.error - point.noise - descent.best.noise
        has_passed = (outcome == Outcome.STATIONARY) & (-trial.value_decrease <= max_excess)
        has_passed &= trial.status == Status.SOLVED
        descent = select_tree(is_lower, lower, descent)
        state = state._replace(descent=descent, dilation=dilation)

        has_failed = descent.decrease - state.tested_decrease <= 2 * threshold
        count = jnp.where(has_failed, state.nonsmooth_count + 1, state.nonsmooth_count)
        restarted = state._replace(tested_decrease=descent.decrease, nonsmooth_count=count)
        causes = {
            Failure.BLOCKED: has_failed & (outcome == Outcome.BLOCKED),
            Failure.NOT_DIFFERENTIABLE: count >= _MAX_FAILED_DILATIONS,
        }
        restarted = restarted.enter_phase(Phase.DILATE).end_on_failure(
            select_first_key(causes, Failure.NONE)
        )
        # With more coordinates than slots, the descent is faster for as long as F decreases.
        is_resumed = ~has_failed & (outcome == Outcome.EXHAUSTED)
        restarted = select_tree(is_resumed, state.enter_phase(Phase.DESCEND), restarted)
        ended = select_tree(has_passed, test.leave_neighborhood(state), restarted)
        return select_tree(outcome == Outcome.RUNNING, state, ended)

    def _accept_probe(self, state: SearchState, trial: Trial) -> SearchState:
        model = state.descent.model.admit_step(trial.s, trial.point.reduced_gradient)
        descent = state.descent._replace(model=model).finish_iteration(
            trial.point, trial.decrease, self.test.threshold
        )
        # A probe that leaves a saddle or a plateau has gained little yet, so its line is followed.
        probes = state.curvature_probes._replace(offset=_EXTENSION * trial.s)
        phase = jnp.where(state.phase >= Phase.FLAT, Phase.DESCEND, Phase.EXTEND)
        return state._replace(descent=descent, curvature_probes=probes).enter_phase(phase)
