"""The sizes of the paper's experiments."""

from typing import NamedTuple


class Scale(NamedTuple):
    """The sizes of all experiments. The defaults are those of the full run.

    Attributes:
        agents: The values of K. The baselines run at the first value only.
        more_agents: Additional values of K, for hyperparameter tuning on complete graphs.
        dense_agents: The largest K at which `DenseDSBO` runs.
        depth: The depth of `DenseDSBO` in hyperparameter tuning.
        tuning_steps: The steps of a run of hyperparameter tuning.
        policy_steps: The steps of a run of policy evaluation.
        nonconvex_steps: The values of T for the nonconvex problem.
        records: The records of a run of hyperparameter tuning.
        runs: The runs per curve.
        rate_runs: The runs per fitted rate, and per curve of `DSBO` in policy evaluation.
    """

    agents: tuple[int, ...] = (5, 10, 20)
    more_agents: tuple[int, ...] = (100,)
    dense_agents: int = 20
    depth: int = 10
    tuning_steps: int = 10_000
    policy_steps: int = 6000
    nonconvex_steps: tuple[int, ...] = (2000, 8000, 32_000)
    records: int = 100
    runs: int = 10
    rate_runs: int = 100


FULL = Scale()
# Compilation dominates a quick run, and each method is compiled once for each K.
QUICK = Scale(
    dense_agents=5,
    depth=3,
    tuning_steps=500,
    policy_steps=2100,
    nonconvex_steps=(2000, 4000),
    records=10,
    rate_runs=10,
)
