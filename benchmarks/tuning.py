"""`tune`, beside a loop over `solve` and one `sweep` that are given the cells it tried."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import dsbo_jax as dsbo

from .timing import Rows, measure_seconds

AGENT_COUNT, SEED_COUNT, STEP_COUNT = 10, 3, 2000
GRID = {"upper_step": [1e-3, 3e-3, 1e-2], "lower_step": [1e-3, 3e-3, 1e-2]}


def build_calls() -> dict[str, Callable[[], Any]]:
    """Return three searches for the step sizes of `Sparkle`. The first must be called first."""
    features, labels = load_breast_cancer(return_X_y=True)
    rows = scale(features).astype(np.float32), np.float32(2 * labels - 1)
    training, validation = ((rows[0][first::2], rows[1][first::2]) for first in (0, 1))
    shards = (dsbo.Shards.split(part, AGENT_COUNT, 8) for part in (training, validation))
    arguments = dsbo.problems.hyperparameters(*shards), dsbo.networks.ring(AGENT_COUNT)

    def compute_loss(x: Any, y: Any) -> Any:
        return jnp.mean(jax.nn.softplus(-validation[1] * (validation[0] @ y)))

    key, tables = jax.random.key(0), []
    options: Any = {"steps": STEP_COUNT, "metrics": {"loss": compute_loss}}

    def run_tune() -> None:
        search = {"metric": "loss", "seeds": SEED_COUNT, "key": key}
        tables.append(dsbo.tune(*arguments, dsbo.Sparkle, GRID, **search, **options))

    def run_loop() -> None:
        # The last cell is the winner, whose cost does not depend on its seeds.
        for cell in [*tables[0].trials[[*GRID]].values, tables[0].loc[0, [*GRID]]]:
            for seed in range(SEED_COUNT):
                run_key = jax.random.fold_in(key, seed)
                with contextlib.suppress(dsbo.DivergenceError):
                    dsbo.solve(*arguments, dsbo.Sparkle(*cell), key=run_key, **options)

    def run_sweep() -> None:
        grid = {name: tables[0].trials[name].unique() for name in GRID}
        dsbo.sweep(*arguments, dsbo.Sparkle, grid, seeds=SEED_COUNT, key=key, **options)

    return {"tune": run_tune, "a loop over solve": run_loop, "one sweep": run_sweep}


def time_searches(repeat_count: int = 3) -> Rows:
    """Time each search's first call, and the median of `repeat_count` interleaved later calls."""
    calls = build_calls()
    first, *later = (list(map(measure_seconds, calls.values())) for _ in range(1 + repeat_count))
    columns = zip(calls, first, np.median(later, axis=0), strict=True)
    return [
        {"name": name, "first_call_s": cold, "later_call_s": warm} for name, cold, warm in columns
    ]
