"""Which leaves of a user's pytree are optimized, and their conversion to and from a `Vector`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, PyTree

from ..common.checks import is_traced
from ..common.trees import Container
from ..common.vectors import Vector, concatenate_blocks, split_vector
from .model_state import Role, get_nnx_types, get_role

# A leaf with at least this many entries is stored as its own block. Smaller leaves are cheaper to
# copy than to update and gossip in kernels of their own.
LARGE_LEAF_SIZE = 2**15


class Private(eqx.Module):
    """Marks a part of `x0` or `y0` of which each agent keeps its own copy, which is never sent.

    The losses receive the unwrapped value. Results hold unwrapped arrays with a leading agent axis.

    Attributes:
        value: Any pytree.
        stacked: Whether `value` has a leading agent axis, with each agent's initial value.
    """

    value: PyTree
    stacked: bool = eqx.field(default=False, static=True)


class Frozen(eqx.Module):
    """Marks a part of `x0` or `y0` that is never updated or sent.

    The losses and the results receive the unwrapped value.
    """

    value: PyTree


class ModelState(eqx.Module):
    """Marks a part of `x0` or `y0` that is updated by a loss and not by gradients.

    Such a loss returns the pair (value, new state). An `eqx.nn.State` or a Flax NNX variable needs
    no marker.
    """

    value: PyTree


def _is_marker(node: Any) -> bool:
    return isinstance(node, Private | Frozen | ModelState)


def convert_scalars(tree: PyTree) -> PyTree:
    """Convert the Python floats in `tree` to arrays. Those in an Equinox module are settings."""

    def convert_float(node: Any) -> Any:
        return np.asarray(node) if isinstance(node, float) else node

    def is_module(node: Any) -> bool:
        return isinstance(node, eqx.Module) and not _is_marker(node)

    return jax.tree.map(convert_float, tree, is_leaf=is_module)


def strip_markers(tree: PyTree, is_leaf: Callable[[Any], bool] = lambda node: False) -> PyTree:
    """Return `tree` with each `Private`, `Frozen` and `ModelState` replaced by its value.

    Markers inside a node for which `is_leaf` is true are kept.
    """
    return jax.tree.map(
        lambda node: strip_markers(node.value, is_leaf) if _is_marker(node) else node,
        tree,
        is_leaf=lambda node: _is_marker(node) or is_leaf(node),
    )


class _Leaf(NamedTuple):
    """A leaf of x0 or y0, with the properties that its ancestors give it.

    Attributes:
        is_nnx_attribute: Whether it is in an NNX module or state, but in no `nnx.Variable`.
    """

    path: str
    value: Any
    is_frozen: bool = False
    is_private: bool = False
    is_stacked: bool = False
    is_nnx_attribute: bool = False
    role: Role | None = None

    @property
    def is_optimized(self) -> bool:
        is_constant = self.is_frozen or self.is_nnx_attribute
        return eqx.is_inexact_array(self.value) and not is_constant and not self.role


def _list_leaves(tree: PyTree, name: str = "") -> list[_Leaf]:
    """Return the leaves of `tree`, with paths that start with `name`."""
    variables, parameters = get_nnx_types("Variable"), get_nnx_types("Param")
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, variables))
    # The arrays of a state from `nnx.as_pure` are parameters that have lost their `nnx.Param`.
    has_parameters = any(isinstance(node, parameters) for node in nodes)
    containers = get_nnx_types("Pytree", *(("State", "FlatState") if has_parameters else ()))
    special_types = Private, Frozen, ModelState, eqx.nn.State, *variables, *containers

    def visit_node(leaf: _Leaf) -> Iterator[_Leaf]:
        node = leaf.value
        if isinstance(node, Frozen):
            leaf = leaf._replace(is_frozen=True)
        elif isinstance(node, Private):
            is_stacked = node.stacked or leaf.is_stacked
            leaf = leaf._replace(is_private=True, is_stacked=is_stacked, is_nnx_attribute=False)
        elif isinstance(node, containers):
            leaf = leaf._replace(is_nnx_attribute=True)
        elif isinstance(node, ModelState):
            leaf = leaf._replace(role=Role.RETURNED)
        elif isinstance(node, (eqx.nn.State, *variables)):
            leaf = leaf._replace(role=leaf.role or get_role(node), is_nnx_attribute=False)
        for path, child in jax.tree.leaves_with_path(
            node, is_leaf=lambda child: child is not node and isinstance(child, special_types)
        ):
            suffix = jax.tree_util.keystr(path[_is_marker(node) :])
            child_leaf = leaf._replace(path=leaf.path + suffix, value=child)
            if child is not node and isinstance(child, special_types):
                yield from visit_node(child_leaf)
            else:
                yield child_leaf

    return list(visit_node(_Leaf(name, tree)))


def _find_bare_integers(node: Any, path: str, is_item: bool = False) -> Iterator[tuple[str, int]]:
    """Yield the path and value of each Python int that is an item of a dict, list or tuple.

    Modules, frozen parts and model state are skipped.
    """
    if isinstance(node, Private):
        yield from _find_bare_integers(node.value, path, is_item)
    elif type(node) is int and is_item:
        yield path, node
    elif not isinstance(node, (eqx.Module, *get_nnx_types("Pytree", "State", "Variable"))):
        is_container = isinstance(node, Mapping | list | tuple)
        has_items = is_container and not dataclasses.is_dataclass(node)
        for key, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
            if key:
                yield from _find_bare_integers(child, path + jax.tree_util.keystr(key), has_items)


def validate_initial_value(tree: PyTree, name: str, agent_count: int | None) -> None:
    """Raise ValueError unless `tree`, the argument `name`, is a valid initial value.

    With `agent_count=None`, the length of the agent axis of a stacked leaf is not checked.
    """
    for path, value in _find_bare_integers(tree, name):
        raise ValueError(
            f"{path} is the Python integer {value}, which cannot be optimized. Write {value}.0 to "
            f"optimize it, or dsbo.Frozen({value}) to keep it constant."
        )
    leaves = _list_leaves(tree, name)
    if not any(leaf.is_optimized and leaf.value.size for leaf in leaves):
        raise ValueError(
            f"{name} holds no floating-point number to optimize. Write 0.0 for 0, keep parameters "
            "out of Frozen, and in a Flax NNX module wrap them in nnx.Param."
        )
    for leaf in leaves:
        path, value = leaf.path, leaf.value
        if leaf.is_stacked and eqx.is_array(value):
            if not leaf.is_optimized:
                raise ValueError(
                    f"{path} is constant, so it cannot differ between agents. "
                    "Move it out of Private(..., stacked=True), or into the agents' data."
                )
            if value.ndim == 0 or agent_count not in (None, len(value)):
                raise ValueError(
                    f"{path} is stacked, so its first axis must hold the {agent_count} agents, "
                    f"but its shape is {value.shape}. Add that axis, or pass stacked=False."
                )
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu":
            canonical_dtype = jax.dtypes.canonicalize_dtype(value.dtype)
            if (overflowing := value[value.astype(canonical_dtype) != value]).size:
                raise ValueError(
                    f"{path} holds {overflowing[0]}, a number that {canonical_dtype} cannot hold. "
                    "Pass it as a Python int in dsbo.Frozen, or enable jax_enable_x64."
                )
        if leaf.is_optimized and jnp.iscomplexobj(value):
            raise ValueError(
                f"{path} is complex ({value.dtype}). Pass its real and imaginary parts as two "
                "leaves."
            )
        if leaf.is_optimized and not is_traced(value) and not np.isfinite(value).all():
            raise ValueError(f"{path} holds NaN or infinity. Pass finite initial values.")


def get_roles(tree: PyTree) -> tuple[Role | None, ...]:
    """Return the role of each leaf of `tree`."""
    return tuple(leaf.role for leaf in _list_leaves(tree))


def build_optimized_mask(tree: PyTree) -> PyTree:
    """Return `tree` without its markers, with each leaf replaced by whether it is optimized."""
    structure = jax.tree.structure(strip_markers(tree))
    return jax.tree.unflatten(structure, [leaf.is_optimized for leaf in _list_leaves(tree)])


def select_updated_indices(x0: PyTree, y0: PyTree, changed: Iterable[int]) -> tuple[int, ...]:
    """Return those of the leaf indices `changed`, into (x0, y0), whose leaves are not frozen."""
    leaves = [*_list_leaves(x0, "x0"), *_list_leaves(y0, "y0")]
    indices = tuple(sorted({index for index in changed if not leaves[index].is_frozen}))
    if private_paths := [leaves[index].path for index in indices if leaves[index].is_private]:
        raise ValueError(
            f"{private_paths[0]} is state that a loss changes, which all agents share. Move it out "
            "of Private, or use a layer with no running statistics."
        )
    return indices


def get_working_dtype(*trees: PyTree) -> np.dtype:
    """Return the dtype in which the variables `trees` are stored: float64 if a leaf has it."""
    leaves = (leaf for tree in trees for leaf in _list_leaves(tree) if leaf.is_optimized)
    has_float64 = any(leaf.value.dtype == np.float64 for leaf in leaves)
    return jax.dtypes.canonicalize_dtype(np.float64 if has_float64 else np.float32)


class _OptimizedLeaf(NamedTuple):
    """The description of a leaf that is stored in a `Vector`."""

    is_private: bool
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _StaticLeaf(NamedTuple):
    """A leaf that is not an array, such as an activation function."""

    value: Any


class Space(Container):
    """Converts one variable, x or y, between the user's pytree and a `Vector`.

    `Problem.spaces` holds the space of x and the space of y.
    """

    constants: list[Array]
    # One entry per leaf. None stands for the next array of `constants`.
    leaf_specs: tuple[_OptimizedLeaf | _StaticLeaf | None, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    def __init__(self, initial_value: PyTree, dtype: DTypeLike):
        specs: list[_OptimizedLeaf | _StaticLeaf | None] = []
        constants = []
        for leaf in _list_leaves(initial_value):
            if leaf.is_optimized:
                shape = leaf.value.shape[leaf.is_stacked :]
                leaf_dtype = jax.dtypes.canonicalize_dtype(leaf.value.dtype)
                specs.append(_OptimizedLeaf(leaf.is_private, shape, leaf_dtype))
            elif eqx.is_array(leaf.value):
                specs.append(None)
                constants.append(leaf.value)
            else:
                specs.append(_StaticLeaf(leaf.value))
        self.constants, self.leaf_specs, self.dtype = constants, tuple(specs), np.dtype(dtype)
        self.structure = jax.tree.structure(strip_markers(initial_value))

    def unpack(self, vector: Vector, *, constants: bool = True) -> PyTree:
        """Convert `vector` to the user's pytree. Each optimized leaf keeps the leading agent axis.

        Args:
            vector: A value with the shape of this variable, such as its gradient.
            constants: If true, the result is what a loss receives: each leaf has its own dtype, and
                the constant leaves are included, with no agent axis. If false, the constant leaves
                are None and the others have the dtype of `vector`, as suits `jax.tree.map` and
                `jax.vmap`.
        """
        return self.build_pytree(self.extract_arrays(vector), constants)

    def repack(self, tree: PyTree) -> Vector:
        """Convert `tree`, which has the form of a result of `unpack`, to a flat `Vector`.

        Constant leaves are ignored.
        """
        leaves = jax.tree.leaves(tree)
        if len(leaves) == len(self.leaf_specs):
            leaves = [leaf for _, leaf in self._select_optimized(leaves)]
        if len(leaves) != len(self._optimized_specs):
            raise ValueError(
                f"tree must have the structure {self.structure}, with or without its constant "
                f"leaves, but has {jax.tree.structure(tree)}."
            )
        shared: list[Array] = []
        private: list[Array] = []
        for spec, leaf in zip(self._optimized_specs, leaves, strict=True):
            shape = *leaf.shape[: leaf.ndim - len(spec.shape)], spec.size
            part = private if spec.is_private else shared
            part.append(jnp.asarray(leaf, self.dtype).reshape(shape))
        return Vector(concatenate_blocks(shared), concatenate_blocks(private))

    def pack(self, tree: PyTree, agent_count: int, name: str) -> Vector:
        """Convert the argument `name`, `tree`, to a vector whose shared part has no agent axis.

        A private leaf may be passed with or without its agent axis.
        """
        leaves, structure = jax.tree.flatten(strip_markers(convert_scalars(tree)))
        if structure != self.structure:
            raise ValueError(f"{name} must have the structure {self.structure}, not {structure}.")
        arrays = []
        for spec, leaf in self._select_optimized(leaves):
            shape = (agent_count, *spec.shape) if spec.is_private else spec.shape
            if jnp.shape(leaf) not in (spec.shape, shape):
                raise ValueError(
                    f"{name} has a leaf of shape {jnp.shape(leaf)}, but its expected shape is "
                    f"{shape}."
                )
            arrays.append(jnp.broadcast_to(leaf, shape))
        return self.repack(arrays)

    def split_blocks(self, vector: Vector) -> Vector:
        """Return `vector` with one block per large leaf, and one per run of small leaves."""

        def get_widths(sizes: list[int]) -> list[int]:
            groups = itertools.groupby(sizes, lambda size: size >= LARGE_LEAF_SIZE)
            widths = [n for is_large, run in groups for n in (run if is_large else [sum(run)])]
            # An empty leaf joins a neighboring block.
            return [width for width in widths if width] or widths

        return split_vector(vector, [get_widths(sizes) for sizes in self._leaf_sizes])

    def extract_arrays(self, vector: Vector) -> list[Array]:
        """Return the optimized leaves that `vector` stores, in leaf order and in its dtype."""
        actual = [sum(block.shape[-1] for block in part) for part in vector.get_blocks()]
        if actual != (expected := [sum(sizes) for sizes in self._leaf_sizes]):
            raise ValueError(
                f"vector has {actual} shared and private entries per agent, but this variable has "
                f"{expected}. Use problem.spaces[0] for x and problem.spaces[1] for y."
            )
        shared, private = map(_split_leaves, vector.get_blocks(), self._leaf_sizes)
        rows = [next(private if spec.is_private else shared) for spec in self._optimized_specs]
        pairs = zip(rows, self._optimized_specs, strict=True)
        return [row.reshape(row.shape[:-1] + spec.shape) for row, spec in pairs]

    def build_pytree(self, arrays: list[Array], constants: bool = True) -> PyTree:
        """Build the user's pytree from its optimized leaves `arrays`. See `unpack`."""
        optimized, constant_arrays = iter(arrays), iter(self.constants)

        def build_leaf(spec: _OptimizedLeaf | _StaticLeaf | None) -> Any:
            if isinstance(spec, _OptimizedLeaf):
                array, dtype = next(optimized), spec.dtype if constants else self.dtype
                is_typed = array.dtype == dtype and not getattr(array, "weak_type", False)
                return array if is_typed else array.astype(dtype)
            constant = next(constant_arrays) if spec is None else spec.value
            return constant if constants else None

        return self.structure.unflatten(map(build_leaf, self.leaf_specs))

    def build_private_mask(self) -> PyTree:
        """Return a pytree of whether each optimized leaf is private. Other leaves are None."""
        return self.structure.unflatten(getattr(v, "is_private", None) for v in self.leaf_specs)

    def size(self, *, private: bool) -> int:
        """Return the number of entries per agent in the private part, or in the shared part."""
        return sum(self._leaf_sizes[private])

    @property
    def entry_count(self) -> int:
        """The number of entries per agent, in both parts."""
        return sum(map(sum, self._leaf_sizes))

    def zeros(self) -> Vector:
        """Return one agent's vector of zeros, with no agent axis."""
        parts = (np.zeros(sum(sizes), self.dtype) if sizes else None for sizes in self._leaf_sizes)
        return Vector(*parts)  # type: ignore[arg-type]

    def count_agents(self, tree: PyTree) -> int:
        """Return the length of the agent axis of the private leaves of `tree`, or 1 with none."""
        pairs = self._select_optimized(jax.tree.leaves(tree))
        counts = (len(v) for spec, v in pairs if spec.is_private and np.ndim(v) > len(spec.shape))
        return max(counts, default=1)

    @property
    def _optimized_specs(self) -> list[_OptimizedLeaf]:
        return [spec for spec in self.leaf_specs if isinstance(spec, _OptimizedLeaf)]

    @property
    def _leaf_sizes(self) -> list[list[int]]:
        """The sizes of the shared leaves, and those of the private leaves."""
        specs = self._optimized_specs
        return [
            [v.size for v in specs if v.is_private == is_private] for is_private in (False, True)
        ]

    def _select_optimized(self, leaves: list[Any]) -> list[tuple[_OptimizedLeaf, Any]]:
        pairs = zip(self.leaf_specs, leaves, strict=False)
        return [(spec, leaf) for spec, leaf in pairs if isinstance(spec, _OptimizedLeaf)]


def _split_leaves(blocks: Iterable[Array], sizes: list[int]) -> Iterator[Array]:
    """Yield the columns of `blocks` in segments of `sizes`. No segment may span two blocks."""
    for block in blocks:
        count = sum(end <= block.shape[-1] for end in itertools.accumulate(sizes))
        # The gradient of a split is one concatenation. That of slices is a sum of padded arrays.
        yield from jax.lax.split(block, sizes[:count], block.ndim - 1) if count > 1 else [block]
        sizes = sizes[count:]
