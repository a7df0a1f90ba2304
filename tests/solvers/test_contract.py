"""The contract of every solver. Exemptions are by design, and `Sparkle` represents `Composed`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dsbo_jax as dsbo
from dsbo_jax.driver.run import Run
from dsbo_jax.schedules import PolynomialDecay
from tests.reference import COSTS, KEY, assert_identical, compute_relative_error

AGENTS, LONG_PATH_AGENTS = 7, 32
PATH = dsbo.networks.path(AGENTS)


def build_schedules(scale):
    return [PolynomialDecay(scale * rate, 200, 0.8) for rate in (0.1, 0.2, 0.5)]


SOLVERS = {
    "SelfTuning": lambda scale: dsbo.SelfTuning(),
    "DSBO": lambda scale: dsbo.DSBO(*build_schedules(scale)),
    "DenseDSBO": lambda scale: dsbo.DenseDSBO(*build_schedules(scale), 2, 1, 1),
    "Federated": lambda scale: dsbo.Federated(dsbo.DSBO(*build_schedules(scale))),
    "Federated dense": lambda scale: dsbo.Federated(
        dsbo.DenseDSBO(*build_schedules(scale), 2, 1, 1)
    ),
    "DBSA": lambda scale: dsbo.DBSA(*build_schedules(scale)[:2]),
    "DSGD": lambda scale: dsbo.DSGD(PolynomialDecay(0.5 * scale, 6, 1)),
    "Sparkle": lambda scale: dsbo.Sparkle(*build_schedules(scale)),
    "FedNest": lambda scale: dsbo.FedNest(*build_schedules(scale)[:2], 1.2, 3, 2),
    "MADSBO": lambda scale: dsbo.MADSBO(*build_schedules(scale), 2, 2),
    "WithOptax": lambda scale: dsbo.WithOptax(optax.adam(build_schedules(0.3 * scale)[0]), 0.2),
    "Alternating": lambda scale: dsbo.Alternating(
        optax.adam(build_schedules(0.3 * scale)[0]),
        optax.adam(build_schedules(0.3 * scale)[0]),
        lower_steps=2,
    ),
}
EXEMPT = {
    ("DBSA", "solution"): "as printed it has no implicit term",
    ("SelfTuning", "locality"): "it sums along a tree, whose rounds its own tests count",
    ("Federated", "locality"): "it communicates with a server",
    ("FedNest", "locality"): "it communicates with a server",
    ("Federated dense", "locality"): "it communicates with a server",
}
pytestmark = pytest.mark.filterwarnings("ignore::dsbo_jax.ConvergenceWarning")


@pytest.fixture(scope="module", params=SOLVERS)
def name(request):
    """A solver's name. The scope runs its tests consecutively, while its executables are cached."""
    return request.param


def skip_if_exempt(name, property_name):
    if (name, property_name) in EXEMPT:
        pytest.skip(EXEMPT[name, property_name])


def compute_upper_loss(x, y, target):
    return jnp.sum((y - target) ** 2) / 2 + jnp.sum(x**2) / 4


def compute_lower_loss(x, y, row):
    return jnp.sum((y - jnp.sum(row[0] * x[None], axis=1) - row[1]) ** 2) / 2


@functools.cache
def build_linear_problem(last_agent_shift=0.0, has_shared_f=False, agents=AGENTS):
    """Return a heterogeneous problem with y*(x) = B x + c, as DSGD needs, and its solution."""
    rng = np.random.default_rng(0)

    def draw_rows(*shape):
        values = rng.normal(size=shape) + 0.5 * rng.normal(size=(agents, 1, *shape))
        values = values + 0.05 * rng.normal(size=(agents, 3, *shape))
        values[-1] += last_agent_shift
        return values

    b, c, e = draw_rows(3, 2) / 2, draw_rows(3), draw_rows(3)
    e = np.broadcast_to(e[0], e.shape) if has_shared_f else e
    jacobian, offset = b.mean((0, 1)), (e - c).mean((0, 1))
    data = dsbo.Shards.stacked(e, 2), dsbo.Shards.stacked((b, c), 2)
    expected_x = np.linalg.solve(jacobian.T @ jacobian + np.eye(2) / 2, jacobian.T @ offset)
    return dsbo.Problem(
        compute_upper_loss, compute_lower_loss, np.zeros(2), np.zeros(3), *data
    ), expected_x


PROBLEM = build_linear_problem()[0]


@functools.cache
def get_solver(name):
    return SOLVERS[name](1.0)


def run_solver(name, steps, problem=PROBLEM, network=PATH, key=KEY, every=5, **options):
    """Solve with a record interval from 5 to 49, all of which share one executable."""
    solver = get_solver(name)
    return dsbo.solve(problem, network, solver, steps=steps, key=key, every=every, **options)


def test_solver_converges_to_closed_form_solution(name):
    skip_if_exempt(name, "solution")
    # By design DSGD averages the products J grad_y f, which is unbiased only if all agents share f.
    problem, expected_x = build_linear_problem(has_shared_f=name == "DSGD")
    sol = run_solver(name, 600 if name == "DSGD" else 40_000, problem, every=40)
    assert compute_relative_error(sol.x, expected_x) < 0.02


def test_continued_run_is_bit_identical(name):
    steps = 130 if name in ("DBSA", "DSGD") else 1234
    uninterrupted, split = (
        run_solver(name, steps),
        run_solver(name, steps, every=7, state=run_solver(name, steps - 33).state),
    )
    assert_identical(
        (split.x, split.state.variables), (uninterrupted.x, uninterrupted.state.variables)
    )
    assert all(split.history[cost][-1] == uninterrupted.history[cost][-1] for cost in COSTS)


def test_perturbation_spreads_at_most_one_edge_per_round(name):
    skip_if_exempt(name, "locality")
    # The path is longer than the round count of three steps of any solver.
    network, agents = dsbo.networks.path(LONG_PATH_AGENTS), np.arange(LONG_PATH_AGENTS)
    problems = [build_linear_problem(shift, agents=LONG_PATH_AGENTS)[0] for shift in (0.0, 1.0)]

    def measure_affected_distance(steps):
        original, perturbed = (
            run_solver(name, steps, p, network, every=1).state.variables for p in problems
        )
        pairs = zip(jax.tree.leaves(original), jax.tree.leaves(perturbed), strict=True)
        is_affected = np.any(
            [(a != b).reshape(LONG_PATH_AGENTS, -1).any(axis=1) for a, b in pairs], axis=0
        )
        return LONG_PATH_AGENTS - 1 - agents[is_affected].min(initial=LONG_PATH_AGENTS - 1)

    rounds = [
        run_solver(name, steps, problems[0], network, every=1).history["rounds"][-1]
        for steps in (1, 2, 3)
    ]
    assert rounds[-1] < LONG_PATH_AGENTS - 1
    distances = [measure_affected_distance(steps) for steps in (1, 2, 3)]
    assert np.all(np.less_equal(distances, rounds))
    assert distances[-1] > 0


def test_sweep_cell_on_mesh_matches_single_run(name):
    mesh = dsbo.device_mesh()
    options = {"steps": 12, "every": 4, "metrics": {"x": lambda x, y: x, "y": lambda x, y: y}}
    grid = {"scale": [0.5, 1.0]}
    table = dsbo.sweep(PROBLEM, PATH, SOLVERS[name], grid, seeds=2, key=KEY, mesh=mesh, **options)
    cell = table.query("scale == 1 and seed == 1")
    single_runs = [
        run_solver(name, steps, key=jax.random.fold_in(KEY, 1)) for steps in cell["step"]
    ]
    actual = cell.filter(regex=r"^[xy]\[")
    np.testing.assert_allclose(
        actual, [[*sol.x, *sol.y] for sol in single_runs], rtol=1e-3, atol=1e-7
    )
    for column in (*COSTS, "consensus_error"):
        expected = [sol.history[column][-1] for sol in single_runs]
        np.testing.assert_allclose(
            cell[column], expected, rtol=0 if column in COSTS else 1e-3, atol=1e-12
        )


def test_step_on_ring_uses_only_collective_permute(name):
    skip_if_exempt(name, "locality")
    if jax.device_count() == 1:
        pytest.skip("there is only one device")
    ring, mesh = dsbo.networks.ring(AGENTS), dsbo.device_mesh()
    run = Run.from_arguments(PROBLEM, ring, get_solver(name), KEY, mesh=mesh)
    step = jax.jit(lambda run, carry, t: run.step(carry.variables, t, run.draw_step(t)))
    program = step.lower(run, jax.jit(Run.init_carry)(run), jnp.int32(3)).compile().as_text()
    assert set(re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", program)) == {
        "collective-permute"
    }


def test_accelerator_export_uses_highest_precision(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    solve_jitted = jax.jit(
        lambda: run_solver(name, 50, network=dsbo.networks.complete(AGENTS), every=1).x
    )
    program = jax.export.export(solve_jitted, platforms=["cuda", "tpu"])().mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products or name in ("Federated", "FedNest", "SelfTuning")
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


def test_costs_start_at_zero_and_are_independent_of_record_interval(name):
    """The NumPy loops check the values of the costs, with every=1."""
    histories = [run_solver(name, steps, every=13).history for steps in range(13)]
    every_step = {cost: np.array([history[cost][-1] for history in histories]) for cost in COSTS}
    thinned = run_solver(name, 12, every=5).history
    for cost in COSTS:
        assert every_step[cost][0] == 0
        assert thinned[cost].tolist() == every_step[cost][[0, 5, 10, 12]].tolist()
    for cost in ("samples", "rounds", "floats_sent"):
        assert np.sum(np.diff(every_step[cost]) > 0) == 12
