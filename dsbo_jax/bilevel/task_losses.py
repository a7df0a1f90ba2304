"""The upper loss of an episodic problem: f at the y that is computed for one task."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree
from optax import GradientTransformation

from ..common.checks import validate_type
from ..common.cpu import rewrite_for_cpu
from ..common.devices import get_platform
from ..common.jaxprs import hoist_invariants
from .evaluation import evaluate
from .model_state import Role, get_nnx_types, get_role
from .problem import Loss, Problem
from .unrolling import unroll_optimizer
from .variables import (
    Space,
    build_optimized_mask,
    convert_scalars,
    get_roles,
    strip_markers,
    validate_initial_value,
)

# The counter of a Flax NNX random generator is offset by this for each unrolled step.
_DRAWS_PER_STEP = 2**16


class TaskLoss(eqx.Module):
    """The upper loss of a problem in x alone: f at the y of one task."""

    upper: Loss
    lower: Loss
    build_y0: Callable[[PyTree], PyTree]

    @abc.abstractmethod
    def __call__(self, x: PyTree, _: Array, task: PyTree) -> Any: ...

    @abc.abstractmethod
    def compute_y(self, x: PyTree, task: PyTree) -> PyTree:
        """Return the y of `task`."""

    def initialize_y(self, x: PyTree) -> PyTree:
        """Return the initial y for `x`, as arrays and without markers."""
        return strip_markers(convert_scalars(self.build_y0(x)))

    def partition_y0(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """Return the optimized leaves of the initial y for `x`, and its other leaves."""
        y0 = convert_scalars(self.build_y0(x))
        return eqx.partition(strip_markers(y0), build_optimized_mask(y0))


class ImplicitTaskLoss(TaskLoss):
    """f at the minimizer of g, differentiated implicitly."""

    tolerance: float = eqx.field(static=True)
    lower_steps: int | None = eqx.field(static=True)

    def __call__(self, x: PyTree, _: Array, task: PyTree) -> Any:
        value, y = self.solve_task(x, task)
        # This call only updates the model state. The compiler removes its unused loss.
        outputs = self.upper(x, y, task)
        return (value, *outputs[1:]) if isinstance(outputs, tuple) else value

    def compute_y(self, x: PyTree, task: PyTree) -> PyTree:
        return self.solve_task(x, task)[1]

    def evaluate_at_start(self, x: PyTree, _: Array, task: PyTree) -> list[Any]:
        """Return both losses at y0 and the settings, which determine the result of `solve_task`."""
        y0, settings = self.initialize_y(x), (self.tolerance, self.lower_steps)
        optimized = self.partition_y0(x)[0]
        return [self.upper(x, y0, task), self.lower(x, y0, task), optimized, *settings]

    def solve_task(self, x: PyTree, task: PyTree) -> tuple[Float[Array, ""], PyTree]:
        """Return f at y*(x, task), which is differentiable, and y*, whose derivative is stopped."""
        y0, constants = self.partition_y0(x)

        def split_loss(loss: Loss, name: str) -> tuple[Any, list[Any]]:
            def compute_value(y: PyTree) -> Array:
                return _call_loss(loss, name, x, eqx.combine(y, constants), task)

            # Computing a network's features once makes a few-shot task about 3 times faster.
            return hoist_invariants(compute_value, y0)

        upper, upper_invariants = split_loss(self.upper, "upper")
        lower, lower_invariants = split_loss(self.lower, "lower")

        def evaluate_task(invariants: PyTree, y0: PyTree) -> tuple[Array, PyTree, PyTree]:
            losses = (lambda v, y, _: upper(v[0], y)), (lambda v, y, _: lower(v[1], y))
            # The last entry keeps x from being empty.
            problem, max_steps = Problem(*losses, (*invariants, 0.0), y0), self.lower_steps or 100
            result = evaluate(problem, problem.x0, tolerance=self.tolerance, max_steps=max_steps)
            is_valid = result.converged | (self.lower_steps is not None)
            value, y = jax.tree.map(
                lambda v: jnp.where(is_valid, v, jnp.nan), (result.value, result.y)
            )
            return value, y, result.hypergradient[:2]

        invariants = upper_invariants, lower_invariants
        value, y = _solve_implicitly(evaluate_task, invariants, jax.lax.stop_gradient(y0))
        return value, eqx.combine(jax.lax.stop_gradient(y), constants)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_implicitly(evaluate_task: Any, invariants: PyTree, y0: PyTree) -> tuple[Array, PyTree]:
    """Return the value and y of `evaluate_task`, whose hypergradient differentiates the value."""
    return evaluate_task(invariants, y0)[:2]


@_solve_implicitly.defjvp
def _compute_implicit_jvp(evaluate_task: Any, primals: Any, tangents: Any) -> Any:
    value, y, hypergradient = evaluate_task(*primals)
    terms = jax.tree.map(
        lambda gradient, tangent: 0 if gradient is None else jnp.sum(gradient * tangent),
        hypergradient,
        tangents[0],
        is_leaf=lambda node: node is None,
    )
    # The gradient of a task that failed must be NaN too.
    value_tangent = sum(jax.tree.leaves(terms)) * jnp.where(jnp.isnan(value), jnp.nan, 1)
    return (value, y), (value_tangent.astype(value.dtype), jax.tree.map(jnp.zeros_like, y))


class UnrolledTaskLoss(TaskLoss):
    """f after `step_count` steps on g, differentiated through those steps."""

    build_optimizer: Callable[[PyTree], GradientTransformation]
    step_count: int = eqx.field(static=True)
    is_first_order: bool = eqx.field(static=True)
    # Whether each leaf of x is optimized. The markers that determine it are not part of x.
    x_mask: tuple[bool, ...] = eqx.field(static=True)

    def __call__(self, x: PyTree, _: Array, task: PyTree) -> Any:
        y = _share_nnx_state(x, self.build_y0(x), self.compute_y(x, task))
        outputs = self.upper(x, y, task)
        _extract_value(outputs, "upper")
        return outputs

    def compute_y(self, x: PyTree, task: PyTree) -> PyTree:
        params, constants = self.partition_y0(x)

        def compute_loss(arguments: tuple[PyTree, Array]) -> Array:
            y = _advance_generators(eqx.combine(arguments[0], constants), arguments[1] + 1)
            return _call_loss(self.lower, "lower", x, y, task)

        finish_loss, invariants = hoist_invariants(compute_loss, (params, jnp.uint32(0)))
        if get_platform() == "cpu":
            # The rewrite of the whole loss reaches neither into a scan nor into a gradient.
            finish_loss = functools.partial(rewrite_for_cpu, finish_loss)

        def compute_gradient(params: PyTree, step: Array) -> tuple[Array, PyTree]:
            inputs = params, invariants
            params, terms = jax.lax.stop_gradient(inputs) if self.is_first_order else inputs
            return jax.value_and_grad(lambda v: finish_loss(terms, (v, step)))(params)

        optimizer = self.build_optimizer(x)
        params = unroll_optimizer(compute_gradient, params, optimizer, self.step_count)
        return eqx.combine(params, constants)

    def partition_y0(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """Like the base method, but a leaf that is constant in `x` is also constant in y."""
        params, constants = super().partition_y0(x)
        pairs = zip(jax.tree.leaves(x), self.x_mask, strict=True)
        constant_ids = {id(leaf) for leaf, is_optimized in pairs if not is_optimized}
        params, frozen = eqx.partition(params, lambda leaf: id(leaf) not in constant_ids)
        return params, eqx.combine(frozen, constants)

    def check_optimizer(self, x_space: Space) -> None:
        """Raise ValueError unless the optimizer can take a step from y0, for x in `x_space`."""
        x = x_space.unpack(x_space.zeros())
        params, optimizer = self.partition_y0(x)[0], self.build_optimizer(x)
        validate_initial_value(params, "y0", None)
        validate_type(optimizer, GradientTransformation, "The result of lower_optimizer(x)")
        try:
            unroll_optimizer(lambda v, _: (jnp.ones(()), v), params, optimizer, 1)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"lower_optimizer.update(gradient, state, y, value=loss) failed with {error!r}. "
                "Use an optimizer that needs no other argument and no line search, and give its "
                "hyperparameters shapes that match those of y."
            ) from error


def _advance_generators(y: PyTree, step: Array) -> PyTree:
    """Return `y` with Flax NNX generators that draw other keys for each `step`."""
    leaves, structure = jax.tree.flatten(y)
    pairs = zip(leaves, get_roles(y), strict=True)
    leaves = [leaf + step * _DRAWS_PER_STEP if role is Role.COUNT else leaf for leaf, role in pairs]
    return jax.tree.unflatten(structure, leaves)


def _share_nnx_state(x: PyTree, y0: PyTree, y: PyTree) -> PyTree:
    """Return `y` with the Flax NNX state that `y0` took from `x`, so that a loss updates x's."""

    def is_variable(node: Any) -> bool:
        return isinstance(node, get_nnx_types("Variable"))

    variables = filter(is_variable, jax.tree.leaves(x, is_variable))
    state_ids = {id(variable) for variable in variables if get_role(variable) is Role.MUTATED}
    nodes, structure = jax.tree.flatten(y, is_variable)
    pairs = zip(jax.tree.leaves(y0, is_variable), nodes, strict=True)
    return jax.tree.unflatten(
        structure, [old if id(old) in state_ids else new for old, new in pairs]
    )


def _call_loss(loss: Loss, name: str, x: PyTree, y: PyTree, task: PyTree) -> Array:
    """Return the value of `loss`, and discard its changes to the model state of x."""
    # A Flax module can be mutated only in the trace that created it, so x is copied.
    return _extract_value(loss(jax.tree.map(lambda v: v, x), y, task), name)


def _extract_value(outputs: Any, name: str) -> Array:
    if jnp.ndim(value := outputs[0] if isinstance(outputs, tuple) else outputs):
        raise ValueError(
            f"The {name} loss must return a scalar for one task, but returned shape "
            f"{jnp.shape(value)}. Take the mean over the rows of the task."
        )
    return value
