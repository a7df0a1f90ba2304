"""Constraints and nonsmooth terms of the lower problem, for `Problem(..., lower_prox=term)`.

Each bound or weight is one of these:

- a scalar, an array that broadcasts to each leaf, or a pytree like the term's part of y;
- a function of x that returns such a value;
- for a private part of y, `Private(array, stacked=True)`, with a row for each agent.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PyTree

from ..common.branching import select_tree
from ..common.checks import is_traced, wrap_as_pytree

__all__ = ["L1", "Box", "GroupL2", "Projection", "Simplex"]


class Term(eqx.Module):
    """A convex function r(x, y) of one agent's part of y, known by its proximal operator."""

    @abc.abstractmethod
    def decompose(self, x: PyTree, v: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
        """Return the proximal point of `v` for the step sizes `step`, and `v` minus that point.

        The difference is `step` times a subgradient. It is computed without cancellation.
        """

    def compute_value(self, x: PyTree, y: PyTree) -> Any:
        """Return r(x, y) at a feasible `y`."""
        return 0.0

    def restrict_steps(self, step: PyTree) -> PyTree:
        """Return the largest step sizes up to `step` that are equal on coupled entries."""
        return step


class _LeafwiseTerm(Term):
    """A sum over the leaves of y. Its fields are bounds or weights."""

    @abc.abstractmethod
    def _decompose_leaf(self, v: Array, step: Array, *parameters: Array) -> tuple[Array, Array]: ...

    def _get_parameter_shape(self, leaf: Array) -> tuple[int, ...]:
        return leaf.shape

    def decompose(self, x: PyTree, v: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
        pairs = jax.tree.map(self._decompose_leaf, v, step, *self._evaluate_parameters(x, v))
        return jax.tree.transpose(jax.tree.structure(v), jax.tree.structure((0, 0)), pairs)

    def _evaluate_parameters(self, x: PyTree, y: PyTree) -> list[PyTree]:
        """Return the value of each field at `x`, as a pytree like `y`."""

        def evaluate_field(name: str) -> PyTree:
            def broadcast_value(leaf: Array | None, value: Any) -> Array | None:
                if leaf is None:
                    return None
                shape = self._get_parameter_shape(leaf)
                return jnp.broadcast_to(jnp.asarray(value, leaf.dtype), shape)

            value = getattr(self, name)
            if isinstance(value, _Function):
                # A callable with the type of y, such as a model, is a pytree of values.
                value = value.function if type(value.function) is type(y) else value(x)
            is_list = isinstance(value, list | tuple) and not isinstance(y, list | tuple)
            try:
                if is_list or eqx.is_array_like(value):
                    return jax.tree.map(lambda leaf: broadcast_value(leaf, value), y)
                return jax.tree.map(broadcast_value, y, value, is_leaf=lambda node: node is None)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{type(self).__name__}'s {name} must broadcast to the shape "
                    f"{jax.tree.map(self._get_parameter_shape, y)}, but has the shape "
                    f"{jax.tree.map(np.shape, value)}."
                ) from error

        return [evaluate_field(name) for name in self.__dataclass_fields__]


class _RowwiseTerm(_LeafwiseTerm):
    """A sum over the rows of each leaf, which lie along its last axis."""

    def _get_parameter_shape(self, leaf: Array) -> tuple[int, ...]:
        if leaf.ndim == 0:
            raise ValueError(f"{type(self).__name__} needs a leaf with an axis, not a scalar.")
        return leaf.shape[:-1]

    def restrict_steps(self, step: PyTree) -> PyTree:
        return jax.tree.map(lambda v: jnp.broadcast_to(v.min(-1, keepdims=True), v.shape), step)


class Box(_LeafwiseTerm):
    """The constraint `low <= y <= high`. None, or an infinite entry, is no bound."""

    low: Any
    high: Any

    def __init__(self, low: Any = None, high: Any = None):
        self.low = _validate_parameter(low, "low", -np.inf, default=-np.inf)
        self.high = _validate_parameter(high, "high", -np.inf, default=np.inf)
        bounds = self.low, self.high
        # Any other bounds are compared in the prox.
        if not any(isinstance(v, _Function) or is_traced(v) for v in bounds):
            structures: list[Any] = [jax.tree.structure(v) for v in bounds]
            pairs = zip(*map(jax.tree.leaves, bounds), strict=False)
            if structures[0] == structures[1] and any(np.any(a > b) for a, b in pairs):
                raise ValueError(f"Box needs low <= high, but low={low} and high={high}.")

    def _decompose_leaf(self, v: Array, step: Array, *parameters: Array) -> tuple[Array, Array]:
        low, high = parameters
        # Unlike jnp.clip, this has a derivative of 0 or 1 at a bound too.
        point = jnp.where(v <= low, low, jnp.where(v >= high, high, v))
        return _require(low <= high, point, v - point)


class Simplex(_RowwiseTerm):
    """The constraint that y is nonnegative and sums to `total` along each leaf's last axis."""

    total: Any

    def __init__(self, total: Any = 1.0):
        self.total = _validate_parameter(total, "total", 0)

    def _decompose_leaf(self, v: Array, step: Array, *parameters: Array) -> tuple[Array, Array]:
        total = parameters[0][..., None]
        # A large common offset would round the sum.
        offset = lax.stop_gradient(v.max(-1, keepdims=True))
        centered = v - offset
        sums = jnp.cumsum(jnp.sort(lax.stop_gradient(centered), descending=True), -1)
        cutoff = ((sums - total) / (1 + lax.broadcasted_iota(v.dtype, v.shape, v.ndim - 1))).max(-1)
        is_positive = (centered > cutoff[..., None]) | (centered == 0)
        count = is_positive.sum(-1, keepdims=True, dtype=v.dtype)
        threshold = (jnp.where(is_positive, centered, 0).sum(-1, keepdims=True) - total) / count
        point = jnp.where(is_positive & (centered >= threshold), centered - threshold, 0)
        return _require(total >= 0, point, jnp.where(is_positive, threshold + offset, v))


class L1(_LeafwiseTerm):
    """The penalty `sum(weight * abs(y))`. An entry with a weight of 0 is free."""

    weight: Any

    def __init__(self, weight: Any):
        self.weight = _validate_parameter(weight, "weight", 0)

    def _decompose_leaf(self, v: Array, step: Array, *parameters: Array) -> tuple[Array, Array]:
        threshold = jnp.where(step > 0, step * parameters[0], 0)
        shift = jnp.where(jnp.abs(v) < threshold, v, jnp.sign(v) * threshold)
        return _require(parameters[0] >= 0, jnp.where(jnp.abs(v) < threshold, 0, v - shift), shift)

    def compute_value(self, x: PyTree, y: PyTree) -> Any:
        weights, leaves = map(jax.tree.leaves, (self._evaluate_parameters(x, y), y))
        return sum(jnp.sum(w * jnp.abs(v)) for w, v in zip(weights, leaves, strict=True))


class GroupL2(_RowwiseTerm):
    """The penalty `sum(weight * norm(y, axis=-1))` on each leaf, which sets whole rows to 0.

    A vector is one group, so groups of unequal sizes are separate leaves.
    """

    weight: Any

    def __init__(self, weight: Any):
        self.weight = _validate_parameter(weight, "weight", 0)

    def _decompose_leaf(self, v: Array, step: Array, *parameters: Array) -> tuple[Array, Array]:
        weight, norm = parameters[0][..., None], _compute_row_norms(v)[..., None]
        is_zero = norm < step * weight
        shift = jnp.where(
            is_zero, v, step * weight * (v / jnp.where(is_zero | (norm == 0), 1, norm))
        )
        return _require(weight >= 0, jnp.where(is_zero, 0, v - shift), shift)

    def compute_value(self, x: PyTree, y: PyTree) -> Any:
        weights, leaves = map(jax.tree.leaves, (self._evaluate_parameters(x, y), y))
        return sum(jnp.sum(w * _compute_row_norms(v)) for w, v in zip(weights, leaves, strict=True))


class Projection(Term):
    """The constraint that y is in a convex set, whose point nearest to y is `fn(x, y)`.

    `fn` receives the term's part of y, in which constant leaves are None. The hypergradient uses
    its derivatives in x and y, so a loop or a bisection in it needs a `jax.custom_jvp`.
    """

    fn: Callable[[PyTree, PyTree], PyTree]

    def __init__(self, fn: Callable[[PyTree, PyTree], PyTree]):
        if getattr(fn, "__module__", "").startswith("optax."):
            raise ValueError(f"fn takes (x, y). Pass lambda x, y: {fn.__name__}(y).")
        self.fn = wrap_as_pytree(fn, "fn")

    def decompose(self, x: PyTree, v: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
        arrays, static = eqx.partition((x, v), eqx.is_inexact_array)
        constants = lax.stop_gradient(arrays)

        def project_arrays(arrays: PyTree) -> PyTree:
            point = self.fn(*eqx.combine(arrays, static))
            actual, expected = (jax.tree.map(jnp.shape, tree) for tree in (point, v))
            if actual != expected:
                raise ValueError(
                    f"Projection's fn(x, y) must return the shape of y, {expected}, not {actual}."
                )
            return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), point, v)

        # Inside the set the derivative is the identity, even where that of a norm at 0 is NaN.
        point, pull_back = jax.vjp(project_arrays, constants)
        is_identity = ~jnp.isfinite(optax.tree.sum(pull_back(point)))
        is_identity &= optax.tree.norm(optax.tree.sub(point, constants[1]), ord=1) == 0
        point = select_tree(
            is_identity, v, project_arrays(select_tree(is_identity, constants, arrays))
        )
        return point, optax.tree.sub(v, point)

    def restrict_steps(self, step: PyTree) -> PyTree:
        minimum = jnp.stack([leaf.min() for leaf in jax.tree.leaves(step)]).min()
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, minimum), step)


class _Function(eqx.Module):
    """A bound or weight that depends on x."""

    function: Callable[[PyTree], PyTree]

    def __call__(self, x: PyTree) -> PyTree:
        return self.function(x)


def _validate_parameter(value: Any, name: str, min_value: float, default: Any = None) -> Any:
    """Return the bound or weight `value` with its numbers as arrays, and `default` for None."""
    if callable(value):
        return _Function(wrap_as_pytree(value, name))

    def validate_leaf(leaf: Any) -> Any:
        leaf = default if leaf is None else leaf
        if is_traced(leaf) or (leaf is None and value is not None):
            return leaf
        if not eqx.is_array_like(leaf) or not np.all(np.asarray(leaf) >= min_value):
            bound = f" of at least {min_value:g}" if min_value > -np.inf else ""
            raise ValueError(
                f"{name} must be a function of x or hold numbers{bound}, not {leaf!r}."
            )
        return np.asarray(leaf, float)

    return jax.tree.map(validate_leaf, value, is_leaf=lambda node: node is None)


def _require(is_valid: Array, *arrays: Array) -> Any:
    """Return `arrays` with NaN where a weight is negative or a set is empty."""
    return tuple(jnp.where(is_valid, array, jnp.nan) for array in arrays)


def _compute_row_norms(v: Array) -> Array:
    """Return the norms along the last axis, with a derivative of 0 at 0."""
    squares = jnp.square(v).sum(-1)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
