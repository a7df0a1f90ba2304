"""What follows when a search for x ends: another sample, the final status, or more refinement."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...bilevel.newton import Estimate, Status
from ...common.branching import cond, select_tree
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from .convergence_test import Phase, SearchState
from .failures import Failure
from .feasible_set import FeasibleSet
from .outer import Goal
from .sampling import ControlVariate, SampleSizes
from .warm_up import WarmUp

_NEVER = 2**31 - 1
# The probes of a coarser test would be too long for F to be quadratic over them.
_MAX_TEST_TOLERANCE = 1e-2
# A random sample is worth only so many iterations, and only so fine a tolerance.
_STAGE_ITERATIONS, _MAX_STAGE_TOLERANCE = 12, 1e-2
# A stage is solved to this fraction of the last one's error. One that moves by this multiple of
# that error has left the region where its control variate holds.
_ERROR_FACTOR = 30
# The maximum ratio of the large sample to the small one, and the maximum number of rows.
_MAX_SIZE_RATIO, _MAX_ROWS = 512, 2**30
# A warm-up saves nothing once it has drawn this many rows for each entry of x.
_WARM_UP_ROWS = 8
# A sample represents a loader that is not shuffled once it holds so many of its epochs.
_MIN_EPOCHS = 8


class Convergence(NamedTuple):
    """The convergence status of a run.

    Attributes:
        error: The least tolerance that the answer is known to meet.
        decrease: The decrease of F when that was shown.
        last_iteration: The iteration at which refining the answer further must end.
        is_final: Whether more steps can change nothing.
    """

    error: Scalar
    decrease: Scalar
    last_iteration: Count
    is_final: Flag


class Sample(NamedTuple):
    """The sample that the search works on, and the record of that stage.

    Attributes:
        size: The size of the sample, in multiples of the smallest sample.
        large_size: The size of the sample that corrects it.
        first_iteration: The iteration at which the stage began.
        first_step: The first step at which the stage may run.
        decrease: How far F has decreased in the stage.
        lower_decrease: How far g decreased at its first point.
        value: F at that point.
        previous_value: F at the first point of the previous stage.
        error: The estimated error at that point, relative to the objective's scale.
    """

    sample_id: Count
    size: Count
    large_size: Count
    first_iteration: Count
    first_step: Count
    decrease: Scalar
    lower_decrease: Scalar
    value: Scalar
    previous_value: Scalar
    error: Scalar

    def start_next(self, size: Any, large_size: Any, iteration: Count) -> "Sample":
        """Return the next stage, on rows that no earlier one has used."""
        sample_id, zero = (self.sample_id + self.large_size + 1) % _MAX_ROWS, 0 * self.error
        counts = map(jnp.int32, (sample_id, size, large_size, iteration, 0))
        return Sample._make((*counts, zero, zero, zero + jnp.inf, self.value, self.error))


class Progress(NamedTuple):
    """All that changes when an estimate is finished. A part that the data do not need is None."""

    outer: SearchState
    convergence: Convergence
    sample: Sample | None
    variate: ControlVariate | None
    warm_up: WarmUp | None

    @classmethod
    def init(cls, outer: SearchState, is_random: bool, warm_up: WarmUp | None) -> "Progress":
        """Return the progress at the start."""
        zero, count, one = outer.variation, jnp.int32(0), jnp.int32(1)
        convergence = Convergence(zero + jnp.inf, zero, jnp.int32(_NEVER), jnp.bool_(False))
        sample = Sample(
            count, one, one, count, count, zero, zero, zero + jnp.inf, zero + jnp.inf, zero + 1
        )
        variate = ControlVariate.init(outer.descent.best) if is_random else None
        return cls(outer, convergence, sample if is_random or warm_up else None, variate, warm_up)


@dataclasses.dataclass(frozen=True)
class Stages:
    """The transitions from one search to the next.

    Attributes:
        initial: The search at x0 and y0.
        tolerance: The tolerance of the run.
        lower_tolerance: The relative error of y and z in the convergence test.
        ordered_rows: The rows in an epoch of a loader that is not shuffled, or 0.
    """

    sizes: SampleSizes
    feasible_set: FeasibleSet
    initial: SearchState
    tolerance: Scalar
    lower_tolerance: float
    ordered_rows: Any

    def choose_goal(self, progress: Progress) -> Goal:
        """Return the stopping criteria of the search. After convergence it refines with no test."""
        _, convergence, sample, variate, _ = progress
        is_met = convergence.error <= self.tolerance
        if sample is None or variate is None:
            tolerance = jnp.where(is_met, 0, jnp.minimum(self.tolerance, _MAX_TEST_TOLERANCE))
            last_iteration = jnp.where(is_met, convergence.last_iteration, _NEVER)
            return Goal(tolerance, self.lower_tolerance, ~is_met, last_iteration)
        is_testing = self._needs_test(sample) & ~is_met
        tolerance = jnp.minimum(sample.error / _ERROR_FACTOR, _MAX_STAGE_TOLERANCE)
        # A superlinear forcing term: a coarse tolerance of the run needs no accurate stages.
        tolerance = jnp.maximum(tolerance, ~is_met * self.tolerance**1.5)
        return Goal(tolerance, self.lower_tolerance * is_testing, is_testing, _NEVER)

    def update(self, progress: Progress, outer: SearchState, estimate: Estimate) -> Progress:
        """Return the progress, given the search that has just processed `estimate`."""
        updated = progress._replace(outer=outer)

        def update_stage() -> Progress:
            if progress.variate is None:
                return self._update_on_all_rows(updated)
            return self._update_on_sample(updated, progress.outer, estimate)

        if progress.warm_up is None:
            return update_stage()
        return cond(progress.warm_up.is_over, update_stage, lambda: self._update_warm_up(updated))

    def _update_on_all_rows(self, progress: Progress) -> Progress:
        outer, convergence, descent = progress.outer, progress.convergence, progress.outer.descent
        has_passed = (outer.phase == Phase.ENDED) & (outer.failure == Failure.NONE)
        # Refinement can still find what the test missed.
        allowed = 2 * convergence.error * descent.objective_scale + descent.best.error
        is_refuted = descent.decrease - convergence.decrease > allowed
        last_iteration = 3 * descent.iteration + 30
        passed = Convergence(self.tolerance, descent.decrease, last_iteration, jnp.bool_(False))
        unchanged = convergence._replace(
            error=jnp.where(is_refuted, jnp.inf, convergence.error),
            is_final=(outer.phase == Phase.ENDED) & ~(has_passed & is_refuted),
        )
        convergence = select_tree(
            has_passed & (convergence.error > self.tolerance), passed, unchanged
        )
        resumed = outer._replace(descent=descent._replace(last_progress=descent.iteration))
        outer = select_tree(outer.phase == Phase.ENDED, resumed.enter_phase(Phase.DESCEND), outer)
        return progress._replace(outer=outer, convergence=convergence)

    def _update_warm_up(self, progress: Progress) -> Progress:
        outer, convergence, sample, variate, warm_up = progress
        assert sample is not None and warm_up is not None  # noqa: PT018
        best, iteration = outer.descent.best, outer.descent.iteration + 1
        is_last = iteration >= _WARM_UP_ROWS * self.sizes.size_for_x
        warm_up, x = warm_up.update(best, (outer.phase != Phase.ENDED), is_last)
        best = best._replace(x=self.feasible_set.project(x))
        descent = outer.descent._replace(best=best, iteration=iteration, decrease=warm_up.decrease)
        outer = self._resume_search(
            outer._replace(descent=descent, failure=jnp.int32(Failure.NONE))
        )
        final_size = self.sizes.whole_size if variate is None else self.sizes.size_for_x
        size = jnp.where(warm_up.is_over, final_size, 1)
        if variate is not None:
            # Until the stages begin there is nothing to measure.
            variate = ControlVariate.init(best)._replace(slice_count=jnp.int32(~warm_up.is_over))
        return Progress(
            outer, convergence, sample.start_next(size, size, iteration), variate, warm_up
        )

    def _needs_test(self, sample: Sample) -> Flag:
        """Return whether to run the test: early, to leave a plateau, and near the tolerance."""
        return (sample.error > 0.5) | (sample.error <= 4 * self.tolerance)

    def _update_on_sample(
        self, progress: Progress, before: SearchState, estimate: Estimate
    ) -> Progress:
        outer, _, sample, variate, _ = progress
        assert sample is not None and variate is not None  # noqa: PT018
        descent = outer.descent
        is_first = (before.phase == Phase.EVALUATE) & (descent.iteration == sample.first_iteration)
        gain = (descent.iteration > before.descent.iteration) * (
            descent.decrease - before.descent.decrease
        )
        sample = sample._replace(
            value=jnp.where(is_first, descent.best.value, sample.value),
            decrease=sample.decrease + gain,
            lower_decrease=sample.lower_decrease + jnp.where(is_first, estimate.lower.decrease, 0),
        )

        def compute_error(gain: Scalar, scale: Scalar, magnitude: Scalar) -> Scalar:
            # A start at the solution has no decrease, so the loss's noise or size stands for it.
            noise = gain * sample.large_size * float(self.sizes.total_rows)
            return divide_or_zero(
                gain, jnp.maximum(scale, self.tolerance * jnp.minimum(noise, magnitude))
            )

        # How far a stage decreases F and g measures the error of the stage before.
        lower_scale = jnp.minimum(variate.lower_decrease, 100 * variate.lower_magnitude)
        errors = (
            compute_error(sample.decrease, descent.objective_scale, descent.best.magnitude),
            compute_error(sample.lower_decrease, lower_scale, variate.lower_magnitude),
        )
        error = jnp.minimum(jnp.maximum(*errors), 1)
        is_far = (error > _ERROR_FACTOR * sample.error) | (
            sample.decrease > variate.anchor.magnitude
        )
        is_out_of_region = is_far & (sample.size < sample.large_size)
        is_over = (outer.phase == Phase.ENDED) | (
            descent.iteration - sample.first_iteration >= _STAGE_ITERATIONS
        )
        progress = progress._replace(sample=sample)
        return cond(
            is_over | is_out_of_region,
            lambda: self._end_stage(progress, error, is_out_of_region),
            lambda: progress,
        )

    def _end_stage(self, progress: Progress, error: Scalar, is_out_of_region: Flag) -> Progress:
        outer, convergence, sample, variate, warm_up = progress
        assert sample is not None and variate is not None  # noqa: PT018
        has_passed = (
            (outer.phase == Phase.ENDED) & (outer.failure == Failure.NONE) & ~is_out_of_region
        )
        # Errors that stop shrinking show that the small sample misjudges the curvature.
        is_shrinking = (error <= jnp.minimum(2 * sample.error, 0.5)) | (
            sample.size == sample.large_size
        )
        is_descending = (outer.phase != Phase.ENDED) & (sample.value < sample.previous_value)
        is_effective = jnp.where(has_passed, is_shrinking, is_descending) & ~is_out_of_region
        growth = jnp.where(
            has_passed & is_effective, jnp.where(sample.error > 16 * self.tolerance, 4, 2), 1
        )
        max_size = max(1, _MAX_ROWS // 4 // self.sizes.total_rows)
        large_size = jnp.minimum(growth * sample.large_size, max_size)
        size = jnp.maximum(
            jnp.where(is_effective, 1, 2) * sample.size, large_size // _MAX_SIZE_RATIO
        )
        size = jnp.minimum(size, max(self.sizes.size_for_x, max_size // _MAX_SIZE_RATIO))
        large_size = jnp.maximum(large_size, size)

        # One stage's error may be small by chance, so the earlier ones still count.
        earlier = sample.error * sample.large_size / large_size / jnp.where(has_passed, 2, 1)
        estimate = jnp.clip(
            jnp.where(is_out_of_region, 3 * sample.error, jnp.maximum(error, earlier)), 1e-12, 1
        )
        is_tested = self._needs_test(sample) | (convergence.error <= self.tolerance)
        is_verified = has_passed & is_tested & (sample.large_size >= self.sizes.whole_size)
        is_still_valid = is_out_of_region | (error <= convergence.error)
        verified_error = jnp.where(
            is_verified, estimate, jnp.where(is_still_valid, convergence.error, jnp.inf)
        )
        row_count = sample.large_size * (self.sizes.total_rows / self.feasible_set.sums.agents)
        is_biased = (verified_error <= self.tolerance) & (
            row_count < _MIN_EPOCHS * self.ordered_rows
        )

        # A point that suited one sample may overflow on the next. Then the start is tried again.
        reverted = outer.descent._replace(
            best=variate.anchor, decrease=jnp.maximum(outer.descent.decrease - sample.decrease, 0)
        )
        descent = select_tree(is_out_of_region, reverted, outer.descent)
        has_overflowed = (outer.failure == Status.UNBOUNDED) | (outer.failure == Status.NOT_FINITE)
        is_final = (
            has_overflowed & (descent.decrease == 0)
            | (outer.failure == Failure.NO_MINIMUM)
            | is_biased
        )
        restarted = self.initial._replace(
            descent=self.initial.descent._replace(iteration=descent.iteration)
        )
        outer = outer._replace(
            descent=descent,
            failure=jnp.where(is_biased, jnp.int32(Failure.UNSHUFFLED), outer.failure),
        )
        outer = self._resume_search(select_tree(has_overflowed & ~is_final, restarted, outer))
        convergence = convergence._replace(
            error=jnp.where(is_biased, jnp.inf, verified_error), is_final=is_final
        )
        # Past the tolerance, samples are drawn no faster than a batch a step.
        first_step = jnp.minimum(large_size * self.sizes.batch_count, _MAX_ROWS) * (
            verified_error <= self.tolerance
        )
        sample = sample.start_next(size, large_size, descent.iteration)
        sample = sample._replace(error=estimate, first_step=first_step.astype(jnp.int32))
        return Progress(
            outer, convergence, sample, ControlVariate.init(outer.descent.best), warm_up
        )

    def _resume_search(self, outer: SearchState) -> SearchState:
        """Return the search, ready for another sample."""
        descent, zero = outer.descent, 0 * outer.variation
        descent = descent._replace(last_progress=descent.iteration, recent_decrease=zero)
        fresh = outer._replace(
            descent=descent, tested_decrease=zero - jnp.inf, tested_iteration=descent.iteration
        )
        return fresh.enter_phase(Phase.EVALUATE)
