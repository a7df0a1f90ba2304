"""Validation of a user's data arrays, which rejects input that could be misinterpreted."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ...common.checks import is_traced
from .sparse import convert_to_scipy, is_sparse

# The number of entries that are validated at once, which bounds the memory of a validation.
# Checkpoints of shards on the host store a checksum that depends on it.
BLOCK_SIZE = 2**20


def validate_arrays(
    tree: PyTree, name: str, unit: str = "row", *, offset: int = 0, allow_sparse: bool = False
) -> tuple[PyTree, int]:
    """Return `tree` as finite arrays in JAX's dtypes, and the length of their common first axis.

    An array that needs no conversion is not copied.

    Args:
        tree: The user's pytree of arrays.
        name: The name of `tree` in error messages.
        unit: The name of an item of the first axis in error messages.
        offset: The index of the first item in error messages.
        allow_sparse: Whether sparse arrays are accepted. They are converted to SciPy arrays.
    """
    check_containers(tree, name, unit)

    def validate_leaf(path: Any, leaf: Any) -> Any:
        leaf_name = name + jax.tree_util.keystr(path)
        if not is_sparse(leaf):
            return _validate_dense(leaf, leaf_name, unit, offset)
        if is_traced(leaf) or not allow_sparse:
            raise ValueError(
                f"{leaf_name} is sparse, which only Shards take, when built outside jit. "
                "Pass a dense array."
            )
        if leaf.ndim != 2 + (unit == "agent"):
            raise ValueError(
                f"Sparse rows must be vectors, but {leaf_name} has the shape {leaf.shape}."
            )
        array = convert_to_scipy(leaf)
        array.data = _convert_entries(
            array.data, leaf_name, lambda index: f"{unit} {offset + array.tocoo().coords[0][index]}"
        )
        return array

    tree = jax.tree.map_with_path(validate_leaf, tree, is_leaf=is_sparse)
    return tree, count_rows(tree, name, unit)


def count_rows(tree: PyTree, name: str, unit: str = "row") -> int:
    """Return the common length of the arrays in `tree`. `name` and `unit` are for errors."""
    lengths = [array.shape[0] for array in jax.tree.leaves(tree)]
    if not lengths:
        raise ValueError(f"{name} holds no arrays. Pass arrays with {unit}s on the first axis.")
    if len(set(lengths)) > 1:
        raise ValueError(f"The arrays of {name} disagree on the number of {unit}s: {lengths}.")
    return lengths[0]


def validate_labels(labels: ArrayLike, data: PyTree, row_count: int) -> ArrayLike:
    """Return `labels` if it has one label for each of the `row_count` rows of `data`."""
    _check_pandas_indexes((data, labels), "data and labels")
    if np.shape(labels) != (row_count,):
        raise ValueError(
            f"labels must have the shape ({row_count},), with one label per row, but has the shape "
            f"{np.shape(labels)}."
        )
    return labels


def check_containers(tree: PyTree, name: str, unit: str) -> None:
    """Reject a `tree` in which it is ambiguous which items are rows, or how rows are paired."""
    _check_pandas_indexes(tree, name)
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list))
    for items in (node for node in nodes if isinstance(node, list)):
        shapes = {str(jax.tree.map(np.shape, item)) for item in items}
        if len(items) > 2 and len(shapes) == 1:
            raise ValueError(
                f"{name} has a list of {len(items):,} items of one shape, which may be {unit}s or "
                f"the fields of a {unit}. Stack {unit}s with np.stack, or put fields in a tuple."
            )
        check_containers(tuple(items), name, unit)


def _check_pandas_indexes(tree: PyTree, name: str) -> None:
    """Reject pandas objects in `tree` whose rows pandas would not pair by position."""
    pandas = sys.modules.get("pandas")
    types = (pandas.DataFrame, pandas.Series) if pandas else ()
    indexes = [leaf.index for leaf in jax.tree.leaves(tree) if isinstance(leaf, types)]
    if any(len(index) == len(indexes[0]) and not index.equals(indexes[0]) for index in indexes):
        raise ValueError(
            f"The pandas objects in {name} differ in their index. Align them with .loc, or pass "
            "each one's .to_numpy() to pair their rows by position."
        )


def _validate_dense(leaf: Any, name: str, unit: str, offset: int) -> Any:
    if np.ndim(leaf) == 0:
        raise ValueError(
            f"{name} is a single value, {leaf!r:.40}. Pass an array with {unit}s on axis 0."
        )
    if is_traced(leaf):
        return leaf
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise ValueError(f"{name} has masked entries. Drop their {unit}s, or use .filled(value).")
    original = np.asarray(leaf)
    array = _convert_entries(original, name, lambda index: f"{unit} {offset + index}")
    if original.dtype == np.float64 != array.dtype and array.size:
        _check_rounding(original, name)
    return array


def _convert_entries(original: np.ndarray, name: str, describe_index: Any) -> np.ndarray:
    """Cast `original` to JAX's dtype. `describe_index` names an index of its first axis."""
    if not (jnp.issubdtype(original.dtype, jnp.number) or original.dtype == bool):
        raise ValueError(f"{name} has the dtype {original.dtype}. Pass a dense array of numbers.")
    with np.errstate(over="ignore"):
        array = original.astype(jax.dtypes.canonicalize_dtype(original.dtype), copy=False)
    is_float = jnp.issubdtype(array.dtype, jnp.inexact)
    block_rows = BLOCK_SIZE // max(1, array[:1].size) + 1
    for start in range(0, len(array), block_rows):
        converted, expected = (v[start : start + block_rows] for v in (array, original))
        is_invalid = ~np.isfinite(converted) if is_float else converted != expected
        if is_invalid.any():
            index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            value, location = expected[index], describe_index(start + index[0])
            advice = (
                f", which {array.dtype} cannot hold. Rescale it, or enable jax_enable_x64."
                if np.isfinite(value)
                else ". Replace it with a finite number."
            )
            value = "NaN" if np.isnan(value) else value
            raise ValueError(f"{name} holds {value} in {location}{advice}")
    return array


def _check_rounding(array: np.ndarray, name: str) -> None:
    """Reject a column of `array`, such as timestamps or ids, whose values float32 would merge."""
    minimum, maximum = array.min(axis=0), array.max(axis=0)
    spacing = np.spacing(np.float32(np.maximum(-minimum, maximum)))
    # A column whose values differ only by float64 rounding loses no information.
    is_merged = (spacing > 1) & (maximum - minimum >= 1) & (spacing > (maximum - minimum) / 100)
    if np.any(is_merged):
        low, high = (np.ravel(v)[np.argmax(is_merged)] for v in (minimum, maximum))
        raise ValueError(
            f"{name} has a column from {low:.17g} to {high:.17g}, whose values float32 cannot "
            "distinguish. Subtract an offset, or enable jax_enable_x64."
        )
