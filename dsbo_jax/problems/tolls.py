"""Tolls on a road network whose drivers choose their own routes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from ..bilevel import prox
from ..bilevel.problem import Problem
from ..bilevel.variables import Private
from .linear import apply_weights


class Roads(NamedTuple):
    """Routes from one origin to one destination. A link's time is `free_time + slope * flow`.

    Attributes:
        routes: 1 where a route uses a link, and 0 elsewhere.
        free_times: The travel time of each link at zero flow.
        slopes: The increase of each link's travel time per unit of flow.
    """

    routes: Float[Any, "routes links"]
    free_times: Float[Any, " links"]
    slopes: Float[Any, " links"]


def tolls(roads: Roads, demands: ArrayLike, tolled_links: Sequence[int]) -> Problem:
    """Choose the tolls x >= 0 that minimize the mean travel time at the drivers' equilibrium.

        g_k = sum over links of (free_time + toll) v + slope v^2 / 2,   v = y_k @ routes
        f_k = sum over links of (free_time + slope v) v / mean(demands)

    An agent is a period, such as an hour of the day, and one vector of tolls serves all periods.
    Its private y_k has the flow on each route, is nonnegative, and sums to its demand. g is
    Beckmann's potential, so at its minimum no route in use costs more than another (Wardrop's
    equilibrium). Tolls are in units of time, and start at 0.

    Args:
        roads: The network.
        demands: The total flow of each agent.
        tolled_links: The index of the link that each entry of x applies to.
    """
    routes, free_times, slopes = roads = Roads(*(np.asarray(v, float) for v in roads))
    demands, links = np.asarray(demands, float), np.asarray(tolled_links)
    if routes.ndim != 2 or not routes.shape[1:] == free_times.shape == slopes.shape:
        raise ValueError(
            "roads needs routes of the shape (routes, links), and free_times and slopes of the "
            f"shape (links,), but the shapes are {[v.shape for v in roads]}."
        )
    for name, values in (roads._asdict() | {"demands": demands}).items():
        if not np.all(np.isfinite(values) & (values >= 0)):
            raise ValueError(f"{name} must be finite and at least 0, but is {values}.")
    if demands.ndim != 1 or not demands.any():
        raise ValueError(f"demands must be a vector with a positive entry, but is {demands}.")
    if links.ndim != 1 or not 0 < len(links) == len(set(links) & set(range(len(slopes)))):
        raise ValueError(
            f"tolled_links must hold distinct indices from 0 to {len(slopes) - 1}, but is {links}."
        )
    if np.linalg.matrix_rank((routes[1:] - routes[0]) * (slopes > 0)) < len(routes) - 1:
        raise ValueError(
            "Different route flows give the same flows on the links with a positive slope, so the "
            "equilibrium is not unique. Give each route a link of its own with a small slope."
        )
    return Problem(
        Partial(_compute_travel_time, roads, np.asarray(demands.mean())),
        Partial(_compute_potential, roads, routes[:, links.astype(int)]),
        x0=np.zeros(len(links)),
        y0=Private(np.zeros(len(routes))),
        projection=_clip_tolls,
        lower_prox=prox.Simplex(Private(demands, stacked=True)),
    )


def _compute_travel_time(roads: Roads, mean_demand: Array, x: Array, y: Array, _: None) -> Array:
    flows = apply_weights(y, roads.routes)
    return jnp.sum(flows * (roads.free_times + roads.slopes * flows)) / mean_demand


def _compute_potential(roads: Roads, tolled_routes: Array, x: Array, y: Array, _: None) -> Array:
    flows, payments = apply_weights(y, roads.routes), x * apply_weights(y, tolled_routes)
    return jnp.sum(flows * (roads.free_times + roads.slopes * flows / 2)) + payments.sum()


def _clip_tolls(x: Array) -> Array:
    return jnp.maximum(x, 0)
