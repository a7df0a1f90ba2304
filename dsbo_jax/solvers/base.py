"""The interface between a solver and the driver."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..bilevel.lower_term import LowerTerm
from ..bilevel.oracle import Oracle
from ..bilevel.problem import Problem
from ..common.vectors import Vector
from ..networks import Network
from ..networks.gossip import Gossip
from ..schedules import Schedule, Setting, as_schedule
from .proximal import ProxInput
from .sharding import StateSharding

Step = Int[Array, ""]


class Pair(NamedTuple):
    """The state of a solver that keeps only x and y."""

    x: Vector
    y: Vector


class SolverStatus(NamedTuple):
    """What the driver needs to know of a solver's state.

    Attributes:
        converged: Whether the answer passed the convergence test, or None if there is no test.
        is_finished: Whether a run with no `steps` may end.
        error_code: 0, or a code for `Solver.describe_error` if the run must end with an error.
    """

    converged: Bool[Array, ""] | None
    is_finished: Bool[ArrayLike, ""]
    error_code: Int[ArrayLike, ""] = 0


class Solver(eqx.Module):
    """An optimization method, defined by its initial state and one step.

    The state is a `NamedTuple` with the fields `x` and `y`, and any others. Every array in it has
    a leading agent axis. The driver handles records, costs, devices and checkpoints. Only `init`
    and `step` are required.
    """

    # Whether `init` and `step` accept vectors that store each large leaf as its own array.
    # A subclass in another package does not inherit it.
    supports_blocks: ClassVar[bool] = False
    # Whether `step` minimizes `problem.lower_term` too. It is not inherited across packages either.
    supports_lower_prox: ClassVar[bool] = False
    state_sharding: ClassVar[StateSharding] = StateSharding()
    # A solver that sets this restarts from the stored x and y if a checkpoint has another version
    # or layout of its state. Its fields must be stopping criteria, which a resumed run may change.
    state_version: ClassVar[int | None] = None
    # The fields of the state that `step` keeps finite when a loss is not. If the state is large,
    # the driver keeps no copy of them to restore, so they include the step that failed.
    guarded_fields: ClassVar[tuple[str, ...]] = ()
    # Whether an array of the state may stay narrower than float32, as an optimizer's moment can.
    keeps_narrow_dtypes: ClassVar[bool] = False

    @property
    def reshuffles_batches(self) -> bool:
        """Whether `draw="fixed"` visits an agent's batches in epochs, and not at random."""
        return False

    @abc.abstractmethod
    def init(self, x: Vector, y: Vector) -> Any:
        """Return the state at step 0, given every agent's copy of the initial `x` and `y`."""

    @abc.abstractmethod
    def step(self, state: Any, t: Step, oracle: Oracle, network: Gossip) -> Any:
        """Return the state after step `t`, with derivatives from `oracle` and `network`'s links."""

    def answer(self, state: Any) -> tuple[Any, Any]:
        """Return each agent's best x and y in `state`. The solution is their mean."""
        return state.x, state.y

    def get_prox_input(self, state: Any, term: LowerTerm) -> ProxInput:
        """Return each agent's input of `term`'s prox. The answer's y is the prox of their mean.

        By default, the mean of the answer is projected on the constraints.
        """
        y = self.answer(state)[1]
        return ProxInput(y, y.zeros())

    def report(self, state: Any) -> dict[str, Float[Array, "..."]]:
        """Return extra history columns for `state`. The driver averages them over the agents."""
        return {}

    def watched(self, state: Any) -> dict[str, Any]:
        """Return the variables of `state` that are monitored for divergence, by name."""
        return state._asdict()

    def divergence(self, variable: str, fate: str) -> str:
        """Return the error message for a monitored `variable`, whose growth `fate` describes."""
        return (
            f"{fate}. Lower the step sizes, and check that the losses are finite and the lower "
            "loss is strongly convex in y"
        )

    def verdict(self, state: Any) -> Bool[Array, ""] | None:
        """Return whether `state` passed the convergence test, or None if there is no test."""
        return None

    def is_finished(self, state: Any) -> Bool[Array, ""] | None:
        """Return whether a run with no `steps` may end: `state` has converged, or never will."""
        return self.verdict(state)

    def shortfall(self, state: Any) -> str:
        """Return why `state` has not converged, and what the user can do."""
        return "its convergence test has not passed. Allow more steps"

    def get_status(self, state: Any) -> SolverStatus:
        """Return the status of `state`, by default from `verdict` and `is_finished`."""
        is_finished = self.is_finished(state)
        return SolverStatus(self.verdict(state), False if is_finished is None else is_finished)

    def describe_error(self, error_code: int) -> tuple[str, str]:
        """Return the variable's name and the message for an `error_code` of `get_status`."""
        raise NotImplementedError

    def with_tolerance(self, tolerance: ArrayLike) -> Self:
        """Return this solver with the `tolerance` that was passed to `solve`."""
        raise ValueError(
            f"tolerance={tolerance} was passed, but {type(self).__name__} has no convergence test "
            "and so no tolerance. Omit tolerance=, or omit the solver."
        )

    def only_if(self, condition: Bool[Array, ""]) -> Self | None:
        """Return a solver whose step is a no-op unless `condition`, or None to use a branch."""
        return None

    def for_problem(self, problem: Problem) -> Self:
        """Return this solver, specialized to `problem`."""
        return self

    def get_upper_period(self) -> int:
        """Return the number of steps between two evaluations of the upper loss."""
        return 1

    def configure_oracle(self, oracle: Oracle, level: int) -> Oracle:
        """Return `oracle` with the batches that this solver uses at `level`, 0 for the upper."""
        return oracle

    def get_optimizer_level(self, optimizer: Any) -> int:
        """Return 0 if the optax `optimizer`, which a field holds, updates x, or 1 for y."""
        return 0

    def check(self, problem: Problem, network: Network) -> Any:
        """Raise ValueError if this solver cannot solve `problem` on `network`.

        An error that depends on traced values cannot be raised. Return it as a boolean, and the
        run is marked as diverged.
        """
        return False


class TwoSteps(Solver):
    """A solver with a step size for each level. Each is a number or a schedule."""

    upper_step: Schedule
    lower_step: Schedule

    def __init__(self, upper_step: Setting, lower_step: Setting):
        self.upper_step = as_schedule(upper_step, "upper_step")
        self.lower_step = as_schedule(lower_step, "lower_step")


class ThreeSteps(TwoSteps):
    """A solver with two step sizes, and the weight of a new sample in a moving average."""

    averaging: Schedule

    def __init__(self, upper_step: Setting, lower_step: Setting, averaging: Setting = 0.1):
        super().__init__(upper_step, lower_step)
        self.averaging = as_schedule(averaging, "averaging", most=1)

    def rates(self, t: Step) -> tuple[Array, Array, Array]:
        """Return alpha, beta and gamma: `upper_step`, `averaging` and `lower_step` at step `t`."""
        return self.upper_step(t), self.averaging(t), self.lower_step(t)
