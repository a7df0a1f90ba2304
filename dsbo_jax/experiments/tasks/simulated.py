"""The tasks with simulated data."""

import numpy as np

from ... import problems
from ...bilevel.data import Shards
from .task import Task


def build_policy_task(agents: int, seed: int = 0) -> Task:
    """Build policy evaluation on the paper's random chain, with 100 states and 5 features."""
    chain = problems.random_chain(agents, seed=seed)
    problem, optimum, _ = problems.policy_evaluation(*chain)
    return Task(
        title="Policy evaluation on a random chain of 100 states",
        problem=problem,
        exact_problem=problems.policy_evaluation(*chain, batch_size=None).problem,
        steps=10_000,
        self_tuning_steps=10_000,
        upper_step=0.01,
        lower_step=0.1,
        compute_scores=lambda x, y: {"squared_distance": float(np.sum((x - optimum) ** 2))},
    )


def build_portfolio_task(agents: int, seed: int = 0) -> Task:
    """Build a portfolio of ten assets, with 200 periods of simulated returns for each agent."""
    returns = problems.random_returns(agents, seed=seed)
    return Task(
        title="Risk-averse portfolio on simulated returns",
        problem=problems.portfolio(Shards.stacked(returns, batch_size=4), returns.shape[-1]),
        upper_step=0.02,
        lower_step=0.1,
        compute_scores=lambda x, y: {
            "mean_return": float(y),
            "downside_risk": float(np.exp(x.log_risk)),
        },
    )
