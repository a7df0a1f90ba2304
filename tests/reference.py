"""Small problems with analytic derivatives, for NumPy loops of the papers' equations."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import dsbo_jax as dsbo
from dsbo_jax.bilevel.data.source import BatchId
from dsbo_jax.bilevel.oracle import LOWER, UPPER

KEY = jax.random.key(7)
AGENTS, P, Q, BATCH = 4, 2, 3, 2
COSTS = ("samples", "hvps", "rounds", "floats_sent")
# The Metropolis weights of a path graph.
W = np.array([[2, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 1], [0, 0, 1, 2]]) / 3


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def compute_upper_loss(x, y, row):
    a, b = row
    return (a @ y - 1) ** 2 / 2 + jnp.sum((b @ x) ** 2) / 2 + jnp.sin(x[0]) * y[0]


def compute_lower_loss(x, y, row):
    a, b = row
    return jax.nn.softplus(a @ y) + jnp.sum((y - jnp.tanh(b @ x)) ** 2) / 2


def compute_compositional_loss(x, y, row):
    return jnp.sum((y - jnp.tanh(row[1] @ x)) ** 2) / 2


@jax.jit
def draw_samples(data, t, level, draw):
    return data.fetch(data.draw_batch(BatchId(KEY, t, 2 * draw + level), AGENTS)).samples


class Agents:
    """A problem with uneven shards. Only the choice of rows comes from the library."""

    def __init__(self, compositional=False):
        rng = np.random.default_rng(0)
        upper_data, lower_data = (
            dsbo.Shards(
                [(rng.normal(size=(n, Q)), rng.normal(size=(n, Q, P))) for n in sizes], BATCH
            )
            for sizes in ([3, 5, 2, 4], [6, 1, 4, 3])
        )
        x0, y0 = rng.normal(size=P), rng.normal(size=Q)
        lower = compute_compositional_loss if compositional else compute_lower_loss
        self.problem = dsbo.Problem(compute_upper_loss, lower, x0, y0, upper_data, lower_data)
        self.x0, self.y0 = np.tile(x0, (AGENTS, 1)), np.tile(y0, (AGENTS, 1))
        self.softplus_weight = 0.0 if compositional else 1.0
        self.costs = Counter()

    @functools.cache  # noqa: B019
    def _get_batch(self, t, level, draw):
        self.costs["samples"] += AGENTS * BATCH
        data = self.problem.lower_data if level == LOWER else self.problem.upper_data
        return jax.device_get(draw_samples(data, t, level, draw))

    def compute_upper_gradients(self, x, y, t, draw=0):
        """Return the gradients of f in x and y."""
        a, b = self._get_batch(t, UPPER, draw)
        fx = np.einsum("kbqp,kbqr,kr->kp", b, b, x) / BATCH
        fy = np.einsum("kb,kbq->kq", np.einsum("kbq,kq->kb", a, y) - 1, a) / BATCH
        fx[:, 0] += np.cos(x[:, 0]) * y[:, 0]
        fy[:, 0] += np.sin(x[:, 0])
        return fx, fy

    def _compute_lower_terms(self, x, y, t, draw):
        a, b = self._get_batch(t, LOWER, draw)
        image = np.tanh(np.einsum("kbqp,kp->kbq", b, x))
        return a, (1 - image**2)[..., None] * b, image, expit(np.einsum("kbq,kq->kb", a, y))

    def compute_lower_gradients(self, x, y, t, draw=0):
        """Return the gradients of g in x and y."""
        a, jacobians, image, probability = self._compute_lower_terms(x, y, t, draw)
        gx = -np.einsum("kbqp,kbq->kp", jacobians, y[:, None] - image) / BATCH
        return gx, y + (self.softplus_weight * probability[..., None] * a - image).mean(axis=1)

    def compute_matrices(self, x, y, t, draw, hvps=Q):
        """Return J and H."""
        self.costs["hvps"] += AGENTS * hvps
        a, jacobians, _, probability = self._compute_lower_terms(x, y, t, draw)
        curvature = np.einsum("kb,kbq,kbr->kqr", probability * (1 - probability), a, a) / BATCH
        return -jacobians.mean(axis=1).mT, np.eye(Q) + self.softplus_weight * curvature

    def compute_products(self, x, y, z, t, draw=0):
        """Return J z and H z."""
        return [np.einsum("knq,kq->kn", m, z) for m in self.compute_matrices(x, y, t, draw, hvps=1)]

    def compute_directions(self, x, y, z, t, draw=0):
        (fx, fy), (jz, hz) = (
            self.compute_upper_gradients(x, y, t, draw),
            self.compute_products(x, y, z, t, draw),
        )
        return fx - jz, self.compute_lower_gradients(x, y, t, draw)[1], hz - fy

    def mix_arrays(self, *arrays, matrix=W):
        """Multiply `arrays` by `matrix`, and count one round."""
        self.costs["rounds"] += 1
        self.costs["floats_sent"] += sum(v.size for v in arrays)
        return [np.tensordot(matrix, v, axes=1) for v in arrays]

    def assert_matches_loop(self, solver, loop, steps=6, tolerance=1e-13):
        """Assert that each step of `solver` gives the (x, y) and the costs of `loop`."""
        state = None
        for t, (x, y) in zip(range(1, steps + 1), loop, strict=False):
            sol = dsbo.solve(self.problem, dsbo.Network(W), solver, steps=t, key=KEY, state=state)
            state = sol.state
            np.testing.assert_allclose(
                state.x, np.broadcast_to(x, (AGENTS, P)), atol=tolerance, rtol=0
            )
            np.testing.assert_allclose(
                state.y, np.broadcast_to(y, (AGENTS, Q)), atol=tolerance, rtol=0
            )
            assert {c: sol.history[c][-1] for c in COSTS} == {c: self.costs[c] for c in COSTS}
        assert state.step == steps
        assert np.abs(state.x - self.x0).max() > 1e-3
