"""The time of a step, relative to AdamW alone."""

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from ..targets import compare_with_target
from ..timing import Rows, Runner, time_runners
from .runners import Variant, Workload

# The target for `time_ratio` with smaller batches for the hypergradient.
MAX_RATIO_WITH_SMALL_BATCHES = 1.25


def time_variants(
    workload: Workload, variants: Sequence[Variant], steps: int, repeat_count: int
) -> Rows:
    """Time the baselines and `variants`. The targets apply to the part that plain JAX uses.

    A variant that fails, for example for lack of memory, has a row with the column `error`.
    """
    task, errors = workload.build_task(), dict[str, str]()

    def run_or_record_error(name: str, runner: Runner, steps: int) -> Any:
        try:
            return None if name in errors else jax.block_until_ready(runner(steps))
        except Exception as error:
            traceback.print_exc(limit=-3)
            errors[name] = type(error).__name__

    baselines = workload.list_baselines()
    runners = {v.name: workload.build_runner(task, v) for v in (*baselines, *variants)}
    for name in (variant.name for variant in variants):
        runners[name] = partial(run_or_record_error, name, runners[name])
    timings = time_runners(runners, repeat_count=repeat_count, steps=steps)
    adamw_us, plain_us = (timing["step_us"] for timing in timings[:2])
    rows = []
    for variant, timing in zip(dict.fromkeys([*baselines, *variants]), timings, strict=True):
        if variant.name in errors:
            rows.append({"name": variant.name, "error": errors[variant.name]})
            continue
        ratio = timing["step_us"] / adamw_us
        row = {"name": variant.name, "step_ms": timing["step_us"] / 1000, "time_ratio": ratio}
        if variant.driver != "plain" and variant.part == workload.default_part:
            has_full_batches = variant.batch_fraction == 1
            bound = plain_us / adamw_us if has_full_batches else MAX_RATIO_WITH_SMALL_BATCHES
            row |= compare_with_target(ratio, "<=", bound)
        rows.append(row | {column: timing[column] for column in ("spread", "compile_s")})
    return rows
