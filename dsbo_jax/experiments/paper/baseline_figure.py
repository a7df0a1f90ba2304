"""The figure that compares the paper's method with a baseline."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from ...plotting import plot
from ..figures import create_figure


class Panel(NamedTuple):
    """A column of the figure: the arguments of `plot`, and the label of the y axis."""

    metric: str
    against: str
    label: str
    log: str


def plot_with_baseline(
    table: pd.DataFrame, columns: Sequence[Panel], title: str, caption: str
) -> Figure:
    """Plot a row of `columns` for each variant of DSBO, with a line per K and the baseline."""
    is_dsbo = table["method"].str.contains("DSBO")
    methods = table.loc[is_dsbo, "method"].unique()
    table = table.assign(line=table["method"] + ", K = " + table["K"].astype(str))
    figure, axes = create_figure(title, len(columns), len(methods))
    for index, ax in enumerate(axes):
        row, column = divmod(index, len(columns))
        metric, against, label, log = columns[column]
        records = pd.concat([table[~is_dsbo], table[table["method"] == methods[row]]])
        plot(records.query("step > 0"), metric, against, by="line", log=log, ax=ax).set_ylabel(
            label
        )
        if row:
            ax.sharex(axes[column])
            ax.sharey(axes[column])
            ax.autoscale()
        if column != len(columns) - 1:
            ax.legend(handles=[]).remove()
    run_counts = " or ".join(map(str, sorted(set(table.groupby("method")["seed"].nunique()))))
    figure.supxlabel(f"Medians of {run_counts} runs, in 75% bands.\n{caption}", fontsize="medium")
    return figure
