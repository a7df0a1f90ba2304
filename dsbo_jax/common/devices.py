"""The placement of agents on one device or on a mesh."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .checks import is_key, is_traced, is_under_transformation, validate_integer
from .explicit_axes import remove_explicit_axes
from .settings import use_library_settings
from .trees import replace_fields

_ALIGNMENT = 64
# An array with fewer columns is not worth sharding along a mesh's second axis.
MIN_SHARDED_WIDTH = 1024
# For each live object, by id: the cache key of its last placement, and the placed copy.
_PLACED: dict[int, tuple[Any, Any]] = {}
# A user context is part of the key of JAX's caches, so no trace is reused for another platform.
_MESH_PLATFORM = jax.make_user_context(None)


def get_platform() -> str:
    """Return the platform of the current computation: "cpu", "gpu" or "tpu".

    It is that of the layout inside `Layout.enter_mesh()`, else that of `jax.default_device` if
    one is set, else `jax.default_backend()`, which tests patch to emulate an accelerator.
    """
    device = jax.default_device.value
    return _MESH_PLATFORM.value or getattr(device, "platform", device) or jax.default_backend()


def copy_aligned(array: Any, rows: np.ndarray | None = None) -> Any:
    """Copy a NumPy `array`, or its `rows`, to an address at which JAX's CPU needs no other copy."""
    if not isinstance(array, np.ndarray):
        return array if rows is None else array[rows]
    shape = array.shape if rows is None else rows.shape + array.shape[1:]
    size = math.prod(shape) * array.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[start : start + size].view(array.dtype).reshape(shape)
    if rows is None:
        copy[...] = array
    else:
        # The default mode would fill a second buffer first.
        np.take(array, rows, axis=0, out=copy, mode="clip")
    return copy


def device_mesh(devices: int | None = None, *, per_agent: int = 1) -> Mesh:
    """Return a mesh for `solve`, of the devices of all hosts.

    Args:
        devices: The number of devices to use, from the first. None uses all of them.
        per_agent: The number of devices that share each agent's variables, along a second axis.
    """
    available, per_agent = jax.devices(), validate_integer(per_agent, "per_agent")
    count = len(available) if devices is None else validate_integer(devices, "devices")
    if count > len(available):
        raise ValueError(
            f"devices is {count}, but JAX has {len(available)}: {available}. Request fewer."
        )
    if count % per_agent:
        raise ValueError(f"per_agent is {per_agent}, which does not divide the {count} devices.")
    if per_agent == 1:
        return Mesh(available[:count], ("agents",))
    return Mesh(np.reshape(available[:count], (-1, per_agent)), ("agents", "model"))


def get_array_mesh(array: Any) -> Any:
    """Return the mesh of the sharding of `array`, or None if it has none."""
    return getattr(getattr(array, "sharding", None), "mesh", None)


class Padded(eqx.Module):
    """An array of `width` columns, zero-padded because an executable's results shard evenly."""

    array: Array
    width: int = eqx.field(static=True)


def remove_padding(tree: PyTree) -> PyTree:
    """Replace each `Padded` node of `tree` with its array, without the padding columns."""
    return jax.tree.map(
        lambda node: node.array[..., : node.width] if isinstance(node, Padded) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Padded),
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The assignment of agents to devices: in order, and equally many to each device.

    Indices after the last agent are padding. They copy that agent's data and initial values, have
    no edges, are never updated, and enter no mean or count. A mesh's second axis, the model axis,
    shards the columns of variables.

    Attributes:
        agents: The number of agents, without padding.
        mesh: The mesh, with Auto axes, or None for the default device.
        platform: The value of `get_platform()` inside `enter_mesh()`.
    """

    agents: int
    mesh: Mesh | None
    platform: str

    @classmethod
    def from_mesh(cls, mesh: Mesh | None, agents: int) -> "Layout":
        """Return the layout of `agents` agents on a user's `mesh`."""
        if mesh is None:
            return cls(agents, None, get_platform())
        if not isinstance(mesh, Mesh) or len(mesh.axis_names) not in (1, 2):
            raise ValueError(
                f"mesh must be a Mesh with one axis or two, like device_mesh(), but is {mesh}."
            )
        # With Auto axes the compiler shards the losses, which then need no annotations.
        return cls(agents, Mesh(mesh.devices, mesh.axis_names), mesh.devices.flat[0].platform)

    @property
    def agent_axis_size(self) -> int:
        """The number of devices along the agent axis."""
        return 1 if self.mesh is None else len(self.mesh.devices)

    @property
    def model_axis_size(self) -> int:
        """The number of devices that share an agent."""
        return 1 if self.mesh is None else self.mesh.size // self.agent_axis_size

    @property
    def padded_agent_count(self) -> int:
        """The length of an array's agent axis, padding included."""
        return -(-self.agents // self.agent_axis_size) * self.agent_axis_size

    @property
    def agent_indices(self) -> np.ndarray:
        """For each index of the padded agent axis, the agent whose data it holds."""
        return np.minimum(np.arange(self.padded_agent_count), self.agents - 1)

    @property
    def spans_hosts(self) -> bool:
        """Whether the mesh has devices of other processes."""
        return self.mesh is not None and self.mesh.is_multi_process

    def get_sharding(self, *, by_agent: bool) -> NamedSharding:
        """Return the partition of an array's first axis if `by_agent`, or else its replication."""
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec(*self.mesh.axis_names[:by_agent]))

    @contextlib.contextmanager
    def enter_mesh(self) -> Iterator[None]:
        """Enter the library's JAX settings, and this layout's platform and mesh."""
        with use_library_settings(), self._replace_context_mesh():
            if self.platform == get_platform():
                yield
            else:
                with _MESH_PLATFORM(self.platform):
                    yield

    def _replace_context_mesh(self) -> contextlib.AbstractContextManager[Any]:
        if not is_under_transformation():
            context_mesh = jax.sharding.get_abstract_mesh()
            if context_mesh.explicit_axes or (self.mesh is not None and not context_mesh.empty):
                return jax.set_mesh(self.mesh)
        elif self.mesh is not None:
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
        return contextlib.nullcontext()

    def place_cached[Owner](self, owner: Owner, place: Callable[[Owner, "Layout"], Owner]) -> Owner:
        """Return `place(owner, self)`, which stays on the devices for as long as `owner` lives.

        The arrays of `owner` must be private copies, so that nothing can modify them.
        """
        if is_under_transformation() or is_traced(owner):
            return place(owner, self)
        key = self, jax.enable_x64.value, jax.default_device.value
        if (entry := _PLACED.pop(id(owner), None)) is None:
            weakref.finalize(owner, _PLACED.pop, id(owner), None)
        placed = entry[1] if entry and entry[0] == key else place(owner, self)
        # `placed` may be `owner` itself, which the cache must not keep alive.
        _PLACED[id(owner)] = key, replace_fields(placed)
        return placed

    def shard_by_agent(self, tree: PyTree) -> PyTree:
        """Pad the agent axis of each array of `tree`, and give each device only its own shard."""
        return jax.tree.map(self._shard_array, tree)

    def _shard_array(self, array: Any) -> Any:
        owners, is_padded = self.agent_indices, len(array) == self.padded_agent_count
        if is_under_transformation():
            array = remove_explicit_axes(array)
            return self.constrain_by_agent(array if is_padded else array[owners])
        if self.mesh is None:
            if get_array_mesh(array) is not None:
                array = np.asarray(array)
            return jax.device_put(array if is_padded else array[owners])
        sharding = self.get_sharding(by_agent=True)
        if isinstance(array, jax.Array) and is_padded:
            return jax.device_put(array, sharding)
        host_array, shape = np.asarray(array), (self.padded_agent_count, *array.shape[1:])

        def read_shard(index: Any) -> np.ndarray:
            return host_array[owners[index[0]]]

        return jax.make_array_from_callback(shape, sharding, read_shard)

    def replicate(self, tree: PyTree, *, is_one_call: bool = False) -> PyTree:
        """Copy to every device the arrays of `tree` that are not yet on this layout's mesh.

        With `is_one_call` and no mesh, NumPy arrays are left for the jitted call to transfer.
        """

        def replicate_leaf(leaf: Any) -> Any:
            leaf = remove_explicit_axes(leaf)
            if self.mesh is None:
                # A scalar is transferred faster as an argument than on its own.
                is_copied = isinstance(leaf, np.ndarray) and leaf.ndim and not is_one_call
                return jnp.asarray(leaf) if is_copied else leaf
            # JAX copies a key to other hosts' devices only as an argument.
            if not eqx.is_array(leaf) or is_key(leaf) or get_array_mesh(leaf) == self.mesh:
                return leaf
            return jax.device_put(jnp.asarray(leaf), self.get_sharding(by_agent=False))

        convert = remove_explicit_axes if is_under_transformation() else replicate_leaf
        return jax.tree.map(convert, tree)

    def constrain_by_agent(self, tree: PyTree) -> PyTree:
        """Constrain the traced arrays of `tree` to be sharded along their agent axis."""
        return self._constrain_tree(tree, by_agent=True)

    def constrain_replicated(self, tree: PyTree) -> PyTree:
        """Constrain the traced arrays of `tree` to be replicated on every device."""
        return self._constrain_tree(tree, by_agent=False)

    def constrain_variable(self, array: Array, *, by_agent: bool) -> Array:
        """Shard a wide `array` along the model axis, and if `by_agent` along the agent axis."""
        if not self._shards_columns(array, by_agent):
            return self._constrain_tree(array, by_agent)
        assert self.mesh is not None
        axes: list[Any] = [None] * array.ndim
        axes[0] = self.mesh.axis_names[0] if by_agent else None
        axes[-1] = self.mesh.axis_names[1]
        return jax.lax.with_sharding_constraint(
            array, NamedSharding(self.mesh, PartitionSpec(*axes))
        )

    def constrain_output(self, array: Array, *, by_agent: bool) -> Array | Padded:
        """Apply `constrain_variable`, padding the columns to a multiple of `model_axis_size`."""
        width = array.shape[-1] if self._shards_columns(array, by_agent) else 0
        if not width % self.model_axis_size:
            return self.constrain_variable(array, by_agent=by_agent)
        return Padded(self.constrain_variable(self.pad_columns(array), by_agent=by_agent), width)

    def shard_large_leaves(self, tree: PyTree) -> PyTree:
        """Shard each large leaf of `tree` on its first axis that the model axis divides."""
        if self.model_axis_size == 1 or self.spans_hosts:
            return tree
        return jax.tree.map(self._shard_leaf, tree)

    def _shard_leaf(self, leaf: Any) -> Any:
        assert self.mesh is not None
        shape = getattr(leaf, "shape", ())
        axes = [axis for axis, size in enumerate(shape) if not size % self.model_axis_size]
        if not eqx.is_inexact_array(leaf) or leaf.size < MIN_SHARDED_WIDTH or not axes:
            return leaf
        spec = PartitionSpec(*[None] * axes[0], self.mesh.axis_names[1])
        if is_under_transformation():
            leaf = remove_explicit_axes(leaf)
            return jax.lax.with_sharding_constraint(leaf, NamedSharding(self.mesh, spec))
        return jax.device_put(leaf, NamedSharding(self.mesh, spec))

    def pad_columns(self, array: Array) -> Array:
        """Zero-pad the last axis of `array` to a multiple of `model_axis_size`."""
        missing = -array.shape[-1] % self.model_axis_size
        return jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, missing)]) if missing else array

    def _shards_columns(self, array: Array, by_agent: bool) -> bool:
        return (
            self.model_axis_size > 1
            and array.ndim > by_agent
            and array.shape[-1] >= MIN_SHARDED_WIDTH
        )

    def _constrain_tree(self, tree: PyTree, by_agent: bool) -> PyTree:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.get_sharding(by_agent=by_agent))

    def replicate_if_multihost(self, tree: PyTree) -> PyTree:
        """Constrain the traced arrays of `tree` so that every process can read them."""
        return self.constrain_replicated(tree) if self.spans_hosts else tree

    def all_reduce_max(self, values: Any) -> np.ndarray:
        """Return the elementwise maximum of `values` over all processes."""
        if not self.spans_hosts:
            return np.asarray(values)
        return multihost_utils.process_allgather(np.asarray(values)).max(axis=0)
