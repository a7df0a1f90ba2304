"""The rates that the paper proves, fitted on policy evaluation."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ...plotting import plot
from ...schedules import PolynomialDecay, polyak_lojasiewicz
from ...solvers import DSBO
from ..figures import create_figure
from .policy import ERROR_LABEL, SETTING, run_on_ring
from .runs import fit_exponent
from .scale import Scale

UPPER_STEPS = 0.0025, 0.005, 0.01, 0.02

# The ridge of 1 bounds the PL constant. On an even ring the first C1 / 2 steps are unstable, so a
# larger offset delays the rate.
_PL_SOLVER = DSBO(**polyak_lojasiewicz(convexity=1, offset=20))
_CONSENSUS_LABEL = "consensus error of x"


def measure(scale: Scale) -> pd.DataFrame:
    """Return mean histories: for each K under the PL schedule, and for each constant alpha."""
    steps, tables = scale.policy_steps, []
    for agents in scale.agents:
        table = run_on_ring(agents, ("DSBO", _PL_SOLVER), seeds=scale.rate_runs, steps=steps)
        tables.append(table.assign(schedule="PL"))
    for alpha in UPPER_STEPS:
        # With the same schedule class, constant steps reuse the executable of the PL schedule.
        solver = DSBO(*(PolynomialDecay(step, power=0) for step in (alpha, 0.1, 0.1)))
        table = run_on_ring(scale.agents[0], ("DSBO", solver), seeds=scale.runs, steps=steps)
        tables.append(table.assign(schedule="constant", upper_step=alpha))
    records = pd.concat(tables).groupby(["schedule", "K", "upper_step", "step"], dropna=False)
    means = records[["error", "consensus_error"]].agg(lambda runs: runs.to_numpy().mean())
    return means.assign(runs=records.size()).reset_index()


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of K t error and the fitted exponents, for each K of `table`."""
    fits = {
        agents: {
            "level": np.mean(agents * line["step"] * line["error"]),
            "error_slope": fit_exponent(line, "error", "step"),
            "consensus_slope": fit_exponent(line, "consensus_error", "step"),
        }
        for agents, line in _select_fit_range(table, "PL").groupby("K")
    }
    for agents, line in _average_by_upper_step(table).groupby("K"):
        fits[agents]["consensus_slope_in_alpha"] = fit_exponent(
            line, "consensus_error", "upper_step"
        )
    return pd.DataFrame.from_dict(fits, orient="index").reset_index(names="K")


def draw(table: pd.DataFrame) -> Figure:
    """Plot the error and the consensus error, with the fitted values in the legends."""
    fits = summarise(table).set_index("K")
    figure, axes = create_figure(
        f"Rates of DSBO in policy evaluation on {SETTING}", columns=2, rows=2
    )

    def label_lines(rows: pd.DataFrame, fit: str, template: str) -> pd.DataFrame:
        return rows.assign(line=[f"K = {k}, {template.format(fits.at[k, fit])}" for k in rows["K"]])

    decaying = table.query("schedule == 'PL' and step > 0").eval("scaled = K * step * error")
    panel_settings = (
        ("error", "error_slope", "slope {:.2f}", "Error", f"mean {ERROR_LABEL}"),
        ("scaled", "level", "level {:.4f}", "Linear speed-up", f"K t mean {ERROR_LABEL}"),
        ("consensus_error", "consensus_slope", "slope {:.2f}", "Consensus", _CONSENSUS_LABEL),
    )
    for ax, (metric, fit, template, title, label) in zip(axes, panel_settings, strict=False):
        plot(label_lines(decaying, fit, template), metric, by="line", log="xy", ax=ax)
        ax.set(title=f"{title}, PL schedule", xlabel="steps, t", ylabel=label)
        ax.axvspan(
            *_select_fit_range(table, "PL")["step"].agg(["min", "max"]), color="0.93", zorder=0
        )

    constant = label_lines(
        _average_by_upper_step(table), "consensus_slope_in_alpha", "slope {:.2f}"
    )
    ax = plot(constant, "consensus_error", "upper_step", by="line", log="xy", ax=axes[3])
    ax.lines[0].set_marker("o")
    ax.set(title="Consensus, constant steps", xlabel="alpha, with beta = gamma = 0.1")
    ax.set_ylabel(_CONSENSUS_LABEL)
    ax.set_xticks(UPPER_STEPS, map(str, UPPER_STEPS))
    ax.set_xticks([], minor=True)

    runs = table.groupby("schedule")["runs"].max()
    caption = f"Means of {runs['PL']} runs, and of {runs['constant']} with constant steps."
    figure.supxlabel(f"{caption} Fits use the shaded steps.", fontsize="medium")
    return figure


def _select_fit_range(table: pd.DataFrame, schedule: str) -> pd.DataFrame:
    """Return the records of `schedule` in the last five sixths of the steps."""
    return table[(table["schedule"] == schedule) & (6 * table["step"] >= table["step"].max())]


def _average_by_upper_step(table: pd.DataFrame) -> pd.DataFrame:
    """Return the mean consensus error over the fitted range, for each constant alpha."""
    groups = _select_fit_range(table, "constant").groupby(["K", "upper_step"], as_index=False)
    return groups[["consensus_error"]].mean()
