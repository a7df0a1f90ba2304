"""Timing on a noisy machine: the calls of the compared implementations are interleaved."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Rows = list[dict[str, Any]]
# Runs the given number of steps and returns a result for `jax.block_until_ready`.
Runner = Callable[[int], Any]

_CALIBRATION_STEPS = 4
_MAX_CALIBRATION_GROWTH = 300


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the seconds until the result of `function(*arguments)` is ready."""
    start_time = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start_time


def run_python_loop(step: Callable[[Any], Any], state: Any, steps: int) -> Any:
    """Return `state` after `steps` calls of `step` from the host."""
    for _ in range(steps):
        state = step(state)
    return state


def time_runners(
    runners: dict[str, Runner],
    call_seconds: float = 0.5,
    repeat_count: int = 5,
    steps: int | None = None,
) -> Rows:
    """Return the median time per step of each of `runners`, over `repeat_count` interleaved calls.

    A call takes `steps` steps or, with None, enough to last about `call_seconds`. The column
    `spread` is the interquartile range over the median. `compile_s` is the time of the first call
    minus that of the second.
    """
    step_counts, compile_seconds = {}, {}
    for name, runner in runners.items():
        step_count = steps or _CALIBRATION_STEPS
        first_seconds, seconds = (measure_seconds(runner, step_count) for _ in range(2))
        compile_seconds[name] = max(0.0, first_seconds - seconds)
        while steps is None and seconds < call_seconds / 2:
            step_count = int(step_count * min(_MAX_CALIBRATION_GROWTH, call_seconds / seconds))
            # A scan is compiled again for each length, so the first call may be slow.
            seconds = min(measure_seconds(runner, step_count) for _ in range(2))
        step_counts[name] = step_count
    timings = [
        [measure_seconds(runners[name], count) / count for name, count in step_counts.items()]
        for _ in range(repeat_count)
    ]
    quartiles = np.quantile(timings, [0.25, 0.5, 0.75], axis=0).T
    return [
        {
            "name": name,
            "step_us": 1e6 * median,
            "spread": (high - low) / median,
            "compile_s": compile_seconds[name],
            "steps": step_counts[name],
        }
        for name, (low, median, high) in zip(runners, quartiles, strict=True)
    ]
