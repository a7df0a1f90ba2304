"""Cache keys for the user's functions outside the problem: metrics, schedules and optimizers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from ..bilevel.identity import hash_run_functions
from ..bilevel.problem import Problem
from ..common.compilation import evaluate_shapes
from ..common.hashing import JaxprHash, combine_hashes, hash_function
from ..schedules import Schedule
from ..solvers import Solver


def hash_metrics_and_schedules(
    problem: Problem, agent_count: int, metrics: dict[str, Any], solver: Solver | None
) -> str:
    """Return a cache key for `metrics` and for the schedules and optimizers in `solver`."""
    nodes = jax.tree.leaves(solver, is_leaf=_is_schedule_or_optimizer)
    functions = [v for v in nodes if _is_schedule_or_optimizer(v) and not _is_built_in(v)]
    if not metrics and not functions:
        return ""

    def compute_hash() -> JaxprHash:
        answer = evaluate_shapes(Problem.build_initial_answer, problem, agent_count)
        hashes = [hash_function(_call_function, metrics[n], *answer) for n in sorted(metrics)]
        for function in functions:
            if isinstance(function, Schedule):
                hashes.append(hash_function(_call_function, function, np.int32(0)))
            elif solver is not None:
                space = problem.spaces[solver.get_optimizer_level(function)]
                hashes.append(hash_function(_apply_optimizer, function, space, space.zeros()))
        return combine_hashes(hashes)

    return hash_run_functions(problem, (metrics, functions), compute_hash)


def hash_solver_factory(
    make_solver: Callable[..., Solver], fixed: dict[str, Any], swept_names: list[str]
) -> str:
    """Return a cache key for the values that `make_solver` puts into the solvers of a sweep."""

    def build_solver(make_solver: Callable[..., Solver], values: dict[str, Any]) -> Solver:
        return make_solver(**fixed, **values)

    values = {name: np.zeros(()) for name in swept_names}
    return hash_function(build_solver, make_solver, values).digest


def _is_schedule_or_optimizer(node: Any) -> bool:
    return isinstance(node, Schedule | optax.GradientTransformation)


def _is_built_in(node: Any) -> bool:
    """Return whether `node` is a schedule of this library that wraps no function."""
    return type(node).__module__ == Schedule.__module__ and not hasattr(node, "function")


def _call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _apply_optimizer(optimizer: optax.GradientTransformation, space: Any, vector: Any) -> PyTree:
    x = space.unpack(vector, constants=False)
    return optimizer.update(x, optimizer.init(x), x)
