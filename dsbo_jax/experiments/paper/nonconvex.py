"""The paper's rate for a nonconvex F, on a problem whose gradient has a closed form.

    g_k = h_k |y - x - b_k - noise|^2 / 2        f_k = sum_i y_i^2 / (1 + y_i^2) + noise . y

The h_k b_k sum to 0, so y*(x) = x. F is flat far from 0, and so violates the PL condition.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure

from ... import networks, schedules
from ...bilevel.data import Stream
from ...bilevel.problem import Problem
from ...plotting import plot
from ...solvers import DSBO
from ..figures import create_figure
from .runs import fit_exponent, run_seeds
from .scale import Scale

# F is concave at the initial point.
_DIMENSION, _INITIAL_X = 5, 1.0
# y, z and m each lag behind x. With C0 = 1, x oscillates around the minimum for every T.
_C0 = 0.1

Sample = tuple[Float[Array, ""], Float[Array, " entries"]]


def build_problem(agents: int) -> Problem:
    """Return the problem for `agents` agents, which differ in the curvature and minimizer of g."""
    curvatures = np.linspace(0.5, 1.5, agents)
    shifts = np.random.default_rng(0).normal(size=(agents, _DIMENSION))
    offsets = (shifts - shifts.mean(axis=0)) / curvatures[:, None]
    upper, lower = (Stream(_sample_parameters, (curvatures, v)) for v in (0 * offsets, offsets))
    return Problem(
        _compute_upper_loss,
        _compute_lower_loss,
        np.full(_DIMENSION, _INITIAL_X),
        np.zeros(_DIMENSION),
        upper,
        lower,
    )


def compute_squared_gradient_norm(x: Float[Array, " entries"], y: Array) -> Float[Array, ""]:
    """Return |grad F(x)|^2. `y` is unused: this function is a metric."""
    return jnp.sum((2 * x / (1 + x**2) ** 2) ** 2)


def measure(scale: Scale) -> pd.DataFrame:
    """Return the mean of |grad F|^2 by graph, K and T, over all steps and over the last half."""
    rows = []
    for agents, steps in itertools.product(scale.agents, scale.nonconvex_steps):
        problem = build_problem(agents)
        method = "DSBO", DSBO(**schedules.nonconvex(agents, steps, _C0))
        for graph in (networks.complete, networks.ring):
            table = run_seeds(
                problem,
                graph(agents),
                method,
                {"squared_norm": compute_squared_gradient_norm},
                scale.runs,
                steps,
                steps,
            )
            parts = {"all steps": table, "the last half": table[2 * table["step"] > steps]}
            for name, part in parts.items():
                mean = part["squared_norm"].mean(skipna=False)
                rows.append((graph.__name__, name, agents, steps, mean))
    return pd.DataFrame(rows, columns=["graph", "over", "K", "T", "mean"]).eval("KT = K * T")


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return the exponent of the mean in K T, and the range of sqrt(K T) times the mean."""
    groups = table.eval("scaled = mean * KT ** 0.5").groupby(["graph", "over"])
    exponents = [fit_exponent(rows, "mean", "KT") for _, rows in groups]
    return groups["scaled"].agg(least="min", most="max").assign(slope=exponents).reset_index()


def draw(table: pd.DataFrame) -> Figure:
    """Plot the means against K T. The rate predicts one line for all K."""
    figure, axes = create_figure("DSBO on a nonconvex F", columns=2, rows=2)
    lines = table.assign(line=[f"K = {agents}" for agents in table["K"]])
    for ax, ((graph, over), rows) in zip(axes, lines.groupby(["graph", "over"]), strict=True):
        plot(rows, "mean", "KT", by="line", log="xy", ax=ax)
        for line in ax.lines:
            line.set_marker("o")
        ax.set(xlabel="agents times steps, K T", ylabel=f"mean |∇F|² over {over}")
        ax.set_title(f"{graph.capitalize()}, slope {fit_exponent(rows, 'mean', 'KT'):.2f}")
    return figure


def _sample_parameters(key: PRNGKeyArray, params: Sample) -> Sample:
    return params[0], params[1] + jax.random.normal(key, params[1].shape, params[1].dtype)


def _compute_upper_loss(x: Array, y: Array, sample: Sample) -> Array:
    return jnp.sum(y**2 / (1 + y**2) + sample[1] * y)


def _compute_lower_loss(x: Array, y: Array, sample: Sample) -> Array:
    return sample[0] * jnp.sum((y - x - sample[1]) ** 2) / 2
