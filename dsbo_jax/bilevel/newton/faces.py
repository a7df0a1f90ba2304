"""The optimality condition of g + r, where r is `lower_prox`, and its derivatives.

With step sizes t, y is optimal if the gradient mapping G = (y - prox(y - t grad_y g)) / t is 0.
The derivative of G in y is A = P H + (I - P) / t, where P is the derivative of the prox. Systems
with A or its transpose reduce to the symmetric M = P H P + P (I - P) / t. For bounds and L1, P is
the mask of the free entries, and M is H on the face that they span.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...common.consensus import ConsensusVector, Reductions, map_entries, maximum
from ...common.scalars import Flag, Scalar
from ...common.vectors import divide_or_zero, get_agent_mask
from ..lower_term import LowerTerm
from ..passes import LinearMap
from .preconditioner import Preconditioner, factorize_blocks

# The weight of the normal directions in M, in units of rounding. With 0, rounding would make its
# systems inconsistent.
_NORMAL_WEIGHT = 8
# The relative error from which a derivative of the prox counts as wrong.
_MAX_DERIVATIVE_ERROR = 0.01


@dataclasses.dataclass(frozen=True)
class ProximalMap:
    """The proximal gradient step of the pooled lower problem at one x.

    Attributes:
        step: t. It is 0 for the rows that pad the agent axis, so they never move.
    """

    term: LowerTerm
    x: ConsensusVector
    step: ConsensusVector
    sums: Reductions

    @classmethod
    def from_scale(
        cls, term: LowerTerm, x: ConsensusVector, scale: ConsensusVector, sums: Reductions
    ) -> "ProximalMap":
        """Return the map whose step sizes are about the inverse diagonal of H."""
        step = term.restrict_steps(scale * scale)
        private = jax.tree.map(lambda v: get_agent_mask(v, sums.agents) * v, step.private)
        return cls(term, x, ConsensusVector(step.shared, private), sums)

    def scale_steps(self, factor: Any) -> "ProximalMap":
        """Return the map with its step sizes times `factor`."""
        return dataclasses.replace(self, step=factor * self.step)

    def divide_by_step(self, v: ConsensusVector) -> ConsensusVector:
        """Return v / t."""
        return map_entries(divide_or_zero, v, self.step)

    def take_step(
        self, y: ConsensusVector, gradient: ConsensusVector
    ) -> tuple[ConsensusVector, ConsensusVector]:
        """Return the proximal gradient step from `y`, and the gradient mapping G there."""
        point, shift = self.decompose(self.x, y - self.step * gradient, self.step)
        return point, gradient + self.divide_by_step(shift)

    def compute_value(self, y: ConsensusVector) -> Scalar:
        """Return the agents' mean of r at the feasible `y`."""
        rows = next(map(len, jax.tree.leaves((self.x.private, y.private))), 1)
        values = self.term.compute_values(*(v.broadcast_to_agents(rows) for v in (self.x, y)))
        return values[: self.sums.agents].mean()

    def linearize(self, y: ConsensusVector, gradient: ConsensusVector) -> "ActiveFace":
        """Return the derivatives of the prox at the gradient step from `y`."""
        v = y - self.step * gradient
        _, pull_back, shift = jax.vjp(
            lambda x, v: self.decompose(x, v, self.step), self.x, v, has_aux=True
        )
        mapping = gradient + self.divide_by_step(shift)
        return ActiveFace(self, v, mapping, lambda u: pull_back(u)[1], lambda u: pull_back(u)[0])

    def decompose(
        self, x: ConsensusVector, v: ConsensusVector, step: ConsensusVector
    ) -> tuple[ConsensusVector, ConsensusVector]:
        """Return the prox of `v` and the shift, with the weight 1 / K on each private term."""
        private = jax.tree.map(lambda rows: rows / self.sums.agents, step.private)
        return self.term.decompose(x, v, ConsensusVector(step.shared, private))


class ActiveFace(NamedTuple):
    """The derivatives of the prox at one point.

    Attributes:
        stepped: y - t grad_y g, the argument of the prox.
        mapping: G at that point.
        project: Multiplies by P.
        pull_back_x: Multiplies by the transposed derivative in x.
    """

    proximal: ProximalMap
    stepped: ConsensusVector
    mapping: ConsensusVector
    project: LinearMap
    pull_back_x: LinearMap

    def reduce(self, multiply: LinearMap, normal_weight: Any = 0) -> LinearMap:
        """Return the product with M + `normal_weight` (I - P)^2 / t. `multiply` gives H v."""
        project, divide = self.project, self.proximal.divide_by_step
        weight = normal_weight + _NORMAL_WEIGHT * jnp.finfo(self.proximal.step.dtype).eps

        def multiply_reduced(v: ConsensusVector) -> ConsensusVector:
            tangent = project(v)
            normal = divide(v - tangent)
            if self.proximal.term.is_polyhedral:
                # P (I - P) is 0, and its rounding would hide the entries of low curvature.
                return project(multiply(tangent)) + weight * normal
            return project(multiply(tangent) + (1 - weight) * normal) + weight * normal

        return multiply_reduced

    def restrict_preconditioner(self, full: Preconditioner, damping: Any = 0) -> Preconditioner:
        """Return the preconditioner of M for H + `damping` / t, from the one of H."""
        if (blocks := full.blocks) is None:
            return Preconditioner(map_entries(jnp.sqrt, self.proximal.step))

        def multiply_damped(v: ConsensusVector) -> ConsensusVector:
            return map_entries(jnp.matvec, blocks, v) + damping * self.proximal.divide_by_step(v)

        return factorize_blocks(jax.vmap(self.reduce(multiply_damped, 1)), full.scale)

    def expand_adjoint(
        self, multiply: LinearMap, reduced: ConsensusVector, target: ConsensusVector
    ) -> ConsensusVector:
        """Return the w with A^T w = `target`, given the solution of M v = P `target`."""
        z = self.project(reduced)
        return z + self.proximal.step * (target - multiply(z))

    def has_wrong_derivative(self) -> Flag:
        """Return whether P changes the prox along the normal, where it must be constant."""
        proximal, v = self.proximal, self.stepped
        x, step, sums = proximal.x, proximal.step, proximal.sums
        shift = proximal.decompose(x, v, step)[1]

        def follow_normal(distance: Array) -> Array:
            point = proximal.decompose(x, v + distance * shift, (1 + distance) * step)[0]
            return sums.dot(point, proximal.divide_by_step(shift))

        size = maximum(abs(shift), jnp.finfo(v.dtype).eps ** 0.5 * abs(v))
        limit = _MAX_DERIVATIVE_ERROR * sums.dot(size, proximal.divide_by_step(size))
        return jnp.abs(jax.grad(follow_normal)(jnp.zeros((), v.dtype))) > limit
