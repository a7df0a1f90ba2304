"""Hyperparameter tuning, DSBO compared with DBSA: the paper's Figures 4 and 5."""

import math
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import pandas as pd
from jax.tree_util import Partial
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from ...bilevel.evaluation import evaluate
from ...bilevel.problem import Problem
from ...driver.run import Metrics
from ...solvers import DBSA, DSBO, DenseDSBO, Solver
from ..choices import build_network, get_choice
from ..classification import DataSet, Rows, build_hyperparameter_task
from ..tasks.task import Task
from .baseline_figure import Panel, plot_with_baseline
from .runs import average_final_records, run_seeds
from .scale import Scale

GRAPHS = {"ring": "rings", "complete": "complete graphs", "random": "random connected graphs"}
BATCH_SIZE = 4
C0 = 10

_PANELS = (
    Panel("training_loss", "samples", "training loss", log="x"),
    Panel("validation_loss", "step", "validation loss", log="x"),
    Panel("hypergradient_norm", "samples", "norm of the true hypergradient", log="xy"),
)


def measure(data: DataSet, graph: str, scale: Scale) -> pd.DataFrame:
    """Return the histories of all runs on `data`, for `graph`, a key of `GRAPHS`.

    The recorded losses are logistic, at the agents' mean weights.
    """
    get_choice(GRAPHS, graph, "graph")
    agent_counts = scale.agents + (scale.more_agents if graph == "complete" else ())
    metrics: Metrics = {
        "training_loss": Partial(_compute_logistic_loss, data.training),
        "validation_loss": Partial(_compute_logistic_loss, data.validation),
        "x": _get_x,
    }
    tables = []
    for agents in agent_counts:
        task = build_hyperparameter_task(data, agents, BATCH_SIZE)
        network = build_network(graph, agents, seed=0)
        for name, solver, steps in _list_methods(task, agents, scale):
            sizes = scale.runs, steps, scale.records
            tables.append(run_seeds(task.problem, network, (name, solver), metrics, *sizes))
    table = pd.concat(tables, ignore_index=True)

    # F does not depend on the partition of the rows, so one problem serves for every K.
    points = table.filter(like="x[")
    pooled = build_hyperparameter_task(data, 1).problem
    objectives = pd.DataFrame([_evaluate_objective(pooled, x) for x in points.to_numpy()]).map(
        float
    )
    return table.drop(columns=points.columns).join(objectives)


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return each method's final losses and hypergradient norm, as means over runs."""
    columns = ["training_loss", "validation_loss", "objective", "hypergradient_norm"]
    return average_final_records(table, columns)


def draw(table: pd.DataFrame, data: DataSet, graph: str) -> Figure:
    """Plot the paper's two losses, and the hypergradient norm, which measures convergence."""
    return plot_with_baseline(
        table,
        _PANELS,
        title=f"Hyperparameter tuning on {data.name}: {GRAPHS[graph]}",
        caption="DBSA gets as many samples as DSBO at the same K. As printed it has no implicit "
        "term, and so does not solve the bilevel problem.",
    )


def _list_methods(task: Task, agents: int, scale: Scale) -> Iterator[tuple[str, Solver, int]]:
    """Yield the name, solver and step count of each method that runs at K = `agents`."""
    steps, (convexity, smoothness) = scale.tuning_steps, task.curvature
    # The paper's nonconvex schedule, capped to keep the lower level stable.
    rate = min(math.sqrt(agents / steps), task.lower_step)
    rates = C0 * rate, rate, rate
    yield "DSBO", DSBO(*rates), steps
    if agents <= scale.dense_agents:
        dense = DenseDSBO(*rates, scale.depth, smoothness, convexity)
        yield f"DenseDSBO (depth {scale.depth})", dense, steps
    if agents == scale.agents[0]:
        # DSBO draws 2 T batches, and n steps of DBSA draw n (n + 3) / 2. DBSA's alpha is scaled
        # so that the step sizes of both methods have the same sum.
        dbsa_steps = round(math.sqrt(4 * steps + 9 / 4) - 3 / 2)
        yield "DBSA", DBSA(C0 * rate * steps / dbsa_steps, task.lower_step), dbsa_steps


def _compute_logistic_loss(rows: Rows, x: Array, y: Array) -> Float[Array, ""]:
    logits = jnp.dot(rows.features, y, precision="highest")
    return jnp.mean(jax.nn.softplus(-rows.labels * logits))


def _get_x(x: Array, y: Array) -> Array:
    return x


@eqx.filter_jit
def _evaluate_objective(problem: Problem, x: Array) -> dict[str, Array]:
    evaluation = evaluate(problem, x)
    return {"objective": evaluation.value, "hypergradient_norm": evaluation.hypergradient_norm}
