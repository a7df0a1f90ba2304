"""Plots of histories and sweeps."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from .common.costs import COSTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The Okabe-Ito palette is distinguishable with color blindness, and the line styles in grayscale.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_AXIS_LABELS = {
    "step": "steps",
    "samples": "samples, all agents",
    "hvps": "Hessian-vector products, all agents",
    "rounds": "gossip rounds",
    "floats_sent": "floats sent, all agents",
    "bits_sent": "bits sent, all agents",
    "busiest_link_bits": "bits on the busiest link",
    "seconds": "modelled seconds",
}
_COST_COLUMNS = (*COSTS, "seconds")


def plot(
    table: pd.DataFrame | Mapping[str, Any],
    metric: str,
    against: str = "step",
    *,
    by: str | Sequence[str] | None = None,
    band: float = 0.75,
    log: str = "y",
    mode: Literal["min", "max"] = "min",
    title: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the median of `metric` over seeds, with a band between two quantiles.

    Args:
        table: The table of a sweep, or the `history` of a solution or of `tune`.
        metric: The column on the y axis.
        against: The column on the x axis: "step", or a cost such as "samples" or "bits_sent".
        by: The columns to group by, with one line per group. The default is a sweep's settings,
            the columns before `seed`. A setting is added if its values would otherwise be
            aggregated like seeds.
        band: The central fraction of the seeds that the band covers.
        log: The axes to make logarithmic: "", "x", "y" or "xy".
        mode: "min" if a lower `metric` is better, or "max" if a higher one is.
        title: The title, rendered as plain text.
        ax: The axes to plot on. The default is a new pyplot figure.

    After a run diverges, its metric counts as infinitely bad, so that the remaining runs do not
    bias the median. The legend gives the number of diverged runs.
    """
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame({name: v for name, v in table.items() if np.ndim(v) == 1})
    table = table.reset_index(drop=True)
    settings = list(table.columns[: list(table).index("seed")]) if "seed" in table else []
    by = list(settings if by is None else [by] if isinstance(by, str) else by)
    if missing := [name for name in (metric, against, *by) if name not in table]:
        raise ValueError(f"table has no column {missing[0]!r}. Choose from {list(table)}.")
    for name in settings:
        if name not in (*by, against, metric) and _has_multiple_values(table, name, [*by, against]):
            by.append(name)
    if not 0 <= band <= 1:
        raise ValueError(f"band must be between 0 and 1, but is {band}.")
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(figsize=(5, 3.4), layout="constrained").add_subplot()

    groups = table.groupby(by, sort=False, dropna=False) if by else [((), table)]
    lines, labels = [], []
    for (values, group), color, line_style in zip(groups, cycle(_COLORS), cycle(_LINE_STYLES)):
        x, (low, median, high) = _compute_quantiles(group, metric, against, band, mode)
        lines += ax.plot(x, median, color=color, linestyle=line_style, linewidth=1.5)
        ax.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
        labels.append(_format_label(dict(zip(by, values, strict=True)), group))

    if "x" in log:
        ax.set_xscale("log", nonpositive="mask")
    if "y" in log and (table[metric] > 0).any():
        ax.set_yscale("log", nonpositive="mask")
    ax.set_xlabel(_AXIS_LABELS.get(against, against), parse_math=False)
    ax.set_ylabel(metric.replace("_", " "), parse_math=False)
    ax.set_title(title or "", parse_math=False, fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.5)
    if any(labels):
        for text in ax.legend(lines, labels, frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)
    return ax


def _get_record_column(table: pd.DataFrame, column: str) -> str:
    """Return the column that aligns records: "step" for a cost, which may differ between seeds."""
    return "step" if column in _COST_COLUMNS and "step" in table else column


def _has_multiple_values(table: pd.DataFrame, setting: str, by: list[str]) -> bool:
    """Return whether `setting` varies among rows that agree in the columns `by`."""
    keys = [table[_get_record_column(table, column)].astype(str) for column in by]
    groups = table[setting].astype(str).groupby(keys, dropna=False)
    return bool((groups.nunique(dropna=False) > 1).any())


def _compute_quantiles(
    group: pd.DataFrame, metric: str, against: str, band: float, mode: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the x coordinates, and the best quantile, median and worst quantile at each."""
    # A finite substitute for NaN and infinity, since quantiles interpolate between values.
    max_value, sign = np.finfo(np.float64).max, 1 if mode == "min" else -1
    records = group[_get_record_column(group, against)]
    losses = (sign * group[metric].astype(float)).fillna(max_value).clip(upper=max_value)
    quantiles = losses.groupby(records).quantile([(1 - band) / 2, 0.5, (1 + band) / 2]).unstack()
    x = group[against].groupby(records).median() if against in _COST_COLUMNS else quantiles.index
    return x.to_numpy(), sign * quantiles.where(quantiles < max_value * 1e-20).to_numpy().T


def _format_label(settings: dict[str, Any], group: pd.DataFrame) -> str:
    """Return a line's legend entry: its `settings`, and the number of diverged runs in `group`."""
    label = ", ".join(
        value if isinstance(value, str) else f"{name.replace('_', ' ')} = {value}"
        for name, value in settings.items()
        # A setting that the line's solver does not take is NaN.
        if not (isinstance(value, float) and np.isnan(value))
    )
    if {"diverged", "seed"} <= set(group) and group["diverged"].any():
        diverged_count = group.loc[group["diverged"], "seed"].nunique()
        label += f" ({diverged_count} of {group['seed'].nunique()} diverged)"
    return label.strip()
