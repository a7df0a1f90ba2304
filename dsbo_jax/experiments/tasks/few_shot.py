"""5-way 1-shot learning on Omniglot, with one alphabet per agent."""

import functools
import warnings
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from ... import networks, problems
from ...bilevel.episodic import Episodic
from ...common.errors import ConvergenceWarning
from ...driver.solve import solve
from ..figures import save_figure
from ..files.omniglot import Alphabets, read_omniglot
from .application_figures import plot_run_accuracies
from .characters import IMAGE_SIZE, QUERY_COUNT, WAYS, ConvNet, build_task_stream, sample_task
from .task import Task

_STEP_COUNT = 2000
# Test tasks are evaluated in batches. A final score uses several batches, and a record uses one.
_TEST_BATCH_SIZE, _TEST_BATCH_COUNT = 150, 8
# The tasks per agent from which the objective is estimated.
_OBJECTIVE_TASK_COUNT = 40


def build_task(
    training: Path, test: Path, agents: int | None, seed: int = 0, steps: int | None = None
) -> Task:
    """Train on the first `agents` alphabets of `training`, and test on those only in `test`.

    `steps` is the length of the baselines' runs.
    """
    alphabets = _read_alphabets(training)
    unseen = {name: v for name, v in _read_alphabets(test).items() if name not in alphabets}
    if not unseen:
        raise ValueError(
            f"Every alphabet of --test {test} is also in --data {training}. Pass a test archive "
            "with other alphabets."
        )
    if (agents := agents or len(alphabets)) > len(alphabets):
        raise ValueError(
            f"{training} has {len(alphabets)} alphabets, but {agents} agents need one each. Lower "
            "--agents."
        )
    names, drawings, spans = list(alphabets)[:agents], *_concatenate_alphabets(alphabets)
    spans, body = spans[:agents], ConvNet(jax.random.key(seed))
    test_drawings, test_spans = _concatenate_alphabets(unseen)
    title = f"Few-shot learning on {training.name}"

    def build_problem(agent_spans: Any) -> Episodic:
        return problems.few_shot(body, build_task_stream(drawings, agent_spans), WAYS)

    # Repeating each agent's span gives the pooled baseline's shape, so both share an executable.
    problem = build_problem(np.repeat(spans[:, None], agents, axis=1))

    def compute_accuracies(x: ConvNet, batch_count: int = _TEST_BATCH_COUNT) -> dict[str, float]:
        def average_batches(spans: np.ndarray) -> float:
            batch = np.resize(spans, (_TEST_BATCH_SIZE, 2))
            keys = map(jax.random.key, range(batch_count))
            values = [_compute_accuracy(problem, x, test_drawings, batch, key) for key in keys]
            return float(np.mean(values))

        return {
            "accuracy_within_alphabets": average_batches(test_spans),
            "accuracy_across_alphabets": average_batches(np.array([[0, len(test_drawings)]])),
        }

    def train_baseline(agent_spans: Any) -> dict[str, float]:
        network, step_count = (
            networks.ring(len(agent_spans)),
            _STEP_COUNT if steps is None else steps,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            key = jax.random.key(seed)
            solution = solve(build_problem(agent_spans), network, steps=step_count, key=key)
            return compute_accuracies(solution.x)

    @functools.cache
    def run_baselines() -> dict[str, dict[str, float]]:
        """Run the default solver with pooled alphabets, and with each agent in isolation."""
        return {
            "pooled": train_baseline(np.broadcast_to(spans, (agents, agents, 2))),
            **{
                f"{name} alone": train_baseline(spans[n, None, None])
                for n, name in enumerate(names)
            },
            "untrained": compute_accuracies(body),
        }

    def build_table(x: ConvNet) -> pd.DataFrame:
        return pd.DataFrame({"together": compute_accuracies(x), **run_baselines()}).T

    def compute_scores(x: ConvNet, y: Array) -> dict[str, float]:
        table = build_table(x)
        rows = {"": table.iloc[0], "_pooled": table.iloc[1], "_best_alone": table.iloc[2:-1].max()}
        return {column + suffix: row[column] for column in table for suffix, row in rows.items()}

    def save_figures(x: ConvNet, y: Array, output_directory: Path) -> None:
        table = build_table(x).reset_index(names="run")
        save_figure(plot_run_accuracies(table, title), table, output_directory / "runs")

    return Task(
        title=title,
        problem=problem,
        steps=3000,
        self_tuning_steps=_STEP_COUNT,
        stops_early=True,
        upper_step=0.3,
        lower_step=0.5,
        compute_scores=compute_scores,
        save_figures=save_figures,
        sample_count=_OBJECTIVE_TASK_COUNT,
        compute_history_metrics=lambda x, y: compute_accuracies(x, batch_count=1),
        record_count=10,
    )


def _read_alphabets(path: Path) -> Alphabets:
    """Read the archive at `path`, and check that each alphabet is large enough for a task."""
    alphabets = read_omniglot(path, IMAGE_SIZE)
    for name, drawings in alphabets.items():
        if drawings.shape[0] < WAYS or drawings.shape[1] <= QUERY_COUNT:
            raise ValueError(
                f"{path}: {name} has {drawings.shape[0]} characters of {drawings.shape[1]} "
                f"drawings, and a task needs {WAYS} of {1 + QUERY_COUNT}. Remove that alphabet."
            )
    return alphabets


def _concatenate_alphabets(alphabets: Alphabets) -> tuple[Array, np.ndarray]:
    """Return the drawings of all characters, and each alphabet's span (offset, count) in them."""
    counts = np.array([len(drawings) for drawings in alphabets.values()])
    spans = np.column_stack([counts.cumsum() - counts, counts])
    return jnp.asarray(np.concatenate(list(alphabets.values()))), spans


@eqx.filter_jit
def _compute_accuracy(
    problem: Episodic, x: ConvNet, drawings: Array, spans: Any, key: Array
) -> Float[Array, ""]:
    """Return the mean accuracy of `x` on one task from each of `spans`, sampled with `key`."""

    def score_task(key_and_span: Any) -> Array:
        _, (queries, labels) = task = sample_task(drawings, *key_and_span)
        return jnp.mean(problem.adapt(x, task)(x(queries)).argmax(axis=1) == labels)

    return jax.lax.map(score_task, (jax.random.split(key, len(spans)), spans)).mean()
