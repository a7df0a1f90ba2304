"""Policy evaluation: DSBO compared with DSGD."""

from collections.abc import Iterator

import jax.numpy as jnp
import pandas as pd
from jax.tree_util import Partial
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from ... import networks, problems
from ...driver.run import Metrics
from ...schedules import CappedInverse
from ...solvers import DSBO, DSGD, DenseDSBO, Solver
from ..choices import compute_default_steps
from .baseline_figure import Panel, plot_with_baseline
from .runs import average_final_records, run_seeds
from .scale import Scale

SETTING = "a random chain of 100 states, rings"
ERROR_LABEL = "|x - x*|²"

_RECORD_COUNT = 300
_PANELS = [Panel("error", against, ERROR_LABEL, log="xy") for against in ("samples", "step")]


def run_on_ring(agents: int, method: tuple[str, Solver], *, seeds: int, steps: int) -> pd.DataFrame:
    """Run `method` on the paper's chain, recording `offset`, x - x*, and `error`, |x - x*|^2."""
    problem, optimum, _ = problems.policy_evaluation(*problems.random_chain(agents))
    metrics: Metrics = {
        "error": Partial(_compute_error, optimum),
        "offset": Partial(_compute_offset, optimum),
    }
    return run_seeds(problem, networks.ring(agents), method, metrics, seeds, steps, _RECORD_COUNT)


def measure(scale: Scale) -> pd.DataFrame:
    """Return the histories of all runs of all methods, at each K of `scale`."""
    tables = [
        run_on_ring(agents, (name, solver), seeds=seeds, steps=steps)
        for agents in scale.agents
        for name, solver, seeds, steps in _list_methods(agents, scale)
    ]
    return pd.concat(tables, ignore_index=True)


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return each method's final error, as a mean over runs."""
    return average_final_records(table, ["error"])


def draw(table: pd.DataFrame) -> Figure:
    """Plot the error against samples and against steps."""
    return plot_with_baseline(
        table,
        _PANELS,
        title=f"Policy evaluation on {SETTING}",
        caption="DSGD gets as many samples as DSBO at the same K. Its step is min(cap, 2/t).",
    )


def _list_methods(agents: int, scale: Scale) -> Iterator[tuple[str, Solver, int, int]]:
    """Yield the name, solver, run count and step count of each method that runs at K = `agents`."""
    steps, upper, lower = scale.policy_steps, CappedInverse(0.01, 2), CappedInverse(0.5, 50)
    yield "DSBO", DSBO(upper, lower, lower), scale.rate_runs, steps
    if agents <= scale.dense_agents:
        # The Hessian is the identity, so one term of the series is exact.
        dense = DenseDSBO(upper, lower, lower, depth=1, smoothness=1, convexity=1)
        yield "DenseDSBO (depth 1)", dense, scale.runs, steps
    if agents == scale.agents[0]:
        # In DSGD's few steps alpha stays at the paper's cap of 0.01, so 0.1 is tried too.
        for cap in (0.01, 0.1):
            solver = DSGD(CappedInverse(cap, 2))
            yield f"DSGD (cap {cap})", solver, scale.runs, compute_default_steps("dsgd", steps)


def _compute_offset(optimum: Array, x: Array, y: Array) -> Float[Array, " features"]:
    return x - optimum


def _compute_error(optimum: Array, x: Array, y: Array) -> Float[Array, ""]:
    return jnp.sum((x - optimum) ** 2)
