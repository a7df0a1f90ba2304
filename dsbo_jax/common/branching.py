"""Work that is skipped when it is not needed, also under `vmap`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from .costs import record_costs_if
from .devices import get_platform
from .scalars import Count
from .vectors import split_vectors_like

# From this number of entries, a copy of a branch's operands costs more than a loop.
_MIN_IN_PLACE_SIZE = 2**15
_is_differentiable = contextvars.ContextVar("is_differentiable", default=True)


def select_tree[Tree](condition: Bool[ArrayLike, ""], yes: Tree, no: Tree) -> Tree:
    """Return the pytree `yes` where `condition` holds, and else `no`."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)


def select_first_key(conditions: dict[Any, Any], default: Any) -> Count:
    """Return the first integer key of `conditions` whose value is true, or else `default`."""
    selected = jnp.int32(default)
    for key, condition in reversed(conditions.items()):
        selected = jnp.where(condition, jnp.int32(key), selected)
    return selected


def switch[Tree](index: ArrayLike, branches: Sequence[Callable[..., Tree]], *operands: Any) -> Tree:
    """Return `branches[index](*operands)`, like `lax.switch`, for inexpensive branches.

    An accelerator computes all branches and selects one result, to avoid a host synchronization.
    """
    index = jnp.minimum(jnp.asarray(index, jnp.int32), len(branches) - 1)
    if get_platform() == "cpu":
        return lax.switch(index, branches, *operands)
    results = []
    for number, branch in enumerate(branches):
        with record_costs_if(index == number):
            results.append(branch(*operands))
    selected = results[0]
    for number, result in enumerate(results[1:], 1):
        selected = select_tree(index == number, result, selected)
    return selected


def cond[Tree](condition: Bool[Array, ""], yes: Callable[[], Tree], no: Callable[[], Tree]) -> Tree:
    """Return `yes()` or `no()`, like `lax.cond`. An accelerator computes both (see `switch`)."""
    return switch(condition, [no, yes])


def update_if[Tree](
    condition: Bool[Array, ""], update: Callable[[Tree], Tree], value: Tree
) -> Tree:
    """Return `update(value)` if `condition` holds, and else `value`, through a real branch.

    Under `vmap`, `lax.cond` would always compute the update, and copy the data for each run.
    This computes it only if some run needs it.
    """

    def apply_update(value: Tree) -> Tree:
        with record_costs_if(condition):
            return select_tree(_is_true_unless_batched(condition), update(value), value)

    return lax.cond(is_true_in_any_run(condition), apply_update, lambda value: value, value)


@contextlib.contextmanager
def assume_no_derivative() -> Iterator[None]:
    """Declare that the code which is traced in this context will not be differentiated."""
    token = _is_differentiable.set(False)
    try:
        yield
    finally:
        _is_differentiable.reset(token)


def update_every[Tree](period: int, t: Array, update: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Return `update(value)` if `period` divides `t`, and else `value`, through a real branch."""

    def apply_update(value: Tree) -> Tree:
        result = split_vectors_like(update(value), value)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), result, value)

    if period == 1:
        return update(value)
    is_large = sum(v.size for v in jax.tree.leaves(value)) >= _MIN_IN_PLACE_SIZE
    if _is_differentiable.get() or not is_large or get_platform() != "cpu":
        return lax.cond(t % period, lambda v: v, apply_update, value)
    # A CPU copies what a branch leaves unchanged, but not the carry of a loop with no iteration.
    start: tuple[Any, Tree] = t % period == 0, value
    return lax.while_loop(lambda v: v[0], lambda v: (False, apply_update(v[1])), start)[1]


@jax.custom_batching.custom_vmap
def is_true_in_any_run(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return `condition`, or under `vmap` whether it holds in any run."""
    return condition


@is_true_in_any_run.def_vmap
def _reduce_conditions(
    size: int, batched: Any, conditions: Bool[Array, " runs"]
) -> tuple[Array, bool]:
    return is_true_in_any_run(conditions.any()), False


@jax.custom_batching.custom_vmap
def _is_true_unless_batched(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return a constant True, which the compiler folds, or under `vmap` each run's `condition`."""
    return jnp.bool_(True)


@_is_true_unless_batched.def_vmap
def _keep_conditions(
    size: int, batched: Any, conditions: Bool[Array, " runs"]
) -> tuple[Array, bool]:
    return conditions, True
