"""The terms of `lower_prox` as one function of every agent's `Vector`s."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..common.consensus import ConsensusVector
from ..common.trees import Container
from ..common.vectors import Vector, pack_vectors, reshape_by_agent, split_vectors_like
from .prox import L1, Box, Projection, Simplex, Term
from .variables import Private, Space, strip_markers


class LowerTerm(Container):
    """r(x, y), which each agent adds to its lower loss. Every method is differentiable.

    The arguments of a method are all `Vector`s or all `ConsensusVector`s.

    Attributes:
        terms: A prefix of y, with a `Term` or None for each leaf.
    """

    terms: PyTree
    spaces: tuple[Space, Space]

    @property
    def has_projection(self) -> bool:
        """Whether a term is the user's own projection."""
        return any(isinstance(v, Projection) for v in jax.tree.leaves(self.terms, is_leaf=_is_term))

    @property
    def is_polyhedral(self) -> bool:
        """Whether every prox is piecewise linear, so that its derivative is a projector."""
        terms = jax.tree.leaves(self.terms, is_leaf=_is_term)
        return all(isinstance(term, Box | L1 | Simplex | None) for term in terms)

    def decompose[V: (Vector, ConsensusVector)](self, x: V, v: V, step: V) -> tuple[V, V]:
        """Return the proximal point of `v`, and `v` minus that point. See `Term.decompose`.

        `step` must be a result of `restrict_steps`.
        """

        def decompose_agent(terms: PyTree, x: PyTree, v: PyTree, step: PyTree) -> list[PyTree]:
            def decompose_part(term: Term | None, v: PyTree, step: PyTree) -> Any:
                if term is None or not jax.tree.leaves(v):
                    return v, jax.tree.map(jnp.zeros_like, v)
                return term.decompose(x, v, step)

            pairs = _map_terms(decompose_part, terms, v, step)
            point = _map_terms(lambda _, pair: pair[0], terms, pairs)
            return [point, _map_terms(lambda _, pair: pair[1], terms, pairs)]

        point, shift = self._map_vectors(decompose_agent, x, v, step)
        return point, shift

    def decompose_rows(self, x: Vector, y: Vector, is_consensus: bool = False) -> Any:
        """Call `decompose` on vectors that have no agent axis, to validate or hash the terms."""
        point: Any = jax.tree.map(lambda row: row[None], [x, y])
        point = [*map(ConsensusVector.from_vector, point)] if is_consensus else point
        return self.decompose(point[0], point[1], point[1])

    def apply_prox(self, x: Vector, y: Vector, step: Vector | ArrayLike) -> Vector:
        """Return each agent's minimizer over u of r(x, u) + |u - y|^2 / (2 `step`).

        `step` is a scalar, a scalar for each agent, or a result of `restrict_steps`. With 0, this
        projects `y` on the constraints.
        """
        if not isinstance(step, Vector):
            scalar = step
            step = y.map(lambda v: jnp.broadcast_to(reshape_by_agent(scalar, v), v.shape))
        return split_vectors_like(self.decompose(x, y, step)[0], y)

    def restrict_steps[V: (Vector, ConsensusVector)](self, step: V) -> V:
        """Return the largest step sizes up to `step` that are equal within each group or set."""

        def restrict_part(term: Term | None, step: PyTree) -> PyTree:
            return term.restrict_steps(step) if term and jax.tree.leaves(step) else step

        return self._map_vectors(
            lambda terms, _, v: [_map_terms(restrict_part, terms, v)], None, step
        )[0]

    def compute_values(self, x: Vector, y: Vector) -> Float[Array, " agents"]:
        """Return each agent's r(x, y), in which a constraint counts as 0."""

        def compute_value(index: Array, x: Vector, y: Vector) -> Array:
            terms, *point = self._unpack_agent(index, x, y)
            values = _map_terms(
                lambda term, y: term and term.compute_value(point[0], y), terms, point[1]
            )
            return sum(jax.tree.leaves(values), jnp.zeros((), self.spaces[1].dtype))

        return jax.vmap(compute_value)(jnp.arange(len(jax.tree.leaves(y)[0])), x, y)

    def validate(self, agent_count: int | None) -> None:
        """Raise ValueError unless the terms fit y, and all agents agree on the shared ones."""
        x_space, y_space = self.spaces
        for leaf in jax.tree.leaves(self.terms, is_leaf=_is_term):
            if not _is_term(leaf):
                raise ValueError(
                    f"lower_prox must hold terms of dsbo.prox, or None for a free part, but holds "
                    f"{leaf!r}. Wrap a projection in dsbo.prox.Projection."
                )
        is_private = y_space.build_private_mask()
        try:
            _map_terms(lambda *_: None, self.terms, is_private)
        except ValueError as error:
            raise ValueError(
                f"lower_prox must be one term, or a prefix of y0's structure {y_space.structure}, "
                f"with None for each free part. {error}"
            ) from error

        def validate_part(term: Term | None, flags: PyTree) -> None:
            if isinstance(term, Projection) and len(set(jax.tree.leaves(flags))) > 1:
                raise ValueError("A Projection in lower_prox cannot span shared and private parts.")

        _map_terms(validate_part, self.terms, is_private)
        for shape in _list_stacked_shapes(self.terms):
            if shape[:1] != (agent_count,):
                raise ValueError(
                    f"A stacked bound or weight in lower_prox must have the {agent_count} agents "
                    f"on its first axis, but has the shape {shape}."
                )

        x, y = x_space.zeros(), y_space.zeros()
        jax.eval_shape(lambda x, y: self.decompose_rows(x, y), x, y)
        try:
            jax.eval_shape(lambda x, y: self.decompose_rows(x, y, is_consensus=True), x, y)
        except ValueError as error:
            raise ValueError(
                "A term of lower_prox on a shared part of y must be the same for every agent, but "
                "it depends on a private part of x or on a stacked value. Make that part of y "
                "private, or the bound or weight shared."
            ) from error

    def _unpack_agent(self, index: Array, x: Vector | None, *vectors: Vector) -> list[PyTree]:
        """Return the terms of agent `index`, and its pytrees for `x` and for vectors like y."""

        def select_row(node: Any) -> Any:
            if not _is_stacked(node):
                return node
            # The rows that pad the agent axis copy the last agent.
            return jax.tree.map(lambda v: jnp.take(v, index, 0, mode="clip"), node.value)

        terms = strip_markers(jax.tree.map(select_row, self.terms, is_leaf=_is_stacked))
        x_space, y_space = self.spaces
        trees = (y_space.unpack(v, constants=False) for v in vectors)
        return [terms, None if x is None else x_space.unpack(x), *trees]

    def _map_vectors(
        self, function: Callable[..., list[PyTree]], x: Any, *vectors: Any
    ) -> list[Any]:
        """Return `function(terms, x, *vectors)` for every agent. Its results are like y."""
        cls = ConsensusVector if isinstance(vectors[0], ConsensusVector) else Vector
        arguments = pack_vectors([x, *vectors])
        shared, private = (
            [v and getattr(v, name) for v in arguments] for name in ("shared", "private")
        )
        shared_axis = None if cls is ConsensusVector else 0

        def map_agent(index: Array, shared: list[Any], private: list[Any]) -> Any:
            x_vector, *others = map(Vector, shared, private)
            trees = self._unpack_agent(index, x and x_vector, *others)
            results = [self.spaces[1].repack(tree) for tree in function(*trees)]
            return [v.shared for v in results], [v.private for v in results]

        rows = jax.tree.leaves(private if cls is ConsensusVector else arguments)
        indices = jnp.arange(len(rows[0]) if rows else 1)
        parts = jax.vmap(map_agent, (0, shared_axis, 0), (shared_axis, 0))(indices, shared, private)
        return [*map(cls, *parts)]


def _is_term(node: Any) -> bool:
    return node is None or isinstance(node, Term)


def _is_stacked(node: Any) -> bool:
    return isinstance(node, Private) and node.stacked


def _map_terms(function: Callable[..., Any], terms: PyTree, *trees: PyTree) -> PyTree:
    """Apply `function` to each term or None, and to the subtrees of `trees` that it covers."""
    return jax.tree.map(function, terms, *trees, is_leaf=_is_term)


def normalize_terms(lower_prox: PyTree) -> PyTree:
    """Return `lower_prox` without the markers that it copies from y0, or None if it has no term."""

    terms = strip_markers(lower_prox, is_leaf=lambda node: isinstance(node, Term))
    return terms if jax.tree.leaves(terms, is_leaf=lambda node: isinstance(node, Term)) else None


def count_stacked_agents(terms: PyTree) -> int | None:
    """Return the number of agents for which `terms` holds stacked values, or None with none."""
    return next((shape[0] for shape in _list_stacked_shapes(terms) if shape), None)


def _list_stacked_shapes(terms: PyTree) -> list[tuple[int, ...]]:
    nodes = filter(_is_stacked, jax.tree.leaves(terms, is_leaf=_is_stacked))
    return [leaf.shape for leaf in jax.tree.leaves([*nodes])]
