"""The product of sparse rows with a matrix, at a cost proportional to the rows' entries.

The product and all its derivatives are one trilinear contraction over each entry e of each row r,

    entries[e] * matrix[offsets[r] + columns[e], :] . rows[r, :]

in which two of the three factors are operands, and the third is the output. It is a primitive
because `vmap` would pad every row to the maximum length. Its batching rule concatenates the rows.

The primitive's parameters are `output`, the index of the output factor; `size`, the length of that
factor; and `row_length`, the approximate number of entries in a row.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Int

from ...common.scatter import scatter_add
from ...common.vectors import take_rows

_ENTRIES, _MATRIX, _ROWS = range(3)
# A row is read in segments of at most this many entries.
_MAX_SEGMENT_LENGTH = 8
# The number of floats that one loop iteration gathers.
_BLOCK_FLOATS = 2**16

_contraction = core.Primitive("sparse_contraction")


def multiply_rows(
    entries: Float[Array, " entries"],
    columns: Int[Array, " entries"],
    starts: Int[Array, " rows"],
    lengths: Int[Array, " rows"],
    matrix: Float[Array, "width m"],
    row_length: int,
) -> Float[Array, "rows m"]:
    """Multiply sparse rows by `matrix`, which has the dtype of `entries`.

    Row r consists of `lengths[r]` items of `entries` and `columns`, from the index `starts[r]` on.
    `row_length` approximates the mean of `lengths`, and determines the block size.
    """
    pattern = columns, starts, lengths, jnp.zeros_like(starts)
    return _contraction.bind(
        entries, matrix, *pattern, output=_ROWS, size=len(starts), row_length=row_length
    )


def _order_factors(first: Any, second: Any, output: int, placeholder: Any = None) -> list[Any]:
    """Return the three factors: `first` and `second`, with `placeholder` at the index `output`."""
    factors = [first, second]
    factors.insert(output, placeholder)
    return factors


def _infer_shape(first: Any, second: Any, *_: Any, output: int, size: int, **_params: Any) -> Any:
    shape = (size,) if output == _ENTRIES else (size, second.shape[1])
    return jax.core.ShapedArray(shape, second.dtype)


def _compute_contraction(
    first: Array, second: Array, *pattern: Array, output: int, size: int, row_length: int
) -> Array:
    columns, starts, lengths, offsets = pattern
    # The barrier gives each product its own zeros. XLA would fill one array and copy it.
    zero, second = lax.optimization_barrier((jnp.zeros((), second.dtype), second))
    total = jnp.full(_infer_shape(first, second, output=output, size=size).shape, zero)
    if not total.size or not second.size or not len(starts):
        return total
    width = min(_MAX_SEGMENT_LENGTH, row_length)
    segment_counts = (lengths + width - 1) // width
    ends = jnp.cumsum(segment_counts, dtype=jnp.int32)
    block_size = min(
        len(starts) * -(-row_length // width), -(-_BLOCK_FLOATS // (width * second.shape[1]))
    )

    def add_block(block_index: Array, total: Array) -> Array:
        segment = block_index * block_size + jnp.arange(block_size, dtype=jnp.int32)
        row = jnp.searchsorted(ends[:-1], segment, "right", method="scan_unrolled")[:, None]
        segment_in_row = segment[:, None] - take_rows(ends - segment_counts, row)
        position = segment_in_row * width + jnp.arange(width)[None]
        is_valid = position < take_rows(lengths, row)
        entry = take_rows(starts, row) + jnp.where(is_valid, position, 0)
        indices = entry, take_rows(offsets, row) + take_rows(columns, entry), row
        factors = zip(_order_factors(first, second, output), indices, strict=True)
        left, right = (jnp.atleast_3d(take_rows(v, index)) for v, index in factors if v is not None)
        terms = jnp.where(is_valid[..., None], left * right, 0)
        terms = (terms.sum(axis=2), terms, terms.sum(axis=1, keepdims=True))[output]
        return scatter_add(total, indices[output], terms)

    return lax.fori_loop(jnp.int32(0), (ends[-1] + block_size - 1) // block_size, add_block, total)


def _batch_contraction(
    operands: Any, axes: Any, *, output: int, size: int, row_length: int
) -> tuple[Array, int]:
    if output != _ENTRIES and all(axis is None for axis in (axes[0], *axes[2:])):
        # The same rows multiply a block of matrices, so each entry is located only once.
        block = jnp.moveaxis(operands[1], axes[1], 1)
        merged = operands[0], lax.collapse(block, 1, 3), *operands[2:]
        total = _contraction.bind(*merged, output=output, size=size, row_length=row_length)
        return total.reshape(size, *block.shape[1:]), 1
    pairs = list(zip(operands, axes, strict=True))
    count = next(v.shape[axis] for v, axis in pairs if axis is not None)

    def merge_batch_axis(v: Array, axis: int | None) -> Array:
        v = jnp.broadcast_to(v, (count, *v.shape)) if axis is None else jnp.moveaxis(v, axis, 0)
        return lax.collapse(v, 0, 2)

    factors = _order_factors(pairs[0], pairs[1], output, (None, 0))
    # The entries and the matrix are copied for each batch member only if they are batched.
    is_batched = (
        factors[_ENTRIES][1] is not None or axes[2] is not None,
        factors[_MATRIX][1] is not None,
        True,
    )
    factors = [
        merge_batch_axis(v, axis) if v is not None and needs_merge else v
        for (v, axis), needs_merge in zip(factors, is_batched, strict=True)
    ]
    columns = merge_batch_axis(*pairs[2]) if is_batched[_ENTRIES] else operands[2]
    starts, lengths, offsets = (merge_batch_axis(*pair) for pair in pairs[3:])
    member = jnp.repeat(jnp.arange(count, dtype=jnp.int32), len(starts) // count)
    if is_batched[_ENTRIES]:
        starts += member * (len(columns) // count)
    if is_batched[_MATRIX]:
        offsets += member * (size if output == _MATRIX else len(factors[_MATRIX]) // count)
    del factors[output]
    pattern = columns, starts, lengths, offsets
    total = _contraction.bind(
        *factors, *pattern, output=output, size=count * size, row_length=row_length
    )
    return total.reshape(count, size, *total.shape[1:]), 0


def _transpose_contraction(
    cotangent: Any, first: Any, second: Any, *pattern: Array, **params: Any
) -> Any:
    factors = _order_factors(first, second, params["output"], ad.instantiate_zeros(cotangent))
    output = list(map(ad.is_undefined_primal, factors)).index(True)
    size = factors.pop(output).aval.shape[0]
    total = _contraction.bind(*factors, *pattern, **params | {"output": output, "size": size})
    cotangents = (total, None) if ad.is_undefined_primal(first) else (None, total)
    return *cotangents, *[None] * len(pattern)


_contraction.def_impl(
    jax.jit(_compute_contraction, static_argnames=("output", "size", "row_length"))
)
_contraction.def_abstract_eval(_infer_shape)
mlir.register_lowering(_contraction, mlir.lower_fun(_compute_contraction, multiple_results=False))
batching.primitive_batchers[_contraction] = _batch_contraction
ad.primitive_transposes[_contraction] = _transpose_contraction
ad.defjvp(
    _contraction,
    lambda tangent, _, *rest, **params: _contraction.bind(tangent, *rest, **params),
    lambda tangent, first, _, *rest, **params: _contraction.bind(first, tangent, *rest, **params),
    # The columns, starts, lengths and offsets are integers.
    *[None] * 4,
)
