"""The preset solvers equal NumPy loops of their rules as usually written, step for step."""

from itertools import count

import numpy as np
import optax
import pytest

import dsbo_jax as dsbo
from tests.reference import AGENTS, Agents, W

pytestmark = pytest.mark.usefixtures("float64")

ALPHA, BETA, GAMMA = 0.3, 0.4, 0.2
STEP_SIZES = ALPHA, GAMMA, GAMMA
V = (np.eye(AGENTS) + W) / 2


def map_entries(function, *lists):
    return [function(*values) for values in zip(*lists, strict=True)]


def build_single_loop(rule, beta=BETA):
    def run_loop(agents):
        w, m = [agents.x0, agents.y0, 0 * agents.y0], 0
        memory = {"d": [0, 0, 0], "t": [0, 0, 0], "previous": [0, 0, 0]}
        for t in count():
            dx, dy, dz = agents.compute_directions(*w, t)
            m = (1 - beta) * m + beta * dx
            w = rule(agents, w, [m, dy, dz], memory)
            yield w[:2]

    run_loop.__name__ = rule.__name__
    return run_loop


def step_diffusion(agents, w, directions, memory):
    return agents.mix_arrays(*map_entries(lambda v, a, g: v - a * g, w, STEP_SIZES, directions))


def step_exact_diffusion(agents, w, directions, memory):
    n = map_entries(lambda v, a, g, d: v - a * g + d, w, STEP_SIZES, directions, memory["d"])
    w = agents.mix_arrays(*n, matrix=V)
    memory["d"] = map_entries(lambda d, new, old: d + new - old, memory["d"], w, n)
    return w


def step_extra(agents, w, directions, memory):
    mixed = agents.mix_arrays(*w, matrix=V)
    w = map_entries(lambda v, a, g, d: v - a * g + d, mixed, STEP_SIZES, directions, memory["d"])
    memory["d"] = map_entries(lambda d, v: d + V @ v - v, memory["d"], w)
    return w


def update_tracker(agents, directions, memory):
    sums = map_entries(lambda t, g, old: t + g - old, memory["t"], directions, memory["previous"])
    memory["t"], memory["previous"] = agents.mix_arrays(*sums), directions
    return memory["t"]


def step_tracking(agents, w, directions, memory):
    return step_diffusion(agents, w, update_tracker(agents, directions, memory), memory)


def step_sldbo(agents, w, directions, memory):
    sums = map_entries(lambda t, g, old: t + g - old, memory["t"], directions, memory["previous"])
    x, y, z, *memory["t"] = agents.mix_arrays(
        *map_entries(lambda v, a, t: v - a * t, w, STEP_SIZES, sums), *sums
    )
    memory["previous"] = directions
    return x, y, z * np.minimum(1, 0.3 / np.linalg.norm(z, axis=1, keepdims=True))


def run_madsbo(agents):
    x, y, z, m, memory = agents.x0, agents.y0, 0 * agents.y0, 0, {"t": [0], "previous": [0]}
    for t in count():
        for draw in (1, 2):
            y = agents.mix_arrays(y)[0] - GAMMA * agents.compute_lower_gradients(x, y, t, draw)[1]
        for draw in (3, 4, 5):
            (mean,) = update_tracker(
                agents, [agents.compute_directions(x, y, z, t, draw)[2]], memory
            )
            (z,) = agents.mix_arrays(z - GAMMA * mean)
        m = (1 - BETA) * m + BETA * agents.compute_directions(x, y, z, t)[0]
        x = agents.mix_arrays(x)[0] - ALPHA * m
        yield x, y


def run_dsgda_gt(agents):
    x, y, copy, memory = agents.x0, agents.y0, agents.y0, {"t": [0] * 3, "previous": [0] * 3}
    for t in count():
        (fx, fy), (gx, gy), (copy_gx, copy_gy) = (
            agents.compute_upper_gradients(x, y, t),
            agents.compute_lower_gradients(x, y, t),
            agents.compute_lower_gradients(x, copy, t),
        )
        means = update_tracker(agents, [fx + 5 * (gx - copy_gx), fy + 5 * gy, copy_gy], memory)
        steps = ALPHA, GAMMA / 5, GAMMA
        x, y, copy = agents.mix_arrays(
            *map_entries(lambda v, a, g: v - a * g, (x, y, copy), steps, means)
        )
        yield x, copy


def run_tracked_sign_sgd(agents):
    x, lower, m = agents.x0, [agents.y0, 0 * agents.y0], 0
    duals, memory = [0, 0], {"t": [0], "previous": [0]}
    for t in count():
        dx, *directions = agents.compute_directions(x, *lower, t)
        m = (1 - BETA) * m + BETA * dx
        (x,) = agents.mix_arrays(x - ALPHA * np.sign(update_tracker(agents, [m], memory)[0]))
        n = map_entries(lambda v, g, d: v - GAMMA * g + d, lower, directions, duals)
        lower = agents.mix_arrays(*n, matrix=V)
        duals = map_entries(lambda d, new, old: d + new - old, duals, lower, n)
        yield x, lower[0]


@pytest.mark.parametrize(
    ("solver", "loop"),
    [
        (dsbo.DSOBA(ALPHA, GAMMA, BETA), build_single_loop(step_diffusion)),
        (dsbo.Sparkle(ALPHA, GAMMA, BETA), build_single_loop(step_exact_diffusion)),
        (dsbo.Sparkle(ALPHA, GAMMA, BETA, "extra"), build_single_loop(step_extra)),
        (dsbo.Sparkle(ALPHA, GAMMA, BETA, "tracking"), build_single_loop(step_tracking)),
        (dsbo.SLDBO(ALPHA, GAMMA, radius=0.3), build_single_loop(step_sldbo, beta=1)),
        (dsbo.MADSBO(ALPHA, GAMMA, BETA, y_steps=2, z_steps=3), run_madsbo),
        (dsbo.DSGDAGT(ALPHA, GAMMA, penalty=5), run_dsgda_gt),
        (dsbo.WithOptax(optax.sign_sgd(ALPHA), GAMMA, BETA), run_tracked_sign_sgd),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_solver_matches_numpy_loop(solver, loop):
    agents = Agents()
    agents.assert_matches_loop(solver, loop(agents))
