"""The parts of `Composed`: their exactness and their communication cost."""

from functools import partial
from typing import Any

import jax
import networkx as nx
import numpy as np

import dsbo_jax as dsbo
from dsbo_jax import compressors, directions, estimators, exchanges, networks
from dsbo_jax.experiments import classification

from .default.tuning import get_data_path
from .timing import Rows

_RING, _TWO_BITS = networks.ring(8), compressors.Quantise(2)
_DIRECTED_GRAPH = nx.DiGraph([*nx.cycle_graph(8, nx.DiGraph).edges, (0, 3), (2, 6), (5, 1)])
_EXCHANGES = {
    "exact diffusion": (_RING, exchanges.ExactDiffusion()),
    "EXTRA": (_RING, exchanges.Extra()),
    "tracking": (_RING, exchanges.Tracking()),
    "tracking, one round": (_RING, exchanges.Tracking(1)),
    "local, 5 steps": (_RING, exchanges.Local(5)),
    "LEAD, 2 bits": (_RING, exchanges.Lead(_TWO_BITS)),
    "LEAD, random 20%": (_RING, exchanges.Lead(compressors.RandomK(0.2))),
    "BEER, 2 bits": (_RING, exchanges.Beer(_TWO_BITS)),
    "BEER, top 20%": (_RING, exchanges.Beer(compressors.TopK(0.2))),
    "server, half, 5 steps": (_RING, exchanges.Server(0.5, 5)),
    "push-pull, directed": (networks.directed(_DIRECTED_GRAPH), exchanges.PushPull()),
    "exact diffusion, one peer": (networks.one_peer_exponential(8), exchanges.ExactDiffusion()),
    "tracking, Base-2": (networks.base_two(8), exchanges.Tracking()),
    "tracking, Chebyshev": (networks.chebyshev(_RING, 3), exchanges.Tracking()),
    "exact diffusion, dropping out": (
        networks.dropping_out(_RING, 0.2),
        exchanges.ExactDiffusion(),
    ),
}


def measure_exactness() -> Rows:
    """Return the relative error of x in float32, with constant steps and heterogeneous agents."""
    problem, minimizer, _ = dsbo.problems.quadratic(8, heterogeneity=2)

    def measure_error(name: str, network: dsbo.Network, **parts: Any) -> dict[str, Any]:
        solver = dsbo.Composed(0.01, 0.03, **parts)
        x = dsbo.solve(problem, network, solver, steps=10**5, key=jax.random.key(0)).x
        return {"part": name, "error": np.linalg.norm(x - minimizer) / np.linalg.norm(minimizer)}

    return [
        *(
            measure_error(name, network, exchange=exchange)
            for name, (network, exchange) in _EXCHANGES.items()
        ),
        measure_error("finite differences", _RING, direction=directions.FiniteDifferences()),
        measure_error("STORM", _RING, estimator=estimators.Storm()),
    ]


def measure_communication() -> Rows:
    """Return costs and errors of tuning on a9a, sorted by label among 10 agents on a ring."""
    data = classification.load(get_data_path("a9a"), test=get_data_path("a9a.t"))
    task = classification.build_hyperparameter_task(data, 10, batch_size=64, by_label=True)
    solve = partial(dsbo.solve, task.problem, networks.ring(10), key=jax.random.key(0))
    minimum = float(dsbo.evaluate(task.problem, solve(tolerance=1e-6).x).value)

    def measure_parts(name: str, steps: int, **parts: Any) -> dict[str, Any]:
        solution = solve(dsbo.Composed(1.0, 0.03, **parts), steps=steps)
        costs = {cost: int(solution.history[cost][-1]) for cost in ("rounds", "bits_sent")}
        gap = task.evaluate_objective(solution.x, solution.y)["objective"] - minimum
        accuracy = 100 * task.scores(solution.x, solution.y)["test_accuracy"]
        return {"part": name, "steps": steps, **costs, "gap": gap, "accuracy": f"{accuracy:.2f}"}

    names = "exact diffusion", "LEAD, 2 bits", "BEER, 2 bits", "local, 5 steps"
    return [
        measure_parts("plain gossip", 5000, exchange=exchanges.Plain()),
        *(measure_parts(name, 5000, exchange=_EXCHANGES[name][1]) for name in names),
        measure_parts("plain batches", 30_000),
        measure_parts("SAGA", 30_000, estimator=estimators.Saga()),
        measure_parts("SARAH", 30_000, estimator=estimators.Sarah(30)),
    ]
