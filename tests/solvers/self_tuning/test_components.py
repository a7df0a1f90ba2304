"""The parts of the default solver's search for x, each against NumPy, SciPy or a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dsbo_jax as dsbo
from dsbo_jax.bilevel.newton import Status
from dsbo_jax.common.consensus import ConsensusVector, Reductions
from dsbo_jax.solvers.self_tuning.convergence_test import ConvergenceTest, Phase, SearchState
from dsbo_jax.solvers.self_tuning.curvature_probes import CurvatureProbes
from dsbo_jax.solvers.self_tuning.descent import MAX_FORCING, Descent
from dsbo_jax.solvers.self_tuning.failures import Failure
from dsbo_jax.solvers.self_tuning.feasible_set import FeasibleSet
from dsbo_jax.solvers.self_tuning.points import Point, Trial
from dsbo_jax.solvers.self_tuning.quasi_newton import DESCENT_PAIRS, QuasiNewton
from dsbo_jax.solvers.self_tuning.scale_probes import SHORTENING, ScaleProbes
from dsbo_jax.solvers.self_tuning.warm_up import WarmUp

SEEDS = st.integers(0, 2**16)
SIZE, SUMS = 8, Reductions(3)
# The value of s . y that probes aim at.
TARGET = 1e-4


@pytest.fixture(scope="module", autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def wrap_shared(flat):
    return ConsensusVector(np.asarray(flat, float), None)


def pack_vector(flat):
    """Return 2 shared entries, 2 private ones for each of 3 agents, and a row of padding."""
    return ConsensusVector(flat[:2], np.append(flat[2:], [7.0, -7.0]).reshape(4, 2))


def flatten_vector(vector):
    return np.append(vector.shared, np.asarray(vector.private)[:3])


def draw_symmetric(rng, eigenvalues):
    basis = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))[0]
    return basis * eigenvalues @ basis.T


def build_point(objective, x, error=0.0):
    """Return the point at `x`, where `objective` gives F and its gradient."""
    value, gradient = objective(np.asarray(x, float))
    x, gradient, scalars = wrap_shared(x), wrap_shared(gradient), np.array([value, error, 1, 0])
    return Point(x, x, x, x, *scalars, gradient, gradient, None)


@jax.jit
def compare_points(best, point):
    y = point.gradient - best.gradient
    return Trial.from_points(best, point, Status.SOLVED, jnp.isfinite(point.value), y, SUMS)


def build_trial(objective, best, step):
    return compare_points(best, build_point(objective, best.x.shared + np.asarray(step)))


def build_quadratic(hessian, gradient):
    return lambda x: (x @ hessian @ x / 2 + gradient @ x, hessian @ x + gradient)


@jax.jit
def append_pair(model, s, y):
    return model.append_pair(s, y, SUMS)


@jax.jit
def apply_inverse(model, gradient, diagonal):
    return model.apply_inverse(gradient, diagonal, SUMS)


def run_two_loop_recursion(pairs, gradient, diagonal):
    coefficients, step = [], gradient
    for s, y in reversed(pairs):
        coefficients.append(s @ step / (s @ y))
        step = step - coefficients[-1] * y
    step = diagonal * step
    for (s, y), coefficient in zip(pairs, reversed(coefficients), strict=True):
        step = step + (coefficient - y @ step / (s @ y)) * s
    return step


def draw_pairs(rng, pair_count):
    """Return pairs from different Hessians, so that their order matters."""
    steps = rng.normal(size=(pair_count, SIZE))
    return [(s, draw_symmetric(rng, np.linspace(0.5, 5, SIZE)) @ s) for s in steps]


def append_pairs(model, pairs):
    for s, y in pairs:
        model = append_pair(model, pack_vector(s), pack_vector(y))
    return model


def build_model(max_pairs=DESCENT_PAIRS):
    model = QuasiNewton.init(pack_vector(np.zeros(SIZE)), SIZE)
    return model._replace(max_pairs=np.int32(max_pairs))


class TestQuasiNewton:
    @given(SEEDS, st.integers(0, 45), st.sampled_from([1, 3, DESCENT_PAIRS, SIZE + DESCENT_PAIRS]))
    def test_product_matches_two_loop_recursion_on_the_newest_pairs(self, seed, count, max_pairs):
        rng = np.random.default_rng(seed)
        pairs, gradient = draw_pairs(rng, count), rng.normal(size=SIZE)
        model, diagonal = append_pairs(build_model(max_pairs), pairs), rng.uniform(0.1, 2, SIZE)
        actual = apply_inverse(model, pack_vector(gradient), pack_vector(diagonal))
        expected = run_two_loop_recursion(pairs[-max_pairs:], gradient, diagonal)
        assert_allclose(flatten_vector(actual), expected, atol=1e-10)

    @pytest.mark.parametrize(("is_cleared", "first_index"), [(True, 20), (False, 14)])
    def test_product_matches_scipy_after_clearing(self, is_cleared, first_index):
        rng = np.random.default_rng(0)
        pairs, gradient = draw_pairs(rng, 24), rng.normal(size=SIZE)
        model = append_pairs(build_model(), pairs[:20]).clear_pairs(is_cleared)
        model = append_pairs(model, pairs[20:])
        actual = apply_inverse(model, pack_vector(gradient), pack_vector(np.ones(SIZE)))
        expected = scipy.optimize.LbfgsInvHessProduct(*np.stack(pairs[first_index:], axis=1))
        assert_allclose(flatten_vector(actual), expected.matvec(gradient), atol=1e-10)

    @given(SEEDS, st.booleans())
    def test_direction_descends_within_the_radii(self, seed, keeps_direction):
        rng = np.random.default_rng(seed)
        pairs, gradient = draw_pairs(rng, 4), rng.normal(size=SIZE)
        radii = rng.uniform(0.01, 1, SIZE)
        model = append_pairs(build_model(), pairs)._replace(radii=pack_vector(radii))
        step = model.compute_direction(pack_vector(gradient), 1e-12, keeps_direction, SUMS)
        step = flatten_vector(step)
        assert step @ gradient < 0
        assert np.all(np.abs(step) <= radii * (1 + 1e-12))
        if keeps_direction:
            expected = -run_two_loop_recursion(pairs, gradient, radii / np.abs(gradient))
            assert_allclose(step, expected / max(1, np.max(np.abs(expected) / radii)))


@jax.jit
def update_descent(descent, trial):
    return descent.update(trial, 1e-6, 1e-12, SUMS)


def compute_parabola(x):
    """Return x^2 / 2, which has no value below -100."""
    return (x @ x / 2 if x[0] > -100 else np.nan), x


def run_descent_trial(step, step_size=1.0):
    best = build_point(compute_parabola, [1.0])
    descent = Descent.init(best.x, best.y, 1, False)
    descent = descent._replace(best=best, step_size=np.float64(step_size))
    return update_descent(descent, build_trial(compute_parabola, best, [step]))


class TestDescent:
    @pytest.mark.parametrize("step", [-0.1, -1.0, -1.79])
    def test_step_that_meets_the_armijo_condition_is_accepted(self, step):
        descent, has_pair = run_descent_trial(step)
        assert has_pair
        assert descent.iteration == descent.last_progress == descent.step_size == 1
        assert_allclose(descent.best.x.shared, [1 + step])
        assert_allclose(descent.decrease, (1 - (1 + step) ** 2) / 2)

    @pytest.mark.parametrize(
        ("step", "step_size"), [(-1.81, 0.5), (-4.0, 0.25), (-50.0, 0.1), (-200.0, 0.1)]
    )
    def test_backtracking_goes_to_the_clipped_minimum_of_the_parabola(self, step, step_size):
        descent, has_pair = run_descent_trial(step)
        assert not has_pair
        assert descent.iteration == descent.decrease == 0
        assert_array_equal(descent.best.x.shared, [1])
        assert_allclose(descent.step_size, step_size)
        assert descent.forcing < MAX_FORCING
        assert descent.is_blocked == (step < -101)

    def test_backtracking_ends_below_the_threshold_and_shrinks_the_radii(self):
        descent, has_pair = run_descent_trial(1e-9, step_size=1e-3)
        assert not has_pair
        assert (descent.iteration, descent.last_progress, descent.step_size) == (1, 0, 1)
        assert_array_equal(descent.best.x.shared, [1])
        assert_allclose(descent.model.radii.shared, [0.1 / 4])

    def test_descent_minimizes_the_rosenbrock_function(self):
        def compute_rosenbrock(x):
            return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)

        @jax.jit
        def compute_step(descent):
            is_cautious = descent.iteration < descent.cautious_until
            step = descent.model.compute_direction(descent.best.gradient, 1e-12, is_cautious, SUMS)
            return descent.step_size * step.shared

        best = build_point(compute_rosenbrock, [-1.2, 1.0])
        descent = Descent.init(best.x, best.y, 2, False)._replace(best=best)
        for _ in range(120):
            trial = build_trial(compute_rosenbrock, descent.best, compute_step(descent))
            descent, has_pair = update_descent(descent, trial)
            if has_pair:
                descent = descent._replace(model=append_pair(descent.model, trial.s, trial.y))
        assert_allclose(descent.best.x.shared, [1, 1], atol=1e-4)
        assert_allclose(descent.decrease, best.value)


@jax.jit
def update_scale_probes(probes, best, trial, probe_count):
    return probes.update(best, trial, TARGET, probe_count, SUMS)


def run_scale_probes(objective, offset):
    """Return the probes around 0, the nonlinear and jumping coordinates, and the kink decrease."""
    best = build_point(objective, np.zeros(len(offset)))
    probes = ScaleProbes.init(wrap_shared(offset), best.x.full(9.0))
    for probe_count in range(30):
        trial = build_trial(objective, best, probes.offset.shared)
        probes, is_done = update_scale_probes(probes, best, trial, probe_count)
        if is_done:
            break
    assert is_done
    short_trial = build_trial(objective, best, probes.step.shared / SHORTENING)
    is_nonlinear, is_jumping, _ = probes.classify_coordinates(best.gradient, short_trial.y)
    kink_decrease = SUMS.dot(best.gradient, is_nonlinear * probes.diagonal * best.gradient)
    return probes, is_nonlinear.shared, is_jumping.shared, kink_decrease


class TestScaleProbes:
    @given(SEEDS)
    def test_diagonal_is_the_inverse_curvature_in_mixed_units(self, seed):
        rng = np.random.default_rng(seed)
        units = 10 ** rng.uniform(-8, 8, 4)
        objective = build_quadratic(np.diag(units**2), 1e-5 * units)
        offset = -(10 ** rng.uniform(-7, 0, 4)) / units
        probes, is_nonlinear, _, kink_decrease = run_scale_probes(objective, offset)
        assert_allclose(probes.diagonal.shared, units**-2)
        assert not is_nonlinear.any()
        assert kink_decrease == 0

    def test_saturated_quartic_and_nondifferentiable_coordinates_are_marked(self):
        def compute_objective(x):
            terms = x[0] ** 2, 1e-7 * np.exp(x[1]), x[2] ** 4, abs(x[3] + 1e-12)
            derivatives = 2 * x[0], terms[1], 4 * x[2] ** 3, np.sign(x[3] + 1e-12)
            return sum(terms), derivatives

        probes, is_nonlinear, is_jumping, kink_decrease = run_scale_probes(
            compute_objective, [-1e-3, -0.1, -0.01, -1e-4]
        )
        assert_allclose(probes.diagonal.shared[:2], [0.5, 0])
        assert_array_equal(is_nonlinear, [False, False, True, True])
        assert_array_equal(is_jumping, [False, False, False, True])
        # The derivative of |x| is 1 and changes by 2 over the distance 1e-4.
        assert_allclose(kink_decrease, 1e-4 / 2)

    def test_probes_retreat_from_nan_and_keep_a_fixed_coordinate(self):
        def compute_objective(x):
            return (2 * x @ x, 4 * x) if np.abs(x).max() < 0.1 else (np.nan, np.nan * x)

        probes, is_nonlinear, *_ = run_scale_probes(compute_objective, [100, -1e-6, 0, 1e-3])
        assert_allclose(probes.diagonal.shared, [0.25, 0.25, 9, 0.25])
        assert not is_nonlinear.any()


@jax.jit
def choose_direction(probes, model, gradient):
    return probes.choose_direction(model, gradient, TARGET / 256, lambda v: v, SUMS)


@jax.jit
def update_curvature_probes(probes, model, gradient, trial, attempt):
    return probes.update(model, gradient, trial, attempt, SUMS)


def run_curvature_probes(hessian, gradient, diagonal, seed=0):
    """Return the probes around 0, their model, the stored steps and the largest decrease."""
    objective, steps, max_decrease = build_quadratic(hessian, gradient), [], -np.inf
    best = build_point(objective, 0 * gradient)
    model = QuasiNewton.init(best.x, len(gradient))._replace(max_pairs=np.int32(len(gradient)))
    probes = CurvatureProbes.init(wrap_shared(diagonal), best.gradient, TARGET, seed, SUMS)
    for direction_count in range(len(gradient) + 1):
        probes, is_needed = choose_direction(probes, model, best.gradient)
        if not is_needed:
            break
        for attempt in range(6):
            trial = build_trial(objective, best, probes.offset.shared)
            max_decrease = max(max_decrease, float(trial.value_decrease))
            probes, pair, is_stored = update_curvature_probes(
                probes, model, best.gradient, trial, attempt
            )
            if is_stored:
                model, steps = append_pair(model, *pair), [*steps, pair[0].shared]
            if probes.direction_count > direction_count:
                break
    assert not is_needed
    return probes, model, np.array(steps), max_decrease


class TestCurvatureProbes:
    @given(SEEDS)
    def test_conjugate_pairs_give_the_newton_step_in_mixed_units(self, seed):
        rng = np.random.default_rng(seed)
        scaled = draw_symmetric(rng, np.geomspace(1e-3, 3, SIZE))
        units, scaled_gradient = 10 ** rng.uniform(-4, 4, SIZE), 1e-2 * rng.normal(size=SIZE)
        hessian, gradient = scaled * np.outer(units, units), units * scaled_gradient
        probes, model, steps, _ = run_curvature_probes(hessian, gradient, units**-2, seed)
        products = steps @ hessian @ steps.T
        lengths = np.sqrt(np.diag(products))
        assert_allclose(products / np.outer(lengths, lengths), np.eye(SIZE), atol=1e-8)
        step = np.asarray(apply_inverse(model, wrap_shared(gradient), probes.diagonal).shared)
        expected = np.linalg.solve(scaled, scaled_gradient)
        assert_allclose(step * units, expected, atol=1e-7)
        assert_allclose(step @ gradient, expected @ scaled_gradient)

    @pytest.mark.parametrize("seed", range(3))
    def test_small_eigenvalue_is_found_with_no_gradient(self, seed):
        hessian = draw_symmetric(np.random.default_rng(seed), [1e-6, *np.linspace(1, 2, SIZE - 1)])
        probes, model, *_ = run_curvature_probes(hessian, np.zeros(SIZE), np.ones(SIZE), seed)
        eigenvector = np.linalg.eigh(hessian)[1][:, 0]
        step = apply_inverse(model, wrap_shared(eigenvector), probes.diagonal)
        assert_allclose(step.shared @ eigenvector, 1e6, rtol=0.01)
        assert 1e-6 <= probes.min_curvature < 1e-4

    @pytest.mark.parametrize("seed", range(3))
    def test_probe_finds_a_decrease_at_a_saddle_point(self, seed):
        hessian = draw_symmetric(np.random.default_rng(seed), [-1e-3, *np.linspace(1, 2, SIZE - 1)])
        *_, max_decrease = run_curvature_probes(hessian, np.zeros(SIZE), np.ones(SIZE), seed)
        # The threshold is TARGET / 64, and twice that refutes convergence.
        assert max_decrease > TARGET / 32

    @pytest.mark.parametrize("cluster_count", [1, 2, 4])
    def test_each_distinct_eigenvalue_takes_one_direction(self, cluster_count):
        rng = np.random.default_rng(0)
        hessian = draw_symmetric(rng, np.resize([1, 0.1, 3, 0.01][:cluster_count], SIZE))
        probes, *_ = run_curvature_probes(hessian, 1e-6 * rng.normal(size=SIZE), np.ones(SIZE))
        assert probes.direction_count == cluster_count


def build_feasible_set(projection):
    def compute_loss(x, y, _):
        return jnp.sum((x - y) ** 2)

    start = np.zeros(4)
    problem = dsbo.Problem(compute_loss, compute_loss, start, start, projection=projection)
    return FeasibleSet(problem, SUMS)


@pytest.fixture(scope="module")
def choose_phase():
    """Return a function that gives the next state, after probes of F with the Hessian 2 I."""
    threshold, origin = TARGET / 64, wrap_shared(np.zeros(4))
    options = 0, 1e-4, threshold, 1e-16, False, False
    choose = jax.jit(ConvergenceTest(SUMS, build_feasible_set(None), origin, *options).choose_phase)

    def choose_after_probes(decrement, direction_count=4, min_curvature=1.0, gain=0.0, **fields):
        gradient = np.full(4, np.sqrt(decrement * threshold))
        best = build_point(build_quadratic(2 * np.eye(4), gradient), origin.shared)
        descent = Descent.init(origin, origin, 4, False)
        probes = CurvatureProbes.init(origin.full(0.5), best.gradient, TARGET, 0, SUMS)._replace(
            direction_count=direction_count, min_curvature=min_curvature
        )
        state = SearchState.init(descent._replace(best=best, decrease=jnp.array(gain)), 4)
        return choose(state._replace(curvature_probes=probes, tested_decrease=0.0, **fields))

    return choose_after_probes


class TestChoosePhase:
    @pytest.mark.parametrize(
        ("decrement", "fields", "phase", "failure"),
        [
            (1.9, {}, Phase.DISTANT, Failure.NONE),
            (2.1, {}, Phase.NEWTON, Failure.NONE),
            (0.0, {"direction_count": 0}, Phase.CURVATURE, Failure.NONE),
            (2.1, {"newton_count": 3}, Phase.DESCEND, Failure.NONE),
            (0.0, {"gain": TARGET}, Phase.DESCEND, Failure.NONE),
            (0.0, {"is_noisy": True}, Phase.DESCEND, Failure.NONE),
            (0.0, {"kink_decrease": TARGET}, Phase.DESCEND, Failure.NONE),
            (0.0, {"kink_decrease": TARGET, "failed_test_count": 2}, Phase.DILATE, Failure.NONE),
            (0.0, {"kink_decrease": TARGET, "nonsmooth_count": 9}, Phase.DILATE, Failure.NONE),
            (
                9.0,
                {"newton_count": 3, "failed_test_count": 2, "min_curvature": 1e-6},
                Phase.ENDED,
                Failure.ILL_CONDITIONED,
            ),
        ],
    )
    def test_phase_follows_the_decrement(self, choose_phase, decrement, fields, phase, failure):
        """`decrement` is the Newton decrement in thresholds."""
        state = choose_phase(decrement, **fields)
        assert (state.phase, state.failure) == (phase, failure)

    def test_newton_phase_proposes_the_newton_step(self, choose_phase):
        state = choose_phase(9.0)
        assert_allclose(
            state.curvature_probes.offset.shared, -state.descent.best.gradient.shared / 2
        )


BALL_POINT = np.array([0.5, -0.1, 0.7, 0.5])


class TestFeasibleSet:
    @pytest.mark.parametrize(
        ("projection", "x", "gradient", "normals", "is_fixed"),
        [
            pytest.param(
                lambda x: jnp.clip(x, 0, 1),
                [0, 1, 0.5, 0],
                [1e4, -1e-3, 0.2, -0.3],
                np.eye(4)[:2],
                [True, True, False, False],
                id="box",
            ),
            pytest.param(
                optax.projections.projection_simplex,
                [0.2, 0.3, 0.5, 0],
                [1.01, 0.98, 1, 4],
                [[1, 1, 1, 1], [0, 0, 0, 1]],
                [False, False, False, True],
                id="simplex",
            ),
            pytest.param(
                optax.projections.projection_l2_ball,
                BALL_POINT,
                -3 * BALL_POINT + [0.01, 0.02, 0, -0.01],
                [BALL_POINT],
                [False] * 4,
                id="sphere",
            ),
            pytest.param(
                optax.projections.projection_l2_ball,
                BALL_POINT,
                BALL_POINT,
                np.zeros((1, 4)),
                [False] * 4,
                id="inward gradient",
            ),
        ],
    )
    def test_face_matches_the_tangent_space(self, projection, x, gradient, normals, is_fixed):
        feasible_set, ones = build_feasible_set(projection), wrap_shared(np.ones(4))
        tangent_projector = np.eye(4) - np.linalg.pinv(normals) @ normals

        @jax.jit
        def compute_face(x, gradient):
            face, reduced = feasible_set.find_face(x, gradient, ones, ones)
            restrict = jax.vmap(
                lambda v: feasible_set.restrict_to_face(face, ConsensusVector(v, None))
            )
            return face, reduced.shared, restrict(jnp.eye(4)).shared

        face, reduced, actual_projector = compute_face(wrap_shared(x), wrap_shared(gradient))
        assert_array_equal(face.is_fixed.shared, is_fixed)
        expected = tangent_projector @ gradient
        assert_allclose(reduced, expected, atol=0.05 * np.abs(expected).max())
        assert_allclose(actual_projector, tangent_projector, atol=0.02)


@jax.jit
def update_warm_up(warm_up, point, is_last=False):
    return warm_up.update(point, jnp.isfinite(point.value), is_last)


def run_warm_up(objective, x, step_count, is_last=False):
    warm_up = WarmUp.init(wrap_shared(x), SUMS)
    for _ in range(step_count):
        warm_up, next_x = update_warm_up(warm_up, build_point(objective, x), is_last)
        x = next_x.shared
    return warm_up, x


class TestWarmUp:
    START = np.array([1.0, -1, 1, -1])

    @pytest.mark.parametrize("unit", [1e-15, 1.0, 1e15])
    def test_first_rounds_match_adam_in_any_unit_of_f(self, unit):
        objective = build_quadratic(np.diag([1, 2, 3, 4.0]), np.full(4, 30.0))
        x, mean, variance, values = self.START, 0, 0, []
        for step in range(1, 41):
            value, gradient = objective(x)
            mean, variance = 0.9 * mean + 0.1 * gradient, 0.99 * variance + 0.01 * gradient**2
            rate = 0.2 if step <= 32 else 0.2 / np.sqrt(2)
            x = x - rate * mean / (1 - 0.9**step) / np.sqrt(variance / (1 - 0.99**step))
            values.append(value)
        warm_up, actual = run_warm_up(lambda x: [unit * v for v in objective(x)], self.START, 40)
        assert_allclose(actual, x)
        assert_allclose(warm_up.decrease, unit * (values[0] - np.mean(values[:32])))
        assert (warm_up.round_length, warm_up.remaining, warm_up.is_over) == (64, 56, False)

    @pytest.mark.parametrize(("value", "round_length"), [(1.0, 32), (np.nan, 2)])
    def test_rounds_that_raise_f_or_reach_nan_are_undone(self, value, round_length):
        def compute_objective(x):
            return (0.0 if np.array_equal(x, self.START) else value), np.ones(4)

        for round_count in (1, 2):
            warm_up, x = run_warm_up(compute_objective, self.START, round_count * round_length)
            assert_array_equal(x, self.START)
            assert_allclose(warm_up.learning_rate, 0.2 / 4**round_count)
            assert warm_up.decrease == 0
            assert warm_up.is_over == (round_count == 2)

    @pytest.mark.parametrize("step_count", [31, 32])
    def test_last_round_runs_to_its_end(self, step_count):
        warm_up, x = run_warm_up(lambda x: (x.sum(), np.ones(4)), np.zeros(4), step_count, True)
        assert_allclose(x, -0.02 * step_count)
        assert warm_up.is_over == (step_count == 32)


def test_warm_up_step_is_bounded_when_the_squared_gradient_underflows():
    x, gradient = (
        ConsensusVector(jnp.float32(v), None) for v in (np.ones(3), np.array([1, 1e-19, 1e-25]))
    )
    point = Point(x, x, x, x, *jnp.zeros(4, "float32"), gradient, gradient, None)
    _, next_x = update_warm_up(WarmUp.init(x, SUMS), point)
    assert np.abs(next_x.shared - 1).max() < 0.21
