"""A quadratic problem with heterogeneous agents and a closed-form solution."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..bilevel.data import Shards, Stream
from ..bilevel.problem import Problem
from ..common.checks import validate_integer, validate_scalar
from .solved import Solved

_RIDGE = 0.1


class _LowerSample(NamedTuple):
    hessian: Float[Any, "q q"]
    coupling: Float[Any, "q p"]
    offset: Float[Any, " q"]


class _UpperSample(NamedTuple):
    x_target: Float[Any, " p"]
    y_target: Float[Any, " q"]


def quadratic(
    agents: int = 8,
    upper_size: int = 4,
    lower_size: int = 6,
    *,
    heterogeneity: float = 1.0,
    noise: float = 0.0,
    batch_size: int = 1,
    seed: int = 0,
) -> Solved:
    """Generate a random problem with separate matrices and targets for each agent.

        g_k = y' A_k y / 2 - y' (B_k x + c_k)
        f_k = |y - e_k|^2 / 2 + 0.1 |x - d_k|^2 / 2

    Args:
        agents: The number of agents.
        upper_size: The length of x.
        lower_size: The length of y.
        heterogeneity: The scale of the differences between agents, which are identical at 0. The
            eigenvalues of every A_k lie between 1 and 3 + 2 * heterogeneity.
        noise: The standard deviation of the normal noise on c, d and e in each sample.
        batch_size: The samples per batch, if `noise` is positive.
        seed: The seed of the matrices and targets.
    """
    agents = validate_integer(agents, "agents")
    p, q = validate_integer(upper_size, "upper_size"), validate_integer(lower_size, "lower_size")
    scale, rng = validate_scalar(heterogeneity, "heterogeneity"), np.random.default_rng(seed)

    def draw_normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape)[None] + scale * rng.normal(size=(agents, *shape))

    def draw_hessians(count: int) -> np.ndarray:
        bases = np.linalg.qr(rng.normal(size=(count, q, q))).Q
        return bases * rng.uniform(0, 2, size=(count, 1, q)) @ bases.mT

    a = np.eye(q) + draw_hessians(1) + scale * draw_hessians(agents)
    b, c, d, e = draw_normal(q, p) / np.sqrt(p), draw_normal(q), draw_normal(p), draw_normal(q)

    # y*(x) = jacobian @ x + intercept
    jacobian, intercept = (np.linalg.solve(a.mean(0), term.mean(0)) for term in (b, c))
    x = np.linalg.solve(
        jacobian.T @ jacobian + _RIDGE * np.eye(p),
        jacobian.T @ (e.mean(0) - intercept) + _RIDGE * d.mean(0),
    )

    def build_source(params: Any) -> Shards | Stream:
        if validate_scalar(noise, "noise"):
            return Stream(_sample_parameters, (params, np.full(agents, float(noise))), batch_size)
        return Shards.stacked(jax.tree.map(lambda v: v[:, None], params), batch_size=None)

    data = build_source(_UpperSample(d, e)), build_source(_LowerSample(a, b, c))
    problem = Problem(_compute_upper_loss, _compute_lower_loss, np.zeros(p), np.zeros(q), *data)
    return Solved(problem, x, jacobian @ x + intercept)


def _compute_upper_loss(x: Array, y: Array, sample: _UpperSample) -> Array:
    return (
        jnp.sum((y - sample.y_target) ** 2) / 2 + _RIDGE * jnp.sum((x - sample.x_target) ** 2) / 2
    )


def _compute_lower_loss(x: Array, y: Array, sample: _LowerSample) -> Array:
    hessian_y = jnp.dot(sample.hessian, y, precision="highest")
    linear_term = jnp.dot(sample.coupling, x, precision="highest") + sample.offset
    return jnp.sum(y * (hessian_y / 2 - linear_term))


def _sample_parameters(key: PRNGKeyArray, params: tuple[Any, Array]) -> _UpperSample | _LowerSample:
    """Return an agent's parameters, with Gaussian noise added to the vectors."""
    means, noise = params
    keys = jax.random.split(key, len(means))
    return means._make(
        v + noise * jax.random.normal(k, v.shape, v.dtype) if v.ndim == 1 else v
        for v, k in zip(means, keys, strict=True)
    )
