"""The time to the solution, for the default solver and for a single-machine baseline.

The baseline is SciPy's L-BFGS-B on F, with implicit differentiation on the pooled rows. It has no
network and does not verify its result.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg
from jax.tree_util import Partial
from scipy.io import loadmat
from scipy.optimize import OptimizeResult, minimize
from scipy.sparse.linalg import LinearOperator
from scipy.sparse.linalg import cg as solve_cg

import dsbo_jax as dsbo

from ..timing import Rows
from .tuning import get_data_path

REPEAT_COUNT = 5
# The baseline's tolerances are relative residual norms.
NEWTON_TOLERANCE, NEWTON_CG_TOLERANCE, ADJOINT_CG_TOLERANCE = 1e-4, 0.1, 1e-2
MAX_NEWTON_STEPS, MAX_CG_STEPS, MAX_EVALUATIONS = 30, 200, 200
MIN_STEP_SIZE = 1e-4


class Workload(NamedTuple):
    """Losses on one row. `validation` and `training` hold arrays of shape (agents, rows, ...)."""

    upper: Callable[..., Any]
    lower: Callable[..., Any]
    x0: np.ndarray
    y0: np.ndarray
    validation: tuple[np.ndarray, ...]
    training: tuple[np.ndarray, ...]
    batch_size: int
    tolerance: float

    @property
    def agent_count(self) -> int:
        return len(self.training[0])

    def build_problem(self) -> dsbo.Problem:
        data = (dsbo.Shards.stacked(a, self.batch_size) for a in (self.validation, self.training))
        return dsbo.Problem(self.upper, self.lower, self.x0, self.y0, *data)

    def pool_rows(self) -> list[tuple[jax.Array, ...]]:
        """Return the validation and training rows on the device, without the agent axis."""
        return [
            tuple(jnp.asarray(array.reshape(-1, *array.shape[2:])) for array in arrays)
            for arrays in (self.validation, self.training)
        ]


# Workloads.


def compute_squared_loss(y, row):
    return (row[0] @ y - row[1]) ** 2


def compute_logistic_loss(y, row):
    return jax.nn.softplus(-row[1] * (row[0] @ y))


def compute_softmax_loss(y, row):
    log_probabilities = jax.nn.log_softmax(row[0] @ y)
    return -jnp.sum(log_probabilities * jax.nn.one_hot(row[1], y.shape[1]))


def add_prior(loss, prior_weight, x, y, row):
    return loss(y, row) + prior_weight * jnp.sum((x + 3) ** 2)


def add_penalty(loss, x, y, row):
    """Penalize y, with the log-penalties x broadcast along its first axis."""
    penalties = jnp.exp(x).reshape(-1, *[1] * (y.ndim - 1))
    return loss(y, row) + jnp.sum(penalties * y**2) / 2


def build_losses(loss: Callable[..., Any], prior_weight: float) -> tuple[Partial, Partial]:
    return Partial(partial(add_prior, loss, prior_weight)), Partial(partial(add_penalty, loss))


def split_rows(features: np.ndarray, targets: np.ndarray, agent_count: int) -> list[Any]:
    """Return the odd rows for validation and the even rows for training, in equal shards."""
    stop = len(targets) - len(targets) % (2 * agent_count)
    return [
        tuple(
            np.stack(np.split(np.float32(a[start:stop:2]), agent_count))
            for a in (features, targets)
        )
        for start in (1, 0)
    ]


def build_ridge() -> Workload:
    """One penalty for a regression with 800 rows and 50 features, on 20 agents."""
    noise, features = np.hsplit(np.random.default_rng(0).normal(size=(800, 51)), [1])
    data = split_rows(features, features[:, 0] + noise[:, 0], 20)
    losses = build_losses(compute_squared_loss, 0.0)
    return Workload(*losses, np.zeros(1), np.zeros(50), *data, batch_size=8, tolerance=1e-4)


def build_ijcnn1() -> Workload:
    """A penalty for each feature of ijcnn1, with no prior, on 8 agents."""
    arrays = loadmat(get_data_path("ijcnn1.mat"))
    features, labels = arrays["X"], arrays["y"].ravel()
    order, size = np.random.default_rng(0).permutation(labels.size), features.shape[1]
    data = split_rows(features[order], labels[order], 8)
    losses = build_losses(compute_logistic_loss, 0.0)
    return Workload(*losses, np.full(size, -2.0), np.zeros(size), *data, 8, tolerance=1e-3)


def build_softmax(
    row_count: int = 100_000, feature_count: int = 784, class_count: int = 10
) -> Workload:
    """A penalty for each feature of a classifier, on 10 agents. 20% of the features matter."""
    rng, shape = np.random.default_rng(2), (2, 10, row_count // 20)
    weights = rng.standard_normal((feature_count, class_count), np.float32)
    weights *= rng.random((feature_count, 1)) < 0.2
    features = rng.standard_normal((*shape, feature_count), np.float32)
    scores = features @ weights / 5 + rng.gumbel(size=(*shape, class_count))
    data = zip(features, scores.argmax(-1).astype(np.int32), strict=True)
    x0, y0 = np.full(feature_count, -3, np.float32), np.zeros_like(weights)
    losses = build_losses(compute_softmax_loss, 1e-5)
    return Workload(*losses, x0, y0, *data, batch_size=32, tolerance=1e-3)


def build_million(row_count: int = 1_000_000) -> Workload:
    """A penalty for each of 30 features with scales from 1e-2 to 1e3, on 10 agents."""
    rng = np.random.default_rng(5)
    features = rng.normal(size=(row_count, 30))
    scores = features[:, ::3].sum(axis=1) + 2 * rng.normal(size=row_count)
    data = split_rows(features * np.geomspace(1e-2, 1e3, 30), np.sign(scores), 10)
    losses = build_losses(compute_logistic_loss, 5e-6)
    return Workload(*losses, np.zeros(30), np.zeros(30), *data, batch_size=32, tolerance=1e-4)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "ridge": build_ridge,
    "ijcnn1": build_ijcnn1,
    "softmax": build_softmax,
    "million": build_million,
}


# The baseline.


def compute_mean_loss(loss: Callable[..., Any], rows: Any, x: Any, y: Any) -> jax.Array:
    return jnp.mean(jax.vmap(lambda row: loss(x, y, row))(rows))


def minimize_newton_cg(objective: Callable[..., Any], y: jax.Array) -> jax.Array:
    """Run Newton-CG with backtracking from `y`, to NEWTON_TOLERANCE of the gradient norm at 0."""
    compute_gradient = jax.grad(objective)
    max_norm = NEWTON_TOLERANCE * jnp.linalg.norm(compute_gradient(jnp.zeros_like(y)))

    def should_continue(state):
        step_count, _, gradient = state
        return (step_count < MAX_NEWTON_STEPS) & (jnp.linalg.norm(gradient) > max_norm)

    def update(state):
        step_count, y, gradient = state
        _, multiply_hessian = jax.linearize(compute_gradient, y)
        step, _ = cg(multiply_hessian, gradient, tol=NEWTON_CG_TOLERANCE, maxiter=MAX_CG_STEPS)
        max_value = (1 + 1e-6) * objective(y)

        def should_backtrack(step_size):
            is_accepted = objective(y - step_size * step) <= max_value
            return ~is_accepted & (step_size > MIN_STEP_SIZE)

        y = y - jax.lax.while_loop(should_backtrack, lambda step_size: step_size / 2, 1.0) * step
        return step_count + 1, y, compute_gradient(y)

    return jax.lax.while_loop(should_continue, update, (0, y, compute_gradient(y)))[1]


def build_baseline(workload: Workload) -> Callable[[], OptimizeResult]:
    """Return a function that runs L-BFGS-B from x0, warm-starting y and z at each evaluation."""
    pooled_rows = workload.pool_rows()

    @jax.jit
    def compute_hypergradient(rows, x, y, z):
        upper = partial(compute_mean_loss, workload.upper, rows[0])
        lower = partial(compute_mean_loss, workload.lower, rows[1])
        compute_lower_gradient = jax.grad(lower, argnums=1)
        with jax.default_matmul_precision("highest"):
            y = minimize_newton_cg(partial(lower, x), y)
            value, (grad_x, grad_y) = jax.value_and_grad(upper, argnums=(0, 1))(x, y)
            _, multiply_hessian = jax.linearize(partial(compute_lower_gradient, x), y)
            z, _ = cg(multiply_hessian, grad_y, z, tol=ADJOINT_CG_TOLERANCE, maxiter=MAX_CG_STEPS)
            implicit_term = jax.grad(lambda x: jnp.vdot(compute_lower_gradient(x, y), z))(x)
        return value, grad_x - implicit_term, y, z

    def run_baseline() -> OptimizeResult:
        y = z = jnp.asarray(workload.y0, jnp.float32)

        def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal y, z
            value, gradient, y, z = compute_hypergradient(pooled_rows, np.float32(x), y, z)
            return float(value), np.asarray(gradient, np.float64)

        options = {"ftol": workload.tolerance / 100, "gtol": 0, "maxfun": MAX_EVALUATIONS}
        return minimize(
            evaluate_objective, workload.x0, method="L-BFGS-B", jac=True, options=options
        )

    return run_baseline


# The comparison.


def compute_reference_values(workload: Workload, points: list[Any]) -> list[float]:
    """Return F at each of `points` in float64, with code that neither solver uses.

    Damped Newton-CG solves the lower problem until the Newton decrement is below 1e-18.
    """
    shape, size = workload.y0.shape, workload.y0.size
    # Row i of y multiplies feature i, so these scales give a Jacobi-like preconditioner.
    mean_squares = np.mean(np.square(workload.training[0]), axis=(0, 1), dtype=np.float64)

    def compute_lower(y, x, rows):
        return compute_mean_loss(workload.lower, rows, x, y.reshape(shape))

    compute_value_and_gradient = jax.jit(jax.value_and_grad(compute_lower))

    @jax.jit
    def multiply_hessian(y, x, rows, vector):
        return jax.jvp(lambda y: jax.grad(compute_lower)(y, x, rows), (y,), (vector,))[1]

    def solve_lower(x: np.ndarray, y: np.ndarray, rows: Any) -> np.ndarray:
        preconditioner = np.repeat(1 / (mean_squares / 4 + np.exp(x)), size // shape[0])
        inverse = LinearOperator((size, size), partial(np.multiply, preconditioner), dtype=float)
        value, gradient = jax.device_get(compute_value_and_gradient(y, x, rows))
        for _ in range(100):
            product = partial(multiply_hessian, y, x, rows)
            hessian = LinearOperator((size, size), product, dtype=float)
            step = solve_cg(hessian, gradient, rtol=1e-3, maxiter=1000, M=inverse)[0]
            if gradient @ step < 1e-18:
                return y - step
            while not (trial := compute_value_and_gradient(y - step, x, rows))[0] < value + 1e-13:
                step /= 2
            y, (value, gradient) = y - step, jax.device_get(trial)
        raise RuntimeError(f"The reference lower solve did not converge in 100 steps at x={x}.")

    values, y = [], np.zeros(size)
    with jax.enable_x64():
        validation, training = (
            (jnp.asarray(features, float), targets) for features, targets in workload.pool_rows()
        )
        for point in points:
            x = np.asarray(point, np.float64)
            y = solve_lower(x, y, training)
            values.append(float(compute_mean_loss(workload.upper, validation, x, y.reshape(shape))))
    return values


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function`, and the seconds until its attribute `x` is ready."""
    start_time = time.perf_counter()
    result = function()
    jax.block_until_ready(result.x)
    return result, time.perf_counter() - start_time


def compare_solvers(workload: Workload, repeat_count: int = REPEAT_COUNT) -> dict[str, Any]:
    """Return median seconds over `repeat_count` alternating calls, after a first call of each.

    `ratio` is the default's time over the baseline's. `F_within_tolerance` is true if the default's
    F exceeds the baseline's by at most the tolerance times the larger decrease from F(x0).
    """
    problem, network = workload.build_problem(), dsbo.networks.ring(workload.agent_count)
    options = {"key": jax.random.key(0), "tolerance": workload.tolerance}
    calls = partial(dsbo.solve, problem, network, **options), build_baseline(workload)
    with warnings.catch_warnings(action="ignore", category=dsbo.ConvergenceWarning):
        (solution, first_seconds), (baseline, baseline_first_seconds) = map(time_call, calls)
        timings = [[time_call(call)[1] for call in calls] for _ in range(repeat_count)]
    seconds, baseline_seconds = np.median(timings, axis=0)
    points = [workload.x0, solution.x, baseline.x]
    initial_value, value, baseline_value = compute_reference_values(workload, points)
    excess = (value - baseline_value) / (initial_value - min(value, baseline_value))
    return {
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "ratio": seconds / baseline_seconds,
        "steps": int(solution.state.step),
        "baseline_evaluations": int(baseline.nfev),
        "converged": bool(solution.converged),
        "F": value,
        "baseline_F": baseline_value,
        "F_excess": excess,
        "F_within_tolerance": excess <= workload.tolerance,
        "first_call_seconds": first_seconds,
        "baseline_first_call_seconds": baseline_first_seconds,
    }


def run_benchmark(name: str, repeat_count: int = REPEAT_COUNT) -> Rows:
    """Return the row of the workload `name`, or no row if its data file is missing."""
    try:
        workload = WORKLOADS[name]()
    except FileNotFoundError as error:
        print(f"Skipping {name}: {error}")
        return []
    return [{"name": name, **compare_solvers(workload, repeat_count)}]
