"""Probes that decide, from its behavior, how an optax optimizer can be used for x or y."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PyTree
from optax import GradientTransformation

from ..bilevel.variables import Space
from ..common.checks import is_traced, raise_if
from ..common.compilation import Compiled
from ..common.jaxprs import bind_equation, evaluate_jaxpr
from ..common.vectors import Vector

_LATE_STEP = 2**30


def validate_optimizer(optimizer: Any, name: str) -> GradientTransformation:
    """Return the argument `name` as a pytree, if `optimizer` is an optax optimizer."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    if not isinstance(optimizer, GradientTransformation):
        raise ValueError(
            f"{name} must be an optax.GradientTransformation, such as optax.adam(0.01), but is "
            f"{optimizer!r}."
        )
    return jax.tree.map(jax.tree_util.Partial, optimizer)


# It is compiled only so that a repeated call is not traced again.
@Compiled
def check_update(optimizer: GradientTransformation, space: Space, name: str, variable: str) -> None:
    """Raise ValueError unless the argument `name`, `optimizer`, updates `variable` in `space`."""

    def compute_update(x: Vector) -> tuple[PyTree, PyTree]:
        params = space.unpack(x, constants=False)
        return params, optimizer.update(params, optimizer.init(params), params)[0]

    try:
        params, update = jax.eval_shape(compute_update, space.zeros())
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name}.update(gradient, state, params) failed with {error!r}. The solver passes "
            f"{variable} as params, with None for each constant leaf, so a mask must match that, "
            "and it does not support an optimizer that needs other params, as optax.lookahead "
            "does. Nor can it pass extra arguments such as value, value_fn or grad_fn, because no "
            "agent can evaluate F or the mean of g. Use an optimizer that needs only gradients, or "
            "the default solver, which uses values of F."
        ) from error
    expected, actual = ([leaf.shape for leaf in jax.tree.leaves(v)] for v in (params, update))
    if actual != expected:
        raise ValueError(
            f"{name} returns an update with the shapes {actual}, but {variable} has the shapes "
            f"{expected}. The solver passes one gradient of the shape of {variable}, so use an "
            "optimizer that does not expect per-example gradients."
        )


def check_upper_optimizer(optimizer: GradientTransformation, space: Space, name: str) -> Any:
    """Raise ValueError if the argument `name` cannot optimize x in `space` from hypergradients.

    If that depends on traced hyperparameters, return it as a traced boolean instead.
    """
    check_update(optimizer, space, name, "x")
    return raise_if(
        _run_probe(_probe_step_size_growth, optimizer, space),
        f"{name} increases its step size with the distance of x from x0, as DoG, Prodigy and "
        "Mechanic do. The hypergradient lags behind x while y and z converge, so x would overshoot "
        "and oscillate. Use an optimizer with a set learning rate, such as optax.adam; Prodigy "
        "with a learning_rate that decays to 0; or the default solver, which needs no step sizes.",
    )


def can_cancel_gossip(optimizer: GradientTransformation, space: Space) -> bool | Bool[Array, ""]:
    """Return whether `optimizer` stores or overwrites its parameters, which lie in `space`.

    The agents' optimizer states differ. If x + update is determined by the state and not by x, the
    agents never agree, and their mean is not the solution. The result is traced only if the
    optimizer reads its parameters and has traced hyperparameters.
    """
    return _run_probe(_probe_overwriting, optimizer, space)


def _run_probe(probe: Callable[..., Any], optimizer: GradientTransformation, space: Space) -> Any:
    # A probe returns None if the optimizer's structure rules out True. None is never traced.
    # The constant 1 is an argument, so that the probe is compiled and not evaluated op by op.
    one = np.ones((), space.dtype)
    # Traced at compile time, the optimizer's whole initial state would become a constant.
    jaxpr = jax.make_jaxpr(lambda one: probe(optimizer, space, one))(one)
    with jax.ensure_compile_time_eval():
        (result,) = evaluate_jaxpr(jaxpr, [one], bind_equation) or [False]
    return result if is_traced(result) else bool(result)


@Compiled
def _probe_overwriting(optimizer: GradientTransformation, space: Space, one: Array) -> Array | None:
    ones = _fill_params(space, one)
    if _depends_on_argument(optimizer.init, ones):
        return jnp.array(True)
    # Probe the second update, because an optimizer may store its parameters during the first.
    gradient = optax.tree.scale(-1, ones)
    _, state = optimizer.update(gradient, optimizer.init(ones), ones)

    def compute_update(params: PyTree) -> PyTree:
        return optimizer.update(gradient, state, params)[0]

    if not _depends_on_argument(compute_update, ones):
        return None
    # An update overwrites an entry if it removes most of a unit shift. Weight decay removes little.
    change = optax.tree.sub(compute_update(optax.tree.scale(2, ones)), compute_update(ones))
    return optax.tree.sum(jax.tree.map(lambda leaf: jnp.abs(1 + leaf) < 0.5, change)) > 0


@Compiled
def _probe_step_size_growth(
    optimizer: GradientTransformation, space: Space, one: Array
) -> Array | None:
    ones = _fill_params(space, one)
    if not _depends_on_argument(optimizer.init, ones):
        return None
    gradient = optax.tree.scale(-1, ones)

    def advance_counter(leaf: Any) -> Any:
        is_counter = jnp.ndim(leaf) == 0 and jnp.result_type(leaf) == jnp.int32
        return leaf + _LATE_STEP if is_counter else leaf

    def compute_late_update(position: float) -> PyTree:
        """Return the third update after x has descended from 1 to `position`, at a late step."""
        state = jax.tree.map(advance_counter, optimizer.init(ones))
        for value in (1, position, position):
            update, state = optimizer.update(gradient, state, optax.tree.scale(value, ones))
        return update

    far, near = compute_late_update(10), compute_late_update(1)
    return optax.tree.sum(jax.tree.map(lambda a, b: a > 2 * jnp.abs(b), far, near)) > 0


def _fill_params(space: Space, value: Array) -> PyTree:
    """Return parameters in `space` with every entry equal to the scalar `value`."""
    return space.unpack(
        jax.tree.map(lambda v: jnp.broadcast_to(value, v.shape), space.zeros()), constants=False
    )


def _depends_on_argument(function: Callable[[PyTree], PyTree], argument: PyTree) -> bool:
    """Return whether the result of `function` is computed from the values of `argument`."""
    try:
        # With out_axes=None, vmap rejects a result that depends on the mapped argument.
        jax.vmap(function, out_axes=None)(jax.tree.map(lambda leaf: leaf[None], argument))
    except ValueError:
        return True
    return False
