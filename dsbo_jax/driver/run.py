"""The constant inputs of a run, and the traced functions that they define on a solver's state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..bilevel.oracle import Oracle, draw_first_batches
from ..bilevel.problem import Problem
from ..bilevel.variables import validate_initial_value
from ..common.checks import validate_key, validate_type, wrap_as_pytree
from ..common.consensus import ConsensusVector
from ..common.costs import COSTS, Counts, encode_counts
from ..common.devices import Layout, remove_padding
from ..common.trees import Container, replace_fields
from ..common.vectors import (
    Vector,
    accepts_blocks,
    compute_agent_mean,
    get_agent_mask,
    select_agents,
    split_vectors_like,
)
from ..networks import Network
from ..networks.gossip import Gossip
from ..networks.halo import shard_network
from ..solvers import Solver
from ..solvers.proximal import check_lower_prox
from .divergence import Monitor
from .function_hashes import hash_metrics_and_schedules
from .model_state import update_model_state

Metrics = dict[str, Callable[[PyTree, PyTree], Any]]

# A synchronous solver takes few steps, so each must update the model state with many batches.
_BATCHES_PER_SYNCHRONOUS_STEP = 64


class Carry(NamedTuple):
    """The arrays that change during a run. `variables` is the solver's state."""

    variables: Any
    counts: Counts
    monitor: Monitor
    model_state: list[Array]


class Run(Container):
    """The inputs that are constant during a run. Its arrays are arguments of the compiled loop.

    Attributes:
        has_error: Whether the solver rejected traced arguments, for which it cannot raise.
        function_hash: The compilation cache key of the metrics, schedules and optimizers.
    """

    problem: Problem
    network: Network
    solver: Solver
    metrics: Metrics
    key: PRNGKeyArray
    has_error: Any
    layout: Layout = eqx.field(static=True)
    function_hash: str = eqx.field(static=True, default="")

    @classmethod
    def from_arguments(
        cls,
        problem: Problem,
        network: Network,
        solver: Solver,
        key: PRNGKeyArray,
        metrics: Metrics | None = None,
        mesh: Mesh | None = None,
        *,
        hash_solver: bool = True,
    ) -> "Run":
        """Validate a user's arguments, and transfer them to the devices.

        Without `hash_solver`, `function_hash` omits the schedules and optimizers of `solver`.
        """
        problem = problem.with_current_hash() if isinstance(problem, Problem) else problem
        has_error = validate_arguments(problem, network, solver)
        metrics = {n: wrap_as_pytree(fn, f"metrics[{n!r}]") for n, fn in (metrics or {}).items()}
        function_hash = hash_metrics_and_schedules(
            problem, network.agents, metrics, solver if hash_solver else None
        )
        layout = problem.layout(mesh, network.agents)
        with layout.enter_mesh():
            problem = layout.replicate(problem.shard_by_agent(layout))
            network = layout.place_cached(network, shard_network)
            solver, key = prepare_solver(solver, problem, layout), validate_key(key)
            network, solver, metrics, key, has_error = layout.replicate(
                (network, solver, metrics, key, has_error)
            )
            return cls(problem, network, solver, metrics, key, has_error, layout, function_hash)

    @property
    def has_host_data(self) -> bool:
        """Whether the compiled loop reads batches from the host."""
        return self.problem.upper_data.is_on_host or self.problem.lower_data.is_on_host

    def init_carry(self, point: tuple[Vector, Vector] | None = None) -> Carry:
        """Return the carry at step 0, with all agents at x0 and y0, or at `point`."""
        x, y = self.problem.start(self.layout, point, blocks=accepts_blocks(self.solver))
        variables, dtype = self.solver.init(x, y), self.problem.spaces[0].dtype
        self._validate_state(variables)

        def convert_array(v: Array) -> Array:
            is_kept = self.solver.keeps_narrow_dtypes and v.dtype.itemsize < 4
            return v.astype(dtype if eqx.is_inexact_array(v) and not is_kept else v.dtype)

        variables = jax.tree.map(convert_array, variables)
        is_finite = jnp.all(jnp.array([jnp.isfinite(v).all() for v in jax.tree.leaves((x, y))]))
        monitor = Monitor.init(self.solver.watched(variables), self.has_error | ~is_finite)
        counts = jnp.asarray(encode_counts([0] * len(COSTS)))
        return self.constrain_carry(Carry(variables, counts, monitor, self.problem.model_state))

    def with_model_state(self, model_state: list[Array]) -> "Run":
        """Return the run whose losses and metrics see `model_state`."""
        return replace_fields(self, problem=self.problem.with_model_state(model_state))

    def draw_step(self, t: Int[Array, ""]) -> PyTree:
        """Return the random choices for the first batch of each level at step `t`."""
        row_count, reshuffle = self.layout.padded_agent_count, self.solver.reshuffles_batches
        drawn = draw_first_batches(self.problem, self.key, t, row_count, reshuffle)
        return self.layout.constrain_by_agent(drawn)

    def draw_block(self, start: Array, next_start: Array, length: int) -> PyTree:
        """Draw for `length` steps from `start`. Host data are prefetched from `next_start`."""

        def draw_from(first: Array) -> PyTree:
            return jax.vmap(self.draw_step)(first + jnp.arange(length, dtype=jnp.int32))

        pairs = enumerate(zip(self.problem.sources, draw_from(start), strict=True))
        return [
            data.load_block(drawn, lambda level=level: draw_from(next_start)[level])  # type: ignore[misc]
            for level, (data, drawn) in pairs
        ]

    def advance_state(
        self, variables: Any, model_state: list[Array], t: Array, drawn: PyTree
    ) -> tuple[Any, list[Array]]:
        """Return the solver's state and the model state after step `t`."""
        run, sharding = self.with_model_state(model_state), self.solver.state_sharding
        new_variables = run.step(variables, t, drawn)
        if model_state:
            row_count = self.layout.padded_agent_count
            x, y = (sharding.broadcast_variable(v, row_count) for v in (variables.x, variables.y))
            model_state = update_model_state(
                run.problem,
                (x, y),
                self.solver,
                lambda problem: Oracle(problem, self.key, t, drawn, self.layout),
                Gossip(self.network, t, self.key),
                _BATCHES_PER_SYNCHRONOUS_STEP if sharding.is_synchronous else 1,
            )
        return new_variables, model_state

    def step(self, variables: Any, t: Array, drawn: PyTree) -> Any:
        """Return the solver's state after step `t`. Inactive agents keep theirs."""
        sharding = self.solver.state_sharding
        active = None if sharding.is_synchronous else self.network.get_active_agents(t, self.key)
        oracle = Oracle(self.problem, self.key, t, drawn, self.layout).among(active)
        new = self.solver.step(variables, t, oracle, Gossip(self.network, t, self.key))
        new = split_vectors_like(new, variables)
        advice = f"{type(self.solver).__name__}.step must keep the shapes of its state."
        chex.assert_trees_all_equal_shapes(
            new, variables, custom_message=advice, exception_type=ValueError
        )
        if not sharding.is_synchronous:
            new = new._replace(x=split_vectors_like(self.problem.project(new.x), new.x))
        if active is not None:
            padding = 0, self.layout.padded_agent_count - len(active)
            new = select_agents(jnp.pad(active, padding), new, variables)
        return sharding.map_state(self._conform_per_agent, self._conform_replicated, new, variables)

    def constrain_carry(self, carry: Carry) -> Carry:
        """Give `carry` the sharding that every call takes and returns, so that none recompiles."""
        variables = self.constrain_variables(remove_padding(carry.variables))
        return Carry(variables, *self.layout.constrain_replicated(carry[1:]))

    def constrain_variables(self, variables: Any) -> Any:
        """Shard a solver's state as the output of an executable, which may pad its columns."""
        per_agent, replicated = (
            functools.partial(self.layout.constrain_output, by_agent=v) for v in (True, False)
        )
        return self.solver.state_sharding.map_state(per_agent, replicated, variables)

    def compute_answer(self, variables: Any) -> tuple[Vector, Vector]:
        """Return the agents' mean x and y, with each agent's private parts."""
        constrain = functools.partial(self.layout.constrain_variable, by_agent=False)

        def average_variable(variable: Any) -> Vector:
            mean = self.solver.state_sharding.average_variable(variable, self.layout.agents)
            return self.layout.replicate_if_multihost(mean.map_blocks(constrain, lambda v: v))

        x, y = map(average_variable, self.solver.answer(variables))
        term = self.problem.lower_term
        if term is None or self.solver.state_sharding.is_synchronous:
            return x, y
        # The mean of the agents' y has no exact zeros, and need not be feasible at their mean x.
        vectors = x, *map(average_variable, self.solver.get_prox_input(variables, term))
        mean_x, point, step = (ConsensusVector(v.shared, v.private) for v in vectors)
        mean_y, _ = term.decompose(mean_x, point, step)
        return x, self.layout.replicate_if_multihost(Vector(mean_y.shared, mean_y.private))

    def compute_metrics(self, variables: Any) -> dict[str, Any]:
        """Return a row of the history, without the step and the costs."""
        spaces, agent_count = self.problem.spaces, self.layout.agents
        error = self.solver.state_sharding.compute_consensus_error(variables.x, agent_count)
        row = {"consensus_error": jnp.asarray(error, spaces[0].dtype)}
        row |= jax.tree.map(
            lambda v: compute_agent_mean(v, agent_count) if v.ndim else v,
            self.solver.report(variables),
        )
        if duplicates := self.metrics.keys() & {"step", *COSTS, *row}:
            raise ValueError(f"The history already has {duplicates.pop()!r}. Rename that metric.")
        vectors = self.compute_answer(variables)
        answer = [space.unpack(vector) for space, vector in zip(spaces, vectors, strict=True)]
        row |= {name: metric(*answer) for name, metric in self.metrics.items()}
        return jax.tree.map(jnp.asarray, row)

    def _conform_per_agent(self, new: Array, old: Array) -> Array:
        """Return `new` with the dtype, padding rows and sharding of `old`."""
        new = new.astype(old.dtype) if eqx.is_inexact_array(old) else new
        if self.layout.padded_agent_count > self.layout.agents:
            new = jnp.where(get_agent_mask(old, self.layout.agents), new, old)
        return self.layout.constrain_variable(new, by_agent=True)

    def _conform_replicated(self, new: Array, old: Array) -> Array:
        return self.layout.constrain_variable(new.astype(old.dtype), by_agent=False)

    def _validate_state(self, variables: Any) -> None:
        name = type(self.solver).__name__
        if not all(hasattr(variables, field) for field in ("x", "y", "_replace")):
            raise ValueError(
                f"{name}.init must return a NamedTuple with the fields x and y, but returned "
                f"{type(variables).__name__}."
            )
        per_agent = self.solver.state_sharding.map_state(lambda v: v, lambda _: None, variables)
        for path, leaf in jax.tree.leaves_with_path(per_agent):
            if jnp.shape(leaf)[:1] != (self.layout.padded_agent_count,):
                raise ValueError(
                    f"Every array in a state needs a leading agent axis, but {name}.init gives "
                    f"state{jax.tree_util.keystr(path)} the shape {jnp.shape(leaf)}."
                )


def validate_arguments(problem: Problem, network: Network, solver: Solver) -> Any:
    """Raise ValueError for incompatible arguments, or return an error flag that is traced."""
    validate_type(problem, Problem, "problem", "Pass it first, then the network and the solver.")
    validate_type(
        network, Network, "network", "Use Network(W), or networks.from_graph for a graph."
    )
    validate_type(solver, Solver, "solver", "Pass one such as dsbo.DSBO(0.1, 0.1).")
    if problem.agents is None:
        validate_initial_value(problem.x0, "x0", network.agents)
        validate_initial_value(problem.y0, "y0", network.agents)
    elif problem.agents != network.agents:
        raise ValueError(
            f"The problem has data for {problem.agents} agents, but the network has "
            f"{network.agents} agents. Build both for the same number."
        )
    check_lower_prox(problem, solver)
    return solver.check(problem, network)


def prepare_solver(solver: Solver, problem: Problem, layout: Layout) -> Solver:
    """Specialize `solver` to `problem`, and shard any networks that it holds."""

    def is_network(node: Any) -> bool:
        return isinstance(node, Network)

    if layout.mesh is not None:
        solver = jax.tree.map(
            lambda v: shard_network(v, layout) if is_network(v) else v, solver, is_leaf=is_network
        )
    return solver.for_problem(problem)
