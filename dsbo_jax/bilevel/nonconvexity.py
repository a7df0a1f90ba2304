"""A test, on a sample of rows, of whether the lower problem is beyond Newton's method."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from scipy.linalg import eigvalsh_tridiagonal

from ..common.checks import create_key
from ..common.compilation import Compiled
from ..common.consensus import ConsensusVector
from ..common.devices import Layout
from ..common.pseudorandom import draw_uniform
from ..common.vectors import divide_or_zero
from .newton import Status
from .newton.estimate import advance_lower
from .newton.faces import ProximalMap
from .newton.lower_solver import LowerState
from .passes import LinearMap, Passes
from .problem import Problem

_LANCZOS_STEPS = 12
# An eigenvalue counts as negative below this fraction of the largest, or below the loss's epsilon.
_MIN_RELATIVE_CURVATURE = 1e-4
_MAX_SAMPLE_ROWS = 2048
# The multiplications in one pass over the sample, summed over the Newton steps of the trial.
_WORK_LIMIT = 2**28
_MIN_NEWTON_STEPS, _MAX_NEWTON_STEPS = 3, 100
# The bounds on the multiplications for each of `ChunkReader.row_floats`. A convolution uses an
# entry of y many times for a row, and a sparse row uses few entries.
_WORK_PER_FLOAT = 8, 128
_FORCING = 0.2
# The root of the step size that finds the active face. It is small, so that y hardly moves.
_FACE_SCALE = 0.01
# The relative error of eigenvalues that come from differences of gradients.
_DIFFERENCE_ERROR = 0.01


def is_beyond_newton(problem: Problem, layout: Layout) -> bool:
    """Return whether g has negative curvature at the start, and Newton's method cannot remove it.

    Newton's method gets as many steps as a fixed amount of work allows, and none for a large model.
    `problem` must be on the devices of `layout`.
    """
    y, curvature = _measure_curvature(problem, layout, None)
    if not _is_indefinite(*curvature):
        return False
    step_count = _select_sample(problem, layout, is_small=False)[1]
    if step_count < _MIN_NEWTON_STEPS or problem.reads_model_state:
        return True
    y, status = _run_newton(problem, layout, y)
    if status >= Status.UNBOUNDED:
        # The convex method reports these faults of the loss.
        return False
    may_be_solved = status == Status.SOLVED or (
        status == Status.RUNNING and step_count < _MAX_NEWTON_STEPS
    )
    return not may_be_solved or _is_indefinite(*_measure_curvature(problem, layout, y)[1])


def has_negative_curvature(problem: Problem, layout: Layout) -> bool:
    """Return whether differences of the gradients of g show negative curvature at the start."""
    diagonal, norms, epsilon = _measure_curvature(problem, layout, None, uses_differences=True)[1]
    return _is_indefinite(diagonal, norms, max(float(epsilon), _DIFFERENCE_ERROR))


def _select_sample(problem: Problem, layout: Layout, is_small: bool) -> tuple[Passes, int]:
    """Return passes over a sample of the lower rows, and the Newton steps that they may take.

    A sample that `is_small` shows negative curvature cheaply, but a network could fit it exactly.
    """
    row_count = -(-_MAX_SAMPLE_ROWS // layout.agents)
    passes = Passes.from_problem(problem, layout, create_key(), row_count)
    space, rows_per_sample = problem.spaces[1], passes.lower.level.data.rows_per_sample
    y_size = space.entry_count
    min_work, max_work = (factor * passes.lower.row_floats for factor in _WORK_PER_FLOAT)
    work = min(max(layout.agents * rows_per_sample * y_size, min_work), max_work)
    size = min(-(-row_count // rows_per_sample), passes.lower.size)
    if is_small:
        size = max(1, min(size, _WORK_LIMIT // (_MAX_NEWTON_STEPS * work)))
    if size < passes.lower.size:
        passes = dataclasses.replace(passes, lower=passes.lower.select_sample(None, size))
    return passes, min(_MAX_NEWTON_STEPS, _WORK_LIMIT // (size * work + y_size))


@Compiled
@jax.default_matmul_precision("highest")
def _measure_curvature(
    problem: Problem, layout: Layout, y: ConsensusVector | None, uses_differences: bool = False
) -> Any:
    """Return `y`, by default y0, and the Lanczos tridiagonal of H there with its resolution."""
    passes, (x, y0) = _select_sample(problem, layout, y is None)[0], _get_start(problem, layout)
    y = y0 if y is None else y
    sums = passes.sums

    def subtract_gradients(v: ConsensusVector) -> ConsensusVector:
        radius = passes.resolution.y**0.5 * (1 + sums.norm(y))
        forward, backward = (passes.compute_lower(x, y + r * v).grad_y for r in (radius, -radius))
        return (forward - backward) / (2 * radius)

    multiply = subtract_gradients if uses_differences else passes.linearize_lower(x, y)
    project: LinearMap = lambda v: v  # noqa: E731
    if passes.lower_term is not None:
        # Only the curvature along the active face matters.
        proximal = ProximalMap.from_scale(passes.lower_term, x, y.full(_FACE_SCALE), sums)
        project = proximal.linearize(y, passes.compute_lower(x, y).grad_y).project

    def extend_basis(carry: Any, _: None) -> Any:
        previous, residual = carry
        norm = jnp.sqrt(sums.dot(residual, residual))
        v = residual * divide_or_zero(1, norm)
        product = project(multiply(project(v))) - norm * previous
        diagonal = sums.dot(v, product)
        return (v, product - diagonal * v), (diagonal, norm)

    start = y.full(0), draw_uniform(y, 0)
    diagonal, norms = lax.scan(extend_basis, start, length=_LANCZOS_STEPS)[1]
    return y, layout.constrain_replicated((diagonal, norms[1:], jnp.asarray(passes.resolution.y)))


def _is_indefinite(diagonal: Array, off_diagonal: Array, epsilon: Any) -> bool:
    bands = np.asarray(diagonal, float), np.asarray(off_diagonal, float)
    if not all(np.isfinite(band).all() for band in bands):
        return False
    eigenvalues = eigvalsh_tridiagonal(*bands)
    return eigenvalues[0] < -max(_MIN_RELATIVE_CURVATURE, float(epsilon)) * abs(eigenvalues).max()


@Compiled
@jax.default_matmul_precision("highest")
def _run_newton(problem: Problem, layout: Layout, y: ConsensusVector) -> Any:
    """Return the y and the `Status` that Newton's method reaches from `y` on the sample."""
    passes, step_count = _select_sample(problem, layout, is_small=False)
    x, _ = _get_start(problem, layout)
    forcing, tolerance = (jnp.asarray(v, y.dtype) for v in (_FORCING, passes.resolution.tolerance))

    def is_running(carry: Any) -> Array:
        return (carry[0].status == Status.RUNNING) & (carry[0].step_count < step_count)

    def take_step(carry: Any) -> Any:
        state, scale = carry
        seed = state.step_count.astype(jnp.uint32)
        return advance_lower(passes, x, state, scale, seed, forcing, tolerance)[:2]

    state, _ = lax.while_loop(is_running, take_step, (LowerState.init(y), y.full(1)))
    return state.y, layout.constrain_replicated(state.status)


def _get_start(problem: Problem, layout: Layout) -> tuple[ConsensusVector, ConsensusVector]:
    x, y = map(ConsensusVector.from_vector, problem.start(layout))
    return x, y
