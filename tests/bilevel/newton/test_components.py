"""The parts of the Newton solver, each against NumPy, SciPy or a closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import dsbo_jax as dsbo
from dsbo_jax.bilevel.newton import Estimate, Precision, Status, refine_estimate
from dsbo_jax.bilevel.newton.conjugate_gradients import solve_linear_system
from dsbo_jax.bilevel.newton.hypergradient import compute_hypergradient
from dsbo_jax.bilevel.newton.line_search import search_line
from dsbo_jax.bilevel.newton.lower_solver import LowerState, check_convexity, take_newton_step
from dsbo_jax.bilevel.newton.preconditioner import (
    Preconditioner,
    build_preconditioner,
    equilibrate_rows,
    factorize_blocks,
)
from dsbo_jax.bilevel.passes import Passes
from dsbo_jax.common.consensus import ConsensusVector, Reductions

SEEDS = st.integers(0, 2**16)
# Vectors have 2 shared entries, and 2 private ones for each of 3 agents. A fourth row is padding.
SIZE, SUMS = 8, Reductions(3)


@pytest.fixture(scope="module", autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def pack_vector(flat, padding=7.0):
    rows = jnp.concatenate([flat[2:], jnp.full(2, padding, flat.dtype)])
    return ConsensusVector(flat[:2], rows.reshape(4, 2))


def flatten_vector(vector):
    return jnp.concatenate([vector.shared, vector.private[:3].ravel()])


def wrap_shared(flat):
    return ConsensusVector(jnp.asarray(flat), None)


def build_product(matrix):
    return lambda v: pack_vector(matrix @ flatten_vector(v), padding=0)


def draw_symmetric(rng, eigenvalues):
    basis = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))[0]
    return basis * eigenvalues @ basis.T


@jax.jit
def run_conjugate_gradients(matrix, target, scale, relative_residual=1e-12, max_iterations=100):
    solution = solve_linear_system(
        build_product(matrix),
        pack_vector(target),
        Preconditioner(pack_vector(scale)),
        SUMS,
        relative_residual,
        max_iterations,
    )
    return solution._replace(vector=flatten_vector(solution.vector))


class TestConjugateGradients:
    @given(SEEDS)
    def test_solution_and_norms_match_dense_solve_in_mixed_units(self, seed):
        rng = np.random.default_rng(seed)
        units, scaled_target = 10 ** rng.uniform(-6, 6, SIZE), rng.normal(size=SIZE)
        scaled = draw_symmetric(rng, np.geomspace(0.01, 10, SIZE))
        matrix, expected = scaled * np.outer(units, units), np.linalg.solve(scaled, scaled_target)
        result = run_conjugate_gradients(matrix, units * scaled_target, 1 / units)
        assert_allclose(result.vector * units, expected, atol=1e-8)
        assert_allclose(result.target_norm, np.linalg.norm(scaled_target))
        assert_allclose(result.energy_norm, np.sqrt(expected @ scaled_target))
        assert not result.has_negative_curvature

    @given(SEEDS, st.integers(1, SIZE - 2), st.sampled_from([1e-12, 0.3]))
    def test_iterates_and_stopping_rule_match_scipy(self, seed, max_iterations, residual):
        rng = np.random.default_rng(seed)
        matrix, target = draw_symmetric(rng, np.linspace(1, 30, SIZE)), rng.normal(size=SIZE)
        scale = rng.uniform(0.5, 2, SIZE)
        expected, _ = scipy.sparse.linalg.cg(
            matrix * np.outer(scale, scale), scale * target, rtol=residual, maxiter=max_iterations
        )
        result = run_conjugate_gradients(matrix, target, scale, residual, max_iterations)
        assert_allclose(result.vector, scale * expected, atol=1e-9)

    @given(SEEDS)
    def test_indefinite_matrix_is_reported_with_a_descent_direction(self, seed):
        rng = np.random.default_rng(seed)
        matrix, target = draw_symmetric(rng, np.linspace(-1, 4, SIZE)), rng.normal(size=SIZE)
        result = run_conjugate_gradients(matrix, target, np.ones(SIZE))
        assert result.has_negative_curvature
        assert result.vector @ target > 0

    @pytest.mark.parametrize(("eigenvalue", "is_negative"), [(0.0, False), (-1.0, True)])
    def test_first_direction_is_returned_without_curvature(self, eigenvalue, is_negative):
        target = np.arange(1.0, SIZE + 1)
        result = run_conjugate_gradients(eigenvalue * np.eye(SIZE), target, np.full(SIZE, 2.0))
        assert_allclose(result.vector, 4 * target)
        assert result.has_negative_curvature == is_negative

    @pytest.mark.parametrize("magnitude", [0, 1e-30, 1e30])
    def test_float32_target_whose_square_is_out_of_range(self, magnitude):
        rng = np.random.default_rng(0)
        matrix, target = draw_symmetric(rng, np.linspace(1, 5, SIZE)), rng.normal(size=SIZE)
        arrays = (np.float32(v) for v in (matrix, magnitude * target, np.ones(SIZE)))
        result = run_conjugate_gradients(*arrays, 1e-6)
        expected = magnitude * np.linalg.solve(matrix, target)
        assert result.vector.dtype == np.float32
        assert_allclose(result.vector, expected, rtol=0, atol=1e-5 * magnitude)

    def test_nan_in_target_reaches_the_solution(self):
        target = np.array([np.nan, *np.ones(SIZE - 1)])
        assert np.isnan(run_conjugate_gradients(np.eye(SIZE), target, np.ones(SIZE)).vector).all()

    def test_runs_under_vmap_stop_independently(self):
        rng = np.random.default_rng(1)
        matrices = np.stack([np.eye(SIZE), draw_symmetric(rng, np.geomspace(1, 99, SIZE))] * 2)
        targets = rng.normal(size=(4, SIZE)) * np.array([1, 1, 0, 0])[:, None]
        result = jax.vmap(run_conjugate_gradients)(matrices, targets, np.ones((4, SIZE)))
        expected = np.linalg.solve(matrices, targets[..., None])[..., 0]
        assert_allclose(result.vector, expected, atol=1e-10)


@jax.jit
def compute_dense_factor(matrix):
    """Return W and W^T as matrices, for the block preconditioner with an earlier scale of 5."""
    earlier_scale = pack_vector(jnp.full(SIZE, 5.0))
    preconditioner = factorize_blocks(jax.vmap(build_product(matrix)), earlier_scale)

    def build_matrix(function):
        return jax.vmap(lambda v: flatten_vector(function(pack_vector(v))))(jnp.eye(SIZE)).T

    return tuple(
        map(build_matrix, (preconditioner.transform_gradient, preconditioner.restore_step))
    )


@jax.jit
def compute_row_scale(matrix, seed):
    multiply_block = jax.vmap(lambda v: wrap_shared(matrix @ v.shared))
    return equilibrate_rows(multiply_block, wrap_shared(jnp.ones(len(matrix))), SUMS, seed).shared


class TestPreconditioner:
    @given(SEEDS)
    def test_each_diagonal_block_becomes_the_identity(self, seed):
        rng = np.random.default_rng(seed)
        matrix = scipy.linalg.block_diag(*(draw_symmetric(rng, [0.01, 3]) for _ in range(4)))
        matrix[:2, 2:] = rng.normal(size=(2, SIZE - 2))
        matrix[2:, :2] = matrix[:2, 2:].T
        units = 10 ** rng.uniform(-8, 8, SIZE)
        matrix *= np.outer(units, units)
        factor, transpose = map(np.asarray, compute_dense_factor(matrix))
        is_in_block = np.kron(np.eye(4), np.ones((2, 2)))
        assert_allclose(is_in_block * (factor @ matrix @ factor.T), np.eye(SIZE), atol=1e-9)
        assert_allclose(transpose, factor.T)

    def test_singular_indefinite_and_zero_blocks_do_not_affect_each_other(self):
        blocks = [[4, 1], [1, 3]], [[4, 6], [6, 9]], [[4, 9], [9, -16]], [[0, 0], [0, 4]]
        matrix = scipy.linalg.block_diag(*blocks).astype(float)
        factor = np.asarray(compute_dense_factor(matrix)[0])
        transformed = factor @ matrix @ factor.T
        assert_allclose(transformed[:2, :2], np.eye(2), atol=1e-12)
        assert_allclose(np.linalg.eigvalsh(transformed[2:4, 2:4]), [0, 1], atol=0.05)
        assert_allclose(factor[4:6, 4:6], np.diag([1 / 2, 1 / 4]))
        assert_allclose(transformed[6:, 6:], np.diag([0, 1]), atol=1e-12)
        assert np.linalg.det(factor) > 0

    @given(SEEDS)
    def test_equilibration_removes_the_units(self, seed):
        rng = np.random.default_rng(seed)
        units = 10 ** rng.uniform(-4, 4, 40)
        matrix = draw_symmetric(rng, np.linspace(1, 4, 40)) * np.outer(units, units)
        scale = np.asarray(compute_row_scale(matrix, np.uint32(seed)))
        assert np.linalg.cond(matrix) > 1e12
        assert np.linalg.cond(matrix * np.outer(scale, scale)) < 100

    def test_equilibration_gives_similar_rows_one_scale_and_skips_zero_rows(self):
        diagonal = np.array([0, *np.linspace(1, 2, 38), 1e6])
        scale = compute_row_scale(np.diag(diagonal), np.uint32(0))
        geometric_mean = np.exp(np.log(diagonal[1:]).mean())
        assert_allclose(scale, [1, *[geometric_mean**-0.5] * 38, 1e-3])

    def test_equilibration_scales_dominant_outliers_but_not_coupled_ones(self):
        """H is the identity, plus a term of rank 1 on three rows, plus one large diagonal entry."""
        coupling = np.array([5.0, 5, 5, *np.zeros(37)])
        matrix = np.diag([*np.ones(39), 400]) + np.outer(coupling, coupling)
        scale = np.asarray(compute_row_scale(matrix, np.uint32(0)))
        assert_allclose(scale, [*[scale[10]] * 39, 1 / 20])


def compute_exponential(step_size, minimizer):
    return jnp.exp(step_size / minimizer - 1) - step_size / minimizer


def compute_quartic(step_size, minimizer):
    return (step_size / minimizer - 1) ** 4 + (step_size / minimizer - 1) ** 2


def compute_parabola(step_size, minimizer):
    return (step_size - minimizer) ** 2


def compute_barrier(step_size, minimizer):
    return -jnp.log(1.1 - step_size / minimizer) - 10 * step_size / minimizer


def compute_absolute(step_size, minimizer):
    return jnp.abs(step_size - minimizer)


@functools.partial(jax.jit, static_argnums=0)
def run_line_search(function, parameter):
    differentiate = jax.value_and_grad(lambda step_size: function(step_size, parameter))
    initial_value, initial_derivative = differentiate(0.0)

    def evaluate_trial(step_size):
        value, derivative = differentiate(step_size)
        return value, -derivative / initial_derivative, step_size

    return search_line(evaluate_trial, initial_value, jnp.bool_(False), jnp.zeros(()))


class TestLineSearch:
    @pytest.mark.parametrize(
        "function", [compute_exponential, compute_quartic, compute_barrier, compute_absolute]
    )
    @pytest.mark.parametrize("minimizer", [3e-12, 0.03, 0.4, 7.0, 2e9])
    def test_step_size_matches_scipy(self, function, minimizer):
        expected = scipy.optimize.minimize_scalar(
            lambda t: float(function(t, 1.0)), bounds=(0, 1.09), options={"xatol": 1e-3}
        )
        search = run_line_search(function, minimizer)
        assert search.is_accepted
        assert_allclose(search.step_size, expected.x * minimizer, rtol=0.07)
        assert search.result == search.step_size

    @pytest.mark.parametrize(("minimizer", "step_size", "trials"), [(1.2, 1, 1), (0.3, 0.3, 2)])
    def test_parabola_takes_the_full_step_or_one_secant_step(self, minimizer, step_size, trials):
        search = run_line_search(compute_parabola, minimizer)
        assert_allclose(search.step_size, step_size)
        assert search.trial_count == trials

    @pytest.mark.parametrize("limit", [np.inf, 50.0])
    def test_unbounded_function_leaves_the_bracket_open(self, limit):
        search = run_line_search(lambda t, limit: jnp.where(t < limit, -t, -jnp.inf), limit)
        assert not search.is_accepted
        assert search.bracket_high == np.inf

    @pytest.mark.parametrize("limit", [0.02, 50.0])
    def test_search_ends_before_the_first_nan(self, limit):
        search = run_line_search(lambda t, limit: jnp.where(t < limit, -t, jnp.nan), limit)
        assert search.is_accepted
        assert 0.99 * limit < search.step_size < limit


FEATURES = np.random.default_rng(0).normal(size=(12, 4)) * [1, 10, 0.1, 1]
LABELS = np.random.default_rng(1).integers(2, size=12).astype(float)
X = np.array([-1.0, 0.5, -3.0, 0.0])


def build_passes(problem):
    return Passes.from_problem(problem, problem.layout(None, 3), jax.random.key(0))


def build_logistic_passes():
    def compute_upper(x, y, row):
        return (row[0] @ y - row[1]) ** 2 / 2 + x @ x / 2

    def compute_lower(x, y, row):
        return jax.nn.softplus(row[0] @ y) - row[1] * (row[0] @ y) + jnp.exp(x) @ y**2 / 2

    shards = dsbo.Shards.stacked((FEATURES.reshape(3, 4, 4), LABELS.reshape(3, 4)))
    return build_passes(dsbo.Problem(compute_upper, compute_lower, X, np.zeros(4), shards, shards))


def compute_lower_derivatives(y):
    probabilities = expit(FEATURES @ y)
    hessian = FEATURES.T * (probabilities * (1 - probabilities)) @ FEATURES / 12
    gradient = FEATURES.T @ (probabilities - LABELS) / 12
    return gradient + np.exp(X) * y, hessian + np.diag(np.exp(X))


def compute_dense_hypergradient(y):
    """Return f, z and the hypergradient at `y`."""
    residuals = FEATURES @ y - LABELS
    z = np.linalg.solve(compute_lower_derivatives(y)[1], FEATURES.T @ residuals / 12)
    return np.mean(residuals**2) / 2 + X @ X / 2, z, X - np.exp(X) * y * z


def solve_lower_problem():
    return scipy.optimize.root(compute_lower_derivatives, np.zeros(4), jac=True, tol=1e-13).x


@pytest.fixture(scope="module")
def step_newton():
    passes, x = build_logistic_passes(), wrap_shared(X)

    @jax.jit
    def take_step(state, tolerance):
        preconditioner = build_preconditioner(passes, x, state.y, state.y.full(1), 0)
        step = take_newton_step(passes, x, state, preconditioner, 0.01, tolerance)
        return step.state, step.residual

    return take_step


class TestLowerSolver:
    def test_step_near_the_solution_is_the_dense_newton_step(self, step_newton):
        y = solve_lower_problem() + 0.01
        gradient, hessian = compute_lower_derivatives(y)
        step = -np.linalg.solve(hessian, gradient)
        state, grad_y = step_newton(LowerState.init(wrap_shared(y)), 0.0)
        assert state.status == Status.SOLVED
        assert_allclose(state.y.shared, y + step)
        assert_allclose(state.decrease, -gradient @ step / 2)
        assert_allclose(grad_y.shared, compute_lower_derivatives(y + step)[0], atol=1e-12)

    @pytest.mark.parametrize("start", [0.0, -3.0, 1e3])
    def test_steps_converge_to_the_root_of_the_gradient(self, step_newton, start):
        state = LowerState.init(wrap_shared(np.full(4, start)))
        while state.status == Status.RUNNING and state.step_count < 20:
            state, _ = step_newton(state, 1e-9)
        assert state.status == Status.SOLVED
        assert_allclose(state.y.shared, solve_lower_problem(), atol=1e-8)

    def test_nan_start_is_reported(self, step_newton):
        state, _ = step_newton(LowerState.init(wrap_shared(np.full(4, np.nan))), 1e-9)
        assert state.status == Status.NOT_FINITE

    def test_convexity_check_matches_the_eigenvalues(self):
        def compute_quadratic(x, y, _):
            return y @ x.reshape(5, 5) @ y / 2

        problem = dsbo.Problem(compute_quadratic, compute_quadratic, np.zeros(25), np.zeros(5))
        passes, y, rng = build_passes(problem), wrap_shared(np.ones(5)), np.random.default_rng(0)

        @jax.jit
        def check_matrix(matrix):
            x = wrap_shared(matrix.ravel())
            multiply = passes.linearize_lower(x, y)
            return check_convexity(multiply, Preconditioner(y.full(1)), passes.sums, 0)

        assert check_matrix(draw_symmetric(rng, [1e-4, 1, 2, 3, 4])) == Status.SOLVED
        assert check_matrix(draw_symmetric(rng, [-0.05, 1, 2, 3, 4])) == Status.NOT_CONVEX
        assert check_matrix(np.diag([1.0, 2, 0, 3, 4])) == Status.FLAT


class TestHypergradient:
    def test_any_guess_is_refined_to_the_dense_solution(self):
        passes, y = build_logistic_passes(), np.array([0.3, -0.1, 2.0, 0.5])
        value, z, gradient = compute_dense_hypergradient(y)
        preconditioner = Preconditioner(wrap_shared(np.ones(4)))

        @jax.jit
        def refine_guess(guess):
            points = list(map(wrap_shared, (X, y, guess)))
            multiply = passes.linearize_lower(*points[:2])
            return compute_hypergradient(
                passes, multiply, *points, preconditioner, None, 0.01, 1e-9, 1
            )

        for guess in (0 * z, z, 1.01 * z, 1e30 * z, np.nan * z):
            result = refine_guess(guess)
            assert result.is_accurate
            assert_allclose(result.upper.value, value)
            assert_allclose(result.z.shared, z, rtol=1e-6)
            assert_allclose(result.gradient.shared, gradient, rtol=1e-6)

    def test_estimate_corrects_the_value_and_cancels_its_residuals(self):
        passes, x, solution = build_logistic_passes(), wrap_shared(X), solve_lower_problem()

        @jax.jit
        def estimate_once(y):
            start = Estimate.init(x, y, y.full(0), y.full(1))
            return refine_estimate(passes, x, start, y.full(0), Precision(0.2, 0.0, 1.0, 5), 0)

        estimate = estimate_once(wrap_shared(solution + 0.03))
        y, z = estimate.lower.y, 1.1 * estimate.z
        exact_value = compute_dense_hypergradient(solution)[0]
        plain_value, dense_z, _ = compute_dense_hypergradient(np.asarray(y.shared))
        assert estimate.status == Status.SOLVED
        assert abs(estimate.value - exact_value) < 0.02 * abs(plain_value - exact_value)
        assert abs(estimate.value - exact_value) < estimate.error

        @jax.jit
        def compute_corrected_losses(estimate):
            corrected = passes.add_terms(estimate.cancel_residuals(x, passes.sums))
            return corrected.compute_upper(x, y), corrected.compute_lower(x, y)

        gradient, hessian = compute_lower_derivatives(np.asarray(y.shared))
        z_residual = wrap_shared(hessian @ (dense_z - z.shared))
        upper, lower = compute_corrected_losses(estimate._replace(z=z, z_residual=z_residual))
        assert np.abs(gradient).max() > 1e-5
        assert_allclose(lower.grad_y.shared, 0, atol=1e-14)
        assert_allclose(upper.grad_y.shared, hessian @ z.shared)
        assert_allclose(upper.value, plain_value - gradient @ z.shared, rtol=1e-12)
        assert_allclose(upper.grad_x.shared, X)
