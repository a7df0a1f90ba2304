"""The definition of a bilevel problem."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ..common.checks import is_under_transformation, wrap_as_pytree
from ..common.devices import Layout
from ..common.trees import Container, replace_fields
from ..common.vectors import Vector, split_vectors_like
from .data import NoData, Source
from .data.views import KeyedView, group_into_batches
from .identity import ProgramHash, get_program_hash, hash_problem
from .lower_term import LowerTerm, count_stacked_agents, normalize_terms
from .model_state import Role, Usage, check_not_tied, trace_usage
from .variables import (
    Space,
    convert_scalars,
    get_roles,
    get_working_dtype,
    select_updated_indices,
    validate_initial_value,
)

Loss = Callable[[PyTree, PyTree, PyTree], Any]


class Problem(Container):
    """Minimize F(x) = mean_k E f_k(x, y*(x)), where y*(x) minimizes mean_k E g_k(x, y).

    The mean of g must be strongly convex in y. Agents differ through their data.

    Args:
        upper: f, as `upper(x, y, sample)`: the scalar loss on one sample.
        lower: g, as `lower(x, y, sample)`. The arrays in a loss that is an `eqx.Module` or a
            `jax.tree_util.Partial` can change without recompilation.
        x0: The initial x, any pytree with no agent axis. Its floating-point arrays and Python
            floats are optimized, and its other leaves are constants. A Python integer in a dict,
            list or tuple is rejected: write it as a float, or wrap it in `Frozen`.
        y0: The initial y, with the same rules as `x0`.
        upper_data: `Shards`, a `Stream` or `Loaders`. With None, the sample of `upper` is None.
        lower_data: The data of `lower`, with the same options as `upper_data`.
        projection: Constrains x to a convex set: a function from x to the nearest point in the set,
            like those of `optax.projections`. Each agent applies it to `x0` and after every step.
            The leaves that are not optimized are None in its argument.
        batched: Whether a loss receives an agent's whole batch, with the rows on the leading axis,
            as batch normalization and ranking losses need. It still returns a scalar.
        lower_prox: A constraint or nonsmooth term from `dsbo.prox`, which every agent adds to its
            g. It may also be a prefix of y, with a term for each part and None for a free part.
            The mean of g then needs to be strongly convex only along the active constraints.
    """

    # Whether a loss receives several rows at once even if `batched` is false.
    samples_hold_batches: ClassVar[bool] = False

    upper: Loss
    lower: Loss
    x0: PyTree
    y0: PyTree
    upper_data: Source
    lower_data: Source
    projection: Callable[[PyTree], PyTree] | None
    lower_prox: PyTree
    batched: bool = eqx.field(static=True)
    usage: tuple[Usage, Usage] = eqx.field(static=True, init=False)
    program_hash: ProgramHash = eqx.field(static=True, init=False)

    def __init__(
        self,
        upper: Loss,
        lower: Loss,
        x0: PyTree,
        y0: PyTree,
        upper_data: Source | None = None,
        lower_data: Source | None = None,
        projection: Callable[[PyTree], PyTree] | None = None,
        *,
        batched: bool = False,
        lower_prox: PyTree = None,
    ):
        check_not_tied((x0, y0), "(x0, y0)")
        self.upper, self.lower = wrap_as_pytree(upper, "upper"), wrap_as_pytree(lower, "lower")
        self.x0, self.y0 = convert_scalars(x0), convert_scalars(y0)
        self.upper_data = _validate_source(upper_data, "upper_data")
        self.lower_data = _validate_source(lower_data, "lower_data")
        self.projection = None if projection is None else wrap_as_pytree(projection, "projection")
        self.lower_prox = normalize_terms(lower_prox)
        self.batched, self.usage = batched, (Usage(), Usage())
        self.program_hash = ProgramHash()
        counts = self.upper_data.agents, self.lower_data.agents
        if None not in counts and counts[0] != counts[1]:
            raise ValueError(
                f"upper_data has {counts[0]} agents, but lower_data has {counts[1]}. "
                "Give every agent data at both levels."
            )
        validate_initial_value(self.x0, "x0", self.agents)
        validate_initial_value(self.y0, "y0", self.agents)
        if (term := self.lower_term) is not None:
            term.validate(self.agents)
        self.usage = self._trace_state_usage()
        if not is_under_transformation():
            # This hash keys the caller's own jit, and `with_current_hash` the library's caches.
            self.program_hash = ProgramHash(hash_problem(replace_fields(self)).digest)

    def with_current_hash(self) -> Self:
        """Return a copy whose `program_hash` is that of the first use of this object."""
        return replace_fields(self, program_hash=get_program_hash(self))

    def get_hashed_losses(self) -> tuple[Loss, Loss]:
        """Return the functions that represent the upper and lower loss in `program_hash`."""
        return self.upper, self.lower

    def _trace_state_usage(self) -> tuple[Usage, Usage]:
        # This also validates the sources, and caches the spaces for every copy of the problem.
        sources, roles, spaces = self.sources, self.roles, self.spaces
        if not any(roles):
            return self.usage
        if self.upper_data.get_mesh() or self.lower_data.get_mesh():
            sources = self.shard_by_agent(self.layout(None, self.agents or 1)).sources
        point = tuple(space.unpack(space.zeros()) for space in spaces)

        def trace_level(loss: Loss, data: Source) -> Usage:
            usage = trace_usage(loss, roles, point, data.get_sample_shapes())
            return usage._replace(changes=select_updated_indices(self.x0, self.y0, usage.changes))

        upper, lower = map(trace_level, (self.upper, self.lower), sources)
        if (upper.changes or lower.changes) and not (self.batched or self.samples_hold_batches):
            raise ValueError(
                f"The {'upper' if upper.changes else 'lower'} loss changes model state, such as an "
                "nnx.BatchStat, but with batched=False it sees one row at a time. Pass "
                "batched=True, and write the losses for a whole batch."
            )
        return upper, lower

    @property
    def sources(self) -> tuple[Source, Source]:
        """The upper and lower data, wrapped so that their samples are what the losses take."""

        def wrap_source(data: Source, usage: Usage) -> Source:
            data = group_into_batches(data) if self.batched else data
            return KeyedView(data) if usage.is_random else data

        upper, lower = map(wrap_source, (self.upper_data, self.lower_data), self.usage)
        return upper, lower

    @property
    def roles(self) -> tuple[Role | None, ...]:
        """The role of each leaf of (x0, y0)."""
        return get_roles((self.x0, self.y0))

    @property
    def state_indices(self) -> list[int]:
        """The indices of the leaves of (x0, y0) that a loss updates: the model state."""
        return sorted({*self.usage[0].changes, *self.usage[1].changes})

    @property
    def reads_model_state(self) -> bool:
        """Whether the value of a loss depends on model state that a loss updates."""
        return any(index in usage.reads for usage in self.usage for index in self.state_indices)

    @property
    def model_state(self) -> list[Array]:
        """The arrays of the model state in (x0, y0), in leaf order."""
        return self.extract_model_state((self.x0, self.y0))

    def extract_model_state(self, point: PyTree) -> list[Array]:
        """Return the arrays of the model state in `point`, a pair (x, y), in leaf order."""
        leaves = jax.tree.leaves(point)
        return [jnp.asarray(leaves[index]) for index in self.state_indices]

    def with_model_state(self, state: list[Array]) -> Self:
        """Return a copy whose x0 and y0 hold the arrays `state` as their model state."""
        if not state:
            return self
        leaves, structure = jax.tree.flatten((self.x0, self.y0))
        updated = dict(enumerate(leaves)) | dict(zip(self.state_indices, state, strict=True))
        x0, y0 = jax.tree.unflatten(structure, updated.values())
        return replace_fields(self, x0=x0, y0=y0)

    def get_data_error(self) -> Exception | None:
        """Return the exception that reading the data raised on the host, if any."""
        return self.upper_data.get_error() or self.lower_data.get_error()

    @property
    def agents(self) -> int | None:
        """The number of agents, or None if neither the data nor `lower_prox` shows it."""
        data_count = self.upper_data.agents or self.lower_data.agents
        return data_count or count_stacked_agents(self.lower_prox)

    @property
    def lower_term(self) -> LowerTerm | None:
        """`lower_prox` as a function of `Vector`s, or None if there is none."""
        return None if self.lower_prox is None else LowerTerm(self.lower_prox, self.spaces)

    @property
    def spaces(self) -> tuple[Space, Space]:
        """The `Space` of x and that of y, which convert between pytrees and `Vector`s."""
        leaves, structure = jax.tree.flatten((self.x0, self.y0))
        key = structure, list(map(id, leaves)), jax.enable_x64.value
        # The entry holds the leaves, so that their ids are not reused.
        if (entry := vars(self).get("_spaces")) is None or entry[0] != key:
            dtype = get_working_dtype(self.x0, self.y0)
            spaces = Space(self.x0, dtype), Space(self.y0, dtype)
            entry = vars(self)["_spaces"] = key, spaces, leaves
        return entry[1]

    def layout(self, mesh: Mesh | None, agent_count: int) -> Layout:
        """Return the layout of the agents on `mesh`, or by default on the mesh of the data."""
        data_mesh = self.upper_data.get_mesh() or self.lower_data.get_mesh()
        layout = Layout.from_mesh(mesh or data_mesh, agent_count)
        if data_mesh not in (None, layout.mesh):
            raise ValueError(
                f"The data were loaded on {data_mesh}, but mesh is {mesh}. Pass the mesh of the "
                "data, or mesh=None."
            )
        return layout

    def shard_by_agent(self, layout: Layout) -> "Problem":
        """Return a copy with the data sharded by agent, and large leaves of x0 and y0 sharded."""
        upper, lower = (
            layout.place_cached(data, type(data).shard_by_agent)
            for data in (self.upper_data, self.lower_data)
        )
        x0, y0 = layout.shard_large_leaves((self.x0, self.y0))
        return replace_fields(self, x0=x0, y0=y0, upper_data=upper, lower_data=lower)

    def start(
        self, layout: Layout, point: tuple[Vector, Vector] | None = None, *, blocks: bool = False
    ) -> tuple[Vector, Vector]:
        """Return every agent's x and y at step 0, each projected on its constraints.

        Args:
            layout: The agents' devices.
            point: The initial x and y, in the form that `Space.pack` returns. The default is
                (x0, y0).
            blocks: Whether to store each large leaf as its own block.
        """

        def broadcast_block(block: Array) -> Array:
            return jnp.broadcast_to(block, (layout.agents, len(block)))

        vectors = point or self._pack_initial_values(layout.agents)
        x, y = (
            layout.shard_by_agent(vector.map_blocks(broadcast_block, lambda block: block))
            for vector in (map(Space.split_blocks, self.spaces, vectors) if blocks else vectors)
        )
        x, term = self.project(x), self.lower_term
        return x, y if term is None else term.apply_prox(x, y, 0.0)

    def build_initial_answer(self, agent_count: int) -> tuple[PyTree, PyTree]:
        """Return x0 and y0 in the form of `Solution.x` and `Solution.y`."""
        x, y = map(Space.unpack, self.spaces, self._pack_initial_values(agent_count))
        return x, y

    def _pack_initial_values(self, agent_count: int) -> tuple[Vector, Vector]:
        x_space, y_space = self.spaces
        return x_space.pack(self.x0, agent_count, "x0"), y_space.pack(self.y0, agent_count, "y0")

    def project(self, x: Vector) -> Vector:
        """Project every agent's `x` onto the constraint set."""
        if self.projection is None:
            return x
        space = self.spaces[0]
        projected = jax.vmap(self.projection)(space.unpack(x, constants=False))
        # XLA reduces the slices of a concatenation to its operands, so blocks are not copied.
        return split_vectors_like(space.repack(projected), x)


def _validate_source(data: Source | None, name: str) -> Source:
    if data is None:
        return NoData()
    if not isinstance(data, Source):
        raise ValueError(
            f"{name} must be Shards, a Stream, Loaders or None, but is a {type(data).__name__}. "
            "Wrap a list of the agents' rows in dsbo.Shards."
        )
    return data
