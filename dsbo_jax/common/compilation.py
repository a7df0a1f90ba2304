"""`jit` for functions of pytrees that contain the user's functions."""

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax.tree_util import Partial

from .errors import explain_missing_derivative
from .explicit_axes import convert_closure, remove_explicit_axes
from .settings import use_library_settings
from .trees import bind_method

# A process exhausts its memory maps at about 170 executables of the size of a run's loop.
_MAX_EXECUTABLES = 24


class Compiled[**Arguments, Result]:
    """Like `equinox.filter_jit`, but an executable is freed with the functions in its arguments.

    A loop that defines new losses for each call would otherwise keep every executable.

    A module in the arguments may have a static `program_hash`, which is part of the cache key. An
    executable that was traced after that hash became outdated is not reused for other modules.
    An argument may have `compiler_options`, a tuple of pairs, which is passed to XLA.

    Args:
        function: The function to compile. Its result must be a pytree of arrays.
        donate: Whether the result may reuse the buffers of the first argument.
    """

    def __init__(self, function: Callable[Arguments, Result], *, donate: bool = False):
        self._function, self._donate = function, donate
        self._cache: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return self._run_method("__call__", arguments, options)

    def trace(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> jax.stages.Traced:
        """Trace the function for `arguments` and `options`, or return the cached trace."""
        return self._run_method("trace", arguments, options)

    def _run_method(self, name: str, arguments: Any, options: Any) -> Any:
        """Call the method `name` of the jitted function for `arguments` and `options`."""
        first_arrays, other_arrays = list[Any](), list[Any]()
        others = [_flatten(argument, other_arrays) for argument in (*arguments[1:], options)]
        key = _flatten(arguments[0], first_arrays), *others
        jitted = self._cache.pop(key, None)
        if jitted is None or not jitted.state.is_valid_for((arguments, options)):
            jitted = self._jit_function(key, arguments)
        self._cache[key] = jitted
        if len(self._cache) > _MAX_EXECUTABLES:
            self._cache.popitem(last=False)
        state, trace_count = jitted.state, jitted.state.trace_count
        result = getattr(jitted, name)(first_arrays, other_arrays)
        if state.trace_count != trace_count:
            hashes = _find_program_hashes((arguments, options))
            state.outdated_hashes |= {n: v for n, v in hashes.items() if v.is_outdated()}
        return result

    def _jit_function(self, key: Any, arguments: Any) -> Any:
        def call_function(first_arrays: list[Any], other_arrays: list[Any]) -> Result:
            state.trace_count += 1
            arrays = iter(first_arrays + other_arrays)
            *inputs, options = [_unflatten(signature, arrays) for signature in key]
            with use_library_settings(), explain_missing_derivative():
                return self._function(*inputs, **options)

        def remove_entry(_: Any) -> None:
            self._cache.pop(key, None)

        functions = [reference() for part in key for reference in _find_references(part)]
        state = _EntryState(
            [weakref.ref(getattr(v, "__self__", v), remove_entry) for v in functions]
        )
        call_function.__name__ = self._function.__name__
        flags = dict(pair for v in arguments for pair in getattr(v, "compiler_options", ()))
        donated = (0,) if self._donate else ()
        jitted: Any = jax.jit(call_function, donate_argnums=donated, compiler_options=flags or None)
        jitted.state = state
        return jitted


class Flattened:
    """An argument of a `Compiled` that is flattened once. The function receives `tree`."""

    def __init__(self, tree: Any):
        self.tree, self.arrays = tree, list[Any]()
        self.signature = _flatten(tree, self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Flattened, (self.tree,)


def evaluate_shapes(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `equinox.filter_eval_shape`, but JAX's caches never hold functions in `arguments`."""
    arrays: list[Any] = []
    signature = _flatten(arguments, arrays)
    with use_library_settings():
        return eqx.filter_eval_shape(lambda v: function(*_unflatten(signature, iter(v))), arrays)


def compute_signature(tree: Any) -> Any:
    """Return a hashable key for the structure, static leaves and array types of `tree`."""
    arrays: list[Any] = []
    return _flatten(tree, arrays), tuple((array.shape, array.dtype) for array in arrays)


@dataclasses.dataclass
class _EntryState:
    """The state of one jitted function in the cache of a `Compiled`.

    Attributes:
        watchers: Weak references that remove the entry when a function in its key is collected.
        trace_count: How often it has been traced.
        outdated_hashes: The program hashes that were outdated at any of those times, by id.
    """

    watchers: list[weakref.ref[Any]]
    trace_count: int = 0
    outdated_hashes: dict[int, Any] = dataclasses.field(default_factory=dict)

    def is_valid_for(self, arguments: Any) -> bool:
        outdated = self.outdated_hashes.keys()
        return not outdated or outdated <= _find_program_hashes(arguments).keys()


def _find_program_hashes(tree: Any) -> dict[int, Any]:
    def has_hash(node: Any) -> bool:
        return isinstance(node, eqx.Module) and hasattr(node, "program_hash")

    tree = jax.tree.map(lambda v: v.tree if type(v) is Flattened else v, tree, is_leaf=has_hash)
    nodes = filter(has_hash, jax.tree.leaves(tree, is_leaf=has_hash))
    return {id(node.program_hash): node.program_hash for node in nodes}


class _Signature(NamedTuple):
    """A pytree without its arrays, which holds functions only by weak references.

    Each of `leaves` is None for an array, a weak reference, a `_Signature` for a `Partial`, or the
    pair of a static value and its type, which tells 1 from 1.0 and True.
    """

    structure: Any
    leaves: tuple[Any, ...]


def _flatten(tree: Any, arrays: list[Any]) -> _Signature:
    """Append the arrays of `tree` to `arrays`, and return the rest of `tree`."""
    if type(tree) is Flattened:
        arrays.extend(tree.arrays)
        return tree.signature
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: type(node) is Partial)
    return _Signature(structure, tuple([_encode_leaf(leaf, arrays) for leaf in leaves]))


def _encode_leaf(leaf: Any, arrays: list[Any]) -> Any:
    if eqx.is_array(leaf):
        arrays.append(leaf)
        return None
    if type(leaf := bind_method(leaf)) is Partial:
        bound = _flatten((leaf.args, leaf.keywords), arrays)
        return _Signature(Partial, (_encode_static(leaf.func), bound))
    return _encode_static(leaf)


def _encode_static(value: Any) -> Any:
    if isinstance(value, types.MethodType) and hasattr(value.__self__, "__weakref__"):
        return weakref.WeakMethod(value)
    if isinstance(value, (types.FunctionType, functools.partial)):
        return weakref.ref(value)
    return value, type(value)


def _unflatten(node: Any, arrays: Iterator[Any]) -> Any:
    """Invert `_flatten` for a signature or one of its leaves, taking arrays from `arrays`."""
    if node is None:
        return remove_explicit_axes(next(arrays))
    if not isinstance(node, _Signature):
        return convert_closure(node() if isinstance(node, weakref.ref) else node[0])
    leaves = [_unflatten(leaf, arrays) for leaf in node.leaves]
    if node.structure is Partial:
        function, (bound, keywords) = leaves
        return Partial(function, *bound, **keywords)
    return node.structure.unflatten(leaves)


def _find_references(node: Any) -> list[Any]:
    if isinstance(node, _Signature):
        return [reference for leaf in node.leaves for reference in _find_references(leaf)]
    return [node] if isinstance(node, weakref.ref) else []
