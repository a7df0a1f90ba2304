"""The default solver on problems with lower-level bounds or simplices and known optima.

Cases with an author's name are in BOLIB (Zhou, Zemkoho and Tin, 2020), with its optimal values.
Where the lower constraints imply bounds on x, those are stated. The other cases have a convex F,
whose minimum SciPy finds. Every answer is judged by solving its lower problem with SLSQP.
"""

import argparse
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import dsbo_jax as dsbo

from .machine import describe_machine
from .tables import report_table

AGENT_COUNT = 3
# A gap is relative to the larger of |F*| and 1.
MAX_GAP, NEIGHBORHOOD = 1e-3, 0.05
Function = Callable[..., Any]


@dataclasses.dataclass
class Case:
    """A problem on vectors. Its functions take NumPy or JAX arrays, and `np` for either module.

    Attributes:
        bounds: The lower and upper bounds of x.
        box: Gives the bounds of y at x. Without it, y is on a simplex that sums to `total(x)`.
    """

    upper: Function
    lower: Function
    bounds: tuple[Any, Any]
    y_size: int
    optimum: float
    box: Function | None = None
    total: Function = lambda x: 1.0

    def build_problem(self, x0: np.ndarray) -> dsbo.Problem:
        """Return the problem with the start `x0`."""
        if (box := self.box) is None:
            term: Any = dsbo.prox.Simplex(self.total)
        else:
            term = dsbo.prox.Box(lambda x: box(x, jnp)[0], lambda x: box(x, jnp)[1])
        return dsbo.Problem(
            lambda x, y, _: self.upper(x, y),
            lambda x, y, _: self.lower(x, y),
            x0,
            np.zeros(self.y_size),
            projection=lambda x: jnp.clip(x, *map(jnp.asarray, self.bounds)),
            lower_prox=term,
        )

    def compute_objective(self, x: np.ndarray) -> float:
        """Return F(x) in float64, without the library."""
        low, high = (0, np.inf) if self.box is None else self.box(x, np)
        ones = np.ones(self.y_size)
        equality = optimize.LinearConstraint(ones, self.total(x), self.total(x))
        result = optimize.minimize(
            lambda y: self.lower(x, y),
            ones / self.y_size,
            method="SLSQP",
            jac="3-point",
            bounds=optimize.Bounds(low * ones, np.maximum(high, low + 1e-12) * ones),
            constraints=[equality] * (self.box is None),
            options={"ftol": 1e-14, "maxiter": 500},
        )
        return float(self.upper(x, result.x))

    def search_neighborhood(self, x: np.ndarray) -> float:
        """Return the lowest F that Nelder-Mead finds near `x`."""
        low, high = (np.clip(x + sign * NEIGHBORHOOD, *self.bounds) for sign in (-1, 1))
        steps = np.diag(np.where(high - x > x - low, high - x, low - x))
        options = {"initial_simplex": x + np.vstack([0 * x, steps]), "maxfev": 200 * len(x)}
        bounds = optimize.Bounds(low, high)
        return optimize.minimize(
            self.compute_objective, x, method="Nelder-Mead", bounds=bounds, options=options
        ).fun


def _sum_squares(v: Any) -> Any:
    return (v**2).sum()


def _build_interval(lows: Function, highs: Function) -> Function:
    """Return the `box` of a scalar y with the given lists of lower and upper bounds at x."""
    return lambda x, np: (np.array(lows(x[0])).max(), np.array(highs(x[0])).min())


def list_published_cases() -> Iterator[tuple[str, Case]]:
    """Yield the cases from BOLIB."""
    yield "Bard1988Ex1", Case(
        lambda x, y: (x[0] - 5) ** 2 + (2 * y[0] + 1) ** 2,
        lambda x, y: (y[0] - 1) ** 2 - 1.5 * x[0] * y[0],
        ([1], [5]), 1, 17,
        _build_interval(lambda x: [0, 2 * x - 8], lambda x: [3 * x - 3, 7 - x]),
    )  # fmt: skip
    yield "ClarkWesterberg1990a", Case(
        lambda x, y: (x[0] - 3) ** 2 + (y[0] - 2) ** 2,
        lambda x, y: (y[0] - 5) ** 2,
        ([0], [6]), 1, 5,
        _build_interval(lambda x: [x / 2 + 1], lambda x: [2 * x + 1, 7 - x / 2]),
    )  # fmt: skip
    for name, slope, optimum in (("DeSilva1978", 2, -1), ("FalkLiu1995", 3, -2.25)):
        yield name, Case(
            lambda x, y, slope=slope: _sum_squares(x) - slope * x.sum() + _sum_squares(y),
            lambda x, y: _sum_squares(y - x),
            ([-5, -5], [5, 5]), 2, optimum, lambda x, np: (0.5, 1.5),
        )  # fmt: skip
    yield "HatzEtal2013", Case(
        lambda x, y: 2 * y[0] + y[1] - x[0],
        lambda x, y: (x[0] - y[0]) ** 2 + y[1] ** 2,
        ([-4], [10]), 2, 0, lambda x, np: (0, np.inf),
    )  # fmt: skip
    yield "HendersonQuandt1958", Case(
        lambda x, y: ((x[0] + y[0]) / 2 - 95) * x[0],
        lambda x, y: (y[0] + x[0] / 2 - 100) * y[0],
        ([0], [200]), 1, -9800 / 3, lambda x, np: (0, np.inf),
    )  # fmt: skip
    yield "LamparielloSagratella2017Ex31", Case(
        lambda x, y: x[0] ** 2 + y[0] ** 2,
        lambda x, y: y[0],
        ([1], [10]), 1, 1, lambda x, np: (1 - x[0], np.inf),
    )  # fmt: skip
    yield "LamparielloSagratella2017Ex35", Case(
        lambda x, y: x[0] ** 2 + y[0] ** 2,
        lambda x, y: -y[0],
        ([-1], [1]), 1, 0.8, _build_interval(lambda x: [0], lambda x: [1, 2 - 2 * x]),
    )  # fmt: skip
    yield "TuyEtal2007", Case(
        lambda x, y: x[0] ** 2 + y[0] ** 2,
        lambda x, y: -y[0],
        ([0], [5]), 1, 22.5,
        _build_interval(lambda x: [0], lambda x: [15 - 3 * x, 7 - x, 5 - x / 3]),
    )  # fmt: skip


def build_kinked_case(size: int, row_count: int, condition: float) -> Case:
    """Return a case with y = max(A x + b, 0), whose minimum lies on several rotated kinks."""
    rng = np.random.default_rng(size)
    matrix, offset, center = (rng.normal(size=v) for v in ((row_count, size), row_count, size))
    root = np.linalg.qr(rng.normal(size=(size, size)))[0] * np.geomspace(1, 1 / condition, size)
    case = Case(
        lambda x, y: _sum_squares((x - center) @ root) / 2 + y.sum(),
        lambda x, y: _sum_squares(y - matrix @ x - offset),
        ([-9] * size, [7] * size), row_count, np.nan, lambda x, np: (0, np.inf),
    )  # fmt: skip
    result = optimize.minimize(
        lambda v: case.upper(v[:size], v[size:]),
        np.zeros(size + row_count),
        method="SLSQP",
        bounds=[(-9, 7)] * size + [(0, None)] * row_count,
        constraints=optimize.LinearConstraint(np.c_[-matrix, np.eye(row_count)], offset),
        options={"ftol": 1e-13, "maxiter": 1000},
    )
    return dataclasses.replace(case, optimum=result.fun)


def build_simplex_case(size: int, zero_count: int) -> Case:
    """Return a case in which subsidies x steer y to a target on a face of the simplex.

    F is 0 where y is the target and x is the `subsidy` that just achieves it, which is a kink.
    """
    rng = np.random.default_rng(size)
    root, costs = rng.normal(size=(2 * size, size)) / size**0.5, rng.uniform(size=size)
    target = np.pad(rng.dirichlet(np.ones(size - zero_count)), (0, zero_count))
    subsidy = root.T @ root @ target + costs
    return Case(
        lambda x, y: 10 * (_sum_squares(y - target) + y[-zero_count:].sum())
        + _sum_squares(x - subsidy) / 10,
        lambda x, y: _sum_squares(root @ y) / 2 + (costs - x) @ y,
        ([-6] * size, [6] * size), size, 0,
    )  # fmt: skip


def list_cases() -> Iterator[tuple[str, Case]]:
    """Yield every case, with its name."""
    yield from list_published_cases()
    for size, row_count, condition in ((3, 6, 1), (10, 20, 100), (30, 40, 10)):
        yield f"kinks-{size}", build_kinked_case(size, row_count, condition)
    for size, zero_count in ((3, 1), (12, 5)):
        yield f"simplex-{size}", build_simplex_case(size, zero_count)
    # Two routes with the costs y0 + x and 2 y1 + 1 carry a demand of 2. The revenue is x y0.
    yield "revenue", Case(
        lambda x, y: -x[0] * y[0],
        lambda x, y: y[0] ** 2 / 2 + x[0] * y[0] + y[1] ** 2 + y[1],
        ([0], [40]), 2, -25 / 12, total=lambda x: 2.0,
    )  # fmt: skip


def run_case(name: str, case: Case, start_count: int) -> Iterator[dict[str, Any]]:
    """Solve `case` from the center of its bounds, and then from random points within them."""
    rng, scale = np.random.default_rng(0), max(abs(case.optimum), 1)
    randoms = (rng.uniform(*case.bounds) for _ in itertools.count())
    starts = [np.mean(case.bounds, axis=0), *itertools.islice(randoms, start_count - 1)]
    template = case.build_problem(starts[0])
    for index, x0 in enumerate(starts):
        problem = dsbo.Problem(
            template.upper, template.lower, x0, template.y0,
            projection=template.projection, lower_prox=template.lower_prox,
        )  # fmt: skip
        with warnings.catch_warnings(action="ignore", category=dsbo.ConvergenceWarning):
            network, key = dsbo.networks.ring(AGENT_COUNT), jax.random.key(index)
            solution = dsbo.solve(problem, network, key=key)
        x = np.asarray(solution.x, float)
        value, outcome = case.compute_objective(x), "solved"
        if abs(gap := (value - case.optimum) / scale) > MAX_GAP:
            is_local = value - case.search_neighborhood(x) <= MAX_GAP * scale
            outcome = "local minimum" if is_local else "FALSE" if solution.converged else "unsolved"
        row = {"case": name, "start": index, "steps": solution.state.step, "gap": gap}
        yield row | {"converged": solution.converged, "outcome": outcome}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.constrained", description=__doc__)
    parser.add_argument("cases", nargs="*", help="The prefixes of case names. Default: all.")
    parser.add_argument("--starts", type=int, default=10, help="The starts for each case.")
    parser.add_argument(
        "--out", type=Path, default=Path("results/benchmarks"), help="The output directory."
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [v for v in list_cases() if v[0].startswith(tuple(options.cases) or "")]
    rows = [row for case in cases for row in run_case(*case, options.starts)]
    table = report_table("constrained", rows, describe_machine(), options.out)
    print(table.value_counts(["outcome", "converged"]).to_string())


if __name__ == "__main__":
    main()
