"""The JAX settings that the library's code assumes, whatever the caller has set."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def use_library_settings() -> Iterator[None]:
    """Enter the settings under which solvers, and the user's functions in them, are traced.

    Solvers multiply floats by counts and masks, which strict dtype promotion rejects. Only with
    partitionable threefry are an agent's random numbers independent of the padding for a mesh.
    """
    with jax.numpy_dtype_promotion("standard"), jax.threefry_partitionable(True):
        yield
