"""The identity of a run, in a form that other devices and later versions reproduce.

Arrays are hashed. Functions are probed at fixed points, and those values must agree up to rounding.
The names of the entries are part of the checkpoint format. A solver's field has no entry if it is
private or its metadata sets `in_identity` to False, and `identity_default` there replaces a None.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ...bilevel.data import Source
from ...bilevel.losses import build_levels
from ...bilevel.problem import Problem
from ...bilevel.variables import Space
from ...common.checks import create_key, unwrap_key
from ...common.compilation import Compiled, evaluate_shapes
from ...common.devices import Layout, remove_padding
from ...common.vectors import Vector, compute_agent_mean, make_irregular_rows
from ...networks import Network
from ...schedules import Schedule
from ...solvers import Solver
from ...solvers.base import Pair
from ...solvers.hypergradients import Hypergradient
from ...solvers.parts import Compressor, Direction, Estimator, Exchange
from ..run import Run
from ..solution import describe_arrays
from .contents import FORMAT
from .traces import Traces, hash_run_traces

Entries = dict[str, Any]

# The entry of a solver that has a `state_version`. If it differs, the run restarts from x and y.
STATE_LAYOUT = "the state layout"

_PROBED_STEPS = np.array([0, 1, *(n * 10**power for power in range(9) for n in (3, 10))], np.int32)
_PROBED_DISTANCES = (0.1, 1.0)
_PROBE_RTOL = 3e-5


class RunIdentity(NamedTuple):
    """What a checkpoint must match to belong to a run.

    Attributes:
        entries: A JSON value for each part of the run. Probes are lists of floats.
        traces: The hashes of the jaxprs of the run's functions.
    """

    entries: Entries
    traces: Traces

    @classmethod
    def from_run(
        cls, run: Run, problem: Problem, network: Network, solver: Solver
    ) -> "RunIdentity":
        """Return the identity of `run`, given the user's arguments before any sharding."""
        for data in (problem.upper_data, problem.lower_data):
            data.check_can_resume()
        return cls(_describe_run(run, network, solver), hash_run_traces(run, problem))

    def to_metadata(self) -> dict[str, Any]:
        """Return the part of a checkpoint's JSON that identifies its run and its format."""
        return {"format": FORMAT, "identity": self.entries, "traces": self.traces}

    def list_comparable_traces(self, stored: Traces) -> list[str]:
        """Return the names of the `stored` traces that the current tracing code produced."""
        return [n for n, (version, _) in self.traces.items() if version in stored.get(n, [])[:1]]

    def find_differences(self, entries: Entries, traces: Traces) -> list[str]:
        """Return the names of the stored `entries` that differ, or else of the first such trace.

        Only one trace is named, because that of the solver's step contains those of the losses.
        """
        changed = [n for n in self.list_comparable_traces(traces) if traces[n] != self.traces[n]]
        return find_different_entries(entries, self.entries) or changed[:1]


def find_different_entries(stored: Entries, current: Entries) -> list[str]:
    """Return the names of the entries that differ, except `STATE_LAYOUT`."""
    # Without STATE_LAYOUT, "the variables" lists the whole state, starting with x and y.
    is_unversioned = STATE_LAYOUT in current and STATE_LAYOUT not in stored
    if is_unversioned and stored["the variables"].startswith(current["the variables"] + ", "):
        stored = stored | {"the variables": current["the variables"]}

    def is_equal(a: Any, b: Any) -> bool:
        if not isinstance(a, list) or np.shape(a) != np.shape(b):
            return a == b
        return np.allclose(a, b, rtol=_PROBE_RTOL, atol=0, equal_nan=True)

    names = (name for name in stored | current if name != STATE_LAYOUT)
    return [name for name in names if not is_equal(stored.get(name), current.get(name))]


def select_exact_entries(entries: Entries) -> Entries:
    """Drop `STATE_LAYOUT`, and the probes, which agree only up to rounding."""
    return {n: v for n, v in entries.items() if not isinstance(v, list) and n != STATE_LAYOUT}


def hash_json(value: Any) -> str:
    """Return the SHA-256 of `value` as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def hash_tree(tree: PyTree) -> str:
    """Hash the shapes and values of the arrays of `tree`, in float32 to hide host rounding."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_array)):
        array = np.asarray(unwrap_key(leaf))
        array = array.astype("<f4" if eqx.is_inexact_array(array) else "<i8")
        hasher.update(str(array.shape).encode() + array.tobytes())
    return hasher.hexdigest()


def _describe_run(run: Run, network: Network, solver: Solver) -> Entries:
    problem = run.problem
    probes = jax.tree.map(np.ndarray.tolist, jax.device_get(_probe_problem(run)))

    def probe_optimizer(optimizer: optax.GradientTransformation) -> list[Any]:
        space = problem.spaces[solver.get_optimizer_level(optimizer)]
        return _probe_optimizer(optimizer, space, run.layout.agents).tolist()

    variables, row = evaluate_shapes(_compute_first_row, run)
    columns = (jax.tree_util.keystr(p) + str([*v.shape]) for p, v in jax.tree.leaves_with_path(row))
    return {
        "the number of agents": run.layout.agents,
        "the key": str(jax.random.key_data(run.key).tolist()),
        **_describe_network(network, "the network"),
        "x0": hash_tree(problem.x0),
        "y0": hash_tree(problem.y0),
        "the upper data": _describe_data(problem.upper_data, run.layout),
        "the lower data": _describe_data(problem.lower_data, run.layout),
        **probes,
        **dict(_describe_settings(solver, "the solver", probe_optimizer)),
        **_describe_state(run, variables),
        "the metrics": ", ".join(columns),
    }


def _compute_first_row(run: Run) -> tuple[Any, dict[str, Any]]:
    variables = remove_padding(run.init_carry().variables)
    return variables, run.compute_metrics(variables) | {"step": jnp.int32(0)}


def _describe_state(run: Run, variables: Any) -> Entries:
    """Return the entries for the dtypes and shapes of the solver's state."""
    options = run.solver.state_sharding, run.layout.agents
    signatures = describe_arrays(variables, *options)
    if run.solver.state_version is None:
        return {"the variables": ", ".join(signatures.values())}
    point = jax.eval_shape(lambda state: Pair(state.x, state.y), variables)
    return {
        "the variables": ", ".join(describe_arrays(point, *options).values()),
        STATE_LAYOUT: f"version {run.solver.state_version}, {hash_json(signatures)}",
    }


def _describe_network(network: Network, name: str) -> Entries:
    edges, types = network.mixer.get_edges(), str([type(c).__name__ for c in network.changes])
    order = np.lexsort((edges.sources, edges.targets))
    rounds = f", {network.rounds} rounds" if network.rounds > 1 else ""
    return {
        name: hash_tree(jax.tree.map(lambda v: np.asarray(v)[order], edges)) + rounds,
        f"{name}'s changes": hash_tree(network.changes) + types,
    }


def _describe_data(data: Source, layout: Layout) -> str:
    """Hash `data` by agent, each in its own process, so that the devices do not matter."""
    leaves = jax.tree.leaves(data.get_per_agent_arrays())
    hashes = np.zeros((layout.padded_agent_count, len(leaves)), np.int32)
    shapes = {}
    for column, leaf in enumerate(leaves):
        for shard in leaf.addressable_shards:
            parts = data.split_by_agent(np.asarray(shard.data))
            for agent, rows in enumerate(parts, shard.index[0].start or 0):
                word = hashlib.sha256(rows.tobytes()).digest()[:4]
                hashes[agent, column] = int.from_bytes(word) >> 1
                shapes[column] = f"{leaf.dtype}{list(rows.shape)}"
    order = "" if getattr(data, "replace", True) else ", in epochs"
    digest = hash_tree(layout.all_reduce_max(hashes)[: layout.agents])
    return f"{digest} {' '.join(shapes.values())}, {data.count_batch_samples()} a batch{order}"


@Compiled
@jax.default_matmul_precision("highest")
def _probe_problem(run: Run) -> dict[str, Array]:
    problem, layout, row_count = run.problem, run.layout, run.layout.padded_agent_count
    x0, y0 = problem.start(layout)

    def average_magnitudes(*values: Array) -> Array:
        # Magnitudes do not cancel, so a relative tolerance suits them.
        return jnp.stack([compute_agent_mean(jnp.abs(v), layout.agents) for v in values])

    def probe_at(distance: Array) -> dict[str, Array]:
        x = x0 + distance * x0.map(make_irregular_rows)
        y = y0 - distance * y0.map(make_irregular_rows)
        probes = {"the projection": average_magnitudes((problem.project(10 * x) + x).norm())}
        if (term := problem.lower_term) is not None:
            images = (term.apply_prox(x, scale * y, 1.0) for scale in (-10, 10))
            probes["lower_prox"] = average_magnitudes(*((v + y).norm() for v in images))
        for level in build_levels(problem):
            batch = level.data.fetch(level.data.draw(create_key(), row_count))
            compute_gradients = jax.value_and_grad(level.compute_agent_loss, (0, 1))
            value, (grad_x, grad_y) = batch.map_agents(compute_gradients, row_count, x, y)
            # The second value encodes the sign of the loss.
            values = value, value + 2 * jnp.abs(value), grad_x.norm(), grad_y.norm()
            probes[f"the {level.name} loss"] = average_magnitudes(*values)
        return probes

    return layout.constrain_replicated(jax.lax.map(probe_at, jnp.array(_PROBED_DISTANCES)))


def _describe_settings(
    value: Any, name: str, probe_optimizer: Callable[[Any], Any]
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Schedule):
        yield name, np.asarray(jax.jit(jax.vmap(value.__call__))(_PROBED_STEPS), float).tolist()
    elif isinstance(value, optax.GradientTransformation):
        yield name, probe_optimizer(value)
    elif isinstance(value, Network):
        yield from _describe_network(value, name).items()
    elif isinstance(value, Solver | Direction | Estimator | Exchange | Compressor | Hypergradient):
        yield name, type(value).__name__
        # The fields of a class that sets `state_version` are only stopping criteria.
        for field in () if vars(type(value)).get("state_version") else dataclasses.fields(value):
            if field.metadata.get("in_identity", not field.name.startswith("_")):
                if (setting := getattr(value, field.name)) is None:
                    setting = field.metadata.get("identity_default")
                yield from _describe_settings(setting, f"{name}'s {field.name}", probe_optimizer)
    elif isinstance(value, str | int | float):
        yield name, value
    else:
        yield name, hash_tree(value)
        leaves = [(jax.tree_util.keystr(path), v) for path, v in jax.tree.leaves_with_path(value)]
        if scalars := [(path, v) for path, v in leaves if isinstance(v, str | int | float)]:
            yield f"the values in {name}", repr(scalars)


@Compiled
def _probe_optimizer(
    optimizer: optax.GradientTransformation, space: Space, agent_count: int
) -> Array:
    """Return the norms of two consecutive updates, with the counters set to each probed step."""
    shared, private = space.zeros().shared, space.zeros().private
    private = private if private is None else jnp.broadcast_to(private, (agent_count, private.size))
    x = space.unpack(Vector(shared, private), constants=False)
    x = jax.tree.map(lambda leaf: make_irregular_rows(leaf.reshape(1, -1)).reshape(leaf.shape), x)

    def probe_at(step: Array) -> Array:
        def set_counter(leaf: Array) -> Array:
            return leaf + step if leaf.dtype == jnp.int32 and leaf.ndim == 0 else leaf

        first, state = optimizer.update(x, jax.tree.map(set_counter, optimizer.init(x)), x)
        second, _ = optimizer.update(optax.tree.scale(-10.0, x), state, x)
        return jnp.stack([optax.tree.norm(first), optax.tree.norm(second)])

    return jax.lax.map(probe_at, _PROBED_STEPS)
