"""The runs that `checkpoints/format-2` and `checkpoints/sweeps` hold.

`python -m tests.stored_runs DIRECTORY` writes them. The committed files are from commit 88f1560.
"""

import dataclasses
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np

import dsbo_jax as dsbo

from .long_run import build_arguments

STORED_STEP = 60
PRESET_NAMES = "fednest", "saba", "srba"


def compute_private_upper(x, y, row):
    return jnp.sum((y["shared"] + y["private"] - row) ** 2) + (x["private"] - row[0]) ** 2


def compute_private_lower(x, y, row):
    return jnp.sum((y["shared"] - x["shared"] * row) ** 2 + (y["private"] - x["private"]) ** 2)


def get_first_shared_entry(x, y):
    return x["shared"][0]


def build_private_problem():
    x0 = {"shared": np.zeros(2), "private": dsbo.Private(0.0)}
    y0 = {"shared": np.zeros(2), "private": dsbo.Private(np.zeros(2))}
    losses = {"upper": compute_private_upper, "lower": compute_private_lower}
    return dataclasses.replace(build_arguments()["problem"], x0=x0, y0=y0, **losses)


def build_solve_arguments(name):
    """Return the arguments of `solve`, except `steps` and `checkpoint`, for a stored run."""
    changes = {
        "default": lambda: {"solver": None},
        "default-stream": lambda: {
            "solver": None,
            "problem": dsbo.problems.quadratic(agents=5, noise=0.1).problem,
        },
        "default-private": lambda: {
            "solver": None,
            "problem": build_private_problem(),
            "metrics": {"x/first": get_first_shared_entry},
        },
        "composed-failing": lambda: {
            "solver": dsbo.Composed(0.05, 0.1, exchange=dsbo.exchanges.Tracking()),
            "network": dsbo.networks.failing(dsbo.networks.ring(5), 0.3),
        },
        "fednest": lambda: {"solver": dsbo.FedNest(0.02, 0.25, 1.5, 2, 2)},
        "saba": lambda: {"solver": dsbo.SABA(0.02, 0.1)},
        "srba": lambda: {"solver": dsbo.SRBA(0.02, 0.1)},
    }
    return build_arguments(**changes[name]()) | {"every": 20}


def run_sweep(name, directory):
    """Run a stored sweep on one worker, so that its chunks do not depend on the core count."""
    make_solver, grid, steps = {
        "dsbo": (dsbo.DSBO, {"upper_step": [0.02, 0.05], "lower_step": [0.25]}, STORED_STEP),
        "default": (dsbo.SelfTuning, {"tolerance": [1e-2, 1e-4]}, 600),
        "default-interrupted": (dsbo.SelfTuning, {"tolerance": [1e-2, 1e-4]}, 600),
    }[name]
    options = build_arguments(seeds=2, steps=steps, every=20, checkpoint=directory)
    problem, network, _ = map(options.pop, ("problem", "network", "solver"))
    with mock.patch("os.cpu_count", return_value=1):
        return dsbo.sweep(problem, network, make_solver, grid, checkpoint_seconds=0, **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore", dsbo.ConvergenceWarning)
    root = Path(sys.argv[1])
    for name in ("default", "default-stream", "default-private", "composed-failing", *PRESET_NAMES):
        directory = root / "format-2" / name
        dsbo.solve(**build_solve_arguments(name), steps=STORED_STEP, checkpoint=directory)
    for name in ("dsbo", "default"):
        table = run_sweep(name, root / "sweeps" / name)
        table.to_csv(root / "sweeps" / f"{name}.csv", index=False)
