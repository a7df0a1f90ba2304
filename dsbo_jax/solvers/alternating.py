"""An optax optimizer for each level, for a lower level that is a neural network."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float
from optax import GradientTransformation, OptState

from ..bilevel.lower_term import LowerTerm
from ..bilevel.oracle import LOWER, UPPER, Oracle
from ..bilevel.problem import Problem
from ..common.branching import update_every
from ..common.checks import (
    is_traced,
    raise_if,
    validate_integer,
    validate_scalar,
    validate_type,
)
from ..common.costs import record_costs_if
from ..common.errors import is_missing_derivative
from ..common.trees import replace_fields
from ..common.vectors import Vector, accepts_blocks
from ..networks import Network
from ..networks.gossip import Gossip
from .base import Solver, Step
from .channel import Channel
from .exchanges.compressed import check_stores_copies
from .hypergradients import Context, GradientAlignment, Hypergradient
from .optimizer_checks import (
    can_cancel_gossip,
    check_update,
    check_upper_optimizer,
    validate_optimizer,
)
from .optimizers import apply_optimizer, init_optimizer, project_gradient
from .parts import Compressor
from .proximal import OptimizerProx, ProxInput, check_lower_prox

# The control variate of y is updated at most once in this many steps, which bounds its traffic.
_MIN_CORRECTION_PERIOD = 5


class _UpperState(NamedTuple):
    """The state for x: the optimizer's, the tracker's dual and the compressed copy."""

    optimizer: OptState
    dual: Vector
    copy: Vector | None


class _Correction(NamedTuple):
    """The control variate, and with local steps the sum of the gradients since its last round."""

    dual: Vector
    total: Vector | None


class _SyncState(NamedTuple):
    """The compressed copy of y, and the outer optimizer's last y and state."""

    copy: Vector | None
    anchor: Vector | None
    optimizer: OptState


class AlternatingState(NamedTuple):
    x: Vector
    y: Vector
    lower_loss: Float[Array, " agents"]
    has_loss: Bool[Array, " agents"]
    lower_optimizer: OptState
    correction: _Correction | None
    sync: _SyncState
    hypergradient: Any
    upper: _UpperState
    prox: OptimizerProx | None = None


class Alternating(Solver):
    """An optax optimizer for each level. It suits a y that is a neural network.

    At each step every agent updates its y on one batch, and gossips it every `local_steps` steps.
    After every `lower_steps` steps it estimates the hypergradient, tracks the agents' mean of that,
    updates x and gossips x. `solve`'s `steps` counts the steps of y.

    An optimizer receives one agent's variable as the user's pytree, with None for the leaves that
    are not optimized. Its schedule counts its own updates. The history gains `lower_batch_loss`,
    the agents' mean g on the batches of the last step, which is NaN at step 0.

    Args:
        upper_optimizer: The optimizer of x, such as `optax.adam(0.02)`.
        lower_optimizer: The optimizer of y, such as `optax.adamw(schedule)`.
        hypergradient: An instance from `hypergradients`. The default is `GradientAlignment()`.
        lower_steps: The steps of y for each step of x.
        local_steps: The steps of y between two gossip rounds of y.
        outer_optimizer: If given, it updates y before each such round, as in DiLoCo. Its gradient
            is the y after the previous round minus the current y.
        compressor: An instance from `compressors`, for all gossip. It needs a fixed network.
        microbatch_count: Each batch is split into this many parts, whose gradients are
            accumulated one at a time to save memory.
        drift_correction: The gain, at most 1, of a control variate that removes the differences
            between the agents' gradients of g. With 0 or None there is none: that saves memory
            and traffic, but y is biased if the agents' data differ.
    """

    supports_lower_prox: ClassVar[bool] = True
    keeps_narrow_dtypes: ClassVar[bool] = True
    guarded_fields: ClassVar[tuple[str, ...]] = (
        "y",
        "lower_optimizer",
        "correction",
        "sync",
        "hypergradient",
        "prox",
    )
    upper_optimizer: GradientTransformation
    lower_optimizer: GradientTransformation
    outer_optimizer: GradientTransformation | None
    hypergradient: Hypergradient
    compressor: Compressor | None
    drift_correction: Float[Array, ""] | None
    lower_steps: int = eqx.field(static=True)
    local_steps: int = eqx.field(static=True)
    microbatch_count: int = eqx.field(static=True)
    _spaces: Any = eqx.field(init=False)
    _has_lower_prox: bool = eqx.field(static=True, init=False)

    def __init__(
        self,
        upper_optimizer: GradientTransformation,
        lower_optimizer: GradientTransformation,
        *,
        hypergradient: Hypergradient | None = None,
        lower_steps: int = 5,
        local_steps: int = 1,
        outer_optimizer: GradientTransformation | None = None,
        compressor: Compressor | None = None,
        microbatch_count: int = 1,
        drift_correction: ArrayLike | None = 0.1,
    ):
        self.upper_optimizer = validate_optimizer(upper_optimizer, "upper_optimizer")
        self.lower_optimizer = validate_optimizer(lower_optimizer, "lower_optimizer")
        if outer_optimizer is not None:
            outer_optimizer = validate_optimizer(outer_optimizer, "outer_optimizer")
        if compressor is not None:
            validate_type(compressor, Compressor, "compressor")
        self.outer_optimizer, self.compressor, self._spaces = outer_optimizer, compressor, None
        self._has_lower_prox = False
        hypergradient = GradientAlignment() if hypergradient is None else hypergradient
        self.hypergradient = validate_type(hypergradient, Hypergradient, "hypergradient")
        # A longer period than any run must still fit the step counter.
        self.lower_steps = min(validate_integer(lower_steps, "lower_steps"), 2**31 - 1)
        self.local_steps = min(validate_integer(local_steps, "local_steps"), 2**31 - 1)
        self.microbatch_count = validate_integer(microbatch_count, "microbatch_count")
        gain = 0 if drift_correction is None else drift_correction
        gain = validate_scalar(gain, "drift_correction", max_value=1)
        self.drift_correction = gain if is_traced(gain) or gain else None

    @property
    def supports_blocks(self) -> bool:  # type: ignore[override]
        return accepts_blocks(self.hypergradient)

    def get_optimizer_level(self, optimizer: Any) -> int:
        return int(optimizer is not self.upper_optimizer)

    def check(self, problem: Problem, network: Network) -> Any:
        check_lower_prox(problem, self, hypergradient=self.hypergradient)
        if self.compressor is not None:
            # The control variate is compressed without error feedback, which needs a mean
            # gradient of 0 at the solution.
            if problem.lower_prox is not None and self._shares_y(problem):
                raise ValueError(
                    "The problem has a lower_prox, for which Alternating with a compressor is "
                    "biased. Pass compressor=None, or use Composed with exchanges.Lead."
                )
            check_stores_copies(network, "Alternating with a compressor", "or compressor=None")
        has_error = check_upper_optimizer(
            self.upper_optimizer, problem.spaces[0], "upper_optimizer"
        )
        for name in ("upper_optimizer", "lower_optimizer", "outer_optimizer"):
            if (optimizer := getattr(self, name)) is None:
                continue
            level = self.get_optimizer_level(optimizer)
            space, variable = problem.spaces[level], "xy"[level]
            if level:
                check_update(optimizer, space, name, variable)
            if network.agents > 1 and space.size(private=False):
                has_error |= raise_if(
                    can_cancel_gossip(optimizer, space),
                    f"{name} stores {variable} in its state or overwrites it, as schedule-free "
                    "optimizers, Prodigy and COCOB do. Each agent's update would undo the gossip "
                    f"of {variable}, so the agents would never agree. Use an optimizer whose "
                    "update is a step from its params, such as optax.adamw, or a single agent.",
                )
        return has_error

    def for_problem(self, problem: Problem) -> Self:
        gain = self.drift_correction if self._shares_y(problem) else None
        has_term = problem.lower_prox is not None
        return replace_fields(
            self, drift_correction=gain, _spaces=problem.spaces, _has_lower_prox=has_term
        )

    def get_upper_period(self) -> int:
        return self.lower_steps

    def configure_oracle(self, oracle: Oracle, level: int) -> Oracle:
        fraction = self.hypergradient.batch_fraction if level == UPPER else 1.0
        return oracle.with_batches(fraction, self.microbatch_count)

    def init(self, x: Vector, y: Vector) -> AlternatingState:
        x_space, y_space = self._spaces
        x_copy, y_copy = (None, None) if self.compressor is None else (x, y)
        sync = _SyncState(y_copy, None, None)
        if self.outer_optimizer is not None:
            sync = _SyncState(y_copy, y, init_optimizer(self.outer_optimizer, y_space, y))
        correction = _Correction(y.zeros(), y.zeros() if self.local_steps > 1 else None)
        upper_optimizer = init_optimizer(self.upper_optimizer, x_space, x)
        return AlternatingState(
            x=x,
            y=y,
            lower_loss=jnp.zeros_like(x.norm()),
            has_loss=jnp.zeros_like(x.norm(), bool),
            lower_optimizer=init_optimizer(self.lower_optimizer, y_space, y),
            correction=None if self.drift_correction is None else correction,
            sync=sync,
            hypergradient=self.hypergradient.init(x, y),
            upper=_UpperState(upper_optimizer, x.zeros(), x_copy),
            prox=OptimizerProx(y.zeros(), y.zeros(), y.zeros()) if self._has_lower_prox else None,
        )

    def step(self, state: Any, t: Step, oracle: Oracle, network: Gossip) -> Any:
        def open_channel(period: int) -> Channel:
            # A time-varying network advances once per round, so that no phase is always skipped.
            return Channel(network.at(t // period) if period > 1 else network, self.compressor)

        lower_oracle = self.configure_oracle(oracle, LOWER)
        loss, gradient = lower_oracle.lower_values_and_gradient(state.x, state.y)
        # A gradient that is not finite must end the run through the loss, and not spoil y.
        loss += 0 * (state.lower_loss + sum(v.sum(axis=1) for v in jax.tree.leaves(gradient)))
        gradient = _zero_invalid_entries(gradient)
        if state.correction is not None:
            period = max(self.local_steps, _MIN_CORRECTION_PERIOD)
            correction = self._update_correction(state, gradient, t, period, open_channel(period))
            state = state._replace(correction=correction)
        if (term := oracle.problem.lower_term) is None:
            y, lower_optimizer = self.update_y(state, gradient, state.lower_optimizer, state.y)
        else:
            y, lower_optimizer, prox = self._take_proximal_step(state, gradient, t, term)
            state = state._replace(prox=prox)
        y, sync = update_every(
            self.local_steps,
            t + 1,
            lambda values: self._synchronize_y(*values, open_channel(self.local_steps)),
            (y, state.sync),
        )
        # Gossip is a convex combination, but an outer optimizer can leave the feasible set.
        if term is not None and self.outer_optimizer is not None:
            y = term.apply_prox(state.x, y, 0.0)
        state = state._replace(y=y, lower_loss=loss, lower_optimizer=lower_optimizer, sync=sync)
        context = Context(
            self.configure_oracle(oracle, UPPER),
            open_channel(self.lower_steps).network,
            t,
            self,
            state,
        )
        values = state.x, state.hypergradient, state.upper
        x, part_state, upper = update_every(
            self.lower_steps, t + 1, lambda v: self._update_x(*v, context), values
        )
        return state._replace(
            x=x, has_loss=jnp.ones_like(state.has_loss), hypergradient=part_state, upper=upper
        )

    def get_prox_input(self, state: Any, term: LowerTerm) -> ProxInput:
        point, step = state.prox.get_input(state.y, term)
        return ProxInput(point, step * state.has_loss)

    def report(self, state: Any) -> dict[str, Float[Array, "..."]]:
        return {"lower_batch_loss": jnp.where(state.has_loss, state.lower_loss, jnp.nan)}

    def watched(self, state: Any) -> dict[str, Any]:
        # A valid optimizer state may contain infinities. An invalid one soon reaches x or y.
        return {"x": state.x, "y": state.y, "lower_loss": state.lower_loss}

    def divergence(self, variable: str, fate: str) -> str:
        outer = "" if self.outer_optimizer is None else " or outer_optimizer"
        name = "upper_optimizer" if variable == "x" else f"lower_optimizer{outer}"
        return (
            f"{fate}. Lower the learning rate of {name}, or add a warm-up and "
            "optax.clip_by_global_norm, and check that the losses are finite"
        )

    def _shares_y(self, problem: Problem) -> bool:
        return problem.agents != 1 and problem.spaces[1].size(private=False) > 0

    def update_y(
        self, state: Any, gradient: Vector, optimizer_state: OptState, y: Vector
    ) -> tuple[Vector, OptState]:
        """Return `y` and `optimizer_state` after a step on `gradient`, corrected as in `state`."""
        gradient = gradient if state.correction is None else gradient + state.correction.dual
        return apply_optimizer(self.lower_optimizer, self._spaces[1], gradient, optimizer_state, y)

    def _take_proximal_step(
        self, state: Any, gradient: Vector, t: Step, term: LowerTerm
    ) -> tuple[Vector, OptState, OptimizerProx]:
        """Return y, the optimizer's state and `state.prox` after a step on g plus `term`."""
        subgradient, arguments = state.prox.subgradient, (state.lower_optimizer, state.y)
        # The sum of the two vanishes at the solution, so the trial update uses their difference.
        trial = gradient - subgradient
        trial = trial if state.correction is None else trial + state.correction.dual
        trial_y, _ = apply_optimizer(self.lower_optimizer, self._spaces[1], trial, *arguments)
        y, optimizer_state = self.update_y(state, gradient + subgradient, *arguments)
        prox = state.prox.update_steps(trial_y - state.y, trial, t)
        y, prox = prox.apply_prox(state.x, y, term)
        return y, optimizer_state, prox

    def _update_correction(
        self, state: Any, gradient: Vector, t: Step, period: int, channel: Channel
    ) -> _Correction:
        """Return the control variate for step `t`, which has a round if it starts a `period`."""
        gain, (dual, total) = jnp.asarray(self.drift_correction), state.correction
        if total is not None:
            # A mean over the period has less noise than one gradient, which allows a larger gain.
            gain, total = jnp.clip(gain * period, max=jnp.maximum(gain, 0.5)), total + gradient

        def run_round(correction: _Correction) -> _Correction:
            dual, total = correction
            if total is None:
                return _Correction(channel.update_dual(gradient, dual, gain), None)
            return _Correction(channel.update_dual(total / period, dual, gain), total.zeros())

        with record_costs_if(gain > 0):
            return update_every(period, t, run_round, _Correction(dual, total))

    def _synchronize_y(
        self, y: Vector, sync: _SyncState, channel: Channel
    ) -> tuple[Vector, _SyncState]:
        optimizer = None
        # Gossip comes last. Momentum on its result would diverge on a directed or nearly bipartite
        # graph, and on compressed copies, which lag behind y.
        if self.outer_optimizer is not None and sync.anchor is not None:
            y, optimizer = apply_optimizer(
                self.outer_optimizer, self._spaces[1], sync.anchor - y, sync.optimizer, sync.anchor
            )
        y, copy = channel.average(y, sync.copy)
        return y, _SyncState(copy, None if sync.anchor is None else y, optimizer)

    def _update_x(
        self, x: Vector, part_state: Any, upper: _UpperState, context: Context
    ) -> tuple[Vector, Any, _UpperState]:
        try:
            dx, part_state = self.hypergradient(x, context.state.y, part_state, context)
        except (NotImplementedError, TypeError, ValueError) as error:
            if not is_missing_derivative(error):
                raise
            raise ValueError(
                f"hypergradient={type(self.hypergradient).__name__}() needs a derivative that an "
                f"operation in a loss lacks, as fused attention kernels do: {error!r}. Pass "
                "hypergradient=hypergradients.FiniteDifference(), which needs only gradients."
            ) from error
        channel = Channel(context.network, self.compressor)
        dual = channel.update_dual(dx, upper.dual)
        gradient = project_gradient(dx + dual, x, context.oracle.problem)
        x, optimizer = apply_optimizer(
            self.upper_optimizer, self._spaces[0], gradient, upper.optimizer, x
        )
        x, copy = channel.average(x, upper.copy)
        return x, _zero_invalid_entries(part_state), _UpperState(optimizer, dual, copy)


def _zero_invalid_entries[Tree](tree: Tree) -> Tree:
    """Return `tree` with 0 in place of each NaN or infinite entry."""
    return jax.tree.map(
        lambda v: jnp.where(jnp.isfinite(v), v, 0) if eqx.is_inexact_array(v) else v, tree
    )
