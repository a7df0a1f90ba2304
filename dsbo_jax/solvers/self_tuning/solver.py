"""The default solver's step: one Newton step on y, and if that solves for y, the next x."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, UInt32

from ...bilevel.identity import compute_fingerprint
from ...bilevel.newton import Estimate, Precision, Status, refine_estimate
from ...bilevel.oracle import Oracle
from ...bilevel.passes import Passes
from ...bilevel.problem import Problem
from ...common.branching import cond, update_if
from ...common.checks import create_key, raise_if, validate_scalar
from ...common.consensus import ConsensusVector, Reductions, minimum, where
from ...common.devices import Layout
from ...common.trees import replace_fields
from ...common.vectors import Vector
from ...networks import Network
from ...networks.gossip import Gossip
from ..base import Solver, SolverStatus, Step
from ..sharding import ConsensusSharding, StateSharding
from .convergence_test import ConvergenceTest, Phase, SearchState
from .descent import MAX_FORCING, Descent
from .failures import DIVERGENCES, MESSAGES, Failure
from .feasible_set import FeasibleSet
from .outer import MAX_BEST_STEPS, OuterSearch
from .sampling import SampleSizes
from .stages import Progress, Stages
from .warm_up import WarmUp

# The default tolerance on all the rows of finite data, and where samples are random.
TOLERANCE, RANDOM_TOLERANCE = 1e-4, 1e-3
# The relative error of y and z in the convergence test, over the least that rounding allows.
_LOWER_TOLERANCE_FACTOR = 10
# The size of a random sample that one step may work on, in multiples of the smallest.
_SIZE_PER_STEP = 4


@jax.custom_jvp
def _forbid_derivative(
    answer: tuple[ConsensusVector, ConsensusVector],
) -> tuple[ConsensusVector, ConsensusVector]:
    return answer


@_forbid_derivative.defjvp
def _raise_on_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "solve cannot be differentiated with the default solver, whose steps are chosen by "
        "branches. Use a solver with step sizes, or differentiate evaluate at the answer."
    )


class SelfTuningState(NamedTuple):
    """The state, of which all agents hold the same shared parts.

    Attributes:
        progress: The search for x, its sample and its convergence status.
        trial_x: The x that is being tried.
        precision: The precision of the estimate at `trial_x`.
        estimate: F and its gradient at `trial_x`.
        fingerprint: The fingerprint of the problem for which the state was computed.
    """

    progress: Progress
    trial_x: ConsensusVector
    precision: Precision
    estimate: Estimate
    fingerprint: UInt32[Array, ""]

    @property
    def x(self) -> ConsensusVector:
        """The best x."""
        return self.progress.outer.descent.best.x

    @property
    def y(self) -> ConsensusVector:
        """The y of the best x, or its latest iterate while that y is being solved for."""
        outer = self.progress.outer
        return where(outer.phase == Phase.EVALUATE, self.estimate.lower.y, outer.descent.best.y)


class SelfTuning(Solver):
    """A quasi-Newton method on F with a second-order convergence test. It needs no settings.

    At each x that is tried, Newton's method finds y and conjugate gradients find the hypergradient.
    When L-BFGS stalls, the Hessian of F is measured by finite differences, to tell a minimum from a
    saddle, a narrow valley or a plateau. A simulator is sampled, with growing sample sizes.

    A step is one Newton step on y and, if that solves for y, the hypergradient and the choice of
    the next x. After each pass over their rows the agents sum the results along a spanning tree of
    their links, so they all hold one x and one y. The mean step sizes of the coordinates appear in
    the history, as `upper_step` and `lower_step`.

    Args:
        tolerance: The fraction of the decrease of F that may remain for `converged` to be true.
            The default is 1e-4, or 1e-3 for a `Stream`, `Loaders` or keyed `Shards`.
    """

    supports_lower_prox: ClassVar[bool] = True
    state_sharding: ClassVar[StateSharding] = ConsensusSharding()
    # Increment this if the state changes its meaning but keeps its paths and shapes.
    state_version: ClassVar[int] = 3

    tolerance: Float[Array, ""] | None
    _problem: Problem | None = eqx.field(init=False)
    _fingerprint: UInt32[Array, ""] | None = eqx.field(init=False)
    _ordered_rows: Any = eqx.field(init=False)
    _is_enabled: Any = eqx.field(init=False)

    def __init__(self, tolerance: ArrayLike | None = None):
        if tolerance is not None:
            tolerance = validate_scalar(tolerance, "tolerance", positive=True, max_value=1)
        self.tolerance, self._problem, self._fingerprint = tolerance, None, None
        self._ordered_rows, self._is_enabled = 0, True

    def check(self, problem: Problem, network: Network) -> Any:
        if problem.reads_model_state:
            raise ValueError(
                "A loss depends on running statistics, so F would change during the convergence "
                "test of the default solver. Normalize by batch statistics in both losses, "
                'as train mode in Flax and mode="batch" in Equinox do, or pass a solver with step '
                "sizes."
            )
        eps = jnp.finfo(problem.spaces[0].dtype).eps
        return self.tolerance is not None and raise_if(
            self.tolerance < eps,
            f"tolerance must be at least {eps:.2g}, the rounding of {problem.spaces[0].dtype}. "
            "For less than 1.2e-07, enable jax_enable_x64.",
        )

    def with_tolerance(self, tolerance: ArrayLike) -> Self:
        return type(self)(tolerance)

    def only_if(self, condition: Bool[Array, ""]) -> Self:
        return replace_fields(self, _is_enabled=condition)

    def for_problem(self, problem: Problem) -> Self:
        default = np.asarray(RANDOM_TOLERANCE if _is_random(problem) else TOLERANCE)
        return replace_fields(
            self,
            tolerance=default if self.tolerance is None else self.tolerance,
            _problem=problem,
            _fingerprint=compute_fingerprint(problem),
            _ordered_rows=np.float32(
                max(data.count_ordered_rows() for data in (problem.upper_data, problem.lower_data))
            ),
        )

    def init(self, x: Vector, y: Vector) -> SelfTuningState:
        assert self._problem is not None
        layout = Layout.from_mesh(None, self._problem.agents or 1)
        sizes = SampleSizes.from_passes(Passes.from_problem(self._problem, layout, create_key()))
        x0, y0 = map(ConsensusVector.from_vector, (x, y))
        return self._build_state(x0, y0, needs_warm_up=sizes.size_for_x > 1)

    def step(
        self, state: SelfTuningState, t: Step, oracle: Oracle, network: Gossip
    ) -> SelfTuningState:
        sums = network.reductions(state.x.dtype)
        passes = dataclasses.replace(oracle.passes(), sums=sums, is_counted=True)
        sizes, start = SampleSizes.from_passes(passes), oracle.problem.start(oracle.layout)
        x0, y0 = map(ConsensusVector.from_vector, start)

        def measure_variate(state: SelfTuningState) -> SelfTuningState:
            _, _, sample, variate, _ = state.progress
            assert variate is not None
            variate = variate.measure_slice(passes, sizes, sample, y0)
            return state._replace(progress=state.progress._replace(variate=variate))

        def refine_trial(state: SelfTuningState) -> SelfTuningState:
            outer, selected = state.progress.outer, _select_rows(passes, sizes, state.progress)
            seed = oracle.seed + jnp.uint32(t)
            estimate = refine_estimate(
                selected, state.trial_x, state.estimate, outer.descent.best.z, state.precision, seed
            )
            state = state._replace(estimate=estimate)
            return cond(estimate.is_done, lambda: choose_next_x(state), lambda: state)

        @jax.default_matmul_precision("highest")
        def choose_next_x(state: SelfTuningState) -> SelfTuningState:
            feasible_set, progress = FeasibleSet(oracle.problem, sums), state.progress
            tolerances = (
                self._get_tolerance(state),
                _LOWER_TOLERANCE_FACTOR * passes.resolution.tolerance,
            )
            initial = self._start_search(x0, y0)
            stages = Stages(sizes, feasible_set, initial, *tolerances, self._ordered_rows)

            def build_search(progress: Progress) -> OuterSearch:
                goal = stages.choose_goal(progress)
                threshold = goal.compute_threshold(progress.outer.descent)
                options = progress.sample is not None, _needs_reshuffles(passes, progress)
                test = ConvergenceTest(
                    sums,
                    feasible_set,
                    x0,
                    oracle.seed,
                    goal.tolerance,
                    threshold,
                    passes.resolution.x,
                    *options,
                )
                return OuterSearch(goal, test)

            outer = build_search(progress).update(progress.outer, state.trial_x, state.estimate)
            progress = stages.update(progress, outer, state.estimate)
            trial = build_search(progress).propose_trial(progress.outer)
            return SelfTuningState(progress, *trial, _start_estimate(progress), state.fingerprint)

        # A state from another problem is invalid, but its x and y are still a good start.
        is_stale = self._is_enabled & (state.fingerprint != self._fingerprint)
        restart = state.x, state.y, state.progress.warm_up is not None
        state = cond(is_stale, lambda: self._build_state(*restart), lambda: state)
        outer, convergence, sample, variate, _ = state.progress
        is_idle = convergence.is_final & (self.verdict(state) | (outer.failure != Failure.NONE))
        is_active = self._is_enabled & ~is_idle
        if sample is None or variate is None:
            return update_if(is_active, refine_trial, state)
        is_active &= ~self.verdict(state) | (t >= sample.first_step)
        is_measuring = variate.is_measuring(sample.size, sample.large_size)
        state = update_if(is_active & is_measuring, measure_variate, state)
        # A step on a large sample counts as several, so that `steps` bounds the work.
        is_due = t % jnp.maximum(sample.size // _SIZE_PER_STEP, 1) == 0
        return update_if(is_active & ~is_measuring & is_due, refine_trial, state)

    def verdict(self, state: SelfTuningState) -> Bool[Array, ""]:
        is_met = state.progress.convergence.error <= self._get_tolerance(state)
        return is_met & (state.fingerprint == self._fingerprint)

    def is_finished(self, state: SelfTuningState) -> Bool[Array, ""]:
        has_failed = state.progress.convergence.is_final & (
            state.progress.outer.failure != Failure.NONE
        )
        return self.verdict(state) | has_failed & (state.fingerprint == self._fingerprint)

    def shortfall(self, state: SelfTuningState) -> str:
        outer, _, sample, variate, _ = state.progress
        iteration = outer.descent.iteration
        if outer.failure != Failure.NONE:
            return MESSAGES[int(outer.failure)]
        if iteration == 0 and outer.trial_count > 0 and outer.phase == Phase.EVALUATE:
            return MESSAGES[Status.STEP_LIMIT]
        advice = "Allow more steps, with state=sol.state to resume, or raise tolerance="
        if sample is not None and variate is not None and sample.error < 1:
            return (
                f"the estimated sampling error is {sample.error:.1g}, and "
                f"tolerance={self.tolerance:g}. {advice}"
            )
        return f"x has not passed the convergence test after {iteration:,} iterations. {advice}"

    def answer(self, state: SelfTuningState) -> tuple[ConsensusVector, ConsensusVector]:
        return _forbid_derivative((state.x, state.y))

    def report(self, state: SelfTuningState) -> dict[str, Float[Array, ""]]:
        (best, model, *_), sums = state.progress.outer.descent, self._build_sums(state.x, state.y)
        upper_steps = minimum(model.diagonal, model.radii / abs(best.gradient))
        step_sizes = {
            "upper_step": where(best.gradient.equals(0), 0, upper_steps),
            "lower_step": best.scale * best.scale,
        }
        return {name: sums.sum(v) / sums.size(v) for name, v in step_sizes.items()}

    def watched(self, state: SelfTuningState) -> dict[str, Any]:
        # A divergent trial is rejected, so no variable is monitored.
        return {}

    def get_status(self, state: SelfTuningState) -> SolverStatus:
        failure = state.progress.outer.failure
        is_error = state.progress.convergence.is_final & jnp.isin(
            failure, jnp.array([*DIVERGENCES])
        )
        return super().get_status(state)._replace(error_code=jnp.where(is_error, failure, 0))

    def describe_error(self, error_code: int) -> tuple[str, str]:
        return DIVERGENCES[error_code], MESSAGES[error_code]

    def _get_tolerance(self, state: SelfTuningState) -> Float[Array, ""]:
        return jnp.asarray(self.tolerance, state.x.dtype)

    def _build_sums(self, x: ConsensusVector, y: ConsensusVector) -> Reductions:
        """Return reductions that are not counted as communication."""
        assert self._problem is not None
        private = jax.tree.leaves((x.private, y.private))
        return Reductions(self._problem.agents or next(map(len, private), 1))

    def _start_search(self, x: ConsensusVector, y: ConsensusVector) -> SearchState:
        assert self._problem is not None
        size = self._build_sums(x, y).size(x)
        return SearchState.init(
            Descent.init(x, y, size, self._problem.projection is not None), size
        )

    def _build_state(
        self, x: ConsensusVector, y: ConsensusVector, needs_warm_up: bool
    ) -> SelfTuningState:
        problem, outer, sums = self._problem, self._start_search(x, y), self._build_sums(x, y)
        assert problem is not None and self._fingerprint is not None  # noqa: PT018
        progress = Progress.init(
            outer, _is_random(problem), WarmUp.init(x, sums) if needs_warm_up else None
        )
        numbers = (jnp.asarray(v, x.dtype) for v in (MAX_FORCING, 0, jnp.inf))
        precision = Precision._make((*numbers, jnp.int32(MAX_BEST_STEPS), jnp.ones((), x.dtype)))
        return SelfTuningState(progress, x, precision, _start_estimate(progress), self._fingerprint)


def _start_estimate(progress: Progress) -> Estimate:
    """Return an estimate before any pass, which starts from the best point's y and z."""
    return Estimate.init(*progress.outer.descent.best[:4])


def _is_random(problem: Problem) -> bool:
    return any(data.is_random for data in problem.sources)


def _needs_reshuffles(passes: Passes, progress: Progress) -> bool:
    """Return whether the convergence test must try other groupings of rows into batches."""
    is_batched = any(v.level.data.has_fixed_batches for v in (passes.upper, passes.lower))
    return is_batched and progress.variate is None


def _select_rows(passes: Passes, sizes: SampleSizes, progress: Progress) -> Passes:
    """Return `passes` on the rows that the search works on."""
    outer, _, sample, variate, _ = progress
    shuffle = jnp.where(outer.phase == Phase.RESHUFFLE, outer.trial_count + 1, 0)
    if _needs_reshuffles(passes, progress):
        upper, lower = (reader.select_sample(shuffle) for reader in (passes.upper, passes.lower))
        passes = dataclasses.replace(passes, upper=upper, lower=lower)
    if sample is not None:
        passes = sizes.select_sample(passes, sample.sample_id + shuffle, sample.size)
    passes = passes if variate is None else passes.add_terms(variate.terms)
    return passes.add_terms(outer.get_active_terms())
