"""Peak memory relative to AdamW alone, with a new process for each implementation."""

from collections.abc import Sequence
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp

from ..machine import run_in_subprocess
from ..memory import count_executable_bytes, read_memory_bytes
from ..targets import compare_with_target
from ..timing import Rows
from .runners import Variant, Workload

MAX_MEMORY_RATIO = 1.5


def measure_variant(workload: Workload, variant: Variant, steps: int) -> dict[str, int]:
    """Return the bytes that a run needs, by method of measurement.

    "peak" is the peak of the device or, on a CPU, of the resident set, above its size after the
    imports. The latter includes the compiler's memory, so a CPU also gets "executable": the memory
    analysis of the whole run under `jit`.
    """
    jnp.zeros(1).block_until_ready()
    initial_bytes = read_memory_bytes("bytes_in_use", "VmRSS")
    runner = workload.build_runner(workload.build_task(), variant)
    jax.block_until_ready(runner(steps))
    result = {"peak": read_memory_bytes("peak_bytes_in_use", "VmHWM") - initial_bytes}
    if jax.default_backend() == "cpu":
        lowered = eqx.filter_jit(lambda inputs: runner.func(inputs, steps)).lower(*runner.args)
        result["executable"] = count_executable_bytes(lowered.compile().compiled)
    return result


def compare_memory(workload: Workload, variants: Sequence[Variant], steps: int) -> Rows:
    """Measure the baselines and `variants`. The target applies to the part that plain JAX uses."""
    rows, adamw_bytes = [], dict[str, int]()
    for variant in (*workload.list_baselines(), *variants):
        byte_counts = run_in_subprocess(partial(measure_variant, workload, variant, steps))
        adamw_bytes = adamw_bytes or byte_counts
        row = {"name": variant.name}
        for method, byte_count in byte_counts.items():
            ratio = byte_count / adamw_bytes[method]
            row |= {f"{method}_MiB": byte_count / 2**20, f"{method}_ratio": ratio}
            if variant.driver != "plain" and variant.part == workload.default_part:
                row |= compare_with_target(ratio, "<=", MAX_MEMORY_RATIO, f"{method}_")
        print(row, flush=True)
        rows.append(row)
    return rows
