"""The true objective and hypergradient, computed centrally to assess a solution."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..common.checks import (
    create_key,
    is_traced,
    is_under_transformation,
    validate_integer,
    validate_key,
    validate_scalar,
)
from ..common.compilation import Compiled, Flattened
from ..common.consensus import ConsensusVector, map_parts
from ..common.devices import Layout
from ..common.errors import ConvergenceWarning
from ..common.explicit_axes import restore_explicit_axes
from ..common.trees import Container
from ..common.vectors import Vector
from .implicit import attach_derivatives
from .newton import MESSAGES, Estimate, Precision, Status, refine_estimate
from .passes import Passes
from .problem import Problem
from .variables import Space, convert_scalars

# With tolerance=None, y and z are refined to this fraction of the default tolerance, which is about
# the rounding error of the losses.
_MARGIN = 2e-4
# Under vmap on a CPU, runs are solved one after another if y has more entries than this.
_MAX_VECTORIZED_SIZE = 50
# The relative residual of the first Newton systems.
_FORCING = 0.2


class Evaluation(Container):
    """The result of `evaluate`.

    Attributes:
        value: F(x).
        hypergradient: The gradient of F, shaped like x. Leaves that are not optimized are None.
        y: y*(x), shaped like `y0`.
        hypergradient_norm: The Euclidean norm of the hypergradient.
        converged: Whether all results are finite and within the tolerance, with no sign that the
            lower loss is not smooth or not convex.
    """

    value: Float[Array, ""]
    hypergradient: PyTree
    y: PyTree
    hypergradient_norm: Float[Array, ""]
    converged: Bool[Array, ""]


def evaluate(
    problem: Problem,
    x: PyTree,
    *,
    y: PyTree | None = None,
    samples: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float | None = None,
    max_steps: int = 100,
    mesh: Mesh | None = None,
) -> Evaluation:
    """Compute F(x), y*(x) and the true hypergradient from all agents' data, without matrices.

    The function can be jitted, for example in a metric, and differentiated with respect to `x` and
    any array of `problem`. Outside a transformation, a call that does not converge issues a
    `ConvergenceWarning` that names the cause.

    Args:
        problem: The problem. On `Shards` the result is exact.
        x: The point, shaped like a solution's `x` or like `x0`.
        y: The initial guess for y*. The default is `y0`.
        samples: On a `Stream` or `Loaders`, the samples to draw for each agent.
        key: The PRNG key for a `Stream`, `Loaders`, keyed `Shards` or a model with dropout.
        tolerance: The relative error allowed in y* and in H^-1 grad_y f, in the norm of H. The
            default is 1e-4 in float32 and 1e-9 in float64; the error is usually far smaller.
        max_steps: The maximum number of Newton steps.
        mesh: The devices over which the data and a large x and y are sharded, as for `solve`.
    """
    for data in problem.sources:
        data.check_can_average(samples, key)
    point = convert_scalars((x, problem.y0 if y is None else y))
    problem = problem.with_current_hash().with_model_state(problem.extract_model_state(point))
    # With no data, only private parts tell the agents apart.
    agents = problem.agents or max(map(Space.count_agents, problem.spaces, point))
    layout = problem.layout(mesh, agents)
    sample_count = validate_integer(1 if samples is None else samples, "samples")
    options: Any = (
        None if tolerance is None else validate_scalar(tolerance, "tolerance", positive=True),
        np.int32(min(validate_integer(max_steps, "max_steps"), 2**30)),
        is_under_transformation(),
    )
    with layout.enter_mesh():
        key = None if key is None else validate_key(key)
        inputs = Flattened((problem.shard_by_agent(layout), layout.shard_large_leaves(point), key))
        inputs.arrays = layout.replicate(inputs.arrays, is_one_call=True)
        value, gradient, optimal_y, norm, converged, diagnosis = _compute_evaluation(
            inputs, layout, sample_count, *options
        )
        x_space, y_space = problem.spaces
        trees = x_space.build_pytree(gradient, False), y_space.build_pytree(optimal_y)
        evaluation = Evaluation(value, *trees, norm, converged)
    if not is_traced(converged) and not converged:
        if (data_error := problem.get_data_error()) is not None:
            raise data_error
        status, tolerance = diagnosis.tolist()
        message = f"evaluate did not converge to tolerance={tolerance:g}: {MESSAGES[int(status)]}."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return restore_explicit_axes(evaluation)


@Compiled
def _compute_evaluation(
    inputs: Any,
    layout: Layout,
    samples: int,
    tolerance: Array | None,
    max_steps: Array,
    may_be_differentiated: bool,
) -> tuple[Any, ...]:
    problem, point, key = inputs
    (x_space, y_space), agents = problem.spaces, layout.agents
    per_agent, replicated = (
        functools.partial(layout.constrain_variable, by_agent=v) for v in (True, False)
    )
    constrain_sharding = functools.partial(map_parts, per_agent, replicated)
    x, y = (
        constrain_sharding(ConsensusVector(packed.shared, layout.shard_by_agent(packed.private)))
        for packed in (x_space.pack(point[0], agents, "x"), y_space.pack(point[1], agents, "y"))
    )
    passes = Passes.from_problem(problem, layout, create_key() if key is None else key, samples)
    sums, default = passes.sums, passes.resolution.tolerance
    target_tolerance, margin = (default, _MARGIN) if tolerance is None else (tolerance, 1)
    precision = Precision(_FORCING, jnp.asarray(target_tolerance, y.dtype), 0, max_steps, margin)

    def take_step(estimate: Estimate) -> Estimate:
        return constrain_sharding(
            refine_estimate(passes, x, estimate, y.full(0), precision, seed=0)
        )

    def compute_estimate() -> Estimate:
        start = Estimate.init(x, y, y.full(0), y.full(1))
        return lax.while_loop(lambda estimate: ~estimate.is_done, take_step, start)

    if may_be_differentiated:
        # Under vmap every run takes as many steps as the slowest, which suits only a small y.
        is_serial = (
            layout.platform == "cpu" and layout.mesh is None and sums.size(y) > _MAX_VECTORIZED_SIZE
        )
        estimate = _call_without_derivative(compute_estimate, is_serial)
        value, gradient, optimal_y = attach_derivatives(passes, x, estimate, target_tolerance / 100)
    else:
        estimate = compute_estimate()
        value, gradient, optimal_y = estimate.value, estimate.gradient, estimate.lower.y

    def remove_padding(space: Space, v: ConsensusVector, nan_if_failed: Any) -> list[Array]:
        vector = Vector(v.shared, jax.tree.map(lambda rows: rows[:agents], v.private))
        return layout.shard_large_leaves(
            space.extract_arrays(
                layout.replicate_if_multihost(vector.map(lambda part: part + nan_if_failed))
            )
        )

    # F has no value if the lower problem is unbounded or not finite.
    nan_if_failed = jnp.where(estimate.status >= Status.UNBOUNDED, jnp.nan, jnp.zeros_like(value))
    arrays = remove_padding(x_space, gradient, nan_if_failed), remove_padding(y_space, optimal_y, 0)
    return (
        value + nan_if_failed,
        *arrays,
        sums.norm(gradient) + nan_if_failed,
        estimate.status == Status.SOLVED,
        jnp.array([estimate.status, target_tolerance], y.dtype),
    )


def _call_without_derivative(function: Callable[[], Estimate], is_serial: bool) -> Estimate:
    """Return `function()`, with no derivative with respect to the arrays in its closure.

    With `is_serial`, `vmap` runs the function once for each element.
    """
    arrays, static = eqx.partition(eqx.filter_closure_convert(function), eqx.is_array)

    def call_function(arrays: PyTree) -> Estimate:
        return eqx.combine(arrays, static)()

    return (sequential_vmap(call_function) if is_serial else call_function)(
        lax.stop_gradient(arrays)
    )
