"""The default solver. `python -m benchmarks ordinary streams further` tries it on many more."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial
from sklearn.preprocessing import normalize

import dsbo_jax as dsbo
from benchmarks.default import ordinary
from benchmarks.default.tuning import build_tuning_problem
from dsbo_jax import networks
from dsbo_jax.bilevel.rounding import EffectiveEpsilon
from tests.reference import KEY, assert_identical, compute_relative_error

pytestmark = pytest.mark.optimized

RING = networks.ring(8)
QUADRATIC, BEST, _ = dsbo.problems.quadratic()


def solve_and_compute_errors(reference, stream=False, **options):
    sol = dsbo.solve(
        reference.build_problem(stream), networks.ring(reference.agent_count), key=KEY, **options
    )
    assert sol.converged is True
    return reference.compute_errors(sol.x, sol.y)


# The first five share one compilation.
@pytest.mark.parametrize(
    "name",
    [
        "a column times 1,000",
        "a start at 8",
        "a start at -12",
        "a cell times 10,000",
        "an agent's rows times 10",
        "few rows",
        "Huber, large targets",
        "condition 1,000",
    ],
)
def test_ordinary_problem_is_solved_with_default_settings(name):
    assert max(solve_and_compute_errors(ordinary.PROBLEMS[name]())) < 1e-4


def test_unscaled_public_data_are_solved(data_directory):
    assert max(solve_and_compute_errors(ordinary.load_libsvm("australian"))) < 1e-4


@pytest.mark.parametrize("start", [8, -12])
def test_stream_is_solved_from_a_plateau(start):
    reference = build_tuning_problem("squares", *ordinary.draw_regression(48, 8), 4, start=start)
    assert max(solve_and_compute_errors(reference, stream=True)) < 3e-3


def test_preconditioner_from_a_sample_of_rows_gives_the_answer_on_all_rows():
    features, scores = ordinary.draw_regression(16_000, 5)
    reference = build_tuning_problem(
        "logistic", features * np.logspace(-2, 2, 5), np.sign(scores), 4, per_feature=True
    )
    assert max(solve_and_compute_errors(reference)) < 1e-4


def _compute_rescaled_loss(loss, unit, x_units, y_units, x, y, row):
    return unit * loss(x / x_units, y / y_units, row)


FEATURES, SCORES = ordinary.draw_regression(80, 3)
SMALL = build_tuning_problem("logistic", FEATURES, np.sign(SCORES), 8, per_feature=True)
SMALL_PROBLEM = SMALL.build_problem()


def _draw_powers_of_ten(count):
    return st.lists(st.floats(-6, 6), min_size=count, max_size=count).map(
        lambda p: 10 ** np.float32(p)
    )


@given(
    losses=_draw_powers_of_ten(2), x_units=_draw_powers_of_ten(3), y_units=_draw_powers_of_ten(3)
)
def test_solution_is_invariant_to_the_scale_of_coordinates_and_losses(losses, x_units, y_units):
    upper, lower = (
        Partial(_compute_rescaled_loss, loss, unit, x_units, y_units)
        for loss, unit in zip((SMALL.upper, SMALL.lower), losses, strict=True)
    )
    problem = dataclasses.replace(SMALL_PROBLEM, upper=upper, lower=lower)
    sol = dsbo.solve(problem, RING, key=KEY)
    assert sol.converged
    assert max(SMALL.compute_errors(sol.x / x_units, sol.y / y_units)) < 2e-4


@given(
    seed=st.integers(0, 100), spread=st.sampled_from([0, 1, 4]), start=st.sampled_from([0, -3, 1e3])
)
def test_more_steps_refine_quadratics_to_rounding(seed, spread, start):
    problem, best, y = dsbo.problems.quadratic(heterogeneity=spread, seed=seed)
    sol = dsbo.solve(dataclasses.replace(problem, x0=problem.x0 + start), RING, steps=1000, key=KEY)
    assert max(compute_relative_error(sol.x, best), compute_relative_error(sol.y, y)) < 1e-4


def test_start_at_the_solution_converges():
    sol = dsbo.solve(dataclasses.replace(QUADRATIC, x0=BEST), RING, key=KEY)
    assert sol.converged
    assert compute_relative_error(sol.x, BEST) < 1e-5


def test_exact_fit_in_bfloat16_converges():
    losses = (lambda x, y, _: jnp.sum((y - 2) ** 2)), (lambda x, y, _: jnp.sum((y - x) ** 2))
    sol = dsbo.solve(dsbo.Problem(*losses, *jnp.ones((2, 3), "bfloat16")), RING, key=KEY)
    assert sol.converged
    assert sol.x.tolist() == [2, 2, 2]


def test_loss_with_tf32_rounding_converges():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2, 8, 10, 6))
    rows[..., 0] += rows[..., 1:3].sum(axis=-1)

    def build_problem(bits):
        def compute_upper(x, y, row):
            return (row[1:] @ jax.lax.reduce_precision(y, 8, bits) - row[0]) ** 2

        def compute_lower(x, y, row):
            return compute_upper(x, y, row) + jnp.exp(x) * y @ y

        return dsbo.Problem(
            compute_upper, compute_lower, 2.0, np.zeros(5), *map(dsbo.Shards.stacked, rows)
        )

    def compute_objective(x):
        (b, a), (d, c) = ((v[:, 0], v[:, 1:]) for v in rows.reshape(2, 80, 6))
        y = np.linalg.solve(c.T @ c / 80 + np.exp(x) * np.eye(5), c.T @ d / 80)
        return np.mean((a @ y - b) ** 2)

    sol = dsbo.solve(build_problem(bits=10), RING, key=KEY)
    minimum = min(map(compute_objective, np.linspace(-12, 2, 300)))
    assert sol.converged
    assert compute_objective(float(sol.x)) - minimum < 1e-3 * (compute_objective(2) - minimum)


def test_effective_epsilon_ignores_rounding_of_data():
    @jax.jit
    def compute_upper(x, y, row):
        return y @ row.astype("float8_e5m2").astype(y.dtype) + x.astype("bfloat16").sum()

    data = dsbo.Shards.stacked(np.ones((2, 1, 3)))
    problem = dsbo.Problem(compute_upper, lambda x, y, _: y @ y, *np.ones((2, 3)), data)
    assert EffectiveEpsilon.from_problem(problem) == (2**-7, 2**-23)


def test_short_run_warns_and_can_be_resumed():
    with pytest.warns(dsbo.ConvergenceWarning, match="after 6 steps.*Allow more steps"):
        short = dsbo.solve(QUADRATIC, RING, steps=6, every=10, key=KEY)
    assert short.converged is False
    uninterrupted, resumed = (
        dsbo.solve(QUADRATIC, RING, key=KEY, state=s) for s in (None, short.state)
    )
    assert_identical(resumed.x, uninterrupted.x)
    assert resumed.history["step"][[0, -1]].tolist() == [6, uninterrupted.state.step]


def test_tighter_tolerance_is_met_with_more_samples():
    reference = ordinary.PROBLEMS["few rows"]()
    run = functools.partial(
        dsbo.solve, reference.build_problem(), networks.ring(reference.agent_count), key=KEY
    )
    loose, tight = run(tolerance=0.1), run(tolerance=1e-6)
    tight_error, loose_error = (reference.compute_errors(v.x, v.y)[0] for v in (tight, loose))
    assert tight_error < min(1e-6, loose_error)
    assert loose_error < 0.1
    assert loose.history["samples"][-1] < tight.history["samples"][-1]
    continued = run(tolerance=1e-6, state=loose.state)
    assert reference.compute_errors(continued.x, continued.y)[0] < 1e-6


def test_converged_state_is_invalidated_by_other_data():
    other, best, _ = dsbo.problems.quadratic(seed=1)
    state = dsbo.solve(QUADRATIC, RING, key=KEY).state
    assert compute_relative_error(dsbo.solve(other, RING, key=KEY, state=state).x, best) < 2e-2


def test_warm_up_ends_and_large_x_in_mixed_units_is_solved():
    rng = np.random.default_rng(0)
    best, units = rng.normal(size=200).astype("f4"), 10 ** rng.uniform(-2, 2, 200).astype("f4")

    def draw_row(key, _):
        numbers = jax.random.normal(key, (201,))
        return numbers[1:] * units, numbers[1:] @ best + numbers[0] / 2

    losses = (lambda x, y, row: (row[0] @ x + y - row[1]) ** 2), (lambda x, y, _: y**2)
    problem = dsbo.Problem(*losses, np.zeros(200), 0.0, dsbo.Stream(draw_row, np.zeros(4)))
    sol = dsbo.solve(problem, dsbo.networks.ring(4), key=KEY, tolerance=0.1)
    assert sol.state.variables.progress.warm_up.is_over
    assert np.linalg.norm(sol.x * units - best) < 0.03 * np.linalg.norm(best)


def test_converged_and_diverged_are_arrays_under_vmap():
    def solve_from(shift):
        problem = dataclasses.replace(QUADRATIC, x0=BEST + shift)
        return dsbo.solve(problem, RING, steps=100, key=KEY)

    batch = jax.jit(jax.vmap(solve_from))(jnp.array([1, jnp.nan]))
    assert batch.converged.tolist() == [True, False]
    assert batch.diverged.tolist() == [False, True]
    assert compute_relative_error(batch.x[0], BEST) < 1e-2


def test_differentiation_is_rejected():
    def compute_final_x(x0):
        problem = dsbo.Problem(lambda x, y, _: y**2, lambda x, y, _: (y - x) ** 2, x0, 0.0)
        return dsbo.solve(problem, RING, steps=1, key=KEY).x

    with pytest.raises(TypeError, match="differentiate evaluate"):
        jax.eval_shape(jax.grad(compute_final_x), jnp.ones(()))


def test_solver_without_convergence_test_needs_steps():
    solver = dsbo.DSBO(0.1, 0.1)
    assert dsbo.solve(QUADRATIC, RING, solver, steps=1, key=KEY).converged is None
    with pytest.raises(ValueError, match="Pass steps="):
        dsbo.solve(QUADRATIC, RING, solver, key=KEY)
    with pytest.raises(ValueError, match="no tolerance"):
        dsbo.solve(QUADRATIC, RING, solver, steps=1, tolerance=1e-3, key=KEY)
    with pytest.raises(ValueError, match="enable jax_enable_x64"):
        dsbo.solve(QUADRATIC, RING, tolerance=1e-9, key=KEY)


def test_pass_costs_all_rows_and_one_all_reduce():
    """On a path of 5, a sum takes 2 rounds up and 2 down, in which 4 agents and then 3 send."""
    rows = np.arange(15.0).reshape(5, 3)
    data = dsbo.Shards.stacked(rows), dsbo.Shards.stacked(rows[:, :2])
    losses = (
        (lambda x, y, row: jnp.sum((y - row) ** 2)),
        (lambda x, y, row: jnp.sum((y - x) ** 2) * row),
    )
    problem = dsbo.Problem(*losses, 1.0, np.zeros(4), *data)
    history = dsbo.solve(problem, networks.path(5), every=1, key=KEY).history
    costs = [history[cost][1] for cost in ("samples", "hvps", "rounds", "floats_sent")]
    # The passes of the first step, as (rows, products an agent, floats in the sum).
    block, gradient, product, upper, coupling = (
        (10, 4, 16),
        (10, 0, 6),
        (10, 1, 4),
        (15, 0, 7),
        (10, 1, 1),
    )
    # The preconditioner is exact, so each linear solve takes one product, and z's residual one.
    newton_step, hypergradient = (
        [block, gradient, product, gradient],
        [upper, product, product, coupling],
    )
    rows, products, floats = np.sum(newton_step + hypergradient, axis=0)
    assert costs == [rows, 5 * products, 4 * 8, 7 * floats]


UPPERS = {
    "convex": lambda x, y: (y - 1) ** 2,
    "concave": lambda x, y: -(y**2),
    "linear": lambda x, y: y,
    "piecewise_constant": lambda x, y: (jnp.round(3 * y) - 20) ** 2,
    "nan_beyond_2": lambda x, y: (y - 5) ** 2 + 0 * jnp.sqrt(2 - x),
    "tilted_plateau": lambda x, y: 1 + 1e-3 * jnp.exp(-(y**2)) - jax.nn.sigmoid(-2 * y - 16),
    "square_root": lambda x, y: y + jnp.sqrt(x - 1),
}
LOWERS = {
    "convex": lambda x, y: (y - x) ** 2,
    "concave": lambda x, y: -((y - x) ** 2),
    "absolute": lambda x, y: jnp.abs(y - x) + y**2 / 100,
    "plateau": lambda x, y: (y - 3 * jnp.tanh(x / 4 - 4) - 2) ** 2,
}


def _select_loss(losses, number, x, y, _):
    return jax.lax.switch(number, list(losses.values()), x, y)


_SELECT_UPPER, _SELECT_LOWER = (
    functools.partial(_select_loss, UPPERS),
    functools.partial(_select_loss, LOWERS),
)


def solve_scalar(upper, lower):
    """Solve for the losses with these names. All pairs share one compilation."""
    numbers = np.int32(list(UPPERS).index(upper)), np.int32(list(LOWERS).index(lower))
    problem = dsbo.Problem(*map(Partial, (_SELECT_UPPER, _SELECT_LOWER), numbers), 1.0, 0.3)
    return dsbo.solve(problem, RING, key=KEY)


def test_plateau_is_not_accepted_as_a_minimum():
    assert solve_scalar("convex", "plateau").x == pytest.approx(
        16 + 4 * np.arctanh(-1 / 3), abs=0.03
    )


def test_plateau_whose_gradient_points_away_from_the_minimum_is_crossed():
    assert solve_scalar("tilted_plateau", "convex").x < -10


@pytest.mark.parametrize(
    ("upper", "lower", "cause"),
    [
        ("concave", "convex", "F is unbounded below"),
        ("linear", "convex", "F is unbounded below"),
        ("convex", "concave", "lower loss is unbounded below"),
        ("square_root", "convex", "NaN or infinite"),
    ],
)
def test_divergence_error_names_the_cause_and_no_step_size(upper, lower, cause):
    with pytest.raises(dsbo.DivergenceError, match=cause) as caught:
        solve_scalar(upper, lower)
    assert "step size" not in str(caught.value)


@pytest.mark.parametrize(
    ("upper", "lower", "cause"),
    [
        ("convex", "absolute", "not smooth"),
        ("piecewise_constant", "convex", "do not show a minimum"),
        ("nan_beyond_2", "convex", "beyond which a loss is not finite"),
    ],
)
def test_nonsmooth_problem_warns_and_does_not_converge(upper, lower, cause):
    with pytest.warns(dsbo.ConvergenceWarning, match=cause):
        assert solve_scalar(upper, lower).converged is False


def test_sparse_features_with_a_small_penalty_need_few_hessian_products():
    """H is a penalty plus a term of low rank, whose eigenvalue cluster a row scaling spreads."""
    rng, (row_count, width, classes) = np.random.default_rng(0), (600, 3000, 5)
    labels, frequencies = rng.integers(classes, size=row_count), 1 / np.arange(1, width + 1)
    counts = rng.poisson(40 * frequencies / frequencies.sum(), (row_count, width))
    counts[np.arange(row_count), 20 + labels] += rng.poisson(2, row_count)
    features = scipy.sparse.csr_array(normalize(counts > 0))
    shards = (dsbo.Shards.split((features[n::2], labels[n::2]), 2) for n in range(2))
    problem = dsbo.problems.hyperparameters(*shards, classes=classes, start=-13, prior_centre=-13)
    with pytest.warns(dsbo.ConvergenceWarning):
        solution = dsbo.solve(problem, networks.ring(2), steps=12, key=KEY)
    # Each agent takes about 590 products, and would take 740 if every row of H were rescaled.
    assert solution.history["hvps"][-1] / 2 < 660


def test_network_as_y_is_trained_and_its_weight_decay_tuned():
    inputs = np.random.default_rng(0).uniform(-2, 2, size=(2, 8, 6, 1))
    targets = np.sin(inputs[..., 0]) + np.random.default_rng(1).normal(0, 0.1, (2, 8, 6))

    def compute_error(x, y, row):
        return (y(row[0]) - row[1]) ** 2

    def compute_penalized_error(x, y, row):
        return compute_error(x, y, row) + jnp.exp(x) * optax.tree.norm(
            eqx.filter(y, eqx.is_array), squared=True
        )

    network = eqx.nn.MLP(1, "scalar", 8, 1, jnp.tanh, key=KEY)
    data = map(dsbo.Shards.stacked, zip(inputs, targets, strict=True))
    problem = dsbo.Problem(compute_error, compute_penalized_error, -4.0, network, *data)
    sol = jax.jit(
        lambda: eqx.filter(dsbo.solve(problem, RING, steps=2000, key=KEY), eqx.is_array)
    )()
    model, grid = eqx.combine(sol.y, network), np.linspace(-2, 2, 50)
    assert np.std(jax.vmap(model)(grid[:, None]) - np.sin(grid)) < 0.07
    assert sol.x < -5
