"""Tolls on Braess's network with a bypass, checked against a search by SciPy."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.optimize
from jaxtyping import Array, ArrayLike

from ... import problems
from ..figures import save_figure
from .application_figures import plot_tolls
from .task import Task

ROUTE_NAMES = "north", "south", "shortcut", "bypass"
# The links are the bridge, the north road, the south road, the tunnel, the shortcut and the bypass.
# Times are in minutes, and flows in thousands of vehicles per hour.
ROADS = problems.Roads(
    routes=np.array(
        [[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0], [1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 1]]
    ),
    free_times=np.array([4, 24, 26, 4, 2, 40]),
    slopes=np.array([6, 1, 1, 5, 1, 2]),
)
TOLLED_LINKS = {"bridge": 0, "shortcut": 4}
_DEMAND_RANGE, _MAX_GRID_TOLL = (1, 9), 16
# The grid has fewer tolls if there are many agents, so that it solves about this many equilibria.
_GRID_SIZE_RANGE, _GRID_EQUILIBRIA = (5, 33), 25_000


def build_task(agents: int, seed: int = 0) -> Task:
    """Return the task for `agents` periods, whose demands are drawn uniformly with `seed`."""
    demands, links = (
        np.random.default_rng(seed).uniform(*_DEMAND_RANGE, agents),
        [*TOLLED_LINKS.values()],
    )
    title = "Tolls on Braess's network with a bypass"

    def compute_minutes(tolls: ArrayLike) -> float:
        return _compute_mean_time(solve_equilibria(demands, tolls))

    @functools.cache
    def search_tolls() -> tuple[pd.DataFrame, Any]:
        size = np.clip(math.isqrt(_GRID_EQUILIBRIA // agents), *_GRID_SIZE_RANGE)
        axes = [np.linspace(0, _MAX_GRID_TOLL, size)] * len(links)
        grid = pd.MultiIndex.from_product(axes, names=[*TOLLED_LINKS]).to_frame(index=False)
        minutes = np.array([*map(compute_minutes, grid.to_numpy())])
        start, bounds = grid.to_numpy()[minutes.argmin()], [(0, None)] * len(links)
        best = scipy.optimize.minimize(compute_minutes, start, method="Nelder-Mead", bounds=bounds)
        return grid.assign(minutes=minutes), best

    def compute_scores(x: Array, y: Array) -> dict[str, Any]:
        best, optimal_flows = search_tolls()[1], solve_equilibria(demands, 0, slope_factor=2)
        # A driver delays the others on a link by its slope times its flow.
        marginal_costs = (ROADS.slopes * (optimal_flows.mean(axis=0) @ ROADS.routes))[links]
        return {
            "tolls": dict(zip(TOLLED_LINKS, x.tolist(), strict=True)),
            "unused_routes": int(np.sum(y == 0)),
            "minutes": compute_minutes(x),
            "minutes_of_no_tolls": compute_minutes(0),
            "minutes_of_marginal_cost_tolls": compute_minutes(marginal_costs),
            "minutes_of_system_optimum": _compute_mean_time(optimal_flows),
            "minutes_of_scipy": float(best.fun),
            "tolls_of_scipy": dict(zip(TOLLED_LINKS, best.x.tolist(), strict=True)),
        }

    def save_figures(x: Array, y: Array, output_directory: Path) -> None:
        table = pd.DataFrame({"agent": range(agents), "demand": demands})
        table[[*ROUTE_NAMES]] = np.asarray(y)
        grid, best = search_tolls()
        figure = plot_tolls(grid, np.asarray(x), best.x, table, title)
        save_figure(figure, table, output_directory / "flows")

    return Task(
        title=title,
        problem=problems.tolls(ROADS, demands, links),
        steps=2000,
        upper_step=0.2,
        lower_step=0.04,
        curvature=(1.0, 18.0),
        compute_scores=compute_scores,
        save_figures=save_figures,
    )


def solve_equilibria(demands: np.ndarray, tolls: ArrayLike, slope_factor: float = 1) -> np.ndarray:
    """Return the route flows for each of `demands` under `tolls`, exactly and without JAX.

    With `slope_factor=2` each driver pays the marginal cost, which gives the system optimum.
    """
    routes, link_costs, slopes = ROADS.routes, ROADS.free_times.astype(float), ROADS.slopes
    link_costs[[*TOLLED_LINKS.values()]] += tolls
    factor = np.linalg.cholesky(slope_factor * (routes * slopes) @ routes.T)
    offset, ones = np.linalg.solve(factor, routes @ link_costs)[:, None], np.ones(len(routes))
    # Up to a constant, the potential is |(demand factor^T + offset) s|^2 / 2 for the route shares
    # s. Its minimizer on the simplex is proportional to a nonnegative least-squares solution.
    target = np.append(0 * ones, 1)
    shares = np.array(
        [scipy.optimize.nnls(np.vstack([v * factor.T + offset, ones]), target)[0] for v in demands]
    )
    return demands[:, None] * shares / shares.sum(axis=1, keepdims=True)


def _compute_mean_time(route_flows: np.ndarray) -> float:
    flows = route_flows @ ROADS.routes
    return float(np.sum(flows * (ROADS.free_times + ROADS.slopes * flows)) / route_flows.sum())
