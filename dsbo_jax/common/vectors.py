"""The representation of a variable in a solver: arrays with one row per agent.

There are two layouts. A `Vector` is flat. A `BlockVector` stores the same columns in several
arrays, so that a large leaf of the user's pytree reaches the losses without a copy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .trees import Container

Blocks = tuple[Float[Array, "agents _"], ...]


class Vector(Container):
    """Every agent's copy of x, of y, or of a value with their shape.

    Vectors support addition and subtraction, and multiplication and division by a scalar or by one
    scalar per agent, so that a solver's step reads like its update rule. The entries are in the
    leaf order of the user's pytree. A part that the problem does not have is None.

    Attributes:
        shared: The entries on which the agents must agree.
        private: The entries that differ between agents. Gossip does not send or change them.
    """

    shared: Float[Array, "agents shared"] | None
    private: Float[Array, "agents private"] | None = None

    # Makes `array * vector` call __rmul__, for NumPy arrays too.
    __array_ufunc__ = None

    def map(self, function: Callable[..., Any], *others: "Vector") -> "Vector":
        """Apply `function` to the whole shared parts of this vector and `others`, then the private.

        The result is flat.
        """
        return jax.tree.map(function, *pack_vectors((self, *others)))

    def map_elementwise(self, function: Callable[..., Any], *others: "Vector") -> "Vector":
        """Apply an elementwise `function` to this vector and `others`, without joining blocks."""
        vectors = self, *others
        if like := next((v for v in vectors if isinstance(v, BlockVector)), None):
            vectors = tuple(split_vectors_like(v, like) for v in vectors)
        return jax.tree.map(function, *vectors)

    def map_blocks(
        self, shared: Callable[[Array], Any], private: Callable[[Array], Any]
    ) -> "Vector":
        """Apply `shared` to each block of the shared part, and `private` to each other block."""
        shared_blocks, private_blocks = self.get_blocks()
        return build_vector([*map(shared, shared_blocks)], [*map(private, private_blocks)])

    def get_blocks(self) -> tuple[Blocks, Blocks]:
        """Return the arrays that store the shared part, and those that store the private part."""
        shared, private = (() if part is None else (part,) for part in (self.shared, self.private))
        return shared, private

    def __add__(self, other: "Vector") -> "Vector":
        return self.map_elementwise(jnp.add, other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self.map_elementwise(jnp.subtract, other)

    def __neg__(self) -> "Vector":
        return self.map_elementwise(jnp.negative)

    def __mul__(self, factor: ArrayLike) -> "Vector":
        return self.map_elementwise(lambda block: reshape_by_agent(factor, block) * block)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "Vector":
        return self.map_elementwise(lambda block: block / reshape_by_agent(divisor, block))

    def zeros(self) -> "Vector":
        """Return a vector of zeros with this vector's shape."""
        return self.map_elementwise(jnp.zeros_like)

    def dot(self, other: "Vector") -> Float[Array, " agents"]:
        """Return each agent's inner product of this vector and `other`."""
        products = jax.tree.leaves(self.map_elementwise(jnp.multiply, other))
        return functools.reduce(jnp.add, (block.sum(axis=-1) for block in products))

    def norm(self) -> Float[Array, " agents"]:
        """Return each agent's Euclidean norm."""
        return jnp.sqrt(self.dot(self))


def concatenate_blocks(blocks: Sequence[Array]) -> Array | None:
    """Concatenate `blocks` along the last axis, or return None if there are none."""
    if len(blocks) > 1:
        return jnp.concatenate(blocks, axis=-1)
    return blocks[0] if blocks else None


class BlockVector(Vector):
    """A `Vector` whose parts are stored as consecutive blocks of columns.

    Its pytree structure differs from that of a flat vector, which `jax.tree.map` and `lax.cond`
    can observe. Only a solver for which `accepts_blocks` is true therefore receives one.
    """

    blocks: tuple[Blocks, Blocks]  # type: ignore[misc]

    # ClassVar removes the inherited dataclass fields.
    shared: ClassVar[Any] = property(lambda self: concatenate_blocks(self.blocks[0]))  # type: ignore[misc]
    private: ClassVar[Any] = property(lambda self: concatenate_blocks(self.blocks[1]))  # type: ignore[misc]

    def get_blocks(self) -> tuple[Blocks, Blocks]:
        return self.blocks


def build_vector(shared: Sequence[Array], private: Sequence[Array]) -> Vector:
    """Return the vector with these blocks. It is flat unless a part has more than one block."""
    if max(len(shared), len(private)) > 1:
        return BlockVector(blocks=(tuple(shared), tuple(private)))  # type: ignore[call-arg]
    return Vector(concatenate_blocks(shared), concatenate_blocks(private))


def split_vector(vector: Vector, widths: Sequence[Sequence[int]]) -> Vector:
    """Split the shared part of `vector` into `widths[0]` columns, the private into `widths[1]`."""

    def split_part(blocks: Blocks, part_widths: Sequence[int]) -> Sequence[Array]:
        if [block.shape[-1] for block in blocks] == list(part_widths):
            return blocks
        # The gradient of a split is one concatenation. That of slices is a sum of padded arrays.
        return jax.lax.split(jnp.concatenate(blocks, axis=-1), part_widths, blocks[0].ndim - 1)

    return build_vector(*map(split_part, vector.get_blocks(), widths))


def pack_vectors[Tree](tree: Tree) -> Tree:
    """Return `tree` with every `Vector` in it in the flat layout."""

    def pack_node(node: Any) -> Any:
        return Vector(node.shared, node.private) if isinstance(node, BlockVector) else node

    return jax.tree.map(pack_node, tree, is_leaf=is_vector)


def split_vectors_like[Tree](tree: Tree, like: Any) -> Tree:
    """Return `tree` with each `Vector` in the layout of the corresponding one in `like`.

    Only the shapes of the arrays in `like` are read.
    """

    def split_node(node: Any, template: Any) -> Any:
        if not isinstance(template, BlockVector):
            return pack_vectors(node)
        return split_vector(node, [[v.shape[-1] for v in part] for part in template.blocks])

    return jax.tree.map(split_node, tree, like, is_leaf=is_vector)


def accepts_blocks(component: Any) -> bool:
    """Return whether a solver or part declares `supports_blocks`.

    A declaration is not inherited across packages, because a user's subclass of a built-in solver
    may rely on the flat layout.
    """
    package = type(component).__module__.partition(".")[0]
    for cls in type(component).__mro__:
        if "supports_blocks" in vars(cls):
            return cls.__module__.partition(".")[0] == package and component.supports_blocks
    return False


def is_vector(node: Any) -> bool:
    """Return whether the pytree node `node` is a `Vector`."""
    return isinstance(node, Vector)


def zero_private_parts[Tree](tree: Tree) -> Tree:
    """Return `tree` with the private part of every `Vector` in it set to zero."""

    def zero_node(node: Any) -> Any:
        return node.map_blocks(lambda block: block, jnp.zeros_like) if is_vector(node) else node

    return jax.tree.map(zero_node, tree, is_leaf=is_vector)


def reshape_by_agent(factor: ArrayLike, like: Array) -> Array:
    """Convert `factor`, a scalar or one scalar per agent, to the dtype and rank of `like`."""
    factor = jnp.asarray(factor, like.dtype)
    return factor.reshape(factor.shape + (1,) * (like.ndim - factor.ndim))


def divide_or_zero(numerator: ArrayLike, denominator: Array) -> Array:
    """Return `numerator / denominator`, with 0 where `denominator` is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def make_irregular_rows(like: Float[Array, "agents n"]) -> Float[Array, "agents n"]:
    """Return one fixed pseudorandom row, repeated to the shape and dtype of `like`."""
    indices = jnp.arange(like.shape[1]) % 1009
    return jnp.broadcast_to(jnp.cos((indices**2 % 1009).astype(like.dtype)), like.shape)


def get_agent_mask(values: Array, agent_count: int) -> Array:
    """Return a mask of the first `agent_count` rows of `values`. Any later rows are padding."""
    return jnp.expand_dims(jnp.arange(len(values)) < agent_count, range(1, values.ndim))


def select_agents(mask: Any, on_true: Any, on_false: Any) -> Any:
    """Select each agent's rows from the pytree `on_true` or `on_false`, according to `mask`.

    With `mask=None`, return `on_true`.
    """
    if mask is None:
        return on_true
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(jnp.ndim(mask), a.ndim)), a, b),
        on_true,
        on_false,
    )


def compute_agent_mean(values: Array, agent_count: int) -> Array:
    """Return the mean of the first `agent_count` rows of `values`."""
    # Subtracting the first row makes the mean of equal rows exact.
    centered = jnp.where(get_agent_mask(values, agent_count), values - values[:1], 0)
    # On a CPU, a matrix product sums wide rows up to eight times faster than a reduction.
    if values[0].size >= 2**14 and jnp.issubdtype(centered.dtype, jnp.floating):
        ones = jnp.ones(len(values), centered.dtype)
        return values[0] + jnp.tensordot(ones, centered, 1, precision="highest") / agent_count
    return values[0] + centered.sum(axis=0) / agent_count


def take_rows(rows: Array, indices: ArrayLike) -> Array:
    """Return `rows[indices]` without bounds checks. `indices` must be in range and nonnegative."""
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
