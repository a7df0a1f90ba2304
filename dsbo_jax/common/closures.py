"""The Python values that a function can read: closure variables, globals and their attributes."""

import collections
import functools
import gc
import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

_MAX_OBJECTS = 2000
# A larger NumPy array is compared by identity only.
_MAX_COMPARED_BYTES = 2**16
_SCALARS = bool, int, float, complex, str, bytes, np.generic, types.NoneType
# The globals and classes of these packages are assumed to be constant.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    *("chex", "dsbo_jax", "equinox", "flax", "jax", "jaxlib", "numpy", "optax", "pandas", "scipy")
}


class ClosureSnapshot:
    """The values that are reachable from `root`, to detect a change without tracing."""

    def __init__(self, root: Any):
        self._values: list[Any] = []
        self._references: list[weakref.ref[Any]] = []
        for value in find_reachable_objects(root):
            if isinstance(value, _SCALARS):
                self._values.append((type(value), value))
            elif isinstance(value, np.ndarray) and value.nbytes <= _MAX_COMPARED_BYTES:
                self._values.append((value.shape, value.dtype, value.tobytes()))
            elif isinstance(value, np.ndarray | jax.Array | types.FunctionType):
                self._values.append(id(value))
                self._references.append(weakref.ref(value))
            else:
                self._values.append(type(value))

    def matches(self, later: "ClosureSnapshot") -> bool:
        """Return whether a later snapshot holds the same values."""
        # The id of a collected object may be reused.
        return self._values == later._values and all(r() is not None for r in self._references)


def find_reachable_objects(root: Any) -> Iterator[Any]:
    """Yield up to `_MAX_OBJECTS` objects that are reachable from `root`, breadth first."""
    queue, visited = collections.deque([root]), dict[int, Any]()
    remaining = _MAX_OBJECTS
    while queue:
        yield (value := queue.popleft())
        if not isinstance(value, (*_SCALARS, np.ndarray, jax.Array)) and id(value) not in visited:
            visited[id(value)] = value
            children = list(itertools.islice(_get_children(value), remaining))
            queue.extend(children)
            remaining -= len(children)


def discard_stale_conversions(root: Any) -> None:
    """Make JAX read the current values of the 64-bit NumPy arrays reachable from `root`.

    JAX reuses its 32-bit copy of such an array for as long as any jaxpr holds the copy, even after
    the array is modified in place. Only clearing JAX's caches releases the copy.
    """
    arrays = [value for value in find_reachable_objects(root) if type(value) is np.ndarray]
    if stale := list(filter(_has_stale_conversion, arrays)):
        jax.clear_caches()
        gc.collect()
    for array in filter(_has_stale_conversion, stale):
        warnings.warn(
            f"A {array.dtype} array of shape {array.shape} was modified in place, but JAX still "
            "uses its earlier 32-bit copy. Assign a new array instead of modifying this one.",
            RuntimeWarning,
            stacklevel=2,
        )


def _has_stale_conversion(array: np.ndarray) -> bool:
    # JAX's cache of conversions holds a weak reference to each array.
    if array.dtype.kind not in "iufc" or not weakref.getweakrefcount(array):
        return False
    if (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return False
    jaxpr = jax.make_jaxpr(lambda: array)()
    converted = jaxpr.consts[0] if jaxpr.consts else getattr(jaxpr.jaxpr.outvars[0], "val", array)
    with np.errstate(over="ignore"):
        return not np.array_equal(np.asarray(converted, dtype), array.astype(dtype), equal_nan=True)


def _get_children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return itertools.chain.from_iterable(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, types.FunctionType):
        return _get_function_variables(value)
    if isinstance(value, types.CellType):
        return gc.get_referents(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, types.ModuleType):
        return ()
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if not _is_library(base.__module__)]
        items = [item for base in bases for item in vars(base).items()]
        return [item for name, item in items if name == "__call__" or not name.startswith("__")]
    if str(type(value).__module__).startswith("dsbo_jax.") and not isinstance(value, eqx.Module):
        return ()
    return type(value), *getattr(value, "__dict__", {}).values()


def _get_function_variables(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        yield from gc.get_referents(cell)
    if _is_library(function.__globals__.get("__name__")):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    names, namespaces = get_referenced_names(function.__code__), [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, types.ModuleType):
                yield value
            elif not _is_library(value.__name__) and all(vars(value) is not n for n in namespaces):
                namespaces.append(vars(value))


def get_referenced_names(code: types.CodeType) -> list[str]:
    """Return the global and attribute names in `code` and in the functions that it defines."""
    nested = [item for item in code.co_consts if isinstance(item, types.CodeType)]
    return [*code.co_names, *(name for item in nested for name in get_referenced_names(item))]


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
