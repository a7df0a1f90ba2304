"""The paper's algorithms equal plain NumPy loops of their equations, step for step."""

from itertools import count

import jax
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax.schedules import PolynomialDecay
from tests.reference import AGENTS, KEY, Agents, P, Q

pytestmark = pytest.mark.usefixtures("float64")

DEPTH, SMOOTHNESS, CONVEXITY = 3, 4.0, 0.8
STEP_SIZES = PolynomialDecay(0.3, 2), PolynomialDecay(0.2, 3, power=1), 0.4


def get_step_sizes(t):
    return 0.3 / np.sqrt(1 + t / 2), 0.4, 0.2 / (1 + t / 3)


def compute_neumann_series(v):
    series = np.eye(Q)
    for v_j in v:
        series = np.eye(Q) + (np.eye(Q) - v_j / SMOOTHNESS) @ series
    return series / SMOOTHNESS


def draw_dense_samples(agents, x, y, t):
    hessians = [agents.compute_matrices(x, y, t, draw=2 + j)[1] for j in range(DEPTH)]
    jacobian = agents.compute_matrices(x, y, t, draw=1)[0]
    return (
        agents.compute_lower_gradients(x, y, t)[1],
        *agents.compute_upper_gradients(x, y, t),
        jacobian,
        np.stack(hessians, axis=1),
    )


def run_algorithm_1(agents):
    x, y, s, h, u = agents.x0, agents.y0, 0 * agents.x0, 0 * agents.y0, np.zeros((AGENTS, P, Q))
    v = np.tile(CONVEXITY * np.eye(Q), (AGENTS, DEPTH, 1, 1))
    for t in count():
        alpha, beta, gamma = get_step_sizes(t)
        gy, *new_samples = draw_dense_samples(agents, x, y, t)
        direction = np.array(
            [s[k] - u[k] @ compute_neumann_series(v[k]) @ h[k] for k in range(AGENTS)]
        )
        wx, wy, *mixed = agents.mix_arrays(x, y, s, h, u, v)
        x, y = wx - alpha * direction, wy - gamma * gy
        s, h, u, v = (
            (1 - beta) * old + beta * new for old, new in zip(mixed, new_samples, strict=True)
        )
        yield x, y


def run_matrix_free_gossip(agents):
    x, y, z, m = agents.x0, agents.y0, 0 * agents.y0, 0 * agents.x0
    for t in count():
        alpha, beta, gamma = get_step_sizes(t)
        dx, dy, dz = agents.compute_directions(x, y, z, t)
        wx, wy, wz, wm = agents.mix_arrays(x, y, z, m)
        x, y, z, m = wx - alpha * m, wy - gamma * dy, wz - gamma * dz, (1 - beta) * wm + beta * dx
        yield x, y


def run_algorithm_2(agents):
    x, y, s, h, u = agents.x0[0], agents.y0[0], np.zeros(P), np.zeros(Q), np.zeros((P, Q))
    v = np.tile(CONVEXITY * np.eye(Q), (DEPTH, 1, 1))
    for t in count():
        alpha, beta, gamma = get_step_sizes(t)
        samples = draw_dense_samples(agents, np.tile(x, (AGENTS, 1)), np.tile(y, (AGENTS, 1)), t)
        gy, *new_samples = (mean[0] for mean in agents.mix_arrays(*samples, matrix=SERVER))
        x, y = x - alpha * (s - u @ compute_neumann_series(v) @ h), y - gamma * gy
        s, h, u, v = (
            (1 - beta) * a + beta * b for a, b in zip((s, h, u, v), new_samples, strict=True)
        )
        yield x, y


def run_matrix_free_federated(agents):
    x, y, z, m = agents.x0, agents.y0, 0 * agents.y0, 0 * agents.x0
    for t in count():
        alpha, beta, gamma = get_step_sizes(t)
        dx, dy, dz = agents.mix_arrays(*agents.compute_directions(x, y, z, t), matrix=SERVER)
        x, y, z, m = x - alpha * m, y - gamma * dy, z - gamma * dz, (1 - beta) * m + beta * dx
        yield x, y


def run_algorithm_3(agents):
    x, y = agents.x0, agents.y0
    for t in count():
        alpha, _, eta = get_step_sizes(t)
        for i in range(t + 1):
            y = (
                agents.mix_arrays(y)[0]
                - eta / np.sqrt(1 + i) * agents.compute_lower_gradients(x, y, t, draw=i)[1]
            )
        x = agents.mix_arrays(x)[0] - alpha * agents.compute_upper_gradients(x, y, t)[0]
        yield x, y


def run_algorithm_4(agents):
    x = agents.x0
    for t in count():
        y = 0 * agents.y0
        for i in range(t):
            image = -agents.compute_lower_gradients(x, 0 * y, t, draw=1 + i)[1]
            y = i / (i + 1) * agents.mix_arrays(y)[0] + image / (i + 1)
        fx, fy = agents.compute_upper_gradients(x, y, t)
        x = agents.mix_arrays(x)[0] - get_step_sizes(t)[0] * (
            fx - agents.compute_products(x, y, fy, t)[0]
        )
        yield x, y


SERVER = np.full((AGENTS, AGENTS), 1 / AGENTS)
DENSE = dsbo.DenseDSBO(*STEP_SIZES, DEPTH, SMOOTHNESS, CONVEXITY)


@pytest.mark.parametrize(
    ("solver", "loop"),
    [
        (DENSE, run_algorithm_1),
        (dsbo.DSBO(*STEP_SIZES), run_matrix_free_gossip),
        (dsbo.Federated(DENSE), run_algorithm_2),
        (dsbo.Federated(dsbo.DSBO(*STEP_SIZES)), run_matrix_free_federated),
        (dsbo.DBSA(*STEP_SIZES[:2]), run_algorithm_3),
        (dsbo.DSGD(STEP_SIZES[0]), run_algorithm_4),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_solver_matches_numpy_loop(solver, loop):
    agents = Agents(compositional=loop is run_algorithm_4)
    agents.assert_matches_loop(solver, loop(agents))


def test_dsgd_rejects_nonidentity_hessian():
    def run_dsgd(problem):
        return dsbo.solve(problem, dsbo.networks.ring(AGENTS), dsbo.DSGD(0.1), steps=2, key=KEY)

    problem = Agents().problem
    identity_at_y0 = dsbo.Problem(min, lambda x, y, _: y**2 / 2 + y**4, 0.0, 0.0)
    for call in (
        lambda: run_dsgd(problem),
        lambda: run_dsgd(identity_at_y0),
        jax.jit(lambda: run_dsgd(problem)),
    ):
        with pytest.raises(ValueError, match="not the identity"):
            call()
    assert jax.jit(run_dsgd)(problem).diverged


def test_dense_dsbo_rejects_oversized_state():
    problem = dsbo.Problem(lambda x, y, _: x @ y, lambda x, y, _: y @ y, *np.zeros((2, 100_000)))
    with pytest.raises(ValueError, match=r"2,384\.2 GiB"):
        dsbo.solve(problem, dsbo.networks.ring(8), DENSE, steps=1, key=KEY)
