"""Steps per second relative to Betty, which runs in a process of another Python interpreter."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..targets import compare_with_target
from ..timing import Rows, time_runners
from . import tasks
from .runners import MODELS, Variant, Workload

MIN_CPU_SPEEDUP, MIN_GPU_SPEEDUP = 1.0, 2.0


def compare_with_betty(
    workload: Workload,
    variants: Sequence[Variant],
    steps: int,
    repeat_count: int,
    python: str,
    use_torch_compile: bool,
) -> Rows:
    """Time Betty, the baselines and `variants`, after checking that the models are equal."""
    task, is_cpu = workload.build_task(), jax.default_backend() == "cpu"
    settings = {
        "device": "cpu" if is_cpu else "cuda",
        "use_bfloat16": workload.use_bfloat16,
        "use_torch_compile": use_torch_compile,
        "block_count": workload.model.block_count,
        "head_count": workload.model.head_count,
        "batch_size": task.batch_size,
        "lower_steps": tasks.LOWER_STEPS,
        "max_gradient_norm": tasks.MAX_GRADIENT_NORM,
        "upper_adam": {"lr": task.upper_learning_rate, "eps": tasks.UPPER_EPSILON},
        "lower_adam": {
            "lr": task.lower_learning_rate,
            "betas": (0.9, tasks.ADAM_B2),
            "weight_decay": tasks.WEIGHT_DECAY,
        },
    }
    with tempfile.TemporaryDirectory() as directory:
        array_path = Path(directory, "arrays.npz")
        _save_arrays(array_path, task)
        script = Path(__file__).with_name("betty_worker.py")
        command = [python, "-P", script, array_path, json.dumps(settings)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

            def read_reply() -> Any:
                if not (line := worker.stdout.readline()):
                    raise RuntimeError(
                        f"Betty's process exited with status {worker.wait()}. "
                        f"--python {python} needs torch, numpy and betty-ml."
                    )
                return json.loads(line)

            def run_betty(steps: int) -> None:
                worker.stdin.write(b"%d\n" % steps)
                worker.stdin.flush()
                read_reply()

            description = read_reply()
            _validate_losses(workload, task, description["initial_losses"])
            all_variants = dict.fromkeys([*workload.list_baselines(), *variants])
            runners = {description["name"]: run_betty}
            runners |= {v.name: workload.build_runner(task, v) for v in all_variants}
            timings = time_runners(runners, repeat_count=repeat_count, steps=steps)

    rows = []
    for variant, timing in zip([None, *all_variants], timings, strict=True):
        speedup = timings[0]["step_us"] / timing["step_us"]
        row = {"name": timing["name"], "steps_per_s": 1e6 / timing["step_us"], "speedup": speedup}
        # Betty uses whole batches for the hypergradient, so smaller ones have no target.
        if variant in variants and variant.batch_fraction == 1:
            bound = MIN_CPU_SPEEDUP if is_cpu else MIN_GPU_SPEEDUP
            row |= compare_with_target(speedup, ">=", bound)
        rows.append(row | {"spread": timing["spread"]})
    return rows


def _save_arrays(path: Path, task: tasks.Task) -> None:
    parameters = {
        "y_" + jax.tree_util.keystr(key_path, simple=True, separator="_"): leaf
        for key_path, leaf in jax.tree.leaves_with_path(task.y0)
    }
    (validation,), (training, domain_indices) = task.validation, task.training
    data = {"validation": validation, "training": training, "domain_indices": domain_indices}
    np.savez(path, x=task.x0, **parameters, **{name: array[0] for name, array in data.items()})


def _validate_losses(workload: Workload, task: tasks.Task, betty_losses: list[float]) -> None:
    """Raise unless `betty_losses` are the float32 losses of the first validation rows at y0."""
    model = MODELS[workload.size]
    with jax.default_matmul_precision("highest"):
        losses = jax.jit(model.compute_losses)(task.y0, task.validation[0][0, : len(betty_losses)])
    if not np.allclose(losses, betty_losses, rtol=1e-4):
        raise RuntimeError(f"The initial losses are {losses} in JAX, and {betty_losses} in Betty.")
