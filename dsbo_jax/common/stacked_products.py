"""Stacking the small batches that one weight matrix multiplies: [a w; b w] = [a; b] w.

A CPU repacks the matrix for each product, which takes longer than a small batch's arithmetic. The
upper batch, the lower batch and its tangent all meet the same matrices. XLA does this for a GPU.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from .jaxprs import bind_equation, evaluate_jaxpr

# A batch is small if it and its product have at most this fraction of the matrix's entries.
_MAX_BATCH_FRACTION = 1 / 4


class _Group(NamedTuple):
    """What stackable products have in common. `source` is the `id` of the unreshaped matrix."""

    matrix_index: int
    depth: int
    source: int
    types: Any
    params: tuple[tuple[str, Any], ...]


def stack_products[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, with independent products of the same matrices computed as one."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    equations, keys = _schedule_products(jaxpr)
    operands = collections.defaultdict[_Group, list[Any]](list)

    @functools.cache
    def multiply_group(key: _Group) -> Sequence[Array]:
        return _multiply_stacked(key, operands[key])

    def evaluate_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
        inputs = list(map(_read_value, inputs))
        if (key := keys.get(id(equation))) is None:
            return bind_equation(equation, inputs)
        index = len(operands[key])
        operands[key].append(inputs)
        return [lambda: multiply_group(key)[index]]

    outputs = evaluate_jaxpr(jaxpr.replace(eqns=equations), [], evaluate_equation)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_read_value, outputs))


def _read_value(value: Any) -> Any:
    return value() if callable(value) else value


def _schedule_products(jaxpr: core.Jaxpr) -> tuple[list[Any], dict[int, _Group]]:
    """Return the equations in a new order, and by `id` the group of each stackable product.

    The products of a group have equal depths, so all their inputs precede any use of a result.
    """
    depths, origins, ranks, keys = collections.Counter[int](), dict[int, int](), {}, {}
    equations: list[Any] = jaxpr.eqns
    for equation in equations:
        side = None if jaxpr.effects else _find_matrix(equation)
        depth = max((depths[id(v)] for v in equation.invars), default=0) + (side is not None)
        depths.update({id(v): depth for v in equation.outvars})
        ranks[id(equation)] = depth, side is None
        sources = [origins.get(id(v), id(v)) for v in equation.invars]
        if equation.primitive is lax.reshape_p and equation.params["dimensions"] is None:
            origins[id(equation.outvars[0])] = sources[0]
        if side is not None:
            types = equation.invars[side].aval, equation.invars[1 - side].aval.dtype
            keys[id(equation)] = _Group(
                side, depth, sources[side], types, tuple(equation.params.items())
            )
    return sorted(equations, key=lambda equation: ranks[id(equation)]), keys


def _find_matrix(equation: Any) -> int | None:
    """Return the index of the operand that is a matrix for each agent and meets a small batch."""
    if equation.primitive is not lax.dot_general_p:
        return None
    (axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    left, right, result = (v.aval for v in (*equation.invars, *equation.outvars))
    if not (left.ndim == right.ndim == 3 and len(axes) == len(batch_axes) == 1):
        return None
    batch_size, matrix_size = sorted((left.size, right.size))
    is_small = 0 < batch_size + result.size <= _MAX_BATCH_FRACTION * matrix_size
    return int(right.size > left.size) if is_small else None


def _multiply_stacked(group: _Group, operands: list[list[Array]]) -> Sequence[Array]:
    """Return the product of each pair in `operands`, which all have the same matrix."""
    params, side = dict(group.params), 1 - group.matrix_index
    contracted, batched = (axes[side] for axes in params["dimension_numbers"])
    (axis,) = {0, 1, 2} - {*contracted, *batched}
    batches, stacked = [pair[side] for pair in operands], list(operands[0])
    stacked[side] = jnp.concatenate(batches, axis)
    return lax.split(
        lax.dot_general_p.bind(*stacked, **params), [v.shape[axis] for v in batches], 1 + side
    )
