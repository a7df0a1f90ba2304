"""An optax optimizer for the upper variable."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Bool

from ..bilevel.lower_term import LowerTerm
from ..bilevel.oracle import Oracle
from ..bilevel.problem import Problem
from ..common.checks import is_traced
from ..common.trees import replace_fields
from ..common.vectors import Vector
from ..networks import Network
from ..networks.gossip import Gossip
from ..schedules import Schedule, Setting, as_schedule
from .base import Solver, Step
from .directions import Implicit
from .exchanges import ExactDiffusion
from .exchanges.tracking import update_tracker
from .optimizer_checks import can_cancel_gossip, check_upper_optimizer, validate_optimizer
from .optimizers import apply_optimizer, init_optimizer, project_gradient
from .parts import Vectors
from .proximal import NormalMap, ProxInput


class OptaxState(NamedTuple):
    x: Vector
    y: Vector
    z: Vector
    m: Vector
    tracker: Vectors
    duals: Vectors
    optimizer: optax.OptState
    prox: Any = None


class WithOptax(Solver):
    """`Sparkle` with an optax optimizer instead of the upper step size.

    An optimizer such as Adam is not linear, so the mean of the agents' transformed hypergradients
    does not vanish at the solution. Each agent therefore transforms the tracked hypergradient h:

        m+ = (1 - beta) m + beta Dx,   h+ = W (h + m+ - m),   x+ = W (x + update(h+))

    y and z are updated by exact diffusion. A step takes three gossip rounds.

    An optimizer that computes x from its state, such as `optax.contrib.cocob`, would cancel the
    gossip of x. So if `optimizer.init` stores the parameters, or `optimizer.update` overwrites
    them, x+ is the exact mean of x + update(h+), as computed by `Gossip.mean`.

    Args:
        optimizer: For example `optax.adam(schedule)`. It receives one agent's x as the user's
            pytree, with None for the leaves that are not optimized. It is rejected if it needs more
            than `update(gradient, state, params)`, as `optax.lbfgs` and `optax.lookahead` do, or if
            its step size grows with the distance from x0, as that of `optax.contrib.dog` does.
        lower_step: gamma, the step size of y and z. The bounds of `Sparkle` apply.
        averaging: beta, the weight of a new sample in the moving average m, at most 1.
    """

    supports_blocks: ClassVar[bool] = True
    supports_lower_prox: ClassVar[bool] = True
    optimizer: optax.GradientTransformation
    lower_step: Schedule
    averaging: Schedule
    _space: Any = eqx.field(init=False)
    _normal_map: NormalMap | None = eqx.field(init=False)
    _uses_exact_mean: bool = eqx.field(static=True, init=False)
    # Replaces `_uses_exact_mean` if that depends on traced hyperparameters, as in a sweep.
    _traced_uses_exact_mean: Bool[Array, ""] | None = eqx.field(init=False)

    def __init__(
        self, optimizer: optax.GradientTransformation, lower_step: Setting, averaging: Setting = 0.1
    ):
        self.optimizer = validate_optimizer(optimizer, "optimizer")
        self.lower_step = as_schedule(lower_step, "lower_step")
        self.averaging = as_schedule(averaging, "averaging", most=1)
        self._space, self._uses_exact_mean, self._traced_uses_exact_mean = None, False, None
        self._normal_map = None

    def check(self, problem: Problem, network: Network) -> Any:
        ExactDiffusion().check(network)
        return check_upper_optimizer(self.optimizer, problem.spaces[0], "optimizer")

    def for_problem(self, problem: Problem) -> Self:
        space = problem.spaces[0]
        uses_exact_mean = can_cancel_gossip(self.optimizer, space)
        normal_map = NormalMap.from_problem(problem, self.lower_step)
        solver = replace_fields(self, _space=space, _normal_map=normal_map)
        if is_traced(uses_exact_mean):
            return replace_fields(solver, _traced_uses_exact_mean=uses_exact_mean)
        return replace_fields(solver, _uses_exact_mean=uses_exact_mean)

    def init(self, x: Vector, y: Vector) -> OptaxState:
        optimizer = init_optimizer(self.optimizer, self._space, x)
        z = y.zeros()
        prox = None if self._normal_map is None else self._normal_map.init((x, y, z))
        return OptaxState(x, y, z, x.zeros(), (x.zeros(),), (y.zeros(), y.zeros()), optimizer, prox)

    def step(self, state: OptaxState, t: Step, oracle: Oracle, network: Gossip) -> OptaxState:
        beta, gamma = self.averaging(t), self.lower_step(t)
        w, prox, normal_map = state[:3], state.prox, self._normal_map
        dx, dy, dz = oracle.directions(*w)
        inputs: Vectors = w[1:]
        if normal_map is not None:
            dx, inputs = dx + prox.upper_direction, normal_map.descend_subgradients(w, gamma, prox)
        m = (1 - beta) * state.m + beta * dx
        (tracked,), tracker = update_tracker((m,), state.tracker, network)
        tracked = project_gradient(tracked, state.x, oracle.problem)
        x, optimizer = apply_optimizer(
            self.optimizer, self._space, tracked, state.optimizer, state.x
        )
        x = self._average_x(x, network)
        (y, z), duals = ExactDiffusion()(inputs, (dy, dz), (gamma, gamma), state.duals, network)
        if normal_map is not None:
            y, z, prox = normal_map.apply_prox(Implicit(), state.x, (y, z), t, oracle.problem)
        return OptaxState(x, y, z, m, tracker, duals, optimizer, prox)

    def get_prox_input(self, state: OptaxState, term: LowerTerm) -> ProxInput:
        return ProxInput.from_agent_steps(state.prox.inputs[0], state.prox.step)

    def watched(self, state: OptaxState) -> dict[str, Any]:
        # A valid optimizer state may contain infinities. An invalid one soon makes x diverge.
        variables = state._replace(optimizer=None)._asdict()
        return {name: value for name, value in variables.items() if name != "prox"}

    def _average_x(self, x: Vector, network: Gossip) -> Vector:
        if self._traced_uses_exact_mean is None:
            return network.mean(x) if self._uses_exact_mean else network.mix(x)
        return jax.lax.cond(
            self._traced_uses_exact_mean, lambda: network.mean(x), lambda: network.mix(x)
        )
