"""200 seeded random problems with known minima, solved in float32 with no settings.

    python -m benchmarks.default.random_problems [--validate] [SUBSTRING ...]

The gap of x is (F(x) - min F) / (F(x0) - min F). NumPy and SciPy compute it in float64 from the
float32 coefficients that the solver receives, without the library. Problems with the same losses
and dimension share one compilation, because their coefficients are leaves of a `Partial`.
"""

import argparse
import dataclasses
import itertools
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.tree_util import Partial
from numpy.random import Generator
from scipy.optimize import brentq, minimize, minimize_scalar

import dsbo_jax as dsbo

from ..timing import Rows
from .outcomes import count_outcomes

AGENT_COUNT = 4
BATCH_SIZE = 8
# A result is correct if its gap is below MAX_GAP.
MAX_GAP = 1e-3
# Bounds on the error of a reference minimum and on the effect of rounding its minimizer, as gaps.
MAX_REFERENCE_ERROR = 1e-8
MAX_ROUNDING_GAP = 1e-5
# The largest accepted distance from x to the feasible set, in the units of each coordinate.
MAX_CONSTRAINT_VIOLATION = 1e-4
MAX_DRAW_COUNT = 50
SPECTRA = ("log-uniform", "one-outlier", "two-outliers")
# The decrease of F in the high-curvature directions, relative to that along the valley floor.
FLOOR_STARTS = {"floor": 0.0, "near-floor": 0.3, "above-floor": 30.0}
STARTS = ("generic", *FLOOR_STARTS)
FACTOR_ROWS, FACTOR_RANK, FACTOR_COLUMNS = 5, 2, 4
BASIS_PENALTY = 2.0**-7
# The sum of the entries of a point of the capped simplex.
CAPPED_SUM = 4.0


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """The arguments of a `dsbo.Problem`, and its float64 reference.

    `compute_objective` is F without constant offsets. `reference_error` bounds or estimates
    F(minimizer) - min F. `rows` holds the pooled upper and lower data.
    """

    upper: Partial
    lower: Partial
    x0: np.ndarray
    y_size: int
    compute_objective: Callable[[np.ndarray], float]
    minimizer: np.ndarray
    reference_error: float
    rows: tuple[tuple[np.ndarray, ...], ...] = ()
    constraint: "Constraint | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A named problem. `name` is unique, and begins with `family`."""

    name: str
    family: str
    instance: Instance
    agent_count: int = AGENT_COUNT

    def build_problem(self) -> dsbo.Problem:
        """Return the float32 problem, with its rows partitioned among the agents in order."""
        instance = self.instance
        data = [
            dsbo.Shards.stacked(
                tuple(np.stack(np.split(np.float32(array), self.agent_count)) for array in arrays),
                BATCH_SIZE,
            )
            for arrays in instance.rows
        ]
        x0, y0 = np.float32(instance.x0), np.zeros(instance.y_size, np.float32)
        projection = instance.constraint.projection if instance.constraint else None
        return dsbo.Problem(instance.upper, instance.lower, x0, y0, *data, projection=projection)

    def compute_gap(self, x: Any) -> float:
        """Return the gap of `x`, or infinity if `x` is infeasible or not finite."""
        x, instance = np.asarray(x, np.float64), self.instance
        if not np.isfinite(x).all():
            return np.inf
        if constraint := instance.constraint:
            violation = np.abs((x - constraint.project(x)) / constraint.units).max()
            if violation > MAX_CONSTRAINT_VIOLATION:
                return np.inf
        minimum = instance.compute_objective(instance.minimizer)
        return float((instance.compute_objective(x) - minimum) / self.compute_decrease())

    def compute_decrease(self) -> float:
        """Return F(x0) - min F."""
        instance = self.instance
        start, minimum = map(instance.compute_objective, (instance.x0, instance.minimizer))
        return float(start - minimum)

    def compute_reference_errors(self) -> tuple[float, float]:
        """Return the reference's error, and the largest gap among float32 neighbours of x*."""
        if not (decrease := self.compute_decrease()) > 0:
            return np.inf, np.inf
        rounded = np.float32(self.instance.minimizer)
        shifts = np.random.default_rng(0).integers(-1, 2, (8, rounded.size)) * np.spacing(rounded)
        rounding_gap = max(abs(self.compute_gap(rounded + shift)) for shift in shifts)
        return self.instance.reference_error / decrease, rounding_gap


# Losses. Every leading parameter is bound by `bind_coefficients`.


def compute_tracking_loss(hessian, coupling, offset, x, y, sample):
    """A lower loss with y*(x) = coupling @ x."""
    residual = y - coupling @ x
    return residual @ hessian @ residual / 2 + offset


def compute_least_squares_loss(factor, target, gradient, offset, x, y, sample):
    """A quadratic with Hessian factor.T @ factor and the given `gradient` at `target`."""
    return jnp.sum((factor @ (y - target)) ** 2) / 2 + gradient @ (y - target) + offset


def compute_matrix_loss(hessian, target, offset, x, y, sample):
    return (y - target) @ hessian @ (y - target) / 2 + offset


def compute_row_loss(offset, x, y, row):
    return (row[0] @ y - row[1]) ** 2 / 2 + offset


def compute_coupled_row_loss(x, y, row):
    return (row[0] @ y - row[1] @ x) ** 2 / 2


def compute_ridge_loss(offset, x, y, row):
    return compute_row_loss(offset, x, y, row) + jnp.exp(x[0]) * (y @ y) / 2


def compute_rosenbrock_loss(stiffness, x, y, sample):
    """The pairwise Rosenbrock function, whose only stationary point is y = 1."""
    return (stiffness * (y[1::2] - y[::2] ** 2) ** 2 + (1 - y[::2]) ** 2).sum()


def compute_double_well_loss(depths, widths, curvatures, centers, x, y, sample):
    """Each coordinate has either a nonzero depth or a nonzero curvature."""
    return (depths * ((y / widths) ** 2 - 1) ** 2 + curvatures * (y - centers) ** 2 / 2).sum()


def multiply_factors(x):
    """Return the flattened product of the two factors that `x` concatenates."""
    left, right = x[: FACTOR_ROWS * FACTOR_RANK], x[FACTOR_ROWS * FACTOR_RANK :]
    return (left.reshape(-1, FACTOR_RANK) @ right.reshape(FACTOR_RANK, -1)).ravel()


def compute_factor_loss(hessian, x, y, sample):
    residual = y - multiply_factors(x)
    return residual @ hessian @ residual / 2


def compute_basis_loss(penalty, x, y, row):
    return (jnp.exp(-((row[0] - x) ** 2) / 2) @ y - row[1]) ** 2 + penalty * (y @ y)


# Random coefficients.


def round_to_float32(array: Any) -> np.ndarray:
    """Return the nearest float32 values, as float64."""
    return np.asarray(array, np.float32).astype(np.float64)


def bind_coefficients(function: Callable[..., Any], *coefficients: Any) -> Partial:
    return Partial(function, *(np.asarray(array, np.float32) for array in coefficients))


def draw_log_uniform(rng: Generator, low: float, high: float, size: int | None = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def draw_orthonormal(rng: Generator, row_count: int, column_count: int | None = None) -> np.ndarray:
    return np.linalg.qr(rng.normal(size=(row_count, column_count or row_count)))[0]


def draw_lower_hessian(rng: Generator, size: int) -> np.ndarray:
    """Return a dense matrix with a condition number between 3 and 30."""
    basis = draw_orthonormal(rng, size)
    return basis * np.geomspace(1, draw_log_uniform(rng, 3, 30), size) @ basis.T


def draw_tracking_loss(
    rng: Generator, size: int, offset: float = 0.0, units: Any = 1.0
) -> tuple[Partial, np.ndarray]:
    """Return a lower loss and the matrix that maps x to y*(x), a rotation of x / units."""
    coupling = round_to_float32(draw_orthonormal(rng, size) / units)
    hessian = draw_lower_hessian(rng, size)
    return bind_coefficients(compute_tracking_loss, hessian, coupling, offset), coupling


def draw_eigenvalues(rng: Generator, size: int, condition: float, spectrum: str) -> np.ndarray:
    """Return ascending eigenvalues from 1 / condition to 1."""
    if spectrum == "log-uniform":
        eigenvalues = draw_log_uniform(rng, 1 / condition, 1, size)
    else:
        eigenvalues = draw_log_uniform(rng, 0.1, 1, size)
        if spectrum == "two-outliers":
            eigenvalues[1] = draw_log_uniform(rng, 1, 10) / condition
    eigenvalues[[0, -1]] = 1 / condition, 1
    return np.sort(eigenvalues)


def compute_newton_decrease(hessian: np.ndarray, gradient: np.ndarray) -> float:
    """Return the distance to the minimum value of a quadratic, or infinity if it is not convex."""
    eigenvalues, basis = np.linalg.eigh(hessian)
    return np.sum((gradient @ basis) ** 2 / eigenvalues) / 2 if eigenvalues[0] > 0 else np.inf


# Valleys.


def draw_valley_geometry(
    rng: Generator, size: int, condition: float, spectrum: str, start: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a square root of F's Hessian, x0 and x*, with F(x0) - min F between 1 and 100."""
    eigenvalues = draw_eigenvalues(rng, size, condition, spectrum)
    basis, displacement = draw_orthonormal(rng, size), rng.normal(size=size)
    if start != "generic":
        displacement *= eigenvalues[0] / eigenvalues
        displacement /= np.linalg.norm(displacement)
        transverse = rng.normal(size=size) * (np.arange(size) >= size // 2)
        energy_ratio = (eigenvalues @ displacement**2) / (eigenvalues @ transverse**2)
        displacement += transverse * np.sqrt(FLOOR_STARTS[start] * energy_ratio)
    eigenvalues *= 2 * draw_log_uniform(rng, 1, 100) / (eigenvalues @ displacement**2)
    x0 = round_to_float32(rng.normal(size=size) * rng.integers(2))
    return np.sqrt(eigenvalues)[:, None] * basis.T, x0, x0 - basis @ displacement


def draw_valley(
    rng: Generator, form: str, *geometry: Any, upper_offset: float = 0.0, lower_offset: float = 0.0
) -> Instance:
    """Return a quadratic valley in the `form` "least-squares" or "matrix"."""
    root, x0, minimizer = draw_valley_geometry(rng, *geometry)
    size = x0.size
    lower, coupling = draw_tracking_loss(rng, size, lower_offset)
    factor = round_to_float32(draw_orthonormal(rng, size) @ root @ np.linalg.inv(coupling))
    hessian, target = factor.T @ factor, round_to_float32(coupling @ minimizer)
    if form == "matrix":
        hessian = round_to_float32((hessian + hessian.T) / 2)
        upper = bind_coefficients(compute_matrix_loss, hessian, target, upper_offset)
    else:
        coefficients = factor, target, np.zeros(size), upper_offset
        upper = bind_coefficients(compute_least_squares_loss, *coefficients)

    def compute_objective(x: np.ndarray) -> float:
        residual = coupling @ x - target
        return residual @ hessian @ residual / 2

    minimizer = np.linalg.solve(coupling, target)
    error = compute_newton_decrease(hessian, hessian @ (coupling @ minimizer - target))
    return Instance(upper, lower, x0, size, compute_objective, minimizer, error)


def draw_row_valley(rng: Generator, *geometry: Any) -> Instance:
    """Return a valley in which both levels are regressions with nonzero residuals."""
    root, x0, minimizer = draw_valley_geometry(rng, *geometry)
    size, row_count = x0.size, 200
    lower_features = round_to_float32(rng.normal(size=(row_count, size)))
    covariates = lower_features @ draw_orthonormal(rng, size)
    covariates = round_to_float32(covariates + 0.3 * rng.normal(size=covariates.shape))
    coupling = np.linalg.lstsq(lower_features, covariates)[0]
    # The last column is orthogonal to the features, so the noise leaves the minimizer unchanged.
    basis = np.sqrt(row_count) * draw_orthonormal(rng, row_count, size + 1)
    features = round_to_float32(basis[:, :-1] @ root @ np.linalg.inv(coupling))
    design = features @ coupling
    targets = round_to_float32(design @ minimizer + basis[:, -1])

    def compute_objective(x: np.ndarray) -> float:
        return np.mean((design @ x - targets) ** 2) / 2

    minimizer = np.linalg.lstsq(design, targets)[0]
    gradient = (design @ minimizer - targets) @ design / row_count
    error = compute_newton_decrease(design.T @ design / row_count, gradient)
    losses = bind_coefficients(compute_row_loss, 0), Partial(compute_coupled_row_loss)
    rows = (features, targets), (lower_features, covariates)
    return Instance(*losses, x0, size, compute_objective, minimizer, error, rows)


def draw_curved_valley(rng: Generator, size: int, stiffness: float) -> Instance:
    lower, coupling = draw_tracking_loss(rng, size)
    y_start = np.tile([-1.2, 1.0], size // 2) + 0.2 * rng.normal(size=size)
    x0 = round_to_float32(np.linalg.solve(coupling, y_start))

    def compute_objective(x: np.ndarray) -> float:
        return compute_rosenbrock_loss(stiffness, x, coupling @ x, None)

    # F is nonnegative, so its value at the minimizer bounds the error.
    minimizer = np.linalg.solve(coupling, np.ones(size))
    upper, error = (
        bind_coefficients(compute_rosenbrock_loss, stiffness),
        compute_objective(minimizer),
    )
    return Instance(upper, lower, x0, size, compute_objective, minimizer, error)


# Saddle points.


def draw_double_well(rng: Generator, size: int, negative_curvature: float, start: str) -> Instance:
    """Return one or two rotated double wells, beside directions of curvature 1 to 10.

    The `start` "saddle" is stationary. From "stable-manifold", gradient flow ends at the saddle.
    """
    lower, coupling = draw_tracking_loss(rng, size)
    is_well = np.arange(size) < rng.integers(1, 3)
    widths = round_to_float32(draw_log_uniform(rng, 0.5, 3, size))
    depths = round_to_float32(is_well * negative_curvature * widths**2 / 4)
    curvatures = round_to_float32(~is_well * draw_log_uniform(rng, 1, 10, size))
    centers = ~is_well * rng.normal(size=size)
    centers *= np.sqrt(2 * depths.sum() / (curvatures @ centers**2))
    centers = round_to_float32(centers * (start == "stable-manifold"))
    coefficients = depths, widths, curvatures, centers

    def compute_objective(x: np.ndarray) -> float:
        return compute_double_well_loss(*coefficients, x, coupling @ x, None)

    # F is nonnegative, so its value at the minimizer bounds the error.
    minimizer = np.linalg.solve(coupling, np.where(is_well, widths, centers))
    upper = bind_coefficients(compute_double_well_loss, *coefficients)
    error = compute_objective(minimizer)
    return Instance(upper, lower, np.zeros(size), size, compute_objective, minimizer, error)


def draw_factorization(rng: Generator, scale: float) -> Instance:
    """Return a low-rank approximation from zero factors. Every local minimum is global."""
    matrix = round_to_float32(scale * rng.normal(size=(FACTOR_ROWS, FACTOR_COLUMNS)))
    target, size = matrix.ravel(), matrix.size

    def compute_objective(x: np.ndarray) -> float:
        return np.sum((multiply_factors(x) - target) ** 2) / 2

    left, singular_values, right = np.linalg.svd(matrix)
    roots = np.sqrt(singular_values[:FACTOR_RANK])
    minimizer = np.append(left[:, :FACTOR_RANK] * roots, roots[:, None] * right[:FACTOR_RANK])
    error = abs(compute_objective(minimizer) - np.sum(singular_values[FACTOR_RANK:] ** 2) / 2)
    upper = bind_coefficients(compute_matrix_loss, np.eye(size), target, 0)
    lower = bind_coefficients(compute_factor_loss, draw_lower_hessian(rng, size))
    x0 = np.zeros(minimizer.size)
    return Instance(upper, lower, x0, size, compute_objective, minimizer, error)


def draw_basis_fit(rng: Generator, separation: float, start: str) -> Instance:
    """Return a fit of two Gaussian basis functions whose centers x are equal at x0.

    The data are symmetric about 0, so the `start` "saddle", x0 = 0, is stationary.
    """
    inputs = round_to_float32(np.outer(rng.uniform(0, 3.5, 48), [1, -1]).ravel())
    targets = np.exp(-((inputs[:, None] - [separation / 2, -separation / 2]) ** 2) / 2).sum(1)
    targets = round_to_float32(targets)
    x0 = np.full(2, 0.0 if start == "saddle" else 0.25)

    def compute_objective(x: np.ndarray) -> float:
        basis = np.exp(-((inputs[:, None] - x) ** 2) / 2)
        hessian = basis.T @ basis + inputs.size * BASIS_PENALTY * np.eye(2)
        return np.mean((basis @ np.linalg.solve(hessian, targets @ basis) - targets) ** 2)

    # Local searches from near x0 and from across the data must all reach the same value.
    starts = np.vstack([x0 + 0.05 * rng.normal(size=(3, 2)), rng.uniform(-1.5, 1.5, (3, 2))])
    options = {"xatol": 1e-9, "fatol": 1e-16}
    results = [
        minimize(compute_objective, x, method="Nelder-Mead", options=options) for x in starts
    ]
    values = [result.fun for result in results]
    losses = (bind_coefficients(compute_basis_loss, penalty) for penalty in (0, BASIS_PENALTY))
    minimizer, rows = results[np.argmin(values)].x, ((inputs, targets),) * 2
    return Instance(*losses, x0, 2, compute_objective, minimizer, np.ptp(values), rows)


# Ridge regression from a plateau.


def draw_ridge(
    rng: Generator, start: float, upper_offset: float = 0.0, lower_offset: float = 0.0
) -> Instance:
    """Return the tuning of one log-penalty, which begins at `start`."""
    row_count, size = 48, 24
    features = rng.normal(size=(2, row_count, size))
    targets = features @ rng.normal(0, 0.4, size) + 1.5 * rng.normal(size=(2, row_count))
    features, targets = round_to_float32(features), round_to_float32(targets)
    eigenvalues, basis = np.linalg.eigh(features[1].T @ features[1] / row_count)
    moments = targets[1] @ features[1] @ basis / row_count

    def compute_objective(x: Any) -> float:
        with np.errstate(over="ignore"):
            y = basis @ (moments / (eigenvalues + np.exp(x)))
        return np.mean((features[0] @ y - targets[0]) ** 2) / 2

    grid = np.linspace(-16, 16, 321)
    values = np.array([compute_objective(x) for x in grid])
    index = np.argmin(values)
    bounds = grid[index] - 0.1, grid[index] + 0.1
    result = minimize_scalar(compute_objective, bounds=bounds, options={"xatol": 1e-9})
    # The reference is valid if F decreases monotonically from both sides to an interior minimum.
    is_unimodal = np.array_equal(np.diff(values) > 0, np.arange(grid.size - 1) >= index)
    error = max(0.0, result.fun - values[index]) if is_unimodal and abs(result.x) < 4 else np.inf
    upper = bind_coefficients(compute_row_loss, upper_offset)
    lower = bind_coefficients(compute_ridge_loss, lower_offset)
    x0, minimizer = np.array([start]), np.array([result.x])
    rows = tuple(zip(features, targets, strict=True))
    return Instance(upper, lower, x0, size, compute_objective, minimizer, error, rows)


# Constraints. Each set comes with a boundary point and an outward normal, which are made into the
# KKT point of a quadratic.


class Constraint(NamedTuple):
    """`projection` is the solver's JAX function, and `project` the float64 reference."""

    projection: Partial
    project: Callable[[np.ndarray], np.ndarray]
    point: np.ndarray
    normal: np.ndarray
    units: Any = 1.0


def project_box(low, high, x):
    return jnp.clip(x, low, high)


def project_l2_ball(radius, x):
    return x * (radius / jnp.maximum(jnp.linalg.norm(x), radius))


def project_half_space(normal, bound, x):
    return x - normal * jnp.maximum(normal @ x - bound, 0) / (normal @ normal)


def project_capped_simplex(x):
    """Project on {0 <= x <= 1, sum(x) = CAPPED_SUM} by bisection, whose derivative is incorrect."""

    def halve_bracket(_, bracket):
        shift = bracket.mean()
        return bracket.at[jnp.int32(jnp.clip(x - shift, 0, 1).sum() < CAPPED_SUM)].set(shift)

    bracket = jax.lax.fori_loop(0, 48, halve_bracket, jnp.stack([x.min() - 1, x.max()]))
    return jnp.clip(x - bracket.mean(), 0, 1)


def project_to_sum(total: float, x: np.ndarray) -> np.ndarray:
    """Project on {0 <= x <= 1, sum(x) = total} in float64."""
    shift = brentq(lambda s: np.clip(x - s, 0, 1).sum() - total, x.min() - 2, x.max(), xtol=1e-15)
    return np.clip(x - shift, 0, 1)


def draw_multipliers(rng: Generator, size: int | None = None) -> Any:
    return draw_log_uniform(rng, 1e-5, 1, size)


def draw_box(rng: Generator, size: int, unit_range: float = 1.0) -> Constraint:
    units = draw_log_uniform(rng, 1 / unit_range, unit_range, size)
    low, high = round_to_float32(rng.uniform(0.5, 2, (2, size)) * [[-1], [1]] * units)
    sides = rng.permutation(np.resize([0, 1, 0, -1], size))
    interior = low + (high - low) * rng.uniform(0.1, 0.9, size)
    point = np.select([sides < 0, sides > 0], [low, high], interior)
    normal = sides * draw_multipliers(rng, size) / units
    projection = bind_coefficients(project_box, low, high)
    return Constraint(projection, lambda x: np.clip(x, low, high), point, normal, units)


def draw_l2_ball(rng: Generator, size: int) -> Constraint:
    radius, direction = round_to_float32(rng.uniform(1, 3)), draw_orthonormal(rng, size, 1)[:, 0]
    return Constraint(
        bind_coefficients(project_l2_ball, radius),
        lambda x: x * radius / max(np.linalg.norm(x), radius),
        radius * direction,
        draw_multipliers(rng) * direction,
    )


def draw_half_space(rng: Generator, size: int) -> Constraint:
    normal, bound = round_to_float32(rng.normal(size=size)), round_to_float32(rng.normal())
    dual_normal, point = normal / (normal @ normal), rng.normal(size=size)
    return Constraint(
        bind_coefficients(project_half_space, normal, bound),
        lambda x: x - dual_normal * max(normal @ x - bound, 0),
        point - dual_normal * (normal @ point - bound),
        draw_multipliers(rng) * normal,
    )


def draw_sparse_weights(rng: Generator, size: int) -> np.ndarray:
    """Return a point of the simplex with size // 2 nonzero entries."""
    weights = rng.dirichlet(np.full(size // 2, 2.0))
    return rng.permutation(np.pad(weights, (0, size - weights.size)))


def draw_l1_ball(rng: Generator, size: int) -> Constraint:
    def project(x: np.ndarray) -> np.ndarray:
        return x if np.abs(x).sum() <= 1 else np.sign(x) * project_to_sum(1, np.abs(x))

    weights, signs = draw_sparse_weights(rng, size), rng.choice([-1, 1], size)
    subgradient = signs * (1 - (weights == 0) * draw_log_uniform(rng, 1e-3, 1, size))
    projection = Partial(optax.projections.projection_l1_ball)
    return Constraint(projection, project, signs * weights, draw_multipliers(rng) * subgradient)


def draw_simplex(rng: Generator, size: int) -> Constraint:
    point = draw_sparse_weights(rng, size)
    normal = rng.choice([-1, 1]) * draw_multipliers(rng) - (point == 0) * draw_multipliers(
        rng, size
    )
    projection = Partial(optax.projections.projection_simplex)
    return Constraint(projection, partial(project_to_sum, 1), point, normal)


def draw_capped_simplex(rng: Generator, size: int) -> Constraint:
    point = project_to_sum(CAPPED_SUM, rng.normal(0, 0.7, size))
    sides = 1.0 * (point == 1) - (point == 0)
    normal = rng.choice([-1, 1]) * draw_multipliers(rng) + sides * draw_multipliers(rng, size)
    projection = Partial(project_capped_simplex)
    return Constraint(projection, partial(project_to_sum, CAPPED_SUM), point, normal)


def draw_constrained_quadratic(
    rng: Generator,
    draw_constraint: Callable[[Generator, int], Constraint],
    size: int,
    condition: float,
    spectrum: str,
    start: str,
) -> Instance:
    """Return a quadratic with the given `condition` number in x / units.

    The `start` "generic" is the projection of a random point, and "face" is that of a point in the
    direction of the outward normal, which activates the constraints that are active at x*.
    """
    constraint = draw_constraint(rng, size)
    point, normal, units = constraint.point, constraint.normal, constraint.units
    lower, coupling = draw_tracking_loss(rng, size, units=units)
    scale = draw_log_uniform(rng, 1, 100)
    roots = np.sqrt(scale * draw_eigenvalues(rng, size, condition, spectrum))
    factor = round_to_float32(draw_orthonormal(rng, size) * roots @ draw_orthonormal(rng, size))
    target = round_to_float32(coupling @ point)
    gradient = round_to_float32(np.linalg.solve(coupling.T, -scale * normal))

    def compute_objective(x: np.ndarray) -> float:
        residual = coupling @ x - target
        return np.sum((factor @ residual) ** 2) / 2 + gradient @ residual

    # By weak duality, the Newton decrease of the Lagrangian at `point` bounds F(point) - min F.
    hessian = factor.T @ factor
    kkt_residual = hessian @ (coupling @ point - target) + gradient
    kkt_residual += np.linalg.solve(coupling.T, scale * normal)
    is_normal = np.allclose(constraint.project(point + normal), point, rtol=0, atol=1e-12)
    error = compute_newton_decrease(hessian, kkt_residual) if is_normal else np.inf
    displacement = 0.5 * units * rng.normal(size=size)
    if start == "face":
        is_linear = draw_constraint is not draw_l2_ball
        displacement += (1e6 if is_linear else 1 / np.linalg.norm(normal)) * normal * units**2
    x0 = round_to_float32(constraint.project(point + displacement))
    upper = bind_coefficients(compute_least_squares_loss, factor, target, gradient, 0)
    return Instance(upper, lower, x0, size, compute_objective, point, error, (), constraint)


# The list of cases.

# A family, the labels of a case, and its generator with the arguments that follow `rng`.
Specification = tuple[str, str, Callable[..., Instance], tuple[Any, ...]]


def list_valleys() -> Iterator[Specification]:
    groups = [
        *(("least-squares", size, (1, 2, 3, 4, 5, 6, 7, 5, 6)) for size in (2, 6, 20, 50)),
        ("least-squares", 150, (2, 4, 5, 6)),
        *(("matrix", size, (1, 2, 3, 4, 5, 6, 7, 5)) for size in (2, 6, 20)),
        *(("rows", size, (2, 3, 4, 5, 6, 7)) for size in (6, 50)),
    ]
    for group_index, (form, size, exponents) in enumerate(groups):
        for index, exponent in enumerate(exponents):
            spectrum = SPECTRA[(index + group_index // 2) % 3 if size > 2 else 0]
            start = STARTS[(index + group_index) % 4]
            labels = f"n{size}/cond1e{exponent}/{spectrum}/{start}"
            draw = draw_row_valley if form == "rows" else draw_valley
            arguments = (size, 10.0**exponent, spectrum, start)
            yield (
                f"valley-{form}",
                labels,
                draw,
                arguments if form == "rows" else (form, *arguments),
            )
    for size, stiffness in itertools.product((2, 6), (1e2, 1e3, 1e4)):
        labels = f"n{size}/stiffness{stiffness:g}"
        yield "valley-curved", labels, draw_curved_valley, (size, stiffness)


def list_saddles() -> Iterator[Specification]:
    starts = "saddle", "stable-manifold"
    for size, curvature, start in itertools.product((6, 20), (1e-4, 1e-2, 1, 100), starts):
        labels = f"n{size}/curvature{curvature:g}/{start}"
        yield "saddle-double-well", labels, draw_double_well, (size, curvature, start)
    for scale in (0.01, 0.1, 1, 3, 10, 100):
        yield "saddle-low-rank", f"scale{scale:g}", draw_factorization, (scale,)
    for separation, start in itertools.product((1.0, 1.6, 2.2), starts):
        labels = f"separation{separation:g}/{start}"
        yield "saddle-basis", labels, draw_basis_fit, (separation, start)


def list_offsets() -> Iterator[Specification]:
    offsets = itertools.product(("upper", "lower"), (1e2, -1e2, 1e3, -1e3, 1e4, -1e4))
    for index, (level, offset) in enumerate(offsets):
        keywords, prefix = {f"{level}_offset": offset}, f"{level}{offset:+g}"
        for shift, (form, size) in enumerate((("least-squares", 20), ("matrix", 6))):
            exponent, start = 2 + (index + shift) % 3, STARTS[(index + 2 * shift) % 4]
            spectrum = SPECTRA[(index // 2 + shift) % 3]
            labels = f"{prefix}/{form}/n{size}/cond1e{exponent}/{spectrum}/{start}"
            arguments = form, size, 10.0**exponent, spectrum, start
            yield "offset-valley", labels, partial(draw_valley, **keywords), arguments
        x0 = (10.0, -10.0)[(index + index // 2) % 2]
        yield "offset-ridge", f"{prefix}/start{x0:+g}", partial(draw_ridge, **keywords), (x0,)


def list_constraints() -> Iterator[Specification]:
    groups = [
        *(("box", draw_box, size) for size in (6, 20)),
        *(("mixed-unit-box", partial(draw_box, unit_range=100), size) for size in (6, 20)),
        ("l2-ball", draw_l2_ball, 20),
        ("l1-ball", draw_l1_ball, 6),
        ("simplex", draw_simplex, 20),
        ("half-space", draw_half_space, 6),
        ("capped-simplex", draw_capped_simplex, 20),
    ]
    for group_index, (name, draw_constraint, size) in enumerate(groups):
        for exponent in range(1, 7):
            spectrum = "one-outlier" if (exponent + group_index) % 3 == 0 else "log-uniform"
            start = ("generic", "face")[(exponent + group_index) % 2]
            labels = f"n{size}/cond1e{exponent}/{spectrum}/{start}"
            arguments = draw_constraint, size, 10.0**exponent, spectrum, start
            yield f"constraint-{name}", labels, draw_constrained_quadratic, arguments


def draw_case(
    family: str, labels: str, draw: Callable[..., Instance], arguments: tuple[Any, ...]
) -> Case:
    """Return the first draw with an accurate reference whose minimizer float32 can represent."""
    name = f"{family}/{labels}"
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    for _ in range(MAX_DRAW_COUNT):
        case = Case(name, family, draw(rng, *arguments))
        reference_error, rounding_gap = case.compute_reference_errors()
        if reference_error < MAX_REFERENCE_ERROR and rounding_gap < MAX_ROUNDING_GAP:
            return case
    raise RuntimeError(
        f"None of {MAX_DRAW_COUNT} draws of {name} is valid. The last has "
        f"reference_error={reference_error:.2g} and rounding_gap={rounding_gap:.2g}."
    )


def build_cases() -> list[Case]:
    """Return all cases. Each is seeded by its name, so it is independent of the others."""
    groups = list_valleys(), list_saddles(), list_offsets(), list_constraints()
    return [draw_case(*specification) for specification in itertools.chain(*groups)]


# Running and reporting.


class Result(NamedTuple):
    """`steps` is None after a `DivergenceError`. `seconds` includes any compilation."""

    case: Case
    converged: bool
    gap: float
    steps: int | None
    seconds: float
    message: str


def solve_case(case: Case) -> Result:
    problem, network = case.build_problem(), dsbo.networks.ring(case.agent_count)
    start_time = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            solution = dsbo.solve(problem, network, key=jax.random.key(0))
        except dsbo.DivergenceError as error:
            seconds = time.perf_counter() - start_time
            return Result(case, False, np.inf, None, seconds, f"DivergenceError: {error}")
    x, seconds = np.asarray(solution.x), time.perf_counter() - start_time
    message = str(caught[0].message) if caught else ""
    converged, steps = bool(solution.converged), int(solution.state.step)
    return Result(case, converged, case.compute_gap(x), steps, seconds, message)


def summarize_results(results: Sequence[Result]) -> Rows:
    """Return a row for each family, and one for all results."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.case.family, []).append(result)
    rows = []
    for family, group in (groups | {"all": list(results)}).items():
        outcomes = [(result.converged, result.gap < MAX_GAP) for result in group]
        steps = [result.steps for result in group if result.steps is not None]
        converged_gaps = [result.gap for result in group if result.converged]
        rows.append(
            {
                "family": family,
                "count": len(group),
                **count_outcomes(outcomes),
                "worst_converged_gap": max(converged_gaps, default=np.nan),
                "median_steps": np.median(steps) if steps else np.nan,
            }
        )
    return rows


def run_benchmark() -> Rows:
    return summarize_results([solve_case(case) for case in build_cases()])


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve random problems with known minima.")
    parser.add_argument("substrings", nargs="*", help="Select the names that contain any of these.")
    parser.add_argument(
        "--validate", action="store_true", help="Print the errors of the references; do not solve."
    )
    options = parser.parse_args()
    substrings = options.substrings or [""]
    cases = [case for case in build_cases() if any(text in case.name for text in substrings)]
    if not cases:
        parser.error(f"no case name contains any of {substrings}.")
    width, results = max(len(case.name) for case in cases), []
    for case in cases:
        if options.validate:
            reference_error, rounding_gap = case.compute_reference_errors()
            details = (
                f"decrease={case.compute_decrease():<8.2g} "
                f"reference_error={reference_error:<8.1e} rounding_gap={rounding_gap:.1e}"
            )
        else:
            results.append(result := solve_case(case))
            details = (
                f"converged={result.converged!s:<5} gap={result.gap:<8.1e} "
                f"steps={result.steps!s:<6} seconds={result.seconds:<5.2f} "
                + " ".join(result.message.split())[:120]
            )
        print(f"{case.name:<{width}} {details}".rstrip(), flush=True)
    if results:
        table = pd.DataFrame(summarize_results(results))
        print(f"\n{table.to_string(index=False, na_rep='-', float_format='{:.6g}'.format)}")


if __name__ == "__main__":
    main()
