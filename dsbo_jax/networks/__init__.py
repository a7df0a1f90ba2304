"""Communication graphs and their mixing matrices. Every builder returns a `Network`."""

from .changes import (
    base_two,
    dropping_out,
    failing,
    offline,
    one_peer_exponential,
    pairwise,
    periodic,
)
from .graphs import complete, directed, exponential, from_graph, path, random, ring, star, torus
from .network import Network
from .polynomial import chebyshev

__all__ = [
    "Network",
    "base_two",
    "chebyshev",
    "complete",
    "directed",
    "dropping_out",
    "exponential",
    "failing",
    "from_graph",
    "offline",
    "one_peer_exponential",
    "pairwise",
    "path",
    "periodic",
    "random",
    "ring",
    "star",
    "torus",
]
