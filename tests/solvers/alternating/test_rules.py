"""Each step of `Alternating`, and its costs, against NumPy loops in float64."""

import itertools

import numpy as np
import optax
import pytest

import dsbo_jax as dsbo
from dsbo_jax import hypergradients
from tests.reference import AGENTS, KEY, Agents, P, Q, W

pytestmark = pytest.mark.usefixtures("float64")
UPPER_RATE, LOWER_RATE, LOWER_STEPS = 0.1, 0.05, 2
# The path graph's spanning tree has a depth of 2. Three agents send up, and two broadcast down.
MEAN_ROUNDS, MEAN_MESSAGES = 4, 5


def update_adam(gradient, state, rate=LOWER_RATE):
    count, m, v = state[0] + 1, 0.9 * state[1] + 0.1 * gradient, 0.999 * state[2]
    v = v + 0.001 * gradient**2
    return -rate * m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.999**count)) + 1e-8), (count, m, v)


class Loop(Agents):
    """The solver with SGD for x and Adam for y. Each `estimate_*` method is a hypergradient."""

    def iterate(self, estimate, local_steps=1, momentum=None):
        x, y, anchor = self.x0, self.y0, self.y0
        self.adam, self.correction, self.z_dual, self.curvature = (0, 0, 0), 0, 0, 0
        self.local_steps, x_dual, velocity, total = local_steps, 0, 0, 0
        for t in itertools.count():
            gradient = self.compute_lower_gradients(x, y, t)[1]
            total += gradient
            if t % 5 == 0:
                gain, estimate_mean = (0.1, gradient) if local_steps == 1 else (0.5, total / 5)
                self.correction += gain * self.pull(estimate_mean + self.correction)
                total = 0
            update, self.adam = update_adam(gradient + self.correction, self.adam)
            y = y + update
            if (t + 1) % local_steps == 0:
                if momentum is not None:
                    velocity = momentum * velocity + anchor - y
                    y = anchor - 0.7 * (anchor - y + momentum * velocity)
                y = anchor = y + self.pull(y)
            if (t + 1) % LOWER_STEPS == 0:
                dx = estimate(x, y, t)
                x_dual += self.pull(dx + x_dual)
                (x,) = self.mix_arrays(x - UPPER_RATE * (dx + x_dual))
            yield x, y

    def pull(self, v):
        return self.mix_arrays(v)[0] - v

    def compute_mean(self, v):
        self.costs.update(rounds=MEAN_ROUNDS, floats_sent=MEAN_MESSAGES * Q)
        return np.tile(v.mean(axis=0), (AGENTS, 1))

    def estimate_alignment(self, x, y, t):
        fx, fy = self.compute_upper_gradients(x, y, t)
        if self.local_steps <= LOWER_STEPS:
            self.z_dual += self.pull(fy + self.z_dual)
        elif any((t + 1 - n) % self.local_steps == 0 for n in range(LOWER_STEPS)):
            self.z_dual += 0.1 * self.pull(fy + self.z_dual)
        return fx - self.compute_products(x, y, fy + self.z_dual, t, 1)[0]

    def estimate_neumann(self, x, y, t):
        fx, fy = self.compute_upper_gradients(x, y, t)
        z, term, self.curvature = 0, self.compute_mean(fy), 0.95 * self.curvature
        for draw in (2, 3, 4):
            product = self.compute_mean(self.compute_products(x, y, term, t, draw)[1])
            self.curvature = max(self.curvature, np.linalg.norm(product) / np.linalg.norm(term))
            z, term = z + term / self.curvature, term - product / self.curvature
        return fx - self.compute_products(x, y, z, t, 1)[0]

    def estimate_conjugate_gradient(self, x, y, t):
        """Two iterations minimize the quadratic over the span of b and H b."""
        fx, fy = self.compute_upper_gradients(x, y, t)
        b = self.compute_mean(fy)[0]
        hessian = self.compute_matrices(x, y, t, 2, hvps=2)[1].mean(axis=0)
        self.costs.update(rounds=2 * MEAN_ROUNDS, floats_sent=2 * MEAN_MESSAGES * Q)
        basis = np.linalg.qr(np.stack([b, hessian @ b], axis=1))[0]
        z = basis @ np.linalg.solve(basis.T @ hessian @ basis, basis.T @ b)
        return fx - self.compute_products(x, y, np.tile(z, (AGENTS, 1)), t, 1)[0]

    def estimate_unrolled(self, x, y, t):
        """Differentiate the sum of f after three steps by central differences."""

        def sum_upper_losses(x):
            point, adam = y, self.adam
            for draw in (1, 2, 3):
                gradient = self.compute_lower_gradients(x, point, t, draw)[1]
                update, adam = update_adam(gradient + self.correction, adam)
                point = W @ (point + update)
            a, b = self._get_batch(t, 0, 0)
            errors, images = np.einsum("kbq,kq->kb", a, point) - 1, np.einsum("kbqp,kp->kbq", b, x)
            terms = (errors**2 + (images**2).sum(axis=2)).mean(axis=1) / 2
            return np.sum(terms + np.sin(x[:, 0]) * point[:, 0])

        self.costs.update(hvps=3 * AGENTS, rounds=6, floats_sent=6 * AGENTS * Q)
        shifts = 1e-6 * np.eye(AGENTS * P).reshape(-1, AGENTS, P)
        differences = [sum_upper_losses(x + v) - sum_upper_losses(x - v) for v in shifts]
        return np.reshape(differences, (AGENTS, P)) / 2e-6


def build_solver(part=None, **options):
    optimizers = optax.sgd(UPPER_RATE), optax.adam(LOWER_RATE)
    return dsbo.Alternating(*optimizers, hypergradient=part, lower_steps=LOWER_STEPS, **options)


@pytest.mark.parametrize(
    ("part", "name", "tolerance"),
    [
        (None, "alignment", 1e-13),
        (hypergradients.Neumann(3), "neumann", 1e-13),
        (hypergradients.ConjugateGradient(2), "conjugate_gradient", 1e-12),
        (hypergradients.Unrolled(3), "unrolled", 1e-8),
    ],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_part_matches_numpy_loop(part, name, tolerance):
    loop = Loop()
    expected = loop.iterate(getattr(loop, f"estimate_{name}"))
    loop.assert_matches_loop(build_solver(part), expected, tolerance=tolerance)


def test_finite_difference_matches_exact_product_and_counts_none():
    loop = Loop()

    def estimate_without_count(*arguments):
        dx = loop.estimate_alignment(*arguments)
        loop.costs["hvps"] = 0
        return dx

    solver = build_solver(hypergradients.FiniteDifference())
    loop.assert_matches_loop(solver, loop.iterate(estimate_without_count), tolerance=1e-8)


def test_local_steps_with_outer_momentum_and_microbatches_match_numpy_loop():
    loop, outer_optimizer = Loop(), optax.sgd(0.7, 0.9, nesterov=True)
    solver = build_solver(local_steps=3, outer_optimizer=outer_optimizer, microbatch_count=2)
    loop.assert_matches_loop(solver, loop.iterate(loop.estimate_alignment, 3, 0.9), steps=10)


def test_compressor_sets_the_bits_of_every_message():
    solver = build_solver(local_steps=10, compressor=dsbo.compressors.Quantise(3))
    history = dsbo.solve(Agents().problem, dsbo.Network(W), solver, steps=20, key=KEY).history
    # Two rounds each for y, its correction and z, and ten each for x and its tracker.
    assert history["bits_sent"][-1] == AGENTS * (6 * (4 * Q + 64) + 20 * (4 * P + 64))


def test_user_part_gets_flat_vectors_and_matches_numpy_loop():
    class LocalAlignment(hypergradients.Hypergradient):
        def __call__(self, x, y, state, context):
            fx, fy = context.oracle.upper_gradients(x, y)
            return fx - context.oracle.lower_products(x, y, fy, draw=1)[1], state

    loop, solver = Loop(), build_solver(LocalAlignment())

    def estimate_locally(x, y, t):
        fx, fy = loop.compute_upper_gradients(x, y, t)
        return fx - loop.compute_products(x, y, fy, t, 1)[0]

    assert not solver.supports_blocks
    loop.assert_matches_loop(solver, loop.iterate(estimate_locally))
