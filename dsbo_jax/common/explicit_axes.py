"""Conversion of arrays on a mesh with Explicit axes, which is what `jax.make_mesh` creates.

Such a mesh is part of an array's type, and JAX rejects an operation that mixes two mesh types. The
library computes on Auto axes or with no mesh, so it converts these arrays at its boundary.
"""

import copy
import functools
import types
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from .checks import unwrap_key, wrap_key_like
from .closures import find_reachable_objects, get_referenced_names


def remove_explicit_axes(value: Any) -> Any:
    """Return `value`, or if it is an array with Explicit axes, a copy that has no mesh.

    A tracer or a multi-host array is instead replicated on the context mesh, or else on its own.
    """
    if not _has_explicit_axes(value):
        return value
    if isinstance(value, jax.core.Tracer) or not value.is_fully_addressable:
        mesh = jax.sharding.get_abstract_mesh()
        mesh = jax.typeof(value).sharding.mesh if mesh.empty else mesh
        return jax.reshard(value, NamedSharding(mesh, PartitionSpec()))
    with jax.core.eval_context():
        return wrap_key_like(value, jax.device_put(np.asarray(unwrap_key(value))))


def restore_explicit_axes[Tree](tree: Tree) -> Tree:
    """Replicate the results in `tree` on the caller's context mesh, if that has Explicit axes.

    JAX rejects every operation on an array with Auto axes in such a context.
    """

    def restore_leaf(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.auto_axes:
            reshard = jax.reshard if isinstance(leaf, jax.core.Tracer) else jax.device_put
            return reshard(leaf, PartitionSpec())
        return leaf

    return (
        jax.tree.map(restore_leaf, tree) if jax.sharding.get_abstract_mesh().explicit_axes else tree
    )


def convert_closure(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Return `value`, or a copy in which `remove_explicit_axes` has converted what it refers to.

    It follows closure variables, globals, defaults, containers and instance attributes.
    `ancestor_ids` holds the objects being copied, so that a reference cycle ends the recursion.
    """
    if id(value) in ancestor_ids or not any(map(_has_explicit_axes, find_reachable_objects(value))):
        return value
    convert = functools.partial(convert_closure, ancestor_ids=(*ancestor_ids, id(value)))
    match value:
        case jax.Array():
            return remove_explicit_axes(value)
        case types.CellType():
            return types.CellType(convert(value.cell_contents))
        case types.FunctionType(__globals__=namespace):
            names = namespace.keys() & get_referenced_names(value.__code__)
            namespace = namespace | {name: convert(namespace[name]) for name in names}
            defaults, cells = convert(value.__defaults__), convert(value.__closure__)
            function = types.FunctionType(value.__code__, namespace, None, defaults, cells)
            function.__kwdefaults__ = convert(value.__kwdefaults__)
            return function
        case types.MethodType():
            return types.MethodType(convert(value.__func__), convert(value.__self__))
        case functools.partial():
            return type(value)(convert(value.func), *convert(value.args), **convert(value.keywords))
        case _ if not jax.tree_util.all_leaves([value]):
            return jax.tree.map(convert, value, is_leaf=lambda node: node is not value)
        case jax.stages.Wrapped():
            # A nested jit cannot be copied, and makes no difference inside a trace.
            return convert(getattr(value, "__wrapped__", value))
        case object(__dict__=dict(attributes)):
            instance = copy.copy(value)
            vars(instance).update(convert(attributes))
            return instance
    return value


def _has_explicit_axes(value: Any) -> bool:
    if not isinstance(value, jax.Array):
        return False
    typed: Any = jax.typeof(value) if isinstance(value, jax.core.Tracer) else value
    return isinstance(typed.sharding, NamedSharding) and bool(typed.sharding.mesh.explicit_axes)
