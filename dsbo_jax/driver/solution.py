"""The result of a run."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from ..bilevel.variables import Space
from ..common.checks import is_under_transformation
from ..common.devices import remove_padding
from ..common.trees import Container
from ..common.vectors import pack_vectors
from ..solvers.sharding import StateSharding
from .run import Carry, Run
from .scan import HistoryRows, SegmentResult


class State(Container):
    """Every agent's variables. Pass it to `solve` or `Stepper.init` to continue the run."""

    carry: Carry
    key: PRNGKeyArray
    spaces: tuple[Space, Space]
    static_step: int | None = eqx.field(static=True)
    agents: int = eqx.field(static=True)
    sharding: StateSharding = eqx.field(static=True)

    @property
    def step(self) -> Any:
        """The number of steps taken: an int, or an array if a `Stepper`'s state was traced."""
        return self.carry.monitor.last_valid_step if self.static_step is None else self.static_step

    @property
    def variables(self) -> Any:
        """The solver's own state, a `NamedTuple` of flat `Vector`s and arrays."""
        return _flatten_variables(self.carry.variables)

    @property
    def x(self) -> PyTree:
        """Each agent's x: shaped like `x0`, with a leading agent axis."""
        return self._unpack_variable(self.spaces[0], remove_padding(self.carry.variables).x)

    @property
    def y(self) -> PyTree:
        """Each agent's y: shaped like `y0`, with a leading agent axis."""
        return self._unpack_variable(self.spaces[1], remove_padding(self.carry.variables).y)

    def _unpack_variable(self, space: Space, variable: Any) -> PyTree:
        vector = self.sharding.broadcast_variable(variable, self.agents)
        return space.unpack(jax.tree.map(lambda part: part[..., : self.agents, :], vector))


class Solution(Container):
    """The result of `solve`.

    Attributes:
        x: The solver's answer, shaped like `x0`: the mean over agents. Private parts have a
            leading agent axis.
        y: The solver's answer for the lower problem, shaped like `y0` and averaged like `x`.
        history: Arrays with a row for the first step, for each multiple of `every` and for the
            last step. The columns are `step`, `consensus_error` (the mean over agents of
            |x_k - mean x|^2), the metrics, and the costs of all agents since step 0: `samples`,
            `hvps`, `rounds`, `floats_sent` and `bits_sent`. `busiest_link_bits` is the sum over
            the rounds of the largest number of bits on one link.
        state: Every agent's variables.
        diverged: Whether the run diverged, in which case `x` and `y` are NaN. It can be true only
            under `jit` or `vmap`; a plain call raises `DivergenceError`.
        converged: Whether x and y passed the convergence test, or None if the solver has no test.
    """

    x: PyTree
    y: PyTree
    history: dict[str, Any]
    state: State
    diverged: Bool[Array, ""]
    converged: bool | Bool[Array, ""] | None


def build_solution(
    run: Run, carry: Carry, result: SegmentResult, rows: HistoryRows, step: int | None
) -> Solution:
    """Assemble the solution at `step`. Under a transformation, diverged values become NaN."""
    converged: Any = result.converged
    answer, monitor = result.answer, carry.monitor
    if is_under_transformation():
        diverged: Any = monitor.diverged
        answer = _mask_invalid(answer, ~diverged)
        rows = rows._replace(metrics=_mask_invalid(rows.metrics, rows.is_valid))
    else:
        diverged = np.asarray(monitor.divergence_step) >= 0
        converged = None if converged is None else bool(converged)
    spaces = run.problem.with_model_state(carry.model_state).spaces
    state = State(carry, run.key, spaces, step, run.layout.agents, run.solver.state_sharding)
    x, y = map(Space.build_pytree, spaces, answer)
    return Solution(x, y, rows.to_columns(), state, diverged, converged)


def describe_arrays(variables: Any, sharding: StateSharding, agent_count: int) -> dict[str, str]:
    """Return the dtype and shape of each array of a solver's state, flat and without padding."""
    signatures = sharding.map_state(
        lambda v: f"{v.dtype}{[agent_count, *v.shape[1:]]}",
        lambda v: f"{v.dtype}{list(v.shape)}",
        jax.eval_shape(_flatten_variables, variables),
    )
    return {jax.tree_util.keystr(path)[1:]: v for path, v in jax.tree.leaves_with_path(signatures)}


def _flatten_variables(variables: Any) -> Any:
    return pack_vectors(remove_padding(variables))


def _mask_invalid(tree: PyTree, is_valid: Array) -> PyTree:
    def mask_leaf(leaf: Array) -> Array:
        mask = jnp.expand_dims(is_valid, range(is_valid.ndim, leaf.ndim))
        return jnp.where(mask, leaf, jnp.nan) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(mask_leaf, tree)
