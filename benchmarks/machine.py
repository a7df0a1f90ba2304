"""The hardware and the package versions behind a result, and exclusive use of the device."""

import importlib.metadata
import multiprocessing
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax


def run_in_subprocess(job: Callable[[], Any]) -> Any:
    """Return the result of `job` from a new process, which has cold caches and owns the device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(job).result()


def describe_machine() -> dict[str, str]:
    """Return the device, the platform and the installed versions."""
    device, cpu_info = jax.devices()[0].device_kind, Path("/proc/cpuinfo")
    if device == "cpu":
        models = re.findall(
            r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else ""
        )
        device = f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores"
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return {
        "device": device,
        "platform": jax.default_backend(),
        "python": platform.python_version(),
        "dsbo-jax": installed.get("dsbo-jax", "checkout"),
        **{
            name: installed[name]
            for name in ("jax", "jaxlib", "numpy", "torch")
            if name in installed
        },
    }
