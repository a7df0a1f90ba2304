"""The pooled losses and their derivatives, each computed in one pass over the rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..common.consensus import ConsensusVector, Reductions
from ..common.costs import record_cost
from ..common.devices import Layout
from .chunks import ChunkReader
from .losses import build_levels
from .lower_term import LowerTerm
from .problem import Problem
from .programs import supports_forward_mode
from .rounding import EffectiveEpsilon

LinearMap = Callable[[ConsensusVector], ConsensusVector]


class LossValue(NamedTuple):
    """A pooled loss at one point.

    Attributes:
        magnitude: The mean of the rows' absolute losses, which sets the rounding of `value`.
        grad_x: The gradient in x. It is None for the lower loss.
    """

    value: Float[Array, ""]
    magnitude: Float[Array, ""]
    grad_y: ConsensusVector
    grad_x: Any = None

    def add_term(self, value: Float[Array, ""], grad_y: ConsensusVector) -> "LossValue":
        """Return the loss plus a term with that value and gradient."""
        magnitude = self.magnitude + jnp.abs(value)
        return LossValue(self.value + value, magnitude, self.grad_y + grad_y, self.grad_x)


class LinearTerms(NamedTuple):
    """Terms that are added to the losses, and are linear in (x, y) minus the anchor.

    Attributes:
        upper_x: The gradient in x of the term of f.
        upper_y: The gradient in y of the term of f.
        lower_y: The gradient in y of the term of g.
        upper_value: The term of f at the anchor.
    """

    anchor_x: ConsensusVector
    anchor_y: ConsensusVector
    upper_x: ConsensusVector
    upper_y: ConsensusVector
    lower_y: ConsensusVector
    upper_value: Float[Array, ""]

    @classmethod
    def init(cls, x: ConsensusVector, y: ConsensusVector) -> "LinearTerms":
        """Return terms of 0, with the anchor (x, y)."""
        return cls(x, y, x.full(0), y.full(0), y.full(0), jnp.zeros((), x.dtype))


@dataclasses.dataclass(frozen=True)
class Passes:
    """Derivatives of f and g. H is the Hessian of g in y, and J its mixed derivative.

    Attributes:
        resolution: The relative rounding of x and y in the losses.
        sums: Reductions over the entries of x or y.
        uses_forward_mode: Whether products are forward over reverse, or else reverse over reverse.
        lower_term: The `lower_prox` of the problem. No pass includes it.
        is_counted: Whether the passes are a solver's, and so enter its costs.
        terms: The linear terms that are added to the losses.
    """

    upper: ChunkReader
    lower: ChunkReader
    resolution: EffectiveEpsilon
    sums: Reductions
    uses_forward_mode: bool
    lower_term: LowerTerm | None
    is_counted: bool = False
    terms: tuple[LinearTerms, ...] = ()

    @classmethod
    def from_problem(
        cls, problem: Problem, layout: Layout, key: PRNGKeyArray, sample_count: int = 1
    ) -> Self:
        """Return uncounted passes over all rows, or over `sample_count` samples of a simulator."""
        upper, lower = (
            ChunkReader(v, layout, key, sample_count) for v in build_levels(problem, layout)
        )
        resolution, sums = EffectiveEpsilon.from_problem(problem), Reductions(layout.agents)
        return cls(
            upper, lower, resolution, sums, supports_forward_mode(lower.level), problem.lower_term
        )

    def compute_upper(self, x: ConsensusVector, y: ConsensusVector) -> LossValue:
        """Return f and its gradients."""
        differentiate = jax.value_and_grad(self.upper.compute_loss, (1, 0), has_aux=True)
        values, (grad_y, grad_x) = self.upper.sum_chunks(lambda batch: differentiate(x, y, batch))
        self._record_cost(self.upper, (x, y), scalar_count=2)
        loss = LossValue(values[0], values[1], grad_y, grad_x)
        for terms in self.terms:
            change = self.sums.dot(terms.upper_x, x - terms.anchor_x) + terms.upper_value
            loss = loss.add_term(
                change + self.sums.dot(terms.upper_y, y - terms.anchor_y), terms.upper_y
            )
            loss = loss._replace(grad_x=loss.grad_x + terms.upper_x)
        return loss

    def compute_lower(self, x: ConsensusVector, y: ConsensusVector) -> LossValue:
        """Return g and its gradient in y."""
        grad_y, values = self.lower.sum_chunks(
            lambda batch: self._compute_lower_gradient(x, y, batch)
        )
        self._record_cost(self.lower, y, scalar_count=2)
        loss = LossValue(values[0], values[1], grad_y)
        for terms in self.terms:
            loss = loss.add_term(self.sums.dot(terms.lower_y, y - terms.anchor_y), terms.lower_y)
        return loss

    def add_terms(self, terms: LinearTerms) -> Self:
        """Return the passes for the losses plus `terms`."""
        return dataclasses.replace(self, terms=(*self.terms, terms))

    def linearize_lower(self, x: ConsensusVector, y: ConsensusVector) -> LinearMap:
        """Return the function from v to H v."""

        def linearize_chunk(batch: Any) -> LinearMap:
            def compute_gradient(y: ConsensusVector) -> ConsensusVector:
                return self._compute_lower_gradient(x, y, batch)[0]

            if self.uses_forward_mode:
                return jax.linearize(compute_gradient, y)[1]
            pull_back = jax.vjp(compute_gradient, y)[1]
            return lambda v: pull_back(v)[0]

        # If the rows fit one chunk, what does not depend on v is computed once.
        is_cached = isinstance(self.lower.chunk_count, int) and self.lower.chunk_count == 1
        multiply = self.lower.sum_chunks(linearize_chunk) if is_cached else None

        def multiply_hessian(v: ConsensusVector) -> ConsensusVector:
            self._record_cost(self.lower, v, product_count=1)
            if multiply is not None:
                return multiply(v)
            return self.lower.sum_chunks(lambda batch: linearize_chunk(batch)(v))

        return multiply_hessian

    def multiply_block(
        self, x: ConsensusVector, y: ConsensusVector, block: ConsensusVector
    ) -> ConsensusVector:
        """Return H v for each v on the first axis of `block`, in one pass."""
        count = len(jax.tree.leaves(block)[0])
        self._record_cost(self.lower, block, product_count=count)
        return jax.vmap(dataclasses.replace(self, is_counted=False).linearize_lower(x, y))(block)

    def compute_coupling(
        self, x: ConsensusVector, y: ConsensusVector, z: ConsensusVector
    ) -> ConsensusVector:
        """Return J z."""

        def multiply_chunk(batch: Any) -> ConsensusVector:
            if self.uses_forward_mode:
                compute_gradient = jax.grad(self.lower.compute_loss, has_aux=True)
                return jax.jvp(lambda y: compute_gradient(x, y, batch)[0], (y,), (z,))[1]
            return jax.vjp(lambda x: self._compute_lower_gradient(x, y, batch)[0], x)[1](z)[0]

        self._record_cost(self.lower, x, product_count=1)
        return self.lower.sum_chunks(multiply_chunk)

    def _compute_lower_gradient(
        self, x: ConsensusVector, y: ConsensusVector, batch: Any
    ) -> tuple[ConsensusVector, Any]:
        return jax.value_and_grad(self.lower.compute_loss, 1, has_aux=True)(x, y, batch)[::-1]

    def _record_cost(
        self, reader: ChunkReader, result_like: Any, scalar_count: int = 0, product_count: int = 0
    ) -> None:
        """Count a pass, and the sum over the agents of its result's shared entries."""
        if not self.is_counted:
            return
        record_cost(reader.count_samples(), samples=1)
        record_cost(hvps=product_count * self.sums.agents)
        vectors = result_like if isinstance(result_like, tuple) else (result_like,)
        if floats := scalar_count + sum(v.shared.size for v in vectors if v.shared is not None):
            self.sums.send(floats)
