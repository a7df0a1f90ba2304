"""The rankings and figures of `dsbo compare` and `dsbo survey`."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ...plotting import plot
from ..figures import create_figure, save_figure
from .settings import Comparison

# The history column for each value of --budget and --rank.
COSTS = {
    "samples": "samples",
    "hvps": "hvps",
    "rounds": "rounds",
    "floats": "floats_sent",
    "bits": "bits_sent",
    "time": "seconds",
}


def compare_solvers(
    comparison: Comparison, solver_names: list[str], output_directory: Path | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return a table that ranks the solvers, best first, and a message for each skipped solver.

    With an `output_directory`, also write the ranking, and a figure and table of the best runs.
    """
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    ranking, history, skip_messages = comparison.tune_solvers(solver_names)
    if output_directory:
        second_cost = comparison.goal[0] if comparison.goal else "bits_sent"
        costs = list(dict.fromkeys([comparison.cost, second_cost]))
        save_figure(
            _plot_errors([comparison], [history], costs), history, output_directory / "comparison"
        )
        ranking.to_csv(output_directory / "ranking.csv", index=False)
    return ranking, skip_messages


def survey_solvers(
    comparisons: list[Comparison], solver_names: list[str], output_directory: Path
) -> str:
    """Write a figure with a row of panels per comparison, and return the rankings as text."""
    output_directory.mkdir(parents=True, exist_ok=True)
    histories, lines = [], []
    for comparison in comparisons:
        ranking, history, skip_messages = comparison.tune_solvers(solver_names)
        histories.append(history.assign(problem=comparison.task.title))
        text = ranking.to_string(index=False, na_rep="-")
        lines += [comparison.task.title, text, *skip_messages, ""]
    figure = _plot_errors(comparisons, histories, ["samples", "bits_sent"])
    save_figure(figure, pd.concat(histories), output_directory / "survey")
    return "\n".join(lines).strip()


def _plot_errors(
    comparisons: list[Comparison], histories: list[pd.DataFrame], costs: list[str]
) -> Figure:
    """Plot the solvers' errors, with a row per comparison and a column per entry of `costs`."""
    title = f"{comparisons[0].network.agents} agents, each solver at its best step sizes"
    size = 5.2 * len(costs) + 1.6, 4.8 * len(comparisons)
    figure, axes = create_figure(title, len(costs), len(comparisons), size)
    for index, ax in enumerate(axes):
        row, column = divmod(index, len(costs))
        comparison, cost = comparisons[row], costs[column]
        # Costs other than the budget differ between solvers by a factor of up to 100.
        log = "y" if cost == comparison.cost else "xy"
        plot(
            histories[row], "error", cost, by="solver", log=log, title=comparison.task.title, ax=ax
        )
        if legend := ax.get_legend():
            legend.set(loc="upper left", bbox_to_anchor=(1, 1), visible=column == len(costs) - 1)
    return figure
