"""Process-wide settings, which the command may change but a library must not."""

import atexit
import contextlib
import gc
import os
from pathlib import Path


def configure_process() -> None:
    """Enable JAX's persistent compilation cache. Call this before JAX is imported."""
    # Importing and tracing allocate many long-lived objects and little garbage.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    with contextlib.suppress(OSError, RuntimeError):
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dsbo_jax")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
