"""Variables on which all agents agree exactly, so that their shared part is stored once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from .vectors import Vector, get_agent_mask


def map_entries(function: Callable[..., Array], *values: Any) -> "ConsensusVector":
    """Apply `function` elementwise. Scalars among `values` are passed unchanged."""
    like = next(v for v in values if isinstance(v, ConsensusVector))

    def map_part(name: str) -> Array | None:
        if getattr(like, name) is None:
            return None
        return function(
            *(getattr(v, name) if isinstance(v, ConsensusVector) else v for v in values)
        )

    return ConsensusVector(map_part("shared"), map_part("private"))


def map_parts(per_agent: Callable[..., Any], replicated: Callable[..., Any], *trees: Any) -> Any:
    """Apply `per_agent` to the private parts in `trees`, and `replicated` to all other arrays."""

    def map_node(*nodes: Any) -> Any:
        if not isinstance(nodes[0], ConsensusVector):
            return replicated(*nodes)
        shared, private = [node.shared for node in nodes], [node.private for node in nodes]
        return ConsensusVector(jax.tree.map(replicated, *shared), jax.tree.map(per_agent, *private))

    return jax.tree.map(map_node, *trees, is_leaf=lambda node: isinstance(node, ConsensusVector))


def _build_operator(
    function: Callable[..., Array], *, swapped: bool = False
) -> Callable[..., "ConsensusVector"]:
    return lambda *values: map_entries(function, *(values[::-1] if swapped else values))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ConsensusVector:
    """x, y or anything of their shape, as one point of the pooled problem.

    Operators work entry by entry, as on an array. A part that the problem lacks is None.

    Attributes:
        shared: The entries that every agent holds, bit for bit alike.
        private: Each agent's own entries.
    """

    shared: Shaped[Array, "... shared"] | None
    private: Shaped[Array, "agents ... private"] | None

    # Makes `array * vector` call __rmul__, for NumPy's arrays too.
    __array_ufunc__ = None
    __add__, __radd__ = _build_operator(jnp.add), _build_operator(jnp.add)
    __sub__, __rsub__ = _build_operator(jnp.subtract), _build_operator(jnp.subtract, swapped=True)
    __mul__, __rmul__ = _build_operator(jnp.multiply), _build_operator(jnp.multiply)
    __truediv__, __rtruediv__ = (
        _build_operator(jnp.divide),
        _build_operator(jnp.divide, swapped=True),
    )
    __neg__, __abs__ = _build_operator(jnp.negative), _build_operator(jnp.abs)
    __lt__, __le__ = _build_operator(jnp.less), _build_operator(jnp.less_equal)
    __gt__, __ge__ = _build_operator(jnp.greater), _build_operator(jnp.greater_equal)
    __and__, __rand__ = _build_operator(jnp.logical_and), _build_operator(jnp.logical_and)
    __or__ = _build_operator(jnp.logical_or)
    __invert__ = _build_operator(jnp.logical_not)

    @classmethod
    def from_vector(cls, vector: Vector) -> "ConsensusVector":
        """Return the point that the agents' copies in `vector` agree on."""
        return cls(None if vector.shared is None else vector.shared[0], vector.private)

    def broadcast_to_agents(self, agents: int) -> Vector:
        """Return a `Vector` with a copy of the shared entries for each of `agents` agents."""
        if self.shared is None:
            return Vector(None, self.private)
        shape = *self.shared.shape[:-1], agents, self.shared.shape[-1]
        return Vector(jnp.broadcast_to(self.shared[..., None, :], shape), self.private)

    def full(self, value: ArrayLike) -> "ConsensusVector":
        """Return a vector of this shape and dtype, filled with `value`."""
        return map_entries(jnp.full_like, self, value)

    def equals(self, other: Any) -> "ConsensusVector":
        """Return a mask of the entries that equal those of `other`."""
        return map_entries(jnp.equal, self, other)

    @property
    def dtype(self) -> Any:
        """The dtype of the entries."""
        return jax.tree.leaves(self)[0].dtype


where, minimum, maximum = (
    _build_operator(jnp.where),
    _build_operator(jnp.minimum),
    _build_operator(jnp.maximum),
)


@dataclasses.dataclass(frozen=True)
class Reductions:
    """Sums and maxima over the entries of a `ConsensusVector`.

    Each agent can reduce a shared part alone. A private part takes a message from every agent.

    Attributes:
        agents: The number of agents. Any rows after theirs are padding.
        send: Called with the number of floats whenever the agents must combine values.
    """

    agents: int
    send: Callable[[int], None] = lambda floats: None

    def sum(self, v: ConsensusVector) -> Array:
        """Return the sum of the entries of `v`."""
        return self._reduce(v, jnp.sum, jnp.add)

    def max(self, v: ConsensusVector) -> Array:
        """Return the maximum of `v`, whose entries must be nonnegative."""
        return self._reduce(v, jnp.max, jnp.maximum)

    def any(self, v: ConsensusVector) -> Bool[Array, ""]:
        """Return whether any entry of `v` is true."""
        return self._reduce(v, jnp.any, jnp.logical_or)

    def dot(self, a: ConsensusVector, b: ConsensusVector) -> Float[Array, ""]:
        """Return the inner product of `a` and `b`."""
        return self.sum(a * b)

    def dot_rows(self, rows: ConsensusVector, v: ConsensusVector) -> Float[Array, " rows"]:
        """Return the inner product of `v` with each row, on the last axis but one of `rows`."""
        parts = [] if v.shared is None else [jnp.matmul(rows.shared, v.shared)]  # type: ignore[arg-type]
        if v.private is not None:
            per_agent = jnp.einsum("kmn,kn->km", rows.private, v.private)
            self.send(per_agent.shape[1])
            parts.append(
                jnp.where(get_agent_mask(per_agent, self.agents), per_agent, 0).sum(axis=0)
            )
        return functools.reduce(jnp.add, parts)

    def is_finite(self, v: ConsensusVector) -> Bool[Array, ""]:
        """Return whether every entry of `v` is finite."""
        return ~self.any(~map_entries(jnp.isfinite, v))

    def norm(self, v: ConsensusVector) -> Float[Array, ""]:
        """Return the Euclidean norm of `v`, scaled so that no square overflows or underflows."""
        max_entry = jnp.maximum(self.max(abs(v)), jnp.finfo(v.dtype).tiny)
        unit = v / max_entry
        return max_entry * jnp.sqrt(self.dot(unit, unit))

    def size(self, v: ConsensusVector) -> int:
        """Return the number of entries of `v`, without those of padding agents."""
        shared, private = (0 if part is None else part.shape[-1] for part in (v.shared, v.private))
        return shared + self.agents * private

    def _reduce(self, v: ConsensusVector, reduce: Any, combine: Any) -> Array:
        parts = [] if v.shared is None else [reduce(v.shared)]
        if v.private is not None:
            self.send(1)
            is_agent = get_agent_mask(v.private, self.agents)
            parts.append(reduce(jnp.where(is_agent, v.private, jnp.zeros((), v.dtype))))
        return functools.reduce(combine, parts)
