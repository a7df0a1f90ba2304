"""The leaves of a model that are not parameters: running statistics and random generators."""

import sys
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PRNGKeyArray, PyTree


class Role(Enum):
    """The kind of a leaf that is model state."""

    RETURNED = auto()
    """State whose new value a loss returns."""
    MUTATED = auto()
    """State that a Flax NNX module updates in place."""
    KEY = auto()
    """The key of a Flax NNX random generator."""
    COUNT = auto()
    """The counter of a Flax NNX random generator."""


Roles = Sequence[Role | None]


class Usage(NamedTuple):
    """How a loss uses the model state in (x, y).

    Attributes:
        is_random: Whether the loss value depends on a random generator.
        reads: The leaf indices of the state on which the loss value depends.
        changes: The leaf indices of the state that the loss updates.
    """

    is_random: bool = False
    reads: tuple[int, ...] = ()
    changes: tuple[int, ...] = ()


def get_nnx_types(*names: str) -> tuple[type, ...]:
    """Return the classes `names` of `flax.nnx`, or none if the user has not imported it."""
    nnx = sys.modules.get("flax.nnx")
    return tuple(getattr(nnx, name) for name in names if hasattr(nnx, name))


def _is_nnx_variable(node: Any) -> bool:
    return isinstance(node, get_nnx_types("Variable"))


def get_role(node: Any) -> Role | None:
    """Return the role of the leaves of `node`, an `eqx.nn.State` or an `nnx.Variable`."""
    if isinstance(node, eqx.nn.State):
        return Role.RETURNED
    roles = {"Param": None, "RngKey": Role.KEY, "RngState": Role.COUNT}
    matches = (role for name, role in roles.items() if isinstance(node, get_nnx_types(name)))
    return next(matches, Role.MUTATED)


def check_not_tied(tree: PyTree, name: str) -> None:
    """Raise ValueError if two layers in `tree` share a parameter, which a pytree would untie."""
    paths: dict[int, Any] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_nnx_variable):
        if isinstance(node, get_nnx_types("Param")) and paths.setdefault(id(node), path) != path:
            first, second = map(jax.tree_util.keystr, (paths[id(node)], path))
            raise ValueError(
                f"{name} holds one nnx.Param in two places, at the paths {first} and {second}. "
                "Pass the state from nnx.split(model), and call nnx.merge in the loss."
            )


def call(
    loss: Callable[..., Any],
    roles: Roles,
    point: tuple[PyTree, PyTree],
    sample: PyTree,
    key: PRNGKeyArray | None = None,
) -> tuple[Any, list[Any]]:
    """Call `loss` on a copy of `point`, (x, y), whose random generators are seeded from `key`.

    Returns:
        The loss value, and the leaves of (x, y) with the state that the loss updated.
    """
    leaves, structure = jax.tree.flatten(point)
    for index, role in enumerate(roles):
        if role is Role.KEY and key is not None:
            leaves[index] = jax.random.split(jax.random.fold_in(key, index), leaves[index].shape)
    point = jax.tree.unflatten(structure, leaves)
    nodes = jax.tree.leaves(point, is_leaf=_is_nnx_variable)
    value = loss(*point, sample)
    leaves = jax.tree.leaves(nodes)

    indices = [index for index, role in enumerate(roles) if role is Role.RETURNED]
    if indices and isinstance(value, tuple):
        value, new_state = value[0], jax.tree.leaves(value[1:])
        actual = [jax.numpy.shape(leaf) for leaf in new_state]
        expected = [jax.numpy.shape(leaves[index]) for index in indices]
        if actual != expected:
            raise ValueError(
                f"A loss returned state of the shapes {actual}, but the state in x and y has "
                f"{expected}. Return the value, then all of x's state, then all of y's."
            )
        for index, leaf in zip(indices, new_state, strict=True):
            leaves[index] = leaf
    return value, leaves


def trace_usage(loss: Callable[..., Any], roles: Roles, point: PyTree, sample: PyTree) -> Usage:
    """Trace `loss` at `point` on the abstract `sample`, and return its use of the model state."""
    leaves, structure = jax.tree.flatten(point)
    indices = [n for n, role in enumerate(roles) if role and eqx.is_array(leaves[n])]

    def call_with_state(state: list[Any], sample: PyTree) -> Any:
        inputs = dict(enumerate(leaves)) | dict(zip(indices, state, strict=True))
        value, outputs = call(loss, roles, jax.tree.unflatten(structure, inputs.values()), sample)
        return [outputs[n] for n in indices], value

    jaxpr = jax.make_jaxpr(call_with_state)([leaves[n] for n in indices], sample).jaxpr
    is_used = dce_jaxpr(jaxpr, [n >= len(indices) for n in range(len(jaxpr.outvars))])[1]
    rows = list(zip(indices, is_used, jaxpr.invars, jaxpr.outvars, strict=False))
    state_rows = [row for row in rows if roles[row[0]] in (Role.RETURNED, Role.MUTATED)]
    return Usage(
        is_random=any(used for n, used, *_ in rows if roles[n] is Role.KEY),
        reads=tuple(n for n, used, *_ in state_rows if used),
        changes=tuple(n for n, _, invar, outvar in state_rows if outvar is not invar),
    )
