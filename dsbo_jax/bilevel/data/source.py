"""The interface of a data source, and the batches that it returns."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray, PyTree

from ...common.checks import create_key
from ...common.devices import Layout
from ...common.scatter import repeat_rows, scatter_add
from ...common.trees import Container
from .row_range import RowRange


class Batch(NamedTuple):
    """Samples for every agent. An agent's loss is the weighted sum of their losses.

    Attributes:
        agent_indices: The agent of each list of samples, or None if list k belongs to agent k.
    """

    samples: PyTree[Array, "lists batch ..."]
    weights: Float[Array, "lists batch"]
    agent_indices: Int[Array, " lists"] | None = None

    def map_agents(self, function: Callable[..., Any], agent_count: int, *arguments: Any) -> Any:
        """Return `function(*arguments, batch)` for each of `agent_count` agents.

        `arguments` have a leading agent axis. `function` must be a sum over the batch's samples.
        """
        if (indices := self.agent_indices) is None:
            return jax.vmap(function)(*arguments, self)
        per_list = jax.tree.map(lambda leaf: repeat_rows(leaf, indices), arguments)
        return jax.tree.map(
            lambda v: scatter_add(jnp.zeros((agent_count, *v.shape[1:]), v.dtype), indices, v),
            jax.vmap(function)(*per_list, self),
        )

    def select_first_agent(self) -> "Batch":
        """Return the first list of samples, without the agent axis."""
        return jax.tree.map(lambda leaf: leaf[0], self)


class Groups(NamedTuple):
    """Batches for disjoint groups of agents, in increasing order of their sample shapes."""

    batches: tuple[Batch, ...]

    def map_agents(self, function: Callable[..., Any], agent_count: int, *arguments: Any) -> Any:
        """Return the sum of `Batch.map_agents` over the groups."""
        results = [batch.map_agents(function, agent_count, *arguments) for batch in self.batches]
        return jax.tree.map(lambda *terms: sum(terms), *results)

    def select_first_agent(self) -> Batch:
        """Return the batch of the first agent in the group with the largest samples."""
        return self.batches[-1].select_first_agent()


class BatchId(NamedTuple):
    """The identifier of a batch in a run, which is independent of restarts and of the mesh.

    Attributes:
        key: The key of the run.
        role: Distinguishes the batches of one step.
    """

    key: PRNGKeyArray
    step: Any
    role: Any

    @property
    def batch_key(self) -> PRNGKeyArray:
        """The key of this batch."""
        return jax.random.fold_in(jax.random.fold_in(self.key, self.step), self.role)

    @property
    def epoch_key(self) -> PRNGKeyArray:
        """The key of the order of every epoch. No step has the index 2^31, so no batch has it."""
        return self._replace(step=np.uint32(2**31)).batch_key


class BatchDraw(NamedTuple):
    """The random choices of one batch. Arrays have a leading agent axis; unused fields are None.

    Attributes:
        indices: The index of each row in its agent's shard.
        key_data: The keys of the samples, as integers.
        rows: The rows, if `Source.load_block` has read them from the host.
        model_key_data: The key for a model's random generators, as integers.
    """

    indices: Any = None
    key_data: Any = None
    rows: PyTree = None
    model_key_data: Any = None


class Source(Container):
    """The data of all agents for one level of a problem.

    Sampling has two stages. `draw` makes the random choices, which are small and can be computed
    for many steps at once, and `fetch` converts them to samples. An `agent_count` argument
    includes the padding for a mesh.

    Attributes:
        agents: The number of agents, or None if the source works with any number.
    """

    agents: eqx.AbstractVar[int | None]

    @property
    def length(self) -> int | None:
        """The number of samples in each list of a full pass, or None for an unbounded source."""
        return None

    @property
    def is_random(self) -> bool:
        """Whether a pass over the data depends on a key."""
        return self.length is None

    @property
    def is_on_host(self) -> bool:
        """Whether compiled code reads the samples through a host callback."""
        return False

    @property
    def padded_agent_count(self) -> int:
        """The length of the agent axis, including padding."""
        return next(map(len, jax.tree.leaves(self.get_per_agent_arrays())), self.agents or 1)

    @property
    def rows_per_sample(self) -> int:
        """The number of rows in one call of the loss."""
        return 1

    @property
    def has_batched_samples(self) -> bool:
        """Whether a sample is a batch, with its rows on the leading axis."""
        return False

    @property
    def fixed_batch_count(self) -> int:
        """The maximum number of fixed batches into which an agent's rows are partitioned."""
        return 1

    @property
    def has_fixed_batches(self) -> bool:
        """Whether a full pass groups rows into batches, which `RowRange.shuffle` selects."""
        return False

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        """Make the random choices of one batch for `agent_count` agents from `key`."""

    def draw_batch(self, batch_id: BatchId, agent_count: int) -> BatchDraw:
        """Make the random choices of the batch `batch_id` of a run for `agent_count` agents."""
        return self.draw(batch_id.batch_key, agent_count)

    def select_epoch_batch(self, drawn: BatchDraw, batch_id: BatchId) -> BatchDraw:
        """Return `drawn` with the fixed batch of `batch_id` in epochs that are reshuffled."""
        return drawn

    def load_block(self, drawn: BatchDraw, draw_next: Callable[[], BatchDraw]) -> BatchDraw:
        """Add any rows on the host to `drawn`, the choices for a block of steps.

        `draw_next` returns the choices for the next block, whose rows may be prefetched.
        """
        return drawn

    def count_deferrable_entries(self) -> int:
        """Return the entries in one agent's batch, or 0 unless `defer_rows` is supported."""
        return 0

    def defer_rows(self, drawn: BatchDraw) -> BatchDraw:
        """Return `drawn` such that `fetch` gives row indices, which `decode_sample` reads."""
        return drawn

    @abc.abstractmethod
    def fetch(self, drawn: BatchDraw) -> Batch | Groups:
        """Return the batch for the choices `drawn`."""

    def fetch_fixed_batch(
        self, drawn: BatchDraw, agent_count: int
    ) -> tuple[Array, Array, Batch | Groups]:
        """Return the index, probability and samples of the fixed batch that `drawn` selects."""
        return jnp.zeros(agent_count, jnp.int32), jnp.ones(agent_count), self.fetch(drawn)

    @abc.abstractmethod
    def read_rows(self, rows: RowRange, agent_count: int) -> Batch | Groups:
        """Return the chunk `rows` of a pass. The chunks' losses sum to each agent's mean loss."""

    def get_indices(self, drawn: BatchDraw) -> Int[Array, "agents batch"]:
        """Return the index of each row of `drawn` in its agent's shard."""
        raise ValueError(f"Row indices require Shards, but the data are {type(self).__name__}.")

    def decode_sample(self, sample: PyTree) -> PyTree:
        """Convert one `sample` of a batch to the argument of the loss."""
        return sample

    def get_sample_shapes(self) -> PyTree:
        """Return the shapes and dtypes of one decoded sample."""

        def create_sample() -> PyTree:
            batch = self.fetch(self.draw(create_key(), self.padded_agent_count))
            samples = batch.select_first_agent().samples
            return self.decode_sample(jax.tree.map(lambda leaf: leaf[0], samples))

        return jax.eval_shape(create_sample)

    @abc.abstractmethod
    def count_batch_samples(self) -> int:
        """Return the number of samples in one batch, summed over the agents."""

    def count_agent_samples(self, is_full_pass: bool) -> Any:
        """Return the samples per agent in a batch, or in a full pass if `whole` is true.

        The result is a scalar, or an array with an entry for each agent.
        """
        return self.count_batch_samples() // (self.agents or 1)

    def count_samples(self, row_count: Any, agents: int) -> Any:
        """Return the samples in a pass over at most `row_count` rows of each of `agents` agents."""
        return agents * row_count * self.rows_per_sample

    def count_sample_lists(self, agents: int) -> int:
        """Return the number of lists of samples in a chunk for `agents` agents, without padding."""
        return agents

    def count_ordered_rows(self) -> int:
        """Return the rows per agent in an epoch if they come in a fixed, drifting order, or else 0.

        A sample of fewer rows does not represent such data. This method runs on the host.
        """
        return 0

    def get_per_agent_arrays(self) -> PyTree:
        """Return the arrays that have a leading agent axis. Checkpoints store their digests."""
        return ()

    def split_by_agent(self, array: np.ndarray) -> Iterable[np.ndarray]:
        """Return each agent's part of `array`, which is a leaf of `get_per_agent_arrays()`."""
        return array

    def get_mesh(self) -> Mesh | None:
        """Return the mesh that holds the data, if any."""
        return None

    def shard_by_agent(self, layout: Layout) -> Self:
        """Return the source with each agent's arrays on that agent's device in `layout`."""
        if self.is_on_host and layout.spans_hosts:
            raise ValueError(
                f"Data on the host support one process, but mesh={layout.mesh} spans several. "
                "Use Shards.local."
            )
        return self

    def check_can_average(self, samples: int | None, key: PRNGKeyArray | None) -> None:
        """Raise ValueError if a mean loss cannot be computed with these `samples` and `key`."""

    def reserve_batches(self, count: int) -> None:
        """Ensure that each of the last `count` batches has the same rows if it is fetched again."""

    def check_can_resume(self) -> None:
        """Raise ValueError if another process could not resume a run from a checkpoint."""

    def get_error(self) -> Exception | None:
        """Return the exception of a failed read on the host, whose batch got NaN weights."""
        return None


class UnboundedSource(Source):
    """A source of independent samples with no last one."""

    agents: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def count_batch_samples(self) -> int:
        return self.agents * self.batch_size

    def check_can_average(self, samples: int | None, key: PRNGKeyArray | None) -> None:
        if samples is None or key is None:
            raise ValueError(
                f"{type(self).__name__} data are unbounded, so F can only be estimated, but "
                f"{'samples' if samples is None else 'key'} is None. "
                "Pass samples= (the count for each agent) and key=."
            )


class NoData(Source):
    """The source of a level whose loss takes no data. The sample is None."""

    agents: None = eqx.field(default=None, static=True)

    @property
    def length(self) -> int:
        return 1

    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        return BatchDraw(jnp.zeros((agent_count, 1), jnp.int32))

    def fetch(self, drawn: BatchDraw) -> Batch:
        return Batch(None, jnp.ones(drawn.indices.shape))

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch:
        return Batch(None, jnp.full((agent_count, rows.count), 1 / rows.count))

    def count_samples(self, row_count: Any, agents: int) -> Any:
        return 0

    def count_batch_samples(self) -> int:
        return 0


def derive_sample_keys(
    key: PRNGKeyArray, agent_count: int, batch_size: int
) -> Key[Array, "agents batch"]:
    """Derive a key for each sample from `key`. An agent's keys do not depend on `agent_count`."""
    indices = jnp.arange(agent_count * batch_size, dtype=jnp.uint32).reshape(agent_count, -1)
    return jax.vmap(jax.vmap(lambda index: jax.random.fold_in(key, index)))(indices)
