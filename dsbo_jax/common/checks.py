"""Validation of arguments, which may be tracers with no concrete value."""

import operator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PRNGKeyArray, PyTree

from .trees import bind_method

# The only PRNG implementation that is fixed across platforms and shardings, and under vmap.
_KEY_IMPLEMENTATION = "threefry2x32"
_RAW_KEY_IMPLEMENTATIONS = {(2,): _KEY_IMPLEMENTATION, (4,): "rbg"}


def is_traced(tree: PyTree) -> bool:
    """Return whether any leaf of `tree` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_under_transformation() -> bool:
    """Return whether the caller runs inside `jit`, `vmap` or another JAX transformation."""
    with jax.core.eval_context():
        top_level_state = get_opaque_trace_state()
    return get_opaque_trace_state() != top_level_state


def validate_integer(value: Any, name: str, min_value: int = 1) -> int:
    """Return the parameter `name` as an int, if its `value` is an integer >= `min_value`."""
    if is_traced(value):
        raise TypeError(
            f"{name} determines an array shape, so it cannot be traced, but is {value!r}. "
            "Make it a static argument."
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | np.integer | np.ndarray | jax.Array) or value is True:
        raise ValueError(
            f"{name} must be an integer, or a float that is a whole number, but is {value!r}."
        )
    if operator.index(value) < min_value:
        raise ValueError(f"{name} must be at least {min_value}, but is {value}.")
    return operator.index(value)


def validate_scalar(
    value: Any, name: str, *, positive: bool = False, max_value: float = np.inf
) -> Any:
    """Return the parameter `name` as a scalar array, if its `value` is in [0, `max_value`].

    As an array it can change without recompilation. With `positive`, 0 is rejected too.
    """
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, but has shape {np.shape(value)}.")
    if is_traced(value):
        return value
    scalar = np.asarray(value, dtype=np.float64)
    if not np.isfinite(scalar) or scalar < 0 or scalar > max_value or (positive and scalar == 0):
        bounds = "positive" if positive else "at least 0"
        bounds += f" and at most {max_value:g}" if np.isfinite(max_value) else " and finite"
        raise ValueError(f"{name} must be {bounds}, but is {value}.")
    return scalar


def validate_type(value: Any, expected_type: type, name: str, advice: str = "") -> Any:
    """Return `value` if it is an `expected_type`, or raise an error that ends with `advice`."""
    if not isinstance(value, expected_type):
        actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        message = f"{name} must be an instance of {expected_type.__name__}, but got {actual}."
        raise ValueError(f"{message} {advice}".strip())
    return value


def raise_if(condition: Any, message: str) -> Any:
    """Raise a ValueError with `message` if `condition` is concrete and true.

    Return `condition` otherwise, so that the caller can mark a traced run as failed.
    """
    if not is_traced(condition) and condition:
        raise ValueError(message)
    return condition


def wrap_as_pytree(function: Any, name: str) -> Any:
    """Return the callable `function` as a pytree, with its arrays as leaves and its code static."""
    if not callable(function):
        raise ValueError(f"{name} must be a function, but is {function!r}.")
    function = bind_method(function)
    is_leaf = jax.tree_util.all_leaves([function])
    return jax.tree_util.Partial(function) if is_leaf else function


def is_key(array: Any) -> bool:
    """Return whether `array` has the dtype of a typed PRNG key."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def unwrap_key(array: Any) -> Any:
    """Return the key data of `array` if it is a typed PRNG key, and otherwise `array`."""
    return jax.random.key_data(array) if is_key(array) else array


def wrap_key_like(template: Any, array: Any) -> Any:
    """Return `array`, wrapped as a PRNG key if `template` is one. This inverts `unwrap_key`."""
    if not is_key(template):
        return array
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))


def create_key(seed: int = 0) -> PRNGKeyArray:
    """Return the threefry key of `seed`, whatever `jax_default_prng_impl` is."""
    return jax.random.key(seed, impl=_KEY_IMPLEMENTATION)


def validate_key(key: Any) -> PRNGKeyArray:
    """Return `key` as a typed threefry key. From a key of another implementation, derive one."""
    if getattr(key, "dtype", None) == np.uint32 and key.shape in _RAW_KEY_IMPLEMENTATIONS:
        key = jax.random.wrap_key_data(key, impl=_RAW_KEY_IMPLEMENTATIONS[key.shape])
    if not is_key(key) or key.shape != ():
        raise ValueError(f"key must be a single PRNG key, like jax.random.key(0), but is {key!r}.")
    if jax.random.key_impl(key) == _KEY_IMPLEMENTATION:
        return key
    derived_key = create_key()
    for word in jax.random.key_data(key).ravel():
        derived_key = jax.random.fold_in(derived_key, word)
    return derived_key
