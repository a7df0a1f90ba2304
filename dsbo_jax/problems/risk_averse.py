"""Maximizing a utility minus its downside risk."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from ..bilevel.data import Shards, Stream
from ..bilevel.problem import Problem
from ..common.checks import validate_integer, validate_scalar, wrap_as_pytree

Utility = Callable[[PyTree, PyTree], Any]


class Plan(NamedTuple):
    """The upper variable: the decision x, and log e, where e is its risk at the solution."""

    decision: PyTree
    log_risk: Float[Array, ""]


def risk_averse(
    utility: Utility,
    x0: PyTree,
    data: Shards | Stream,
    *,
    aversion: float = 0.5,
    order: float = 2.0,
    ridge: float = 1.0,
    risk: float = 1.0,
) -> Problem:
    """Maximize U - kappa (mean_k E (U - U_k)_+^p)^(1/p) - ridge |x|^2 / 2, where U = mean_k E U_k.

    The paper writes this with three levels. Two are enough, because M^(1/p) is the minimum over
    e > 0 of M / (p e^(p-1)) + (p - 1) e / p. With y standing for U:

        g = (y - U_k)^2 / 2
        f = -y + kappa ((y - U_k)_+^p / (p e^(p-1)) + (p - 1) e / p) + ridge |x|^2 / 2

    A solution's x is a `Plan`, and F is the negated objective.

    Args:
        utility: U_k, as `utility(x, sample)`.
        x0: The initial decision, any pytree.
        data: The samples, for both levels.
        aversion: kappa, in (0, 1].
        order: p, greater than 1.
        ridge: The weight of the penalty on x.
        risk: The initial e: an estimate of the risk, in the utility's units.
    """
    if (p := validate_scalar(order, "order")) <= 1:
        raise ValueError(f"order must be greater than 1, but is {order}.")
    utility = wrap_as_pytree(utility, "utility")
    kappa = validate_scalar(aversion, "aversion", positive=True, max_value=1)
    upper = Partial(_compute_upper_loss, utility, kappa, p, validate_scalar(ridge, "ridge"))
    initial_plan = Plan(x0, np.log(validate_scalar(risk, "risk", positive=True)))
    return Problem(upper, Partial(_compute_lower_loss, utility), initial_plan, 0.0, data, data)


def portfolio(returns: Shards | Stream, assets: int, **options: float) -> Problem:
    """Optimize long or short holdings whose utility is their return, using `risk_averse`.

    Args:
        returns: Samples that are vectors with a return for each asset.
        assets: The number of assets. The initial holdings are equal and sum to 1.
        **options: Keyword arguments for `risk_averse`.
    """
    assets = validate_integer(assets, "assets")
    return risk_averse(_compute_return, np.full(assets, 1 / assets), returns, **options)


def random_returns(
    agents: int, assets: int = 10, periods: int = 200, seed: int = 0
) -> Float[np.ndarray, "agents periods assets"]:
    """Simulate returns in percent, with a market factor and a separate regime for each agent."""
    rng = np.random.default_rng(seed)
    mean, exposure, volatility = rng.uniform(
        [[0.5], [0.2], [0.5]], [[1.5], [1.0], [2.0]], size=(3, assets)
    )
    regimes = 0.3 * rng.normal(size=(agents, 1, assets))
    market = rng.standard_t(5, size=(agents, periods, 1))
    return (
        mean + regimes + exposure * market + volatility * rng.normal(size=(agents, periods, assets))
    )


def _compute_return(holdings: Array, returns: Array) -> Array:
    return jnp.dot(holdings, returns, precision="highest")


def _compute_lower_loss(utility: Utility, x: Plan, y: Array, sample: PyTree) -> Array:
    return (y - utility(x.decision, sample)) ** 2 / 2


def _compute_upper_loss(
    utility: Utility, kappa: Array, p: Array, ridge: Array, x: Plan, y: Array, sample: PyTree
) -> Array:
    e = jnp.exp(x.log_risk)
    downside = jax.nn.relu(y - utility(x.decision, sample))
    risk = e * ((downside / e) ** p + p - 1) / p
    leaves = jax.tree.leaves(eqx.filter(x.decision, eqx.is_inexact_array))
    return -y + kappa * risk + ridge * sum(jnp.sum(leaf**2) for leaf in leaves) / 2
