"""Neighbor lists on a mesh, where devices exchange only the rows that other devices read."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from ..common.checks import is_traced
from ..common.devices import Layout
from ..common.trees import replace_fields
from ..common.vectors import take_rows
from . import mixing
from .mixing import Dense, Edges, Lists, Mixer, Rows
from .network import Network

# From this width, the transfer of a row takes longer than the latency of another message.
_MIN_SEPARATE_WIDTH = 2**18


class Halo(Mixer):
    """Each device's neighbor lists, which index its local rows followed by the rows it receives.

    Every array has a leading device axis. Only the exchange is under `shard_map`: inside it, the
    gradient of a replicated value would be summed over devices, which would couple the agents.

    Attributes:
        lists: The neighbor lists.
        sent_rows: For each offset between two linked devices, the rows that each device sends.
        device_pairs: For each such offset, the (sender, receiver) pairs.
    """

    lists: Lists
    sent_rows: tuple[Int[np.ndarray, "devices rows"], ...]
    device_pairs: tuple[tuple[tuple[int, int], ...], ...] = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)

    def pull(self, arrays: list[Rows]) -> list[Rows]:
        return self._exchange_rows(Lists.pull, arrays)

    def maximum(self, arrays: list[Rows]) -> list[Rows]:
        return self._exchange_rows(Lists.maximum, arrays)

    def map_weights(self, rule: Callable[[Any], Array]) -> "Halo":
        return replace_fields(self, lists=self.lists.map_weights(rule))

    def _exchange_rows(self, combine: Callable[..., list[Rows]], arrays: list[Rows]) -> list[Rows]:
        """Append the received rows to each device's `arrays`, and apply `combine` to them."""
        is_wide = [v.shape[1] >= _MIN_SEPARATE_WIDTH for v in arrays]
        if len(arrays) > 1 and any(is_wide):
            # A wide array is sent as soon as it is computed, and with no concatenated copy.
            narrow = [v for v, flag in zip(arrays, is_wide, strict=True) if not flag]
            combined = iter(self._exchange_rows(combine, narrow) if narrow else [])
            return [
                self._exchange_rows(combine, [v])[0] if flag else next(combined)
                for v, flag in zip(arrays, is_wide, strict=True)
            ]
        mesh = self.layout.get_sharding(by_agent=True).mesh
        agent_axis, array_spec = mesh.axis_names[0], PartitionSpec(*mesh.axis_names)

        def run_on_device(tables: Any, arrays: list[Rows]) -> list[Rows]:
            lists, sent_rows = jax.tree.map(lambda table: table[0], tables)
            parts = [arrays]
            for rows, pairs in zip(sent_rows, self.device_pairs, strict=True):
                message = jnp.concatenate([take_rows(v, rows) for v in arrays], axis=1)
                received = jax.lax.ppermute(message, agent_axis, pairs)
                parts.append(mixing.split_columns(received, arrays))
            return combine(lists, [jnp.concatenate(vs) for vs in zip(*parts, strict=True)])

        in_specs = PartitionSpec(agent_axis), array_spec
        sharded = jax.shard_map(run_on_device, mesh=mesh, in_specs=in_specs, out_specs=array_spec)
        results = sharded((self.lists, self.sent_rows), list(map(self.layout.pad_columns, arrays)))
        return [result[:, : v.shape[1]] for result, v in zip(results, arrays, strict=True)]


def shard_network(network: Network, layout: Layout) -> Network:
    """Return `network` with its mixer sharded over the devices of `layout`."""
    if layout.mesh is None:
        return layout.replicate(network)
    if is_traced(network):
        raise ValueError(
            f"With mesh={layout.mesh}, network is sharded before tracing, so it cannot be an "
            "argument of a jitted function. Let the function close over it."
        )
    edges = network.mixer.get_edges()
    if isinstance(network.mixer, Dense):
        row_count = layout.padded_agent_count
        mixer: Mixer = mixing.build_dense_mixer(edges, row_count)
    else:
        row_count = layout.agent_axis_size
        mixer = _build_halo(edges, layout)
    mixer = Layout.from_mesh(layout.mesh, row_count).shard_by_agent(mixer)
    return replace_fields(network, mixer=mixer)


def _build_halo(edges: Edges, layout: Layout) -> Halo:
    device_count = layout.agent_axis_size
    agents_per_device = layout.padded_agent_count // device_count
    receivers, targets = divmod(edges.targets, agents_per_device)
    senders, sources = divmod(edges.sources, agents_per_device)
    offsets = (receivers - senders) % device_count
    sent_rows, device_pairs, row_count = [], [], agents_per_device
    for offset in np.unique(offsets[offsets > 0]).tolist():
        has_offset = offsets == offset
        sent_agents, inverse = np.unique(edges.sources[has_offset], return_inverse=True)
        devices, local_rows = divmod(sent_agents, agents_per_device)
        positions = np.arange(len(sent_agents)) - np.searchsorted(devices, devices)
        rows = np.zeros((device_count, positions.max() + 1), np.int32)
        rows[devices, positions] = local_rows
        sources[has_offset] = row_count + positions[inverse]
        row_count += rows.shape[1]
        sent_rows.append(rows)
        pairs = ((d, (d + offset) % device_count) for d in np.unique(devices).tolist())
        device_pairs.append(tuple(pairs))

    local_edges = Edges(targets, sources, edges.weights)
    width = mixing.choose_table_width(edges.targets, layout.padded_agent_count)
    lists = [
        mixing.build_list_mixer(local_edges.where(receivers == device), agents_per_device, width)
        for device in range(device_count)
    ]
    return Halo(jax.tree.map(_stack_padded, *lists), tuple(sent_rows), tuple(device_pairs), layout)


def _stack_padded(*arrays: np.ndarray) -> np.ndarray:
    """Stack `arrays` of different lengths, padded with zeros, which are edges of weight 0."""
    stack = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[: len(array)] = array
    return stack
