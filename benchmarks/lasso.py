"""Lasso tuning by the default solver, compared with scikit-learn.

Four data sets need `pip install statsmodels`, and four need DSBO_TEST_DATA. A case whose data are
missing is skipped.
"""

import argparse
import functools
import importlib
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LassoCV
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler, normalize

import dsbo_jax as dsbo
from dsbo_jax.experiments.files import read_data

from .default.tuning import get_data_path
from .machine import describe_machine, run_in_subprocess
from .neural.targets import compare_with_target
from .tables import report_table
from .timing import Rows, measure_seconds

AGENT_COUNT, FOLD_COUNT = 4, 5
MAX_GAP, MAX_LOCAL_GAP, MIN_SPEEDUP = 0.01, 0.001, 2
# The path has 100 penalties in three decades, as scikit-learn's does, but covers up to eight.
PATH_RATIOS = 10 ** (-np.arange(265) / 33)
MAX_WIDE_STEPS = 60


def _load_statsmodels(name: str) -> tuple[Any, Any]:
    data = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas()
    return data.exog.to_numpy(float), data.endog.to_numpy(float).reshape(len(data.exog), -1)[:, 0]


def _load_file(name: str, is_sparse: bool = False) -> tuple[Any, Any]:
    features, labels = read_data(get_data_path(name)).files[0]
    rows = scipy.sparse.csr_array(features)
    return rows if is_sparse else rows.toarray(), labels


def _load_news() -> tuple[Any, Any]:
    features, labels = _load_file("news20.bz2", is_sparse=True)
    # scikit-learn needs minutes for the path on all rows.
    return normalize(features[::4].log1p()), labels[::4] < 10


# Each loader returns unscaled features and a target. Class indices serve as real targets.
DATA_SETS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "diabetes": functools.partial(datasets.load_diabetes, return_X_y=True, scaled=False),
    "breast-cancer": functools.partial(datasets.load_breast_cancer, return_X_y=True),
    "wine": functools.partial(datasets.load_wine, return_X_y=True),
    "digits": functools.partial(datasets.load_digits, return_X_y=True),
    **{
        name: functools.partial(_load_statsmodels, name)
        for name in ("anes96", "fair", "randhie", "star98")
    },
    "australian": functools.partial(_load_file, "australian"),
    "sonar": functools.partial(_load_file, "sonar.csv"),
    "a9a": functools.partial(_load_file, "a9a", is_sparse=True),
    "news20": _load_news,
}
WIDE_CASES = {"wide-holdout": 1, "wide-folds": FOLD_COUNT}


class Reference:
    """scikit-learn's lasso in float64, on one split into training and validation rows."""

    def __init__(self, training: tuple[Any, Any], validation: tuple[Any, Any]):
        self.training, self.validation = training, validation
        features, targets = training
        self.max_penalty = np.abs(features.T @ (targets - targets.mean())).max() / len(targets)
        self.is_wide = features.shape[1] > len(targets)
        if scipy.sparse.issparse(features):
            features = features.tocsc() if self.is_wide else features.toarray()
        self.columns = features
        self.model = Lasso(warm_start=True, precompute=not self.is_wide, max_iter=100_000)

    def compute_error(self, penalty: float, is_accurate: bool = True) -> float:
        """Fit `model` at `penalty`, and return its mean squared validation error."""
        tolerance = (1e-7 if is_accurate else 1e-4) if self.is_wide else 1e-10
        # On raw columns, rounding keeps the duality gap above that tolerance.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.model.set_params(alpha=penalty, tol=tolerance).fit(self.columns, self.training[1])
        return float(np.mean((self.model.predict(self.validation[0]) - self.validation[1]) ** 2))

    def search_path(self) -> tuple[float, float]:
        """Return the lowest error on the path, and its penalty."""
        best = np.inf, np.nan
        for penalty in self.max_penalty * PATH_RATIOS:
            error = self.compute_error(penalty, is_accurate=False)
            best = min(best, (error, penalty))
            # On wide rows, small penalties would take most of the benchmark's time.
            if self.is_wide and penalty < best[1] / 2:
                break
        return best

    def find_local_minimum(self, penalty: float) -> float:
        """Return the lowest error that steps of 2% from `penalty` reach before the error rises."""
        ends = []
        for factor in (1.02, 1 / 1.02):
            errors = [self.compute_error(penalty)]
            while len(errors) < 1000 and errors[-1] == min(errors):
                errors.append(self.compute_error(penalty * factor ** len(errors)))
            ends.append(min(errors))
        return min(ends)

    def compare_support(self, penalty: float, weights: np.ndarray) -> dict[str, int]:
        """Count the features that only one of `weights` and the fit at `penalty` selects.

        A feature is tied if its column is a linear combination of the other selected ones and the
        intercept. The lasso then has several solutions, with different supports. A feature
        is borderline if it enters or leaves within 0.1% of `penalty`, as it does at a
        nondifferentiable minimum. Any other difference is a mismatch.
        """
        self.compute_error(penalty)
        actual, expected = weights != 0, self.model.coef_ != 0
        differs = actual != expected
        is_tied, is_borderline = np.zeros((2, len(weights)), bool)
        if differs.any():
            columns = scipy.sparse.csc_array(self.columns)[:, actual | expected]
            means = columns.mean(axis=0)
            covariance = (columns.T @ columns).toarray() / columns.shape[0] - np.outer(means, means)
            scales = np.sqrt(np.diag(covariance))
            eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
            null_space = vectors[:, eigenvalues < 1e-10]
            is_tied[actual | expected] = np.linalg.norm(null_space, axis=1) > 1e-6
            for factor in (0.999, 1.001):
                self.compute_error(penalty * factor)
                is_borderline |= (self.model.coef_ != 0) != expected
        return {
            "selected": int(actual.sum()),
            "tied": int(np.sum(differs & is_tied)),
            "borderline": int(np.sum(differs & is_borderline & ~is_tied)),
            "mismatches": int(np.sum(differs & ~is_tied & ~is_borderline)),
        }


def split_rows(name: str, seed: int, standardize: bool) -> list[tuple[Any, Any]]:
    """Return random halves of the data set `name`, for training and for validation."""
    features, targets = DATA_SETS[name]()
    training, validation = np.array_split(np.random.default_rng(seed).permutation(len(targets)), 2)
    if scipy.sparse.issparse(features):
        features.indices, features.indptr = scipy.sparse.safely_cast_index_arrays(features)
    elif standardize:
        features = StandardScaler().fit(features[training]).transform(features)
    return [(features[rows], targets[rows].astype(float)) for rows in (training, validation)]


def tune_one_penalty(name: str, seed: int, standardize: bool) -> Rows:
    """Tune one penalty on the data set `name`, and check the result against scikit-learn."""
    try:
        splits = split_rows(name, seed, standardize)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        print(f"{name} is skipped: {error}")
        return []
    problem = dsbo.problems.lasso(*(dsbo.Shards.split(rows, AGENT_COUNT) for rows in splits))
    solve = functools.partial(
        dsbo.solve, problem, dsbo.networks.ring(AGENT_COUNT), key=jax.random.key(0), every=10
    )
    with warnings.catch_warnings(action="ignore", category=dsbo.ConvergenceWarning):
        solve(steps=0)
    start_time = time.perf_counter()
    solution = solve()
    seconds, penalty = time.perf_counter() - start_time, float(np.exp(solution.x.l1))

    print(f"{name}, seed {seed}: {solution.state.step} steps in {seconds:.2f} s", flush=True)
    reference, (features, targets) = Reference(*splits), splits[1]
    weights, intercept = (np.asarray(v, float) for v in solution.y)
    error = np.mean((features @ weights + intercept - targets) ** 2)
    best_error, best_penalty = reference.search_path()
    support, gap = reference.compare_support(penalty, weights), error / best_error - 1
    may_be_local = gap > MAX_GAP and solution.converged
    local_gap = error / reference.find_local_minimum(penalty) - 1 if may_be_local else np.nan
    is_met = (gap <= MAX_GAP or local_gap <= MAX_LOCAL_GAP) and not support["mismatches"]
    row = {"data": name, "seed": seed, "rows": len(targets), "features": len(weights)}
    row |= {"converged": solution.converged, "steps": solution.state.step, "seconds": seconds}
    row |= {"penalty": penalty, "path_penalty": best_penalty, "gap": gap, "local_gap": local_gap}
    return [row | support | {"status": "met" if is_met else "MISSED"}]


def generate_wide_rows(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 1,000 normal features with the correlations 0.5^|i - j|, of which 20 are relevant.

    The noise has a third of the signal's standard deviation.
    """
    rng = np.random.default_rng(seed)
    weights = rng.permutation(np.pad(rng.normal(size=20), (0, 980)))
    covariance = scipy.linalg.toeplitz(0.5 ** np.arange(1000))
    features = rng.multivariate_normal(np.zeros(1000), covariance, row_count, method="cholesky")
    signal = features @ weights
    return features, signal + signal.std() / 3 * rng.normal(size=row_count)


def time_per_feature(name: str, seed: int) -> Rows:
    """Time a penalty for each feature to the validation error of `LassoCV` on the same folds.

    scikit-learn checks the error of the penalties at each step, outside the timed calls.
    """
    features, targets = generate_wide_rows(5500, seed)
    test, (features, targets) = (features[500:], targets[500:]), (features[:500], targets[:500])
    folds = list(KFold(FOLD_COUNT).split(features))[: WIDE_CASES[name]]
    baseline, network = LassoCV(alphas=100, cv=folds), dsbo.networks.ring(len(folds))
    baseline_seconds = min(measure_seconds(baseline.fit, features, targets) for _ in range(3))
    target_error = baseline.mse_path_.reshape(-1, len(folds)).mean(axis=1).min()

    def solve(steps: int) -> dsbo.Solution:
        shards = (dsbo.Shards.dealt((features, targets), p) for p in zip(*folds, strict=True))
        problem = dsbo.problems.lasso(*shards, per_feature=True, private=len(folds) > 1)
        metrics = {"l1": _get_log_penalties}
        with warnings.catch_warnings(action="ignore", category=dsbo.ConvergenceWarning):
            return dsbo.solve(
                problem, network, key=jax.random.key(0), steps=steps, every=1, metrics=metrics
            )

    def compute_error(log_penalties: Any, training: Any, rows: tuple[Any, Any]) -> float:
        # Dividing each column by its penalty gives a lasso with a penalty of 1.
        scales = np.exp(np.asarray(log_penalties, float))
        model = Lasso(1, tol=1e-8, max_iter=100_000).fit(
            features[training] / scales, targets[training]
        )
        return float(np.mean((model.predict(rows[0] / scales) - rows[1]) ** 2))

    compile_seconds = measure_seconds(solve, 0) - measure_seconds(solve, 0)
    for steps, point in enumerate(solve(MAX_WIDE_STEPS).history["l1"]):  # noqa: B007
        error = np.mean([compute_error(point, a, (features[b], targets[b])) for a, b in folds])
        if error <= target_error:
            break
    seconds = min(measure_seconds(solve, steps) for _ in range(3))
    speedup = baseline_seconds / seconds if error <= target_error else np.nan
    row = {
        "case": name,
        "seed": seed,
        "steps": steps,
        "error": error,
        "lasso_cv_error": target_error,
    }
    row["test_error"] = compute_error(point, slice(None), test)
    row["lasso_cv_test_error"] = np.mean((baseline.predict(test[0]) - test[1]) ** 2)
    row |= {"seconds": seconds, "with_compilation": seconds + compile_seconds}
    row |= {"lasso_cv_seconds": baseline_seconds, "speedup": speedup}
    return [row | compare_with_target(speedup, ">=", MIN_SPEEDUP)]


def _get_log_penalties(x: dsbo.problems.LogPenalties, y: Any) -> Any:
    return x.l1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lasso", description=__doc__)
    cases = [*DATA_SETS, *WIDE_CASES]
    parser.add_argument("cases", nargs="*", help=f"Any of {', '.join(cases)}. Default: all.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="The seeds of the rows.")
    parser.add_argument("--standardize", action="store_true", help="Standardize dense features.")
    parser.add_argument(
        "--out", type=Path, default=Path("results/benchmarks"), help="The output directory."
    )
    options = parser.parse_args()
    if unknown_names := sorted(set(options.cases) - set(cases)):
        parser.error(f"unknown cases {unknown_names}. Choose from {', '.join(cases)}.")
    options.out.mkdir(parents=True, exist_ok=True)
    machine = run_in_subprocess(describe_machine)
    runs = [(name, seed) for name in options.cases or cases for seed in options.seeds]
    # Each timed case gets a new process, so that it compiles. That precedes this process's use of
    # the device.
    jobs = [functools.partial(time_per_feature, *run) for run in runs if run[0] in WIDE_CASES]
    if rows := [row for job in jobs for row in run_in_subprocess(job)]:
        report_table("lasso-per-feature", rows, machine, options.out)
    runs = [run for run in runs if run[0] in DATA_SETS]
    if rows := [row for run in runs for row in tune_one_penalty(*run, options.standardize)]:
        report_table("lasso" + "-standardized" * options.standardize, rows, machine, options.out)


if __name__ == "__main__":
    main()
