"""Problems in which every sample is a task with a lower problem of its own."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree
from optax import GradientTransformation, MultiSteps

from ..common.checks import validate_integer, validate_scalar, wrap_as_pytree
from ..common.compilation import Compiled, evaluate_shapes
from ..common.trees import replace_fields
from .data import Source
from .problem import Loss, Problem
from .task_losses import ImplicitTaskLoss, TaskLoss, UnrolledTaskLoss
from .variables import (
    Space,
    build_optimized_mask,
    convert_scalars,
    get_working_dtype,
    strip_markers,
    validate_initial_value,
)

OptimizerBuilder = Callable[[PyTree], GradientTransformation]


class Episodic(Problem):
    """Minimise F(x) = mean_k E f(x, y*(x, task), task), where y* minimises g(x, y, task).

    Only x is shared. Each sampled task gets a separate y, by Newton's method from `y0`, and its
    gradient in x by implicit differentiation. With `lower_optimizer`, y is instead the result of
    `lower_steps` steps from `y0`, and the gradient flows through `y0` and every step, as in MAML.

    What g and f compute from x alone, such as a network's features, is computed once for a task. A
    solution's `y` is a placeholder: use `adapt`.

    Args:
        upper: f, as `upper(x, y, task)`: the loss on a task's query rows.
        lower: g, as `lower(x, y, task)`: the loss on a task's support rows. Without
            `lower_optimizer`, it must be strongly convex in y.
        x0: The initial value of x.
        y0: The initial y of each task: a pytree, or a plain function of x that returns one.
        tasks: `Shards`, a `Stream` or `Loaders`, whose samples are tasks.
        projection: The projection of x onto its feasible set, as for `Problem`.
        tolerance: The relative error allowed in Newton's y. A task that misses it has the loss NaN.
        lower_steps: The number of steps of `lower_optimizer`. Without that, y is the iterate after
            at most this many Newton steps, converged or not.
        lower_optimizer: An optax optimizer, whose state starts anew for each task. To learn its
            hyperparameters, pass a function of x that returns it.
        first_order: Whether the gradients of g count as constants, as in first-order MAML. The
            hypergradient is then not the gradient of F, so use a solver with step sizes.
    """

    samples_hold_batches: ClassVar[bool] = True

    def __init__(
        self,
        upper: Loss,
        lower: Loss,
        x0: PyTree,
        y0: PyTree | Callable[[PyTree], PyTree],
        tasks: Source,
        projection: Callable[[PyTree], PyTree] | None = None,
        *,
        tolerance: float = 1e-3,
        lower_steps: int | None = None,
        lower_optimizer: GradientTransformation | OptimizerBuilder | None = None,
        first_order: bool = False,
    ):
        if not isinstance(tasks, Source):
            raise ValueError(
                f"tasks must be Shards, a Stream or Loaders, not {type(tasks).__name__}. "
                "Wrap arrays of tasks with Shards.split."
            )
        build_y0 = (
            Partial(y0) if inspect.isfunction(y0) else Partial(_get_constant, convert_scalars(y0))
        )
        x0 = convert_scalars(x0)
        validate_initial_value(convert_scalars(build_y0(strip_markers(x0))), "y0", None)
        functions = wrap_as_pytree(upper, "upper"), wrap_as_pytree(lower, "lower"), build_y0
        tolerance = float(validate_scalar(tolerance, "tolerance", positive=True, max_value=1))
        loss: TaskLoss
        if lower_optimizer is not None:
            loss = UnrolledTaskLoss(
                *functions,
                _wrap_optimizer(lower_optimizer),
                validate_integer(lower_steps, "With lower_optimizer, lower_steps"),
                bool(first_order),
                tuple(jax.tree.leaves(build_optimized_mask(x0))),
            )
            evaluate_shapes(
                UnrolledTaskLoss.check_optimizer, loss, Space(x0, get_working_dtype(x0))
            )
        elif first_order:
            raise ValueError("first_order=True needs a lower_optimizer, such as optax.sgd(0.01).")
        else:
            max_steps = lower_steps and validate_integer(lower_steps, "lower_steps")
            loss = ImplicitTaskLoss(*functions, tolerance, max_steps)
        super().__init__(loss, _compute_placeholder_loss, x0, 0.0, tasks, None, projection)

    def adapt(self, x: PyTree, task: PyTree) -> PyTree:
        """Return the y of `task`, computed as in training. Supports jit and vmap."""
        x = strip_markers(convert_scalars(x))
        # The tasks are omitted so that they are not transferred to the device.
        problem: Any = replace_fields(self.with_current_hash(), x0=None, upper_data=None)
        return eqx.combine(_compute_adapted_y(problem, x, task), problem.upper.initialize_y(x))

    def get_hashed_losses(self) -> tuple[Loss, Loss]:
        if isinstance(self.upper, ImplicitTaskLoss):
            return Partial(ImplicitTaskLoss.evaluate_at_start, self.upper), self.lower
        return self.upper, self.lower


def _get_constant(value: PyTree, x: PyTree) -> PyTree:
    return value


def _wrap_optimizer(optimizer: Any) -> OptimizerBuilder:
    """Return the argument `lower_optimizer` as a function of x that is a pytree."""
    if isinstance(optimizer, MultiSteps):
        optimizer = optimizer.gradient_transformation()
    if isinstance(optimizer, GradientTransformation):
        return Partial(_get_constant, jax.tree.map(Partial, optimizer))
    # An uncalled factory such as `optax.sgd` would take x as its learning rate.
    if not callable(optimizer) or getattr(optimizer, "__module__", "").startswith("optax."):
        raise ValueError(
            "lower_optimizer must be an optax optimizer, such as optax.sgd(0.01), or a function of "
            f"x that returns one, but is {optimizer!r}."
        )
    return wrap_as_pytree(optimizer, "lower_optimizer")


def _compute_placeholder_loss(x: PyTree, y: Array, sample: None) -> Array:
    return y**2 / 2


@Compiled
def _compute_adapted_y(problem: Any, x: PyTree, task: PyTree) -> PyTree:
    return eqx.filter(problem.upper.compute_y(x, task), eqx.is_array)
