"""Continuing from the state of an earlier solution."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..common.checks import is_traced, raise_if
from ..common.compilation import Compiled
from ..common.devices import get_array_mesh, remove_padding
from ..common.vectors import split_vectors_like
from .run import Carry, Run
from .solution import State, describe_arrays

_constrain_carry = Compiled(Run.constrain_carry)
init_unpadded_carry = Compiled(lambda run: remove_padding(run.init_carry()))


def restore_carry(state: State, run: Run) -> Carry:
    """Copy the carry of `state` to the devices of `run`, after checking that the two match."""
    if not isinstance(state, State):
        raise ValueError(f"state must be a solution's .state, but is a {type(state).__name__}.")
    layout, variables = run.layout, state.carry.variables
    template = init_unpadded_carry.trace(run).out_info.variables
    actual = describe_arrays(variables, state.sharding, state.agents)
    expected = describe_arrays(template, run.solver.state_sharding, layout.agents)
    if type(variables).__name__ != type(template).__name__ or actual != expected:
        name = next((n for n in expected | actual if actual.get(n) != expected.get(n)), "its type")
        raise ValueError(
            f"state is from another solver, problem or network: for {name} it has "
            f"{actual.get(name)}, but this run needs {expected.get(name)}."
        )
    with jax.ensure_compile_time_eval():
        keys = _copy_to_host([jax.random.key_data(key) for key in (state.key, run.key)])
        counts, monitor, model_state = _copy_to_host(state.carry[1:])
        raise_if(monitor.diverged, "state is from a run that diverged. Start a new run.")
        has_other_key = (keys[0] != keys[1]).any()
    has_error = run.has_error | raise_if(
        has_other_key, "state was computed with another key. Pass the same key."
    )
    if is_traced(has_error):
        monitor = monitor.invalidate_if(has_error)
    shapes = [list(map(np.shape, arrays)) for arrays in (model_state, run.problem.model_state)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"state is from another problem: its model state has the shapes {shapes[0]}, but this "
            f"run needs {shapes[1]}."
        )
    # Two solvers with equal states may differ in whether they store vectors in blocks.
    if len(jax.tree.leaves(variables)) != len(jax.tree.leaves(template)):
        variables = split_vectors_like(state.variables, template)
    mesh = get_array_mesh(jax.tree.leaves(variables)[0])
    if layout.model_axis_size == 1 or is_traced(variables) or mesh != layout.mesh:
        variables = state.sharding.map_state(
            layout.shard_by_agent, _copy_to_host, remove_padding(variables)
        )
    carry = layout.replicate(Carry(variables, counts, monitor, model_state))
    carry = _constrain_carry(run, carry) if layout.model_axis_size > 1 else carry
    # The loop donates its carry, and the user's state must stay valid.
    return jax.tree.map(jnp.copy, carry)


def _copy_to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda v: v if is_traced(v) else np.asarray(v), tree)
