"""A heterogeneous problem with four terms, and its solution from NumPy, SciPy and scikit-learn.

y has four independent parts, each a regression with its own term and its own entry of x.
"""

import functools

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq, minimize_scalar
from sklearn.linear_model import Lasso

import dsbo_jax as dsbo
from dsbo_jax import prox

AGENTS, ROW_COUNT, SIZE = 4, 16, 6
LASSO, BOX, SIMPLEX, GROUPS = range(4)
# g has the term x[part] * COUPLING[part] * y[part][1], so J is not 0.
COUPLING = np.array([0.1, 0.2, 0.5, 0.1])
# The coefficients of each part, for the upper and the lower rows.
COEFFICIENTS = np.array(
    [
        [
            [1.5, -0.7, 0.3, 0, 0.4, 0],
            [0.7, 0.1, 0.4, -1, -0.3, 0.6],
            [0.3, 0.5, 0.2, 0.1, 0, 0],
            [1.2, 0.5, 0.3, 0, -0.3, 0.9],
        ],
        [
            [2, -1.5, 0, 0, 1.2, 0],
            [2, -0.3, 1.8, -2, -0.2, 1.5],
            [0.5, 0.2, 0.5, -1, -1, -1],
            [1.5, 1.2, 0, 0, -1, 1.2],
        ],
    ]
)


def draw_rows():
    """Return features and labels, with the axes (level, agent, row, part)."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2, AGENTS, ROW_COUNT, 4, SIZE))
    features *= rng.uniform(0.7, 1.2, (2, AGENTS, 1, 4, SIZE))
    offsets = rng.normal(size=(2, AGENTS, 1, 4, SIZE)) * np.array([1, 1, 0.1, 1])[:, None]
    coefficients = COEFFICIENTS[:, None, None] + 0.6 * (offsets - offsets.mean(1, keepdims=True))
    return features, (features * coefficients).sum(-1)


FEATURES, LABELS = draw_rows()


def compute_upper_loss(x, y, row):
    predictions = (row[0] * jnp.stack([part.ravel() for part in y])).sum(-1)
    return jnp.sum((predictions - row[1]) ** 2) / 2


def compute_lower_loss(x, y, row):
    return compute_upper_loss(x, y, row) + (x * COUPLING) @ jnp.stack([v.ravel()[1] for v in y])


TERMS = (
    prox.L1(lambda x: jnp.exp(x[LASSO])),
    prox.Box(-1.0, lambda x: x[BOX]),
    prox.Simplex(),
    prox.GroupL2(lambda x: jnp.exp(x[GROUPS])),
)


@functools.cache
def build_problem(batch_size=None):
    data = (dsbo.Shards.stacked(rows, batch_size) for rows in zip(FEATURES, LABELS, strict=True))
    y0 = np.full(SIZE, 0.1), np.zeros(SIZE), dsbo.Private(np.zeros(SIZE)), np.zeros((3, 2))
    x0 = np.array([-1.5, 1.0, 0.0, -1.5])
    return dsbo.Problem(compute_upper_loss, compute_lower_loss, x0, y0, *data, lower_prox=TERMS)


def solve_lower_part(part, x, agents):
    """Return the minimizer of the part `part` of g at the scalar `x`, on the rows of `agents`."""
    a, b = FEATURES[1, agents, :, part].reshape(-1, SIZE), LABELS[1, agents, :, part].ravel()
    hessian, linear = a.T @ a / len(a), a.T @ b / len(a) - x * COUPLING[part] * np.eye(SIZE)[1]
    if part == LASSO:
        model = Lasso(np.exp(x), fit_intercept=False, tol=1e-12)
        return model.fit(a, a @ np.linalg.solve(hessian, linear)).coef_
    y, step = np.zeros(SIZE), 1 / np.linalg.norm(hessian, 2)
    while True:
        previous, v = y, y - step * (hessian @ y - linear)
        if part == BOX:
            y = v.clip(-1, x)
        elif part == SIMPLEX:
            y = (v - brentq(lambda t, v=v: (v - t).clip(0).sum() - 1, -9, 9, xtol=1e-14)).clip(0)
        else:
            norms = np.linalg.norm(v.reshape(3, 2), axis=1).repeat(2)
            y = v * (1 - step * np.exp(x) / norms).clip(0)
        if np.abs(y - previous).max() < 1e-11:
            return y


@functools.cache
def compute_solution():
    """Return the optimal x, and the parts of y."""

    def solve_agents(x, part):
        if part == SIMPLEX:
            return np.array([solve_lower_part(part, x, [k]) for k in range(AGENTS)])
        return solve_lower_part(part, x, slice(None))

    def compute_objective(x, part):
        predictions = (FEATURES[0, :, :, part] * solve_agents(x, part)[..., None, :]).sum(-1)
        return np.mean((predictions - LABELS[0, :, :, part]) ** 2)

    bounds = (-2, 0), (0, 1.2), (-2, 1), (-2, 0)
    x = [
        minimize_scalar(compute_objective, bounds=v, args=(part,), options={"xatol": 1e-6}).x
        for part, v in enumerate(bounds)
    ]
    return np.array(x), [solve_agents(x[part], part) for part in range(4)]
