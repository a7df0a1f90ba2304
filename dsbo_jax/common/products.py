"""Merging the matrix products that sum to the derivative of a weight matrix.

H z - grad_y f has three products for each matrix. With small batches, writing each result and
reading it back takes longer than computing it, so they are merged: a'b + c'd = [a; c]'[b; d].
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from .jaxprs import bind_equation, evaluate_jaxpr, get_called_jaxpr, walk_equations

# The entries in one agent's matrix from which a product is worth deferring.
MIN_MATRIX_SIZE = 2**14


class _Product(NamedTuple):
    """The arguments of a `dot_general` whose result has the shape (agents, rows, columns)."""

    left: Array
    right: Array
    params: dict[str, Any]

    def transpose(self) -> "_Product":
        axes = tuple(pair[::-1] for pair in self.params["dimension_numbers"])
        precision = self.params["precision"]
        precision = precision[::-1] if isinstance(precision, tuple) else precision
        params = self.params | {"dimension_numbers": axes, "precision": precision}
        return _Product(self.right, self.left, params)


@dataclasses.dataclass
class _Sum:
    """The deferred sum of `products` and `arrays`, each of which is reshaped to `shape`."""

    products: list[_Product]
    arrays: list[Array]
    shape: tuple[int, ...]


def merge_products[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, with each sum of large products for all agents as one product."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs = map(_compute_sum, _evaluate_deferred(jaxpr, []))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _evaluate_deferred(jaxpr: core.Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Return the outputs of `jaxpr`. A sum that is used only once may stay a `_Sum`."""
    uses = [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]
    use_counts = collections.Counter(map(id, uses))

    def evaluate_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(equation.outvars, _defer_equation(equation, inputs), strict=True)
        return [v if use_counts[id(var)] == 1 else _compute_sum(v) for var, v in pairs]

    return evaluate_jaxpr(jaxpr, arguments, evaluate_equation)


def _defer_equation(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if equation.outvars and any(isinstance(v, _Sum) for v in inputs):
        first, shape = inputs[0], equation.outvars[0].aval.shape
        if name == "reshape" and params["dimensions"] is None:
            return [_Sum(first.products, first.arrays, shape)]
        is_transpose = name == "transpose" and params["permutation"] == (0, 2, 1)
        if is_transpose and all(_get_shape(v) == first.shape for v in first.products):
            arrays = [v.reshape(first.shape).mT for v in first.arrays]
            return [_Sum([v.transpose() for v in first.products], arrays, shape)]
        is_sum = name in ("add", "add_any", "sub")
        if is_sum and all(v.aval.shape == shape for v in equation.invars):
            first, second = (v if isinstance(v, _Sum) else _Sum([], [v], shape) for v in inputs)
            if name == "sub":
                negated = [v._replace(left=-v.left) for v in second.products]
                second = _Sum(negated, [-v for v in second.arrays], shape)
            return [_Sum(first.products + second.products, first.arrays + second.arrays, shape)]
    inputs = list(map(_compute_sum, inputs))
    if _is_large_product(equation):
        return [_Sum([_Product(inputs[0], inputs[1], params)], [], equation.outvars[0].aval.shape)]
    if name == "jit" and any(map(_is_large_product, walk_equations([equation]))):
        return _evaluate_deferred(get_called_jaxpr(equation), inputs)
    return bind_equation(equation, inputs)


def _is_large_product(equation: Any) -> bool:
    if equation.primitive is not lax.dot_general_p:
        return False
    (axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    result, *operands = (v.aval for v in (*equation.outvars, *equation.invars))
    is_matrix = len(batch_axes) == 1 and all(v.ndim == len(axes) + 2 > 2 for v in operands)
    is_real = all(jnp.issubdtype(v.dtype, jnp.floating) for v in operands)
    return is_matrix and is_real and result.size >= MIN_MATRIX_SIZE * result.shape[0]


def _get_shape(product: _Product) -> tuple[int, ...]:
    return jax.eval_shape(functools.partial(_multiply, [product])).shape


def _multiply(products: list[_Product]) -> Array:
    """Return the sum of `products`, which differ only in the length of one contracted axis."""
    lefts, rights, (params, *_) = zip(*products, strict=True)
    (left_axes, right_axes), batch_axes = params["dimension_numbers"]
    left, right = jnp.concatenate(lefts, left_axes[0]), jnp.concatenate(rights, right_axes[0])
    middle_axes = tuple(range(1, left.ndim - 1))
    if left_axes == right_axes == middle_axes and batch_axes == ((0,), (0,)):
        # XLA would transpose an operand to join several contracted axes.
        left, right = (lax.collapse(v, 1, v.ndim - 1) for v in (left, right))
        params = params | {"dimension_numbers": (((1,), (1,)), ((0,), (0,)))}
    return lax.dot_general_p.bind(left, right, **params)


def _compute_sum(value: Any) -> Any:
    """Return `value`, computed if it is a `_Sum`."""
    if not isinstance(value, _Sum):
        return value
    groups = collections.defaultdict(list)
    for index, product in enumerate(value.products):
        pairs = zip(product[:2], product.params["dimension_numbers"][0], strict=True)
        types = [(v.dtype, v.shape[:n] + v.shape[n + 1 :]) for v, (n, *_) in pairs]
        # Concatenating the operands must cost less than the result that it saves.
        is_thin = product.left.size + product.right.size < math.prod(value.shape)
        groups[str((types, product.params)) if is_thin else index].append(product)
    terms = [*map(_multiply, groups.values()), *value.arrays]
    return functools.reduce(jnp.add, [v.reshape(value.shape) for v in terms])
