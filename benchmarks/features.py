"""Whole calls of each entry point on a small and a large input, beside plain JAX or a floor.

The floor of a feature of `solve` is the plain scan without that feature.
"""

import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

import dsbo_jax as dsbo

from . import plain
from .comparison import Call, Comparison
from .timing import run_python_loop
from .workloads import (
    ALPHA,
    BETA,
    GAMMA,
    Size,
    Workload,
    build_logistic,
    compute_logistic_error,
    select_by_size,
)

# The arguments of `build_logistic`, which differ from those of the step workloads.
_INPUTS = {"small": (7, 9, 40, 4), "large": (48, 200, 2000, 8)}
_STEPS, _RECORD_INTERVAL, _UNROLL = 300, 30, 4
# The relative residual norm at which the plain Newton's method and conjugate gradients stop.
_TOLERANCE = 1e-5
_MAX_COMMAND_SECONDS = 5


@functools.cache
def _build_scans(arguments: tuple[int, ...]) -> dict[str, Call]:
    """Return the plain scans on `build_logistic(*arguments)`, which many cases share."""
    workload = build_logistic(*arguments)
    inputs, key = plain.put_inputs(workload), jax.random.key(0)
    return {
        str(variant): partial(plain.build_scan(workload, variant, _STEPS), inputs, key)
        for variant in plain.list_variants(workload.agent_count, _UNROLL, tries_all=False)
    }


def _build_metric(workload: Workload) -> Callable[[Any, Any], jax.Array]:
    """Return the validation loss on the first agent's rows."""
    rows = tuple(array[0] for array in workload.validation)
    return lambda x, y: compute_logistic_error(y, rows)


def _build_solve_call(workload: Workload, **options: Any) -> Call:
    return partial(workload.build_solve_runner(**options), _STEPS)


def _build_checkpoint_call(workload: Workload) -> Call:
    problem = workload.build_problem()

    def solve_and_save() -> Any:
        with tempfile.TemporaryDirectory() as directory:
            return _build_solve_call(workload, problem=problem, checkpoint=directory)()

    return solve_and_save


def _build_jitted_call(workload: Workload) -> Call:
    run_solve = jax.jit(lambda problem: _build_solve_call(workload, problem=problem)())
    return partial(run_solve, jax.device_put(workload.build_problem()))


def _build_stepper(workload: Workload) -> dsbo.Stepper:
    arguments = workload.build_problem(), workload.build_network(), dsbo.DSBO(ALPHA, GAMMA, BETA)
    return dsbo.Stepper(*arguments, key=jax.random.key(0))


def _build_stepper_scan(workload: Workload) -> Call:
    @jax.jit
    def run_scan(stepper: dsbo.Stepper, state: Any) -> Any:
        return jax.lax.scan(lambda state, _: (stepper.step(state), None), state, length=_STEPS)[0]

    stepper = _build_stepper(workload)
    return partial(run_scan, stepper, stepper.init())


_LEAD = dsbo.exchanges.Lead(dsbo.compressors.Quantise(2))
# The calls that do the plain scan's job and nothing else.
_EQUIVALENT_CALLS: dict[str, Callable[[Workload], Call]] = {
    "solve-short": _build_solve_call,
    "solve-row-losses": lambda w: _build_solve_call(w, problem=w.build_problem(batched=False)),
    "solve-under-jit": _build_jitted_call,
    "stepper-scan": _build_stepper_scan,
}
_EXTENDED_CALLS: dict[str, Callable[[Workload], Call]] = {
    "solve-metrics": lambda w: _build_solve_call(w, metrics={"loss": _build_metric(w)}),
    "solve-callbacks": partial(
        _build_solve_call, every=_RECORD_INTERVAL, callbacks=[lambda record: None]
    ),
    "solve-checkpoint": _build_checkpoint_call,
    "solve-host-data": lambda w: _build_solve_call(w, problem=w.build_problem(on_host=True)),
    "solve-failing-links": lambda w: _build_solve_call(
        w, network=dsbo.networks.failing(w.build_network(), 0.1)
    ),
    "solve-compression": partial(
        _build_solve_call, solver=dsbo.Composed(ALPHA, GAMMA, exchange=_LEAD)
    ),
}


def compare_stepper_loop(workload: Workload, size: Size) -> Comparison:
    """Compare host loops over a jitted `Stepper.step` and over a plain jitted step."""
    stepper, (x0, y0, data) = _build_stepper(workload), plain.put_inputs(workload)
    step = plain.build_step(workload, uses_roll=True, rule=plain.DSBO())

    @jax.jit
    def sample_and_step(data: Any, carry: Any) -> Any:
        key, batch_key = jax.random.split(carry[1])
        return step(carry[0], data, plain.draw_indices(workload, batch_key)), key

    carry = plain.DSBO().init(x0, y0, workload.agent_count), jax.random.key(0)
    run_plain = partial(run_python_loop, partial(sample_and_step, data), carry, _STEPS)
    library_step = partial(jax.jit(dsbo.Stepper.step), stepper)
    run_stepper = partial(run_python_loop, library_step, stepper.init(), _STEPS)
    return Comparison.from_first_calls(run_stepper, {"a jitted step": run_plain})


def _build_vmapped_scans(workload: Workload, run_count: int, steps: int) -> dict[str, Call]:
    inputs, keys = plain.put_inputs(workload), jax.random.split(jax.random.key(0), run_count)
    return {
        f"vmap, {variant}": partial(
            jax.jit(jax.vmap(plain.build_scan(workload, variant, steps), (None, 0))), inputs, keys
        )
        for variant in plain.list_variants(workload.agent_count, unroll=1)
    }


def compare_sweep(
    workload: Workload, size: Size, run_count: int = 16, steps: int = _STEPS
) -> Comparison:
    arguments = workload.build_problem(), workload.build_network(), dsbo.DSBO
    grid, key = {"upper_step": [ALPHA], "lower_step": [GAMMA]}, jax.random.key(0)
    run_sweep = partial(dsbo.sweep, *arguments, grid, seeds=run_count, steps=steps, key=key)
    return Comparison.from_first_calls(run_sweep, _build_vmapped_scans(workload, run_count, steps))


def compare_tune(workload: Workload, size: Size) -> Comparison:
    """Compare `tune` with as many plain runs as it needs, all in one call."""
    arguments = workload.build_problem(), workload.build_network(), dsbo.DSBO
    grid = {"upper_step": [0.01, 0.03, 0.1], "lower_step": [0.01, 0.03, 0.1]}
    options = {"metric": _build_metric(workload), "steps": _STEPS, "seeds": 1, "max_shifts": 1}

    def run_tune() -> Any:
        # One shift bounds the time, so the best cell may stay on an edge.
        with warnings.catch_warnings(action="ignore", category=dsbo.ConvergenceWarning):
            return dsbo.tune(*arguments, grid, **options)

    # The best cell runs again with a new seed.
    run_count = len(run_tune().trials) + 1
    scans = _build_vmapped_scans(workload, run_count, _STEPS)
    floors = {f"floor: {name}": scan for name, scan in scans.items()}
    return Comparison.from_first_calls(run_tune, floors, details=f"{run_count} runs")


def _compute_hypergradient(workload: Workload, x: Any, validation: Any, training: Any) -> Any:
    """Return the hypergradient at `x` by Newton-CG, with no line search or convergence test."""
    compute_gradient = jax.grad(lambda x, y: workload.lower(x, y, training), 1)

    def solve_hessian(y: Any, right_side: Any) -> Any:
        return cg(jax.linearize(partial(compute_gradient, x), y)[1], right_side, tol=_TOLERANCE)[0]

    def take_newton_step(carry: Any) -> Any:
        y = carry[0] - solve_hessian(*carry)
        return y, compute_gradient(x, y)

    y = jnp.zeros_like(x)
    gradient = compute_gradient(x, y)
    max_norm = _TOLERANCE * jnp.linalg.norm(gradient)
    y, _ = jax.lax.while_loop(
        lambda carry: jnp.linalg.norm(carry[1]) > max_norm, take_newton_step, (y, gradient)
    )
    grad_x, grad_y = jax.grad(workload.upper, (0, 1))(x, y, validation)
    return grad_x - jax.vjp(lambda x: compute_gradient(x, y), x)[1](solve_hessian(y, grad_y))[0]


def compare_evaluate(workload: Workload, size: Size) -> Comparison:
    problem, x = workload.build_problem(batched=False), np.full_like(workload.x0, -6)
    data = jax.device_put(jax.tree.map(np.concatenate, (workload.validation, workload.training)))
    compute_hypergradient = partial(_compute_hypergradient, workload)
    if jax.default_backend() != "cpu":
        # With products rounded to TF32, Newton's method would never reach the tolerance.
        compute_hypergradient = jax.default_matmul_precision("highest")(compute_hypergradient)
    run_plain = partial(jax.jit(compute_hypergradient), x, *data)

    def run_evaluate() -> Any:
        return dsbo.evaluate(problem, x).hypergradient

    np.testing.assert_allclose(run_evaluate(), run_plain(), rtol=1e-2, atol=1e-5)
    return Comparison(run_evaluate, {"Newton-CG": run_plain})


def _run_python(*arguments: str, cache_directory: str | None = None) -> None:
    """Run Python with `arguments`. The default compilation cache is an empty one."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION")}
    with tempfile.TemporaryDirectory() as empty_directory:
        environment["XDG_CACHE_HOME"] = cache_directory or empty_directory
        command = [sys.executable, *arguments]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)


def compare_command(input_name: str, size: Size) -> Comparison:
    """Time `dsbo run hyperparameters` in a new process.

    The small input is the built-in data, with an empty compilation cache. The large one is a CSV
    file of 50,000 rows and 30 features, with a warm cache.
    """
    command = "-m", "dsbo_jax", "run", "hyperparameters"
    start_jax = "import jax; jax.jit(abs)(1.0)"
    if input_name == "small":
        floor = {"floor: start JAX": partial(_run_python, "-c", start_jax)}
        return Comparison(partial(_run_python, *command), floor, max_seconds=_MAX_COMMAND_SECONDS)
    directory = tempfile.TemporaryDirectory()
    path, rng = Path(directory.name, "rows.csv"), np.random.default_rng(0)
    features = rng.normal(size=(select_by_size(size, 200, 50_000, 50_000), 30))
    labels = features[:, ::3].sum(axis=1) + rng.logistic(size=len(features)) > 0
    header = ",".join([*(f"feature_{index}" for index in range(30)), "label"])
    np.savetxt(path, np.column_stack([features, labels]), "%.5g", ",", header=header, comments="")
    read_file = f"{start_jax}; import pandas; pandas.read_csv({str(path)!r})"
    # The closure keeps `directory` from being deleted.
    return Comparison.from_first_calls(
        lambda: _run_python(
            *command, "--data", str(path), "--label", "label", cache_directory=directory.name
        ),
        {"floor: start JAX, read the file": partial(_run_python, "-c", read_file)},
    )


_OTHER_FEATURES = {
    "stepper-loop": compare_stepper_loop,
    "sweep": compare_sweep,
    "tune": compare_tune,
    "evaluate": compare_evaluate,
}
_TARGETS = {("solve-short", "small"): 1 / 1.5, ("evaluate", "small"): 1 / 3}


def compare_feature(feature: str, input_name: str, size: Size) -> Comparison:
    if feature == "command":
        return compare_command(input_name, size)
    arguments = _INPUTS["small" if size == "tiny" else input_name]
    workload = build_logistic(*arguments)
    if feature in _OTHER_FEATURES:
        comparison = _OTHER_FEATURES[feature](workload, size)
    else:
        prefix = "floor: " * (feature in _EXTENDED_CALLS)
        baselines = {prefix + name: scan for name, scan in _build_scans(arguments).items()}
        call = (_EQUIVALENT_CALLS | _EXTENDED_CALLS)[feature](workload)
        comparison = Comparison.from_first_calls(call, baselines)
    return dataclasses.replace(comparison, target=_TARGETS.get((feature, input_name)))


CASES = {
    f"{feature}-{input_name}": partial(compare_feature, feature, input_name)
    for feature in (*_EQUIVALENT_CALLS, *_EXTENDED_CALLS, *_OTHER_FEATURES, "command")
    for input_name in _INPUTS
}
