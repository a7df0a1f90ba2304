"""Running one method with several seeds, and statistics of the resulting table."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd

from ...bilevel.problem import Problem
from ...driver.run import Metrics
from ...driver.sweep import sweep
from ...networks import Network
from ...networks.mixing import Dense
from ...solvers import Solver


def run_seeds(
    problem: Problem,
    network: Network,
    method: tuple[str, Solver],
    metrics: Metrics,
    seeds: int,
    steps: int,
    record_count: int,
) -> pd.DataFrame:
    """Run `method`, a name and a solver, for each seed. The table starts with `method` and `K`."""
    # With a dense mixer, all graphs of one size share an executable.
    mixer = Dense(network.W - np.diag(network.W.diagonal()))
    table = sweep(
        problem,
        eqx.tree_at(lambda network: network.mixer, network, mixer),
        dict([method]),
        {},
        seeds=seeds,
        steps=steps,
        key=jax.random.key(0),
        every=max(1, steps // record_count),
        metrics=metrics,
    )
    table.insert(1, "K", network.agents)
    return table.rename(columns={"solver": "method"})


def average_final_records(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Average `columns` over the runs' last records, by method and K. A diverged run gives NaN."""
    keys = ["method", "K"]
    final = table.groupby([*keys, "seed"], sort=False).tail(1).groupby(keys, sort=False)
    means = final[columns].agg(lambda runs: runs.mean(skipna=False))
    return final[["step", "samples"]].max().join(means).reset_index()


def fit_exponent(rows: pd.DataFrame, metric: str, against: str) -> float:
    """Return the least-squares slope of log `metric` against log `against`, two columns."""
    return float(np.polyfit(np.log(rows[against]), np.log(rows[metric]), 1)[0])
