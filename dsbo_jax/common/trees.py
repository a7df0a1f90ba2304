"""The base class of the library's containers, and copying of Equinox modules."""

import types
from typing import Any

import equinox as eqx
from jax.tree_util import Partial


class Container(eqx.Module):
    """An Equinox module whose bound methods are plain, except in a subclass of another package.

    Equinox builds a pytree at each access to a method, which takes longer than a jitted call.
    """

    __getattribute__ = object.__getattribute__

    def __init_subclass__(cls, **options: Any):
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("dsbo_jax."):
            cls.__getattribute__ = eqx.Module.__getattribute__  # type: ignore[assignment]


def bind_method(value: Any) -> Any:
    """Return `value`, or if it is a method of a `Container`, a pytree that holds its instance."""
    if isinstance(value, types.MethodType) and isinstance(value.__self__, Container):
        return Partial(value.__func__, value.__self__)
    return value


def replace_fields[Module](module: Module, **fields: Any) -> Module:
    """Return a shallow copy of `module` with `fields` replaced, static ones included.

    `__init__` does not run, so the new values are not validated or converted.
    """
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy
