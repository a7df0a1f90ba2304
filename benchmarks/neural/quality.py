"""Test scores after whole runs. Each run is appended to a log, and the table summarizes the log."""

import dataclasses
import json
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import dsbo_jax as dsbo

from ..targets import compare_with_target
from ..timing import Rows
from .plain import build_plain_solver
from .tasks import LOWER_STEPS, Task, build_cleaning_task, build_mixture_task

# The arguments of `Alternating` for the method "low-communication".
LOW_COMMUNICATION_SETTINGS: dict[str, Any] = {
    "local_steps": 30,
    "outer_optimizer": optax.sgd(0.8, momentum=0.6, nesterov=True),
    "compressor": dsbo.compressors.Quantise(2),
}

# The arguments of `Alternating`, by method.
_SOLVER_SETTINGS: dict[str, dict[str, Any]] = {
    "fixed-x": {"lower_steps": 10**9},
    "alternating": {},
    "no-drift-correction": {"drift_correction": 0},
    "low-communication": LOW_COMMUNICATION_SETTINGS,
}

TASKS = "mixture", "cleaning"
# "adamw" is plain JAX with x fixed. "default" is `solve` with no solver.
METHODS = "adamw", "plain", *_SOLVER_SETTINGS, "default", "default-no-steps"
SCORES = "test_loss", "test_accuracy", "auc"
COMPARISON_SEED_COUNT = 3

# By (method, measure): the relation and the bound.
_ABSOLUTE_TARGETS = {
    ("low-communication", "test_loss"): ("<", 1.95),
    ("low-communication", "bit_reduction"): (">=", 100),
    **{
        (method, score): target
        for method in ("default", "default-no-steps")
        for score, target in zip(SCORES, [("<", 2.0), (">=", 0.73), (">=", 0.8)], strict=True)
    },
}
# For "alternating", by score: the relation, and the bound as a function of the score of "plain".
_RELATIVE_TARGETS = {
    "test_loss": ("<=", lambda plain: 1.02 * plain),
    "test_accuracy": (">=", lambda plain: plain - 0.01),
    "auc": (">=", lambda plain: plain - 0.01),
}


def run_method(task: Task, method: str, seed: int) -> dict[str, Any]:
    """Return the scores, the step count and the traffic of one run."""
    if method in ("adamw", "plain"):
        solve = build_plain_solver(task, "forward" if method == "plain" else None, seed=seed)
        return task.compute_scores(*solve(task.steps)) | {"steps": task.steps}
    solver = None
    if method in _SOLVER_SETTINGS:
        solver = dsbo.Alternating(
            task.build_upper_optimizer(),
            task.build_lower_optimizer(),
            **{"lower_steps": LOWER_STEPS} | _SOLVER_SETTINGS[method],
        )
    solution = dsbo.solve(
        task.build_problem(),
        task.build_network(),
        solver,
        steps=None if method == "default-no-steps" else task.steps,
        key=jax.random.key(seed),
    )
    costs = {"steps": solution.history["step"][-1], "bits_sent": solution.history["bits_sent"][-1]}
    return task.compute_scores(solution.x, solution.y) | {k: int(v) for k, v in costs.items()}


def append_runs(
    log_path: Path,
    task_names: Sequence[str],
    methods: Sequence[str],
    seeds: Sequence[int],
    steps: int | None,
    image_directory: Path,
) -> None:
    """Run each task, method and seed, and append a line of JSON to `log_path` after each run."""
    for name in task_names:
        task = build_mixture_task() if name == "mixture" else build_cleaning_task(image_directory)
        task = dataclasses.replace(task, steps=steps or task.steps)
        for method in methods:
            if (name, method) == ("cleaning", "low-communication"):
                continue
            for seed in seeds:
                start_time = time.perf_counter()
                record = {"task": name, "method": method, "seed": seed, "steps_option": steps}
                record |= run_method(task, method, seed)
                record["seconds"] = round(time.perf_counter() - start_time, 1)
                if method == "low-communication":
                    record["settings"] = re.sub(r" at 0x\w+", "", repr(LOW_COMMUNICATION_SETTINGS))
                with log_path.open("a", encoding="utf-8") as log:
                    log.write(json.dumps(record) + "\n")
                print(record, flush=True)


def summarize_log(log_path: Path, steps: int | None) -> Rows:
    """Return the means over seeds beside their targets, for the runs with the option `steps`.

    The last run of each task, method and seed counts. The low-communication runs count only if
    they have the settings of the last of them.
    """
    lines = log_path.read_text(encoding="utf-8").splitlines() if log_path.exists() else []
    records = [record for record in map(json.loads, lines) if record["steps_option"] == steps]
    settings = {(r["task"], r["method"]): r.get("settings") for r in records}
    rows = []
    for task in TASKS:
        runs = {
            method: {
                r["seed"]: r
                for r in records
                if (r["task"], r["method"]) == (task, method)
                and r.get("settings") == settings[task, method]
            }
            for method in METHODS
        }
        rows += [{"task": task} | row for method in METHODS for row in _summarize(method, runs)]
    return rows


def _summarize(method: str, runs: dict[str, dict[int, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a row for each measure of `method`. `runs` holds one task's runs by method and seed."""
    if not (seeds := sorted(runs[method])):
        return

    def compute_mean(method: str, column: str) -> float:
        return float(np.mean([runs[method][seed][column] for seed in seeds]))

    measures = {s: compute_mean(method, s) for s in SCORES if s in runs[method][seeds[0]]}
    if method == "low-communication":
        # The traffic of "alternating", which gossips y at every step, is equal for all seeds.
        reference_bits = next((r["bits_sent"] for r in runs["alternating"].values()), None)
        measures["bit_reduction"] = reference_bits and reference_bits / compute_mean(
            method, "bits_sent"
        )
    for measure, value in measures.items():
        row = {"method": method, "seeds": ",".join(map(str, seeds))}
        row |= {"steps": round(compute_mean(method, "steps")), "measure": measure, "mean": value}
        target = _ABSOLUTE_TARGETS.get((method, measure))
        if value is None:
            row["status"] = "needs a run of alternating"
        elif method == "alternating" and not runs["plain"].keys() >= set(seeds):
            row["status"] = "needs plain with the same seeds"
        elif method == "alternating":
            relation, compute_bound = _RELATIVE_TARGETS[measure]
            row |= compare_with_target(
                value, relation, compute_bound(compute_mean("plain", measure))
            )
            if len(seeds) < COMPARISON_SEED_COUNT:
                row["status"] += f" on {len(seeds)} of {COMPARISON_SEED_COUNT} seeds"
        elif target:
            row |= compare_with_target(value, *target)
        yield row
