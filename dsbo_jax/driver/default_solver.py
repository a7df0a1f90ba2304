"""Choosing the method of a run for which the caller passed no solver."""

import os
import warnings
from collections.abc import Callable

from jax.sharding import Mesh

from ..bilevel.nonconvexity import has_negative_curvature, is_beyond_newton
from ..bilevel.problem import Problem
from ..bilevel.task_losses import UnrolledTaskLoss
from ..common.checks import is_under_transformation
from ..common.errors import ConvergenceWarning, is_missing_derivative
from ..networks import Network
from ..solvers import SelfTuning, Solver
from ..solvers.hypergradients import FiniteDifference, GradientAlignment
from ..solvers.neural_default import NeuralDefault, NeuralDefaultState, choose_learning_rates
from .checkpoints.loading import read_solver_name
from .solution import State

# The size above which the x of unrolled tasks counts as a neural network.
_MAX_QUASI_NEWTON_SIZE = 256


def choose_solver(
    problem: Problem,
    network: Network,
    mesh: Mesh | None,
    state: State | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Solver:
    """Return `SelfTuning`, or for a neural network `NeuralDefault` with a warning that says so.

    A run that resumes from `checkpoint` or `state` keeps its method.
    """
    if not (isinstance(problem, Problem) and isinstance(network, Network)):
        return SelfTuning()
    was_neural = None
    if isinstance(state, State):
        was_neural = isinstance(state.carry.variables, NeuralDefaultState)
    if checkpoint is not None and (name := read_solver_name(checkpoint)):
        was_neural = name == NeuralDefault.__name__
    if was_neural is False or (not was_neural and is_under_transformation()):
        return SelfTuning()

    part, lower_steps, cause = GradientAlignment(), 5, "The lower loss is not convex in y"
    if isinstance(problem.upper, UnrolledTaskLoss):
        size = problem.spaces[0].entry_count
        is_neural = problem.upper.is_first_order or size > _MAX_QUASI_NEWTON_SIZE
        lower_steps, cause = 1, "The tasks are unrolled, with a large x or first-order gradients"
    else:
        try:
            is_neural = _test_lower_loss(is_beyond_newton, problem, network, mesh)
        except Exception as error:
            # The run itself raises any other error, after the checks that give better messages.
            if is_neural := is_missing_derivative(error):
                part, cause = FiniteDifference(), f"{cause} and has no second derivative"
                # That method is biased, so a convex g gets the error of `SelfTuning` instead.
                is_neural = _test_lower_loss(has_negative_curvature, problem, network, mesh)
    if not (is_neural or was_neural):
        return SelfTuning()
    solver = NeuralDefault.from_problem(problem, part, lower_steps)
    if is_under_transformation():
        return solver
    upper_rate, lower_rate = choose_learning_rates(problem)
    warnings.warn(
        f"{cause}, so the default solver uses its method for neural networks: "
        f"Alternating with {type(part).__name__} and Adam, at peak learning rates of "
        f"{upper_rate:g} for x and {lower_rate:g} for y. That method has no convergence test and "
        "no tolerance, so converged is None. To choose the method yourself, pass "
        "dsbo.Alternating(...) or dsbo.SelfTuning().",
        ConvergenceWarning,
        stacklevel=3,
    )
    return solver


def _test_lower_loss(
    test: Callable[..., bool], problem: Problem, network: Network, mesh: Mesh | None
) -> bool:
    layout = problem.layout(mesh, network.agents)
    with layout.enter_mesh():
        sharded = layout.replicate(problem.with_current_hash().shard_by_agent(layout))
        return test(sharded, layout)
