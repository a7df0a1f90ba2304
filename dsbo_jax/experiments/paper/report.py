"""Running all of the paper's experiments, and writing their results."""

from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from ..classification import DataSet
from ..figures import save_figure
from . import accuracy, nonconvex, policy, rates, tuning
from .scale import Scale


def reproduce(data: DataSet, output_directory: Path, scale: Scale) -> None:
    """Write a PNG and a CSV for each experiment to `output_directory`, and print its summary.

    `data` is used for hyperparameter tuning, and `scale` sets the sizes of the experiments.
    """
    row_count = len(data.validation.labels)
    if row_count < (agents := max(scale.agents + scale.more_agents)):
        raise ValueError(
            f"{data.name} has {row_count} validation rows, too few for {agents} agents. "
            f"Pass --data with at least {4 * agents} rows."
        )
    output_directory.mkdir(parents=True, exist_ok=True)

    def write_results(name: str, experiment: ModuleType, table: pd.DataFrame, *labels: Any) -> None:
        save_figure(experiment.draw(table, *labels), table, output_directory / name)
        summary = experiment.summarise(table)
        text = summary.to_string(index=False, float_format="{:.5g}".format)
        print(f"{output_directory / name}.png and .csv\n{text}\n", flush=True)

    for graph in tuning.GRAPHS:
        table = tuning.measure(data, graph, scale)
        write_results(f"tuning-{graph}", tuning, table, data, graph)
    policy_runs = policy.measure(scale)
    write_results("policy-evaluation", policy, policy_runs)
    write_results("samples-to-accuracy", accuracy, accuracy.measure(policy_runs))
    write_results("rates", rates, rates.measure(scale))
    write_results("nonconvex-rate", nonconvex, nonconvex.measure(scale))
