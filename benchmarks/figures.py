"""Figures of the benchmark results."""

from pathlib import Path

import pandas as pd

from dsbo_jax.experiments.figures import create_figure
from dsbo_jax.plotting import plot


def plot_sizes(table: pd.DataFrame, device: str, output_directory: Path) -> None:
    figure, axes = create_figure(f"The cost of a step on {device}", columns=2, rows=2)
    for ax, (size, rows) in zip(axes, table.groupby("size"), strict=True):
        plot(rows, "step_us", "value", by="name", log="xy", ax=ax)
        ax.set(xlabel=size, ylabel="microseconds")
    figure.savefig(output_directory / "sizes.png", dpi=110)


PLOTTERS = {"sizes": plot_sizes}
