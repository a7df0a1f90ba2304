"""The paper's Algorithm 1, with explicit matrices."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..bilevel.oracle import Oracle
from ..bilevel.problem import Problem
from ..common.checks import is_traced, validate_integer, validate_scalar
from ..common.vectors import Vector
from ..networks import Network
from ..networks.gossip import Gossip
from ..schedules import Setting
from .base import Step, ThreeSteps

MAX_STATE_BYTES = 2**31


class DenseState(NamedTuple):
    x: Vector
    y: Vector
    s: Vector
    h: Vector
    u: Float[Array, "agents p q"]
    v: Float[Array, "agents depth q q"]


class DenseDSBO(ThreeSteps):
    """Algorithm 1 of Yang, Zhang and Wang (2022) as published, for reference and small problems.

        x+   = W x - alpha (s - u q h)
        y+   = W y - gamma grad_y g
        s+   = (1 - beta) W s + beta grad_x f
        h+   = (1 - beta) W h + beta grad_y f
        u+   = (1 - beta) W u + beta J
        v_j+ = (1 - beta) W v_j + beta H,   j = 1..b, each from a fresh batch
        q    = Q_b / L,   Q_0 = I,   Q_j = I + (I - v_j / L) Q_(j-1)

    A state of more than 2 GiB is rejected.

    Args:
        upper_step: alpha, the step size of x. The bounds of `DSBO` apply.
        lower_step: gamma, the step size of y. The bounds of `DSBO` apply.
        averaging: beta, the weight of a new sample in the moving averages, at most 1.
        depth: b. The Neumann series q has a relative truncation error of (1 - mu / L)^(b + 1).
        smoothness: L, at least the largest curvature of g.
        convexity: mu, the smallest curvature of g. Each v_j starts at mu I.
    """

    depth: int = eqx.field(static=True)
    smoothness: Float[Array, ""]
    convexity: Float[Array, ""]

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        averaging: Setting,
        depth: int,
        smoothness: ArrayLike,
        convexity: ArrayLike,
    ):
        super().__init__(upper_step, lower_step, averaging)
        self.depth = validate_integer(depth, "depth")
        self.smoothness = validate_scalar(smoothness, "smoothness", positive=True)
        max_convexity = jnp.inf if is_traced(smoothness) else float(self.smoothness)
        self.convexity = validate_scalar(
            convexity, "convexity", positive=True, max_value=max_convexity
        )

    def init(self, x: Vector, y: Vector) -> DenseState:
        assert x.shared is not None and y.shared is not None  # noqa: PT018
        (agents, p), q = x.shared.shape, y.shared.shape[1]
        v = jnp.broadcast_to(self.convexity * jnp.eye(q), (agents, self.depth, q, q))
        return DenseState(x, y, s=x.zeros(), h=y.zeros(), u=jnp.zeros((agents, p, q)), v=v)

    def step(self, state: DenseState, t: Step, oracle: Oracle, network: Gossip) -> DenseState:
        alpha, beta, gamma = self.rates(t)
        fx, fy = oracle.upper_gradients(state.x, state.y)
        _, gy = oracle.lower_gradients(state.x, state.y)
        jacobians, _ = oracle.lower_matrices(state.x, state.y, draws=range(1, 2))
        _, hessians = oracle.lower_matrices(state.x, state.y, draws=range(2, 2 + self.depth))
        mixed = network.mix(state)
        implicit_term = _multiply_matrices(state.u, self._apply_neumann_series(state))
        return DenseState(
            x=mixed.x - alpha * (state.s - Vector(implicit_term)),
            y=mixed.y - gamma * gy,
            s=(1 - beta) * mixed.s + beta * fx,
            h=(1 - beta) * mixed.h + beta * fy,
            u=(1 - beta) * mixed.u + beta * jacobians[:, 0],
            v=(1 - beta) * mixed.v + beta * hessians,
        )

    def _apply_neumann_series(self, state: DenseState) -> Float[Array, "agents q"]:
        """Return q h, by applying the recursion for q to the vector `state.h`."""
        h = jnp.asarray(state.h.shared)
        smoothness = jnp.asarray(self.smoothness, h.dtype)

        def add_term(j: Array, series: Array) -> Array:
            return h + series - _multiply_matrices(state.v[:, j], series) / smoothness

        return jax.lax.fori_loop(0, self.depth, add_term, h) / smoothness

    def check(self, problem: Problem, network: Network) -> bool:
        x, y = problem.spaces
        if x.size(private=True) or y.size(private=True):
            raise ValueError(
                "DenseDSBO gossips whole matrices, so no part can be Private, but x0 has "
                f"{x.size(private=True):,} private entries and y0 has {y.size(private=True):,}. "
                "Use DSBO."
            )
        p, q = x.size(private=False), y.size(private=False)
        entry_count = network.agents * (2 * p + 2 * q + p * q + self.depth * q * q)
        if (state_bytes := entry_count * x.dtype.itemsize) > MAX_STATE_BYTES:
            raise ValueError(
                f"DenseDSBO's state would take {state_bytes / 2**30:,.1f} GiB of memory "
                f"({network.agents} agents, p = {p:,}, q = {q:,}, depth={self.depth}), and the "
                f"limit is {MAX_STATE_BYTES / 2**30:g} GiB. Use DSBO, which stores no matrix."
            )
        return False


def _multiply_matrices(
    matrices: Float[Array, "agents n q"], vectors: Float[Array, "agents q"]
) -> Float[Array, "agents n"]:
    return jnp.einsum("knq,kq->kn", matrices, vectors, precision="highest")
