"""Hashes of jaxprs and of arrays."""

import functools
import hashlib
import re
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, UInt32

from .checks import is_traced, unwrap_key
from .pseudorandom import hash_words

_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
# A larger jax.Array is hashed on its devices, which costs one compilation per shape.
_MAX_HOST_SIZE = 2**21
_BLOCK_SIZE = 2**15
# The hashes of live jax.Arrays, which are immutable, by id and then by row count.
_ARRAY_HASHES: dict[int, dict[int | None, np.uint32]] = {}


class JaxprHash(NamedTuple):
    """The hash of a traced function.

    Attributes:
        digest: The SHA-256 of its equations, types, literals and concrete constants.
        tracers: The constants that are tracers, whose values `digest` does not cover.
    """

    digest: str
    tracers: tuple[Any, ...] = ()


def hash_function(
    function: Callable[..., Any], *arguments: Any, derivatives: bool = False
) -> JaxprHash:
    """Trace `function(*arguments)` and hash the jaxpr, with the structure of the result.

    Arrays in `arguments` contribute only their shapes and dtypes. With `derivatives`, the hash also
    covers the rules of `jax.custom_jvp` and `jax.custom_vjp`.
    """
    leaves, structure = jax.tree.flatten(arguments)
    inputs = {n: _get_abstract_value(v) for n, v in enumerate(leaves) if _is_array_or_shape(v)}
    hasher = _JaxprHasher()

    # JAX caches traces by function identity, so this must be a new function on each call.
    def call_function(*arrays: Any) -> list[Any]:
        merged = dict(enumerate(leaves)) | dict(zip(inputs, arrays, strict=True))
        outputs = jax.tree.leaves_with_path(
            function(*jax.tree.unflatten(structure, merged.values()))
        )
        hasher.labels.extend(jax.tree_util.keystr(path) for path, _ in outputs)
        return [leaf for _, leaf in outputs if eqx.is_array_like(leaf)]

    jaxpr = jax.make_jaxpr(call_function)(*inputs.values())
    parts = [hasher.hash_jaxpr(jaxpr), *hasher.labels]
    if derivatives and hasher.primitives & _CUSTOM_DERIVATIVES:
        parts.append(hasher.hash_jaxpr(_trace_vjp(jaxpr, list(inputs.values()))))
    return JaxprHash(_hash_strings(parts), tuple(hasher.tracers))


def combine_hashes(hashes: Sequence[JaxprHash]) -> JaxprHash:
    """Return one hash that depends on each of `hashes` and on their order."""
    tracers = tuple(tracer for item in hashes for tracer in item.tracers)
    return JaxprHash(_hash_strings([item.digest for item in hashes]), tracers)


def hash_arrays(arrays: Sequence[tuple[Any, int | None]], seed: str) -> UInt32[Array, ""]:
    """Hash `seed` and the bits, shapes and dtypes of `arrays` to 32 bits.

    Each array comes with the number of leading rows to include, or None for all of them. The result
    is the same for NumPy arrays, JAX arrays with any sharding, and tracers.
    """
    types = [f"{_get_dtype(array)}{_slice_shape(array.shape, count)}" for array, count in arrays]
    hashes = [np.uint32(zlib.crc32(f"{seed}{types}".encode()))]
    hashes += [_hash_array(array, count) for array, count in arrays]
    module = jnp if is_traced(hashes) else np
    return _sum_word_hashes(module.stack(hashes), np.arange(len(hashes), dtype=np.uint32))


class _JaxprHasher:
    def __init__(self) -> None:
        self.tracers: list[Any] = []
        self.labels: list[str] = []
        self.primitives: set[str] = set()
        # Each entry holds its jaxpr, so that the id is not reused.
        self._digests: dict[int, tuple[Any, str]] = {}

    def hash_jaxpr(self, jaxpr: core.Jaxpr) -> str:
        if id(jaxpr) not in self._digests:
            digest = _hash_strings(self._serialize_jaxpr(jaxpr))
            self._digests[id(jaxpr)] = jaxpr, digest
        return self._digests[id(jaxpr)][1]

    def _serialize_jaxpr(self, jaxpr: core.Jaxpr) -> list[str]:
        indices: dict[Any, int] = {}

        def serialize_atom(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return f"{_serialize_type(atom.aval)}={self._hash_constant(atom.val)}"
            return f"{_serialize_type(atom.aval)}%{indices.setdefault(atom, len(indices))}"

        def serialize_atoms(atoms: Sequence[Any]) -> str:
            return ",".join(map(serialize_atom, atoms))

        lines = [serialize_atoms(jaxpr.constvars), serialize_atoms(jaxpr.invars)]
        lines += map(self._hash_constant, jaxpr.consts)
        for equation in jaxpr.eqns:
            self.primitives.add(equation.primitive.name)
            lines += equation.primitive.name, self._serialize_parameter(equation.params)
            lines += serialize_atoms(equation.invars), serialize_atoms(equation.outvars)
        return [*lines, serialize_atoms(jaxpr.outvars)]

    def _serialize_parameter(self, value: Any) -> str:
        if isinstance(value, core.Jaxpr):
            return self.hash_jaxpr(value)
        if isinstance(value, dict):
            return self._serialize_parameter(sorted(value.items(), key=lambda item: str(item[0])))
        if isinstance(value, tuple | list):
            return f"({','.join(map(self._serialize_parameter, value))})"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self._serialize_parameter, value)))
        if eqx.is_array(value):
            return self._hash_constant(value)
        if callable(value) or hasattr(value, "call_wrapped"):
            # The repr of a callback or a derivative rule differs between processes.
            function = getattr(value, "callback_func", value)
            return getattr(function, "__name__", type(function).__name__)
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))

    def _hash_constant(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer):
            self.tracers.append(value)
            return "tracer"
        with jax.core.eval_context():
            array = np.asarray(unwrap_key(value) if eqx.is_array(value) else value)
        return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).hexdigest()


def _trace_vjp(jaxpr: Any, inputs: list[Any]) -> Any:
    def compute_vjp(*arrays: Any) -> Any:
        def evaluate_jaxpr(floats: Any) -> Any:
            outputs = core.jaxpr_as_fun(jaxpr)(*eqx.combine(floats, arrays))
            return [value for value in outputs if eqx.is_inexact_array(value)]

        outputs, pullback = jax.vjp(evaluate_jaxpr, eqx.filter(arrays, eqx.is_inexact_array))
        return pullback(outputs)

    try:
        return jax.make_jaxpr(compute_vjp)(*inputs)
    except (ValueError, TypeError, NotImplementedError):
        # A loss need not be differentiable in its sample or in the arrays that are bound to it.
        return jaxpr


def _hash_strings(strings: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(strings).encode()).hexdigest()


def _serialize_type(aval: Any) -> str:
    if not hasattr(aval, "dtype"):
        return type(aval).__name__
    return f"{aval.dtype}{aval.shape}{'~' * getattr(aval, 'weak_type', False)}"


def _is_array_or_shape(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _get_dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)


def _get_abstract_value(array: Any) -> jax.ShapeDtypeStruct:
    weak_type = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, _get_dtype(array), weak_type=weak_type)


def _slice_shape(shape: tuple[int, ...], row_count: int | None) -> tuple[int, ...]:
    return shape if row_count is None else (min(row_count, shape[0]), *shape[1:])


def _hash_array(array: Any, row_count: int | None) -> Any:
    if isinstance(array, jax.core.Tracer):
        return _hash_on_device(array, row_count)
    if not isinstance(array, jax.Array):
        return _hash_on_host(array, row_count)
    if (hashes := _ARRAY_HASHES.get(id(array))) is None:
        hashes = _ARRAY_HASHES[id(array)] = {}
        weakref.finalize(array, _ARRAY_HASHES.pop, id(array), None)
    if row_count not in hashes:
        with jax.core.eval_context():
            if array.size <= _MAX_HOST_SIZE and array.is_fully_addressable:
                hashes[row_count] = _hash_on_host(unwrap_key(array), row_count)
            else:
                hashes[row_count] = np.uint32(_hash_on_device(array, row_count))
    return hashes[row_count]


def _hash_on_host(array: Any, row_count: int | None) -> np.uint32:
    array = np.asarray(array)
    flat = (array if row_count is None else array[:row_count]).reshape(-1)
    total = 0
    for start in range(0, flat.size, _BLOCK_SIZE):
        block = np.ascontiguousarray(flat[start : start + _BLOCK_SIZE], _get_dtype(array))
        words = _convert_to_words(block)
        offset = np.uint32(start * (words.size // block.size) % 2**32)
        total += int(_sum_word_hashes(words, offset + np.arange(words.size, dtype=np.uint32)))
    return np.uint32(total % 2**32)


@functools.partial(jax.jit, static_argnums=1)
def _hash_on_device(array: Array, row_count: int | None) -> UInt32[Array, ""]:
    array = jax.lax.stop_gradient(unwrap_key(array))
    if not array.size:
        return jnp.zeros((), np.uint32)
    words = _convert_to_words(array.reshape(len(array) if array.ndim else 1, -1))
    rows, columns = (jax.lax.broadcasted_iota(np.uint32, words.shape, axis) for axis in (0, 1))
    # A mask keeps the sharding of the rows, which a slice would change.
    mask = None if row_count is None else rows < row_count
    return _sum_word_hashes(words, rows * np.uint32(words.shape[1]) + columns, mask)


def _convert_to_words(array: Any) -> Any:
    """Return the bits along the last axis as uint32. A narrower element takes a whole word."""
    if array.dtype == bool:
        return array.astype(np.uint32)
    return array.view(f"uint{8 * min(array.dtype.itemsize, 4)}").astype(np.uint32)


def _sum_word_hashes(words: Any, indices: Any, mask: Any = None) -> Any:
    """Sum a hash of each (index, word) pair modulo 2^32, which is exact in any reduction order."""
    hashes = hash_words(words ^ hash_words(~indices))
    return (hashes if mask is None else hashes * mask).sum(dtype=np.uint32)
