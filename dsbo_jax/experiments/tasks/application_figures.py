"""The figures of the applications."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..figures import BLUE, GREEN, RED, create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_IMAGE_GRID = 3, 8
_MAX_PLOTTED_FEATURES = 20


def plot_row_weights(
    table: pd.DataFrame, images: Float[np.ndarray, "rows height width"], title: str
) -> "Figure":
    """Plot histograms of clean and mislabelled rows' weights, and the lowest-weighted `images`."""
    figure, (ax,) = create_figure(title, columns=1, size=(11, 3.9))
    ax.remove()
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[1, 2]).flat

    ax, is_wrong = left.subplots(), table["label"] != table["true_label"]
    for rows, name, color in ((~is_wrong, "clean", BLUE), (is_wrong, "mislabelled", RED)):
        ax.hist(table["weight"][rows], bins=25, range=(0, 1), color=color, alpha=0.7, label=name)
    ax.set(xlabel="weight", ylabel="training rows")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper center")

    right.suptitle("The lowest weights: given label (true label)", fontsize="medium")
    for index, row in enumerate(table["weight"].nsmallest(np.prod(_IMAGE_GRID)).index, start=1):
        ax = right.add_subplot(*_IMAGE_GRID, index)
        ax.imshow(images[row], cmap="gray_r", vmin=0, vmax=1)
        caption = f"{table['label'][row]} ({table['true_label'][row]})"
        ax.set_title(caption, fontsize="small", color=RED if is_wrong[row] else BLUE)
        ax.set_axis_off()
    return figure


def plot_baseline_accuracies(table: pd.DataFrame, accuracy: float, title: str) -> "Figure":
    """Plot each baseline's test accuracy over its steps, and the final `accuracy` with cleaning."""
    figure, (ax,) = create_figure(title, columns=1, size=(8.5, 3.8))
    ax.axhline(accuracy, color=BLUE, linestyle="--", label=f"learned weights, {accuracy:.1%}")
    runs = table.groupby("run", sort=False)
    for (name, rows), color in zip(runs, (RED, RED, GREEN, "0.5"), strict=True):
        label = f"{str(name).replace('_', ' ')}, {rows['test_accuracy'].iloc[-1]:.1%}"
        style = "o" if len(rows) == 1 else "-"
        ax.plot(rows["step"], rows["test_accuracy"], style, color=color, label=label)
    # The first steps would take most of the y-axis.
    trained = [accuracy, *table["test_accuracy"][table["step"] >= table["step"].max() / 10]]
    ax.set(xlabel="step", ylabel="test accuracy", ylim=(min(trained) - 0.01, max(trained) + 0.01))
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_agent_accuracies(table: pd.DataFrame, title: str) -> "Figure":
    """Plot each agent's test accuracy with the shared network and with local training."""
    figure, (ax,) = create_figure(title, columns=1, size=(8, 3.6))
    ax.vlines(table["agent"], table["alone"], table["shared"], color="0.75", linewidth=1)
    for name, marker, color in (("shared", "o", BLUE), ("alone", "x", RED)):
        label = f"{name}, mean {table[name].mean():.1%}"
        ax.plot(table["agent"], table[name], marker, color=color, label=label)
    ax.set(xlabel="agent", ylabel="test accuracy on its own classes")
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_word_penalties(table: pd.DataFrame, single_log_penalty: float, title: str) -> "Figure":
    """Plot each word's log-penalty against its document count, and `single_log_penalty`."""
    figure, (ax,) = create_figure(title, columns=1, size=(7, 3.8))
    words = table[table["documents"] > 0]
    ax.scatter(words["documents"], words["log_penalty"], 4, BLUE, alpha=0.3, linewidths=0)
    ax.axhline(single_log_penalty, color=RED, linewidth=1, label="the best single penalty")
    ax.set(xscale="log", xlabel="training documents that contain the word", ylabel="log-penalty")
    ax.legend(frameon=False)
    return figure


def plot_class_accuracies(table: pd.DataFrame, losses: list[str], title: str) -> "Figure":
    """Plot each class's test accuracy for each of `losses`, and the tuned loss's parameters."""
    figure, (left, right) = create_figure(title, columns=2, size=(10, 3.8))
    for name, color in zip(losses, (BLUE, "0.5", RED, GREEN), strict=True):
        label = f"{name.replace('_', ' ')}, mean {table[name].mean():.1%}"
        left.plot(table["rows"], table[name], "o-", color=color, markersize=4, label=label)
    right.plot(table["rows"], np.log(table["weight"]), "o-", color=BLUE, label="log-weight")
    right.plot(table["rows"], table["offset"], "s--", color=BLUE, label="offset")
    for ax, name in ((left, "test accuracy"), (right, "tuned loss")):
        ax.set(xscale="log", xlabel="training rows of the class", ylabel=name)
        ax.legend(frameon=False, fontsize="small")
    return figure


def plot_run_accuracies(table: pd.DataFrame, title: str) -> "Figure":
    """Plot a bar for each run of `table`, with a panel for each type of test task."""
    figure, axes = create_figure(title, columns=2)
    colors = [BLUE, GREEN, *["0.6"] * (len(table) - 2)]
    for ax, column in zip(axes, table.columns[1:], strict=True):
        bars = ax.barh(range(len(table)), table[column], color=colors)
        ax.bar_label(bars, fmt="{:.1%}", padding=3, fontsize="small")
        names = table["run"] if ax is axes[0] else [""] * len(table)
        ax.set_yticks(range(len(table)), names, parse_math=False)
        ax.set(xlim=(0, 1.1), xlabel=column.replace("_", " "))
        ax.invert_yaxis()
    return figure


def plot_lasso(
    grid: pd.DataFrame, table: pd.DataFrame, scores: dict[str, Any], title: str
) -> "Figure":
    """Plot the errors on `grid` beside the tuned model's `scores`, and the effects in `table`."""
    figure, (left, right) = create_figure(title, columns=2, size=(10.5, 4.4))
    for column, color in zip(grid.columns[1:3], (BLUE, RED), strict=True):
        split, metric = column.split("_")
        left.plot(
            grid["l1_penalty"], grid[column], ".-", color=color, label=f"{split}, grid search"
        )
        style: Any = {"color": color, "label": f"{split}, tuned"}
        if isinstance(scores["l1_penalty"], dict):
            left.axhline(scores[column], linestyle="--", **style)
        else:
            left.plot(scores["l1_penalty"], scores[column], "*", markersize=13, **style)
    left.set(xscale="log", xlabel="L1 penalty", ylabel=metric.replace("rmse", "RMSE"))
    left.legend(frameon=False)

    rows = table[table["effect"] != 0].head(_MAX_PLOTTED_FEATURES)
    right.barh(range(len(rows)), rows["effect"], color=BLUE)
    right.axvline(0, color="0.3", linewidth=0.8)
    right.set_yticks(range(len(rows)), rows["feature"].str.slice(stop=30), parse_math=False)
    caption = f"{scores['selected_features']:,} of {scores['features']:,} features are selected"
    caption += f"; the {len(rows)} largest" * (len(rows) < scores["selected_features"])
    right.set(xlabel="effect: the weight of the scaled feature", yinverted=True)
    right.set_title(caption, fontsize="medium")
    return figure


def plot_tolls(
    grid: pd.DataFrame, tolls: np.ndarray, reference: np.ndarray, table: pd.DataFrame, title: str
) -> "Figure":
    """Plot the travel time on `grid` with `tolls` and `reference`, and the flows in `table`."""
    figure, (left, right) = create_figure(title, columns=2, size=(10.5, 4.2))
    first, second, _ = grid.columns
    surface = grid.pivot(index=second, columns=first, values="minutes")
    contours = left.contourf(surface.columns, surface.index, surface, 20, cmap="Blues")
    figure.colorbar(contours, label="mean travel time, minutes")
    left.plot(*reference, "o", color="0.2", fillstyle="none", markersize=14, label="SciPy")
    left.plot(*tolls, "*", color=RED, markersize=10, label="solver")
    left.set(xlabel=f"toll on the {first}, minutes", ylabel=f"toll on the {second}, minutes")
    left.legend(loc="upper left", labelspacing=1)

    rows = table.sort_values("demand")
    for route, color in zip(table.columns[2:], (BLUE, GREEN, RED, "0.5"), strict=True):
        right.plot(rows["demand"], rows[route], "o-", color=color, markersize=4, label=route)
    right.set(xlabel="the agent's demand, 1,000 vehicles per hour", ylabel="flow on the route")
    right.legend(frameon=False)
    return figure
