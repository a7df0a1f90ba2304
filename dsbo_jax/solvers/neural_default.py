"""The settings of `Alternating` that the default uses for a neural network."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike

from ..bilevel.lower_term import LowerTerm
from ..bilevel.problem import Problem
from ..bilevel.variables import Space
from ..common.checks import is_traced
from ..common.vectors import Vector, select_agents
from .alternating import Alternating, AlternatingState
from .hypergradients import Context, Hypergradient
from .proximal import ProxInput, accepts_lower_prox

_UPPER_RATE = 0.05
# If x is a network, its rate is this fraction of the least spread of its initial matrices.
_RELATIVE_UPPER_RATE = 0.03
# The rate of y up to this size. Above it, the rate falls with the fourth root of the size.
_LOWER_RATE, _REFERENCE_SIZE = 3e-3, 100_000
_WARMUP_STEPS, _DECAY_STEPS = 50, 500
# Hypergradients of row weights are far below Adam's usual epsilon.
_UPPER_EPSILON = 1e-12
# The steps of x over which the upper loss is averaged.
_LOSS_WINDOW = 20
# With no `steps`, a run ends this many steps after the minimum of that average.
_STALE_STEPS = 500


class NeuralDefaultState(AlternatingState):
    """The state of `NeuralDefault`. Its type tells a continued run which method to keep."""


class _Search(NamedTuple):
    """The state of `WithBestPoint`.

    Attributes:
        part: The state of its part.
        loss: The moving average of the agents' mean f.
        weight: The total weight of that average, which approaches 1.
        stale_count: The steps of x since `loss` had its minimum, `best_loss`, at `best_point`.
        best_input: With `lower_prox`, the input of the proximal operator at that point.
    """

    part: Any
    loss: Array
    weight: Array
    stale_count: Array
    best_loss: Array
    best_point: tuple[Vector, Vector]
    best_input: ProxInput | None = None


class WithBestPoint(Hypergradient):
    """The estimate of `part`, which also keeps the point with the least moving average of f."""

    part: Hypergradient

    @property
    def supports_lower_prox(self) -> bool:  # type: ignore[override]
        return accepts_lower_prox(self.part)

    def init(self, x: Vector, y: Vector) -> _Search:
        zeros = jnp.zeros_like(x.norm())
        return _Search(self.part.init(x, y), zeros, zeros, zeros.astype(jnp.int32), zeros, (x, y))

    def __call__(self, x: Vector, y: Vector, state: _Search, context: Context) -> Any:
        dx, part_state = self.part(x, y, state.part, context)
        value = context.network.mean(context.oracle.upper_values(x, y))
        weight = state.weight + (1 - state.weight) / _LOSS_WINDOW
        loss = state.loss + (value - state.loss) / (_LOSS_WINDOW * weight)
        # An average of a few batches may be low by chance.
        is_best = (loss < state.best_loss) | (weight < 0.5)
        term = context.oracle.problem.lower_term
        prox_input = None if term is None else context.state.prox.get_input(y, term)
        best = jnp.zeros_like(state.stale_count), loss, (x, y), prox_input
        previous = state.stale_count + 1, state.best_loss, state.best_point, state.best_input
        return dx, _Search(part_state, loss, weight, *select_agents(is_best, best, previous))


class NeuralDefault(Alternating):
    """`Alternating` with Adam at both levels, whose answer is the point with the least upper loss.

    Its schedules do not depend on `steps`, so a run can be continued for any number of steps.
    """

    supports_blocks = True

    @classmethod
    def from_problem(cls, problem: Problem, part: Hypergradient, lower_steps: int) -> Self:
        """Return the solver for `problem`, with the hypergradient `part` and `lower_steps`."""
        upper_rate, lower_rate = choose_learning_rates(problem)
        return cls(  # type: ignore[call-arg]
            _build_adam(upper_rate, lower_steps, is_upper=True),
            _build_adam(lower_rate, 1, is_upper=False),
            hypergradient=WithBestPoint(part),
            lower_steps=lower_steps,
        )

    def init(self, x: Vector, y: Vector) -> NeuralDefaultState:
        state = NeuralDefaultState(*super().init(x, y))
        best_input = None if state.prox is None else ProxInput(y, y.zeros())
        return state._replace(hypergradient=state.hypergradient._replace(best_input=best_input))

    def answer(self, state: Any) -> tuple[Vector, Vector]:
        search = state.hypergradient
        return select_agents(search.stale_count == 0, (state.x, state.y), search.best_point)

    def get_prox_input(self, state: Any, term: LowerTerm) -> ProxInput:
        search, current = state.hypergradient, super().get_prox_input(state, term)
        return select_agents(search.stale_count == 0, current, search.best_input)

    def is_finished(self, state: Any) -> Array:
        return state.hypergradient.stale_count.max() >= _STALE_STEPS // self.lower_steps

    def report(self, state: Any) -> dict[str, Array]:
        search = state.hypergradient
        loss = jnp.where(search.weight > 0, search.loss, jnp.nan)
        return super().report(state) | {"upper_loss_average": loss}

    def with_tolerance(self, tolerance: ArrayLike) -> Self:
        # The caller could not know which method the default would choose.
        return self


def choose_learning_rates(problem: Problem) -> tuple[float, float]:
    """Return the peak learning rates of x and y for `problem`, rounded to two digits."""
    x_space, y_space = problem.spaces
    lower_rate = _LOWER_RATE * min(1, (_REFERENCE_SIZE / y_space.entry_count) ** 0.25)
    with jax.ensure_compile_time_eval():
        matrices = [] if is_traced(problem.x0) else _list_matrices(x_space, problem)
    spreads = [float(np.std(v, dtype=float)) for v in matrices]
    upper_rate = min([_UPPER_RATE, *(_RELATIVE_UPPER_RATE * v for v in spreads if v > 1e-6)])
    return float(f"{upper_rate:.2g}"), float(f"{lower_rate:.2g}")


def _list_matrices(space: Space, problem: Problem) -> list[np.ndarray]:
    """Return the first agent's initial value of each optimized leaf of x with several axes."""
    packed = space.pack(problem.x0, problem.agents or space.count_agents(problem.x0), "x0")
    first = packed.map_blocks(lambda block: block, lambda block: block[0])
    return [np.asarray(v) for v in space.extract_arrays(first) if v.ndim > 1 and v.size]


# An executable is reused only for the same optimizer functions.
@functools.cache
def _build_adam(peak_rate: float, period: int, *, is_upper: bool) -> optax.GradientTransformation:
    """Return Adam for a variable that is updated every `period` steps."""

    def build_optimizer(peak_rate: Any) -> optax.GradientTransformation:
        def compute_rate(count: Any) -> Array:
            step = period * (count.astype(float) + 1)
            decay = jax.lax.rsqrt(1 + step / _DECAY_STEPS)
            return peak_rate * jnp.minimum(step / _WARMUP_STEPS, decay)

        if is_upper:
            return optax.adam(compute_rate, eps=_UPPER_EPSILON)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(compute_rate, b2=0.99))

    # The state holds the rate, so a resumed run keeps it even if x0 is traced or has changed.
    return optax.inject_hyperparams(build_optimizer)(peak_rate)
