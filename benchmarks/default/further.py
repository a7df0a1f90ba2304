"""Problems that had no part in the default solver's design: unscaled data from statsmodels."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from .reference import ReferenceProblem
from .tuning import build_tuning_problem, shuffle_rows


def _load_table(name: str) -> pd.DataFrame:
    return importlib.import_module(f"statsmodels.datasets.{name}").load_pandas().data.dropna()


def _load_prediction(
    name: str, target_column: str, loss_name: str, agent_count: int, **options: Any
) -> ReferenceProblem:
    """Return the prediction of `target_column` from the other numeric columns of `name`."""
    table = _load_table(name).select_dtypes("number")
    targets = table.pop(target_column)
    targets = 2 * (targets > 0) - 1 if loss_name in ("logistic", "hinge") else targets
    rows = shuffle_rows(table.assign(intercept=1), targets)
    return build_tuning_problem(loss_name, *rows, agent_count, **options)


def _compute_rbf_upper(x: Any, y: Any, row: Any) -> Any:
    distances = (row[0] - jnp.linspace(0, 1, len(y))) / jnp.exp(x[1])
    return (jnp.sum(y * jnp.exp(-(distances**2))) - row[1]) ** 2


def _compute_rbf_lower(x: Any, y: Any, row: Any) -> Any:
    return _compute_rbf_upper(x, y, row) + jnp.exp(x[0]) * jnp.sum(y**2)


def _load_nile() -> ReferenceProblem:
    """Return a radial basis regression, where x is the log-penalty and the log-bandwidth."""
    flow = _load_table("nile")["volume"].to_numpy()
    years, flow = shuffle_rows(np.linspace(0, 1, len(flow)), flow)
    tables = (years[50:], flow[50:]), (years[:50], flow[:50])
    x0, y0 = np.array([0.0, -2.0]), np.zeros(20)
    return ReferenceProblem(_compute_rbf_upper, _compute_rbf_lower, x0, y0, *tables, 5)


_load_per_feature = partial(_load_prediction, per_feature=True)
PROBLEMS: dict[str, Callable[[], ReferenceProblem]] = {
    "randhie, Poisson": lambda: _load_per_feature("randhie", "mdvis", "poisson", 10),
    "fair, logistic": lambda: _load_per_feature("fair", "affairs", "logistic", 12),
    "star98, squares": lambda: _load_prediction("star98", "NABOVE", "squares", 5),
    "anes96, hinge": lambda: _load_per_feature("anes96", "vote", "hinge", 8),
    "macrodata, Huber": lambda: _load_prediction("macrodata", "realinv", "huber", 4),
    "modechoice, logistic": lambda: _load_prediction(
        "modechoice", "choice", "logistic", 7, start=6
    ),
    "grunfeld, squares": lambda: _load_per_feature("grunfeld", "invest", "squares", 11),
    "engel, quantile": lambda: _load_per_feature("engel", "foodexp", "quantile", 9),
    "elnino, squares": lambda: _load_per_feature("elnino", "DEC", "squares", 3, start=-8),
    "nile, bandwidth": _load_nile,
}
