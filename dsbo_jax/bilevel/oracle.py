"""A solver's access to the agents' data: loss values, gradients and second-order products."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from ..common import cpu
from ..common.checks import is_traced
from ..common.costs import BatchKey, record_cost
from ..common.devices import Layout
from ..common.products import MIN_MATRIX_SIZE, merge_products
from ..common.stacked_products import stack_products
from ..common.vectors import Vector, split_vectors_like
from .chunks import ChunkReader
from .data.microbatches import sum_microbatches, take_first_rows
from .data.source import Batch, BatchId, Groups
from .losses import Level, build_levels
from .passes import Passes
from .problem import Problem
from .programs import supports_forward_mode

Draw = int | Int[Array, ""]
Rows = Draw | Literal["all", "fixed"]
UPPER, LOWER = 0, 1


def draw_first_batches(
    problem: Problem, key: PRNGKeyArray, step: Draw, padded_agent_count: int, reshuffle: bool
) -> PyTree:
    """Return the random choices of draw 0 of `step` at both levels, for the loop to prefetch.

    With `reshuffle`, they select the fixed batches in epochs.
    """

    def draw_level(level: int) -> PyTree:
        data, batch_id = problem.sources[level], BatchId(key, step, level)
        drawn = data.draw_batch(batch_id, padded_agent_count)
        return data.select_epoch_batch(drawn, batch_id) if reshuffle else drawn

    return [draw_level(UPPER), draw_level(LOWER)]


class Oracle:
    """Every agent's derivatives on its own batches, at one step.

    A step may use several batches of a level. The argument `draw` selects one: equal numbers select
    the same batch, and different numbers independent batches. `draw="all"` is a pass over all of
    each agent's rows, and `draw="fixed"` is one batch of a fixed partition of those rows.
    Samples and products are counted when they are computed, in any branch or loop.

    f is the upper loss and g the lower. H is the Hessian of g in y, and J is its mixed second
    derivative, of shape (p, q) for p entries in x and q in y.

    Attributes:
        problem: The problem. Its `spaces` convert between `Vector`s and the user's pytrees.
        layout: The assignment of agents to devices.
    """

    def __init__(
        self, problem: Problem, key: PRNGKeyArray, step: Array, drawn: PyTree, layout: Layout
    ):
        self.problem, self.layout, self._levels = problem, layout, build_levels(problem, layout)
        self._key, self._step, self._first_choices = key, step, drawn
        self._traced_draws: list[Rows] = []
        self._active_mask: Bool[Array, " agents"] | None = None
        self._batch_fraction, self._microbatch_count, self._counts_samples = 1.0, 1, True

    def among(self, working: Bool[Array, " agents"] | None) -> "Oracle":
        """Return an oracle that counts costs only for the agents in the mask `working`.

        The caller must discard the other agents' results. None selects all agents.
        """
        if working is None:
            return self
        oracle, mask = copy.copy(self), working[: self.layout.agents]
        oracle._active_mask = mask if self._active_mask is None else mask & self._active_mask
        return oracle

    def with_batches(self, fraction: float = 1.0, microbatch_count: int = 1) -> "Oracle":
        """Return an oracle that uses a `fraction` of each random batch, rounded up to whole rows.

        It sums each result over `microbatch_count` parts of those rows, one at a time.
        """
        oracle = copy.copy(self)
        oracle._batch_fraction, oracle._microbatch_count = fraction, microbatch_count
        return oracle

    def without_sample_counts(self) -> "Oracle":
        """Return an oracle for a loop that revisits batches which another loop has counted."""
        oracle = copy.copy(self)
        oracle._counts_samples = False
        return oracle

    @property
    def key(self) -> PRNGKeyArray:
        """A key for the solver's own randomness at this step, independent of all batches."""
        return jax.random.fold_in(self._derive_key(1), self._step)

    @property
    def seed(self) -> UInt32[Array, ""]:
        """An integer that depends only on the run's key, for hashing where a key would be slow."""
        return jax.random.key_data(self._key).sum(dtype=jnp.uint32)

    def upper_values(self, x: Vector, y: Vector, draw: Rows = 0) -> Float[Array, " agents"]:
        """Return each agent's f(x, y) on the batch `draw`."""
        return self._map_agents(UPPER, draw, self._levels[UPPER].compute_agent_loss, x, y)

    def lower_values(self, x: Vector, y: Vector, draw: Rows = 0) -> Float[Array, " agents"]:
        """Return each agent's g(x, y) on the batch `draw`."""
        return self._map_agents(LOWER, draw, self._levels[LOWER].compute_agent_loss, x, y)

    def upper_gradients(self, x: Vector, y: Vector, draw: Rows = 0) -> tuple[Vector, Vector]:
        """Return the gradients of f with respect to `x` and `y`, on the batch `draw`."""
        return self._map_agents(UPPER, draw, self._levels[UPPER].compute_agent_gradients, x, y)

    def lower_gradients(self, x: Vector, y: Vector, draw: Rows = 0) -> tuple[Vector, Vector]:
        """Return the gradients of g with respect to `x` and `y`, on the batch `draw`."""
        return self._map_agents(LOWER, draw, self._levels[LOWER].compute_agent_gradients, x, y)

    def lower_values_and_gradient(
        self, x: Vector, y: Vector, draw: Rows = 0
    ) -> tuple[Float[Array, " agents"], Vector]:
        """Return each agent's g(x, y) and grad_y g on the batch `draw`, from one evaluation."""
        differentiate = jax.value_and_grad(self._levels[LOWER].compute_agent_loss, 1)
        return self._map_agents(LOWER, draw, differentiate, x, y)

    def lower_products(
        self, x: Vector, y: Vector, z: Vector, draw: Rows = 0
    ) -> tuple[Vector, Vector, Vector]:
        """Return grad_y g, J z and H z on the batch `draw`, for one counted product per agent."""
        return self._merge_products(lambda: self._compute_products(x, y, z, draw))

    def directions(
        self, x: Vector, y: Vector, z: Vector, draw: Rows = 0
    ) -> tuple[Vector, Vector, Vector]:
        """Return Dx = grad_x f - J z, Dy = grad_y g and Dz = H z - grad_y f on the batch `draw`."""

        def compute_directions() -> tuple[Vector, Vector, Vector]:
            fx, fy = self.upper_gradients(x, y, draw)
            gy, jz, hz = self._compute_products(x, y, z, draw)
            return fx - jz, gy, hz - fy

        return self._merge_products(compute_directions)

    def upper_indices(self, draw: Draw = 0) -> Int[Array, "agents batch"]:
        """Return the index, in its agent's shard, of each row of the upper batch `draw`."""
        return self._levels[UPPER].data.get_indices(self._draw_choices(UPPER, draw))

    def lower_indices(self, draw: Draw = 0) -> Int[Array, "agents batch"]:
        """Return the index, in its agent's shard, of each row of the lower batch `draw`."""
        return self._levels[LOWER].data.get_indices(self._draw_choices(LOWER, draw))

    def fixed_batch(self, level: int) -> tuple[Int[Array, " agents"], Float[Array, " agents"]]:
        """Return the index of the batch of `draw="fixed"`, and its fraction of the agent's rows.

        `level` is 0 for the upper data and 1 for the lower.
        """
        return self._read_fixed_batch(level)[:2]

    def lower_matrices(
        self, x: Vector, y: Vector, draws: range
    ) -> tuple[Float[Array, "agents draws p q"], Float[Array, "agents draws q q"]]:
        """Return J and H on each batch in `draws`, for q counted products per agent and batch.

        The problem must have no private part.
        """
        lower = self._levels[LOWER]
        q = lower.spaces[1].size(private=False)

        def compute_matrices(x: Vector, y: Vector, batch: Batch) -> Any:
            basis = split_vectors_like(y.map(lambda part: jnp.eye(q, dtype=part.dtype)), y)
            _, j, h = jax.vmap(lambda z: compute_lower_products(lower, x, y, z, batch))(basis)
            return jax.tree.map(jnp.transpose, (j.shared, h.shared))

        def evaluate_draw(draw: Array) -> tuple[Array, Array]:
            record_cost(self._active_count, hvps=q, on=(x, y, draw))
            return self._map_agents(LOWER, draw, compute_matrices, x, y)

        return jax.vmap(evaluate_draw, out_axes=1)(jnp.asarray(draws))

    def state_changes(self, level: int, x: Vector, y: Vector, draw: Draw = 0) -> list[Array]:
        """Return each agent's change to the model state on the batch `draw`. The driver applies it.

        `level` is 0 for the upper loss and 1 for the lower.
        """
        indices = self.problem.state_indices
        compute_changes = functools.partial(self._levels[level].compute_state_changes, indices)
        return self._map_agents(level, draw, compute_changes, x, y)

    def passes(self) -> Passes:
        """Return passes over all agents' data, for a solver whose agents hold the same point."""
        return Passes.from_problem(self.problem, self.layout, self._derive_key(2))

    def project(self, x: Vector) -> Vector:
        """Project `x` onto the constraint set. The driver projects `state.x` after each step."""
        return self.problem.project(x)

    def repeat[Carry](
        self, body: Callable[[Array, Carry], Carry], start: Carry, times: int, growth: int = 0
    ) -> Carry:
        """Run `carry = body(i, carry)` from `start`, for i in `range(times + growth * step)`.

        Each new carry is cast to the dtypes of `start`.
        """

        def run_body(i: Array, carry: Carry) -> Carry:
            result = split_vectors_like(body(i, carry), carry)
            return jax.tree.map(lambda new, old: new.astype(old.dtype), result, carry)

        length = times + growth * self._step if growth else times
        return jax.lax.fori_loop(jnp.int32(0), length, run_body, start)

    def _compute_products(self, x: Vector, y: Vector, z: Vector, draw: Rows) -> Any:
        record_cost(self._active_count, hvps=1, on=(x, y, z, () if isinstance(draw, str) else draw))
        compute_products = functools.partial(compute_lower_products, self._levels[LOWER])
        return self._map_agents(LOWER, draw, compute_products, x, y, split_vectors_like(z, y))

    def _merge_products[Result](self, function: Callable[[], Result]) -> Result:
        if all(space.entry_count < MIN_MATRIX_SIZE for space in self.problem.spaces):
            return function()
        merged = functools.partial(merge_products, function)
        return stack_products(merged) if self.layout.platform == "cpu" else merged()

    def _prefers_loop(self, level: int) -> bool:
        """Return whether to loop over the agents, so that each batch stays in a CPU's cache."""
        entry_count = sum(space.entry_count for space in self.problem.spaces)
        batch_size = self._levels[level].data.count_deferrable_entries()
        return cpu.prefers_loop(self.layout, batch_size, entry_count)

    def _map_agents(
        self, level: int, draw: Rows, function: Callable[..., Any], *vectors: Vector
    ) -> Any:
        """Compute `function(*vectors, batch)` for every agent, and count the samples."""
        data = self._levels[level].data
        if isinstance(draw, str) and (draw not in ("all", "fixed") or data.length is None):
            raise ValueError(
                f'draw must be an integer, or for Shards "all" or "fixed", but is {draw!r} for the '
                f"{self._levels[level].name} data."
            )

        is_loop = not isinstance(draw, str) and self._prefers_loop(level)

        def map_batch(batch: Batch | Groups) -> Any:
            if is_loop:
                return jax.lax.map(lambda arguments: function(*arguments), (*vectors, batch))
            return batch.map_agents(function, self.layout.padded_agent_count, *vectors)

        if isinstance(draw, str) and draw == "all":
            reader = ChunkReader(self._levels[level], self.layout, self.key)
            counts = reader.count_samples(), data.count_agent_samples(is_full_pass=True)
            self._record_samples(level, draw, *counts)
            return reader.sum_chunks(map_batch)
        counts = data.count_batch_samples(), data.count_agent_samples(is_full_pass=False)
        if isinstance(draw, str):
            batch = self._read_fixed_batch(level)[2]
        else:
            drawn = self._draw_choices(level, draw)
            batch = data.fetch(data.defer_rows(drawn) if is_loop else drawn)
            # A batch of all rows has an array of sizes, and its first rows are no random sample.
            if self._batch_fraction < 1 and isinstance(counts[1], int) and counts[1] > 1:
                row_count = math.ceil(self._batch_fraction * counts[1])
                batch = take_first_rows(data, batch, row_count)
                counts = row_count * self.layout.agents, row_count
        self._record_samples(level, draw, *counts)
        return sum_microbatches(data, batch, self._microbatch_count, map_batch)

    @property
    def _active_count(self) -> Any:
        return self.layout.agents if self._active_mask is None else self._active_mask.sum()

    def _record_samples(self, level: int, draw: Rows, total: Any, per_agent: Any) -> None:
        """Count the samples of the batch `draw`, unless this step has already counted them."""
        if not self._counts_samples:
            return None
        if self._active_mask is not None:
            per_agent = per_agent[: self.layout.agents] if jnp.ndim(per_agent) else per_agent
            total = jnp.sum(self._active_mask * per_agent)
        times, samples = (total, 1) if is_traced(total) else (1, int(total))
        if not is_traced(draw):
            return record_cost(times, samples=samples, batch=BatchKey(level, str(draw), False))
        self._traced_draws.append(draw)
        index = [previous is draw for previous in self._traced_draws].index(True)
        return record_cost(
            times, samples=samples, on=draw, batch=BatchKey(level, f"traced {index}", True)
        )

    def _read_fixed_batch(self, level: int) -> Any:
        data = self._levels[level].data
        return data.fetch_fixed_batch(self._first_choices[level], self.layout.padded_agent_count)

    def _draw_choices(self, level: int, draw: Draw) -> PyTree:
        if isinstance(draw, int) and draw == 0:
            return self._first_choices[level]
        batch = BatchId(self._key, self._step, 2 * draw + level)
        return self._levels[level].data.draw_batch(batch, self.layout.padded_agent_count)

    def _derive_key(self, stream: int) -> PRNGKeyArray:
        # Batches fold in the step number, and the network folds in 2**32 - 1 and 2**32 - 4.
        return jax.random.fold_in(self._key, np.uint32(2**32 - 1 - stream))


def compute_lower_products(
    level: Level, x: Vector, y: Vector, z: Vector, batch: Batch
) -> tuple[Vector, Vector, Vector]:
    """Return one agent's grad_y g, J z and H z on `batch`."""
    if supports_forward_mode(level):
        # Forward over reverse stores no second tape. If x only weights the losses and only J z is
        # used, the compiler also removes the backward pass through the model.
        (_, gradient), products = jax.jvp(
            lambda y: level.compute_agent_gradients(x, y, batch), (y,), (z,)
        )
        return gradient, *products
    gradient, pull_back = jax.vjp(lambda x, y: level.compute_agent_gradients(x, y, batch)[1], x, y)
    return gradient, *pull_back(z)
