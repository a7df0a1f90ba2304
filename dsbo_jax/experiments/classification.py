"""Preparation of labelled data sets for linear models, and the hyperparameter task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

from .. import problems
from ..bilevel.data import Shards
from .files import Data, Rows
from .files.cells import check_dense_size
from .files.labelled import ColumnNames, read_named_data
from .files.tables import TableOptions
from .tasks.task import Task

MAX_WEIGHTS = 20_000_000
# Features stay sparse if they have more cells than this, and under a tenth are nonzero.
_MAX_DENSIFIED_CELLS = 2**24
_POWER_ITERATIONS = 20


class DataSet(NamedTuple):
    """The training, validation and test rows of a data set.

    Labels are -1 and +1 if `classes` is 2, class indices if it is larger, and regression
    targets if it is None.
    """

    name: str
    training: Rows
    validation: Rows
    test: Rows
    classes: int | None = 2


class Scaling(NamedTuple):
    """How `standardize_data` converts values: it subtracts an offset, and divides by a scale.

    `columns` has the original index of each remaining feature.
    """

    columns: np.ndarray
    offsets: np.ndarray
    scales: np.ndarray
    target_offset: float = 0.0
    target_scale: float = 1.0


def load(
    path: Path | None,
    seed: int = 0,
    label: str | None = None,
    header: bool | None = None,
    test: Path | None = None,
    task: str | None = None,
    **table_options: Any,
) -> DataSet:
    """Read, split and standardize a data set.

    `standardize_data` prepares the rows, and a constant feature is appended as the intercept.

    Args:
        path: The data file, or None for scikit-learn's breast cancer set.
        seed: The seed of the split.
        label: The label column, as for `read_data`.
        header: Whether a table has a header, as for `read_data`.
        test: A file of test rows, or None to take them from `path`.
        task: "classification" or "regression", as for `read_data`.
        table_options: Further keyword arguments of `read_data`.
    """
    options = {"label": label, "header": header, **table_options}
    name, data, _ = read_source(path, test, task, options, ("breast cancer", load_breast_cancer))
    _, *splits, class_count = standardize_data(data, name, seed)[0]
    training, validation, test_rows = map(_append_constant, splits)
    return DataSet(name, training, validation, test_rows, class_count)


def read_source(
    path: Path | None,
    test: Path | None,
    task: str | None,
    table_options: dict[str, Any],
    demo: tuple[str, Callable[[], Any]],
) -> tuple[str, Data, ColumnNames]:
    """Return the name, the data and the column names of the files `path` and `test`.

    With `path=None` they come from `demo`, which is a name and one of scikit-learn's loaders.
    """
    if path is not None:
        paths = [*filter(None, (path, test))]
        return path.name, *read_named_data(paths, task, TableOptions(**table_options))
    options = table_options | {"task": task, "test": test}
    if unused := [key for key, value in options.items() if value is not None]:
        raise ValueError(f"--{unused[0].replace('_', '-')} needs a file. Give one with --data.")
    name, bunch = demo[0], demo[1]()
    classes = list(bunch.get("target_names", ())) or None
    names = ColumnNames(pd.Index(bunch.feature_names))
    return name, Data([Rows(bunch.data, bunch.target)], classes), names


def standardize_data(data: Data, name: str, seed: int) -> tuple[DataSet, Scaling]:
    """Split `data`, and standardize features and regression targets by the training rows.

    Sparse features are only scaled, and those that no training row has are dropped.
    """
    class_count = len(data.classes) if data.classes else None
    splits, labels = map(list, zip(*split_data(data, name, seed), strict=True))
    features, scaling = _scale_features(splits)
    if class_count == 2:
        labels = [2.0 * split - 1 for split in labels]
    elif class_count is None:
        offset, scale = float(labels[0].mean()), float(labels[0].std() or 1)
        labels = [(split - offset) / scale for split in labels]
        scaling = scaling._replace(target_offset=offset, target_scale=scale)
    training, validation, test = map(Rows, features, labels)
    return DataSet(name, training, validation, test, class_count), scaling


def split_data(data: Data, name: str, seed: int) -> tuple[Rows, Rows, Rows]:
    """Split `data` into training, validation and test rows, stratified by label.

    The fractions are 1/2, 1/4 and 1/4. If `data` has a second file, it is the test set, and the
    first is split into 2/3 and 1/3. `name` is for error messages, and `seed` seeds the shuffle.
    """
    rows, *test_files = data.files
    if (row_count := len(rows.labels)) < 4:
        raise ValueError(
            f"{name} has {row_count} rows, too few to train, validate and test on. Give at least 4."
        )
    shuffled = np.random.default_rng(seed).permutation(row_count)
    # The indices of two classes depend on their spelling, which must not affect the split.
    sort_keys = rows.labels == rows.labels[0] if len(data.classes or ()) == 2 else rows.labels
    order = shuffled[np.argsort(sort_keys[shuffled], kind="stable")]
    if test_files:
        return rows.at(np.delete(order, np.s_[1::3])), rows.at(order[1::3]), test_files[0]
    return rows.at(order[::2]), rows.at(order[1::4]), rows.at(order[3::4])


def _scale_features(splits: list[Any]) -> tuple[list[Any], Scaling]:
    """Scale each of `splits` with the statistics of the first."""
    row_count, width = sum(split.shape[0] for split in splits), splits[0].shape[1]
    if scipy.sparse.issparse(splits[0]):
        if row_count * width > max(_MAX_DENSIFIED_CELLS, 10 * sum(split.nnz for split in splits)):
            used = np.unique(splits[0].indices)
            scaler = MaxAbsScaler().fit(splits[0][:, used])
            scaling = Scaling(used, np.zeros(len(used)), scaler.scale_)
            return [scaler.transform(split[:, used]) for split in splits], scaling
        check_dense_size(row_count, width)
        splits = [split.toarray() for split in splits]
    scaler = StandardScaler().fit(splits[0])
    return [*map(scaler.transform, splits)], Scaling(np.arange(width), scaler.mean_, scaler.scale_)


def _append_constant(rows: Any) -> Rows:
    columns = [rows.features, np.ones((len(rows.labels), 1))]
    is_sparse = scipy.sparse.issparse(rows.features)
    return Rows(
        scipy.sparse.hstack(columns, "csr") if is_sparse else np.hstack(columns), rows.labels
    )


def partition_rows(
    data: DataSet, agents: int, batch_size: int, seed: int, by_label: bool = False
) -> tuple[Shards, Shards]:
    """Partition the training and validation rows of `data` among `agents`.

    The partition is random with `seed`, or sorted by label if `by_label` is set.
    """
    if agents > len(data.validation.labels):
        raise ValueError(
            f"{data.name} has {len(data.validation.labels)} validation rows, so some of {agents} "
            "agents would have an empty shard. Lower --agents."
        )
    width = data.training.features.shape[1]
    if (weight_count := width * (data.classes if (data.classes or 0) > 2 else 1)) > MAX_WEIGHTS:
        raise ValueError(
            f"The {width:,} features of {data.name} need {weight_count:,} weights, and the limit "
            f"is {MAX_WEIGHTS:,}. Use fewer features or classes."
        )
    training, validation = (
        Shards.by_label(rows, rows.labels, agents, batch_size)
        if by_label
        else Shards.split(rows, agents, batch_size, seed=seed)
        for rows in (data.training, data.validation)
    )
    return training, validation


def score_logits(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the mean cross-entropy and the accuracy of `logits`, for labels as in `DataSet`."""
    if logits.ndim == 1:
        logits, labels = np.column_stack([0 * logits, logits]), (labels > 0).astype(int)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    return float(losses.mean()), float(np.mean(logits.argmax(axis=1) == labels))


def build_hyperparameter_task(
    data: DataSet, agents: int, batch_size: int = 8, seed: int = 0, by_label: bool = False
) -> Task:
    """Build the task of tuning one penalty per feature of a linear model on `data`.

    `agents`, `batch_size`, `seed` and `by_label` determine the partition of the rows.
    """
    shards = partition_rows(data, agents, batch_size, seed, by_label)
    smoothness = estimate_smoothness(data, batch_size)

    def compute_test_scores(x: Any, y: Any) -> dict[str, Any]:
        features, labels = data.test
        outputs = features @ np.asarray(y)
        if data.classes is None:
            squared_error = np.mean((outputs - labels) ** 2)
            return {"test_r_squared": float(1 - squared_error / (labels.var() or 1))}
        predictions = outputs.argmax(axis=1) if outputs.ndim > 1 else np.where(outputs > 0, 1, -1)
        return {"classes": data.classes, "test_accuracy": float(np.mean(predictions == labels))}

    return Task(
        title=f"Hyperparameter tuning on {data.name}" + by_label * ", sorted by label",
        problem=problems.hyperparameters(*shards, classes=data.classes),
        upper_step=5 / smoothness,
        lower_step=0.5 / smoothness,
        curvature=(0.05, smoothness),
        compute_scores=compute_test_scores,
    )


def estimate_smoothness(data: DataSet, batch_size: int) -> float:
    """Estimate the largest curvature of a linear model's loss on a batch X, plus 1 for a penalty.

    The largest eigenvalue of X^T X / `batch_size` is taken to be that for all training rows, plus
    the contribution of one average row.
    """
    features = data.training.features
    row_count, width = features.shape
    vector = np.random.default_rng(0).normal(size=width)
    for _ in range(_POWER_ITERATIONS):
        vector = features.T @ (features @ (vector / np.linalg.norm(vector))) / row_count
    eigenvalue = np.linalg.norm(vector) + (features**2).sum() / row_count / batch_size
    # Bounds on the second derivatives of the squared, logistic and softmax losses.
    return 1 + {None: 1, 2: 1 / 4}.get(data.classes, 1 / 2) * float(eigenvalue)
