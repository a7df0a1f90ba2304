"""The samples that policy evaluation needs to reach an accuracy: the paper's Figure 6."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure

from ..figures import BLUE, GREEN, RED, create_figure
from .policy import ERROR_LABEL, SETTING

TARGETS = 0.8e-6, 1.5e-6, 2e-6

_BOOTSTRAP_COUNT = 1000
_STYLES = ("o", BLUE), ("s", RED), ("^", GREEN)


def count_samples_to_target(
    samples: Float[np.ndarray, " records"], errors: Float[np.ndarray, "records runs"], target: float
) -> float:
    """Return the entry of `samples` from which the mean of `errors` stays at or below `target`.

    The result is infinite if there is none. The first crossing of a single run is not used,
    because it measures that run's noise as much as its progress.
    """
    above = np.flatnonzero(~(errors.mean(axis=1) <= target))
    return float(np.append(samples, np.inf)[above.max(initial=-1) + 1])


def measure(policy_runs: pd.DataFrame) -> pd.DataFrame:
    """Return the samples for each method, K and target, from `policy.measure`'s table.

    `start_alone` is the count for the mean x over runs, in which the noise cancels and only the
    initial error remains. `low` and `high` bound a 75% bootstrap interval over the runs.
    """
    rows = []
    dsbo_runs = policy_runs[policy_runs["method"].str.contains("DSBO")]
    for (method, agents), runs in dsbo_runs.groupby(["method", "K"], sort=False):
        by_seed = runs.pivot(index="samples", columns="seed", values="error")
        samples, errors = by_seed.index.to_numpy(), by_seed.to_numpy()
        offsets = runs.filter(like="offset").groupby(runs["samples"].to_numpy()).mean().to_numpy()
        squared_bias = np.sum(offsets**2, axis=1, keepdims=True)
        for target in TARGETS:
            counts = (count_samples_to_target(samples, v, target) for v in (errors, squared_bias))
            rows.append(
                (method, agents, target, *counts, *_compute_bootstrap_band(samples, errors, target))
            )
    columns = ["method", "K", "target", "samples", "start_alone", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Pivot the sample counts of `table` to a column for each K."""
    values = ["samples", "start_alone"]
    return table.pivot(index=["method", "target"], columns="K", values=values).reset_index()


def draw(table: pd.DataFrame) -> Figure:
    """Plot the samples against K, with a panel per method. A linear speed-up gives flat lines."""
    methods = table.replace(np.inf, np.nan).groupby("method", sort=False)
    figure, axes = create_figure(
        f"Samples to accuracy in policy evaluation\non {SETTING}", len(methods)
    )
    for ax, (method, rows) in zip(axes, methods, strict=True):
        for (target, line), (marker, color) in zip(rows.groupby("target"), _STYLES, strict=True):
            ax.plot("K", "samples", data=line, marker=marker, color=color, label=f"{target:.2g}")
            ax.plot("K", "start_alone", data=line, color=color, linestyle=":")
            ax.fill_between("K", "low", "high", data=line, color=color, alpha=0.15, linewidth=0)
        ax.set(xlabel="agents, K", ylabel="samples, all agents", xticks=table["K"].unique())
        ax.set_ylim(bottom=0)
        ax.set_title(method, fontsize="medium")
        ax.grid(alpha=0.25, linewidth=0.5)
    figure.legend(
        handles=axes[0].lines[::2], title=ERROR_LABEL, loc="outside right center", frameon=False
    )
    figure.supxlabel(
        "For the mean error over runs, with 75% bootstrap bands. Dotted: for the runs' mean x.",
        fontsize="medium",
    )
    return figure


def _compute_bootstrap_band(samples: np.ndarray, errors: np.ndarray, target: float) -> np.ndarray:
    """Return the central 75% interval of `count_samples_to_target` over resampled runs."""
    run_count = errors.shape[1]
    resamples = np.random.default_rng(0).integers(run_count, size=(_BOOTSTRAP_COUNT, run_count))
    counts = [count_samples_to_target(samples, errors[:, runs], target) for runs in resamples]
    return np.quantile(counts, [0.125, 0.875], method="nearest")
