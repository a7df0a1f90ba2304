"""A step of `solve` with DSBO, beside the fastest variant of the plain scan."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import dsbo_jax as dsbo
from dsbo_jax.driver.plan import count_bytes

from . import plain
from .comparison import Comparison
from .limits import build_state_passes, count_product_flops
from .workloads import (
    ALPHA,
    BETA,
    GAMMA,
    Size,
    Workload,
    build_workload,
    draw_sparse_features,
    select_by_size,
)


class Settings(NamedTuple):
    """The steps in a call for the sizes cpu and full, the `unroll` to try, and the CPU's target."""

    cpu_steps: int
    full_steps: int
    unroll: int
    target: float | None

    @property
    def every(self) -> int:
        """The default record interval of the full run, which the shorter runs also use."""
        return max(1, self.full_steps // 100)

    def get_step_count(self, size: Size) -> int:
        return select_by_size(size, 10, self.cpu_steps, self.full_steps)


SETTINGS = {
    "small": Settings(50_000, 10_000, unroll=10, target=1.5),
    "wide": Settings(500, 10_000, unroll=4, target=1.1),
    "many": Settings(500, 5000, unroll=4, target=1.5),
    "heavy": Settings(30, 1000, unroll=1, target=None),
    "conv": Settings(10, 300, unroll=1, target=None),
    "mlp": Settings(20, 100, unroll=1, target=1.1),
    "transformer": Settings(5, 30, unroll=1, target=1.1),
}


def check_iterates(actual: Any, expected: Any, workload: Workload, steps: int, name: str) -> None:
    """Check that two pairs (x, y) agree to 2% of their change, plus the rounding of each step."""
    for variable, *trees in zip("xy", actual, expected, (workload.x0, workload.y0), strict=True):
        result, reference, initial = (np.asarray(ravel_pytree(tree)[0]) for tree in trees)
        rounding = steps * np.finfo(np.float32).eps * np.abs(reference).max()
        max_error = 0.02 * np.abs(reference - initial).max() + rounding
        if not (error := np.abs(result - reference).max()) <= max_error:
            raise AssertionError(f"{variable} of {name!r} differs by {error} > {max_error}.")


def compare_with_scans(
    workload: Workload, steps: int, variants: list[plain.Variant], rule: plain.DSBO, **options: Any
) -> Comparison:
    """Compare `solve` with `options` to the plain scans of `rule`, after checking their iterates.

    The check runs the timed executables on data in which each agent's rows are all equal.
    """
    key, repeated = jax.random.key(0), workload.repeat_first_rows()
    scans = {str(variant): plain.build_scan(workload, variant, steps, rule) for variant in variants}
    expected, inputs = repeated.build_solve_runner(**options)(steps), plain.put_inputs(repeated)
    for name, run_scan in scans.items():
        check_iterates(run_scan(inputs, key), expected, workload, steps, name)
    run_solve, inputs = workload.build_solve_runner(**options), plain.put_inputs(workload)
    baselines = {name: partial(run_scan, inputs, key) for name, run_scan in scans.items()}
    return Comparison(partial(run_solve, steps), baselines, steps)


def count_step_costs(workload: Workload) -> dict[str, int]:
    """Return the flops of a step, and the bytes to read its batches and update its state once."""
    rule, data = plain.DSBO(), (workload.validation, workload.training)
    state = jax.eval_shape(lambda: rule.init(workload.x0, workload.y0, workload.agent_count))
    indices = np.zeros((2, workload.agent_count, workload.batch_size), np.int32)
    flop_count = count_product_flops(plain.build_step(workload, True, rule), state, data, indices)
    batch_bytes = workload.batch_size * count_bytes(data) // workload.training[0].shape[1]
    return {"step_flops": flop_count, "step_bytes": 2 * count_bytes(state) + batch_bytes}


def compare_dense(name: str, size: Size) -> Comparison:
    workload, settings = build_workload(name, size), SETTINGS[name]
    variants = plain.list_variants(workload.agent_count, settings.unroll)
    steps = settings.get_step_count(size)
    comparison = compare_with_scans(workload, steps, variants, plain.DSBO(), every=settings.every)
    # The workloads that gain from unrolling are bound by latency, and not by either limit.
    costs = count_step_costs(workload) if settings.unroll == 1 else {}
    return dataclasses.replace(comparison, target=settings.target, **costs)


def compare_sparse(size: Size) -> Comparison:
    """Compare a step on 60,000 sparse columns, 20 classes and 10 agents with one state pass."""
    column_count, steps = select_by_size(size, (200, 10), (60_000, 30), (60_000, 200))
    labels = np.random.default_rng(1).integers(20, size=16_000)
    shards = dsbo.Shards.split((draw_sparse_features(len(labels), column_count), labels), 10, 32)
    problem = dsbo.problems.hyperparameters(shards, shards, classes=20)
    arguments = problem, dsbo.networks.ring(10), dsbo.DSBO(ALPHA, GAMMA, BETA)
    solve = partial(dsbo.solve, *arguments, key=jax.random.key(0), steps=steps)
    solution = solve()
    state = plain.DSBO().init(solution.x, solution.y, 10)
    options = {"steps": steps, "target": 0.5, "step_bytes": 2 * count_bytes(state)}
    floor = {"floor: read and write the state": build_state_passes(state, steps)}
    return Comparison(lambda: solve().y, floor, **options)


CASES = {name: partial(compare_dense, name) for name in SETTINGS} | {"sparse": compare_sparse}
