"""A single-loop solver composed of a direction, an estimator and an exchange."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax

from ..bilevel.lower_term import LowerTerm
from ..bilevel.oracle import Oracle
from ..bilevel.problem import Problem
from ..common.checks import validate_type
from ..common.trees import replace_fields
from ..common.vectors import Vector, accepts_blocks, select_agents
from ..networks import Network
from ..networks.gossip import Gossip
from ..schedules import Setting
from .base import Step, TwoSteps
from .directions import Implicit
from .estimators import Plain
from .exchanges import ExactDiffusion
from .parts import Direction, Estimator, Exchange, Sampler, Vectors
from .proximal import NormalMap, ProxInput, check_lower_prox


class Parts(NamedTuple):
    direction: Direction
    estimator: Estimator
    exchange: Exchange


class ComposedState(NamedTuple):
    x: Vector
    y: Vector
    z: Vector
    estimator: Any
    exchange: Any
    prox: Any = None


class SingleLoop(TwoSteps):
    """The step that all single-loop methods share. A subclass implements `get_parts`."""

    supports_lower_prox: ClassVar[bool] = True
    _configured_parts: Parts | None = eqx.field(init=False)
    _normal_map: NormalMap | None = eqx.field(init=False)

    def __init__(self, upper_step: Setting, lower_step: Setting):
        super().__init__(upper_step, lower_step)
        self._configured_parts, self._normal_map = None, None

    @property
    def supports_blocks(self) -> bool:  # type: ignore[override]
        return all(map(accepts_blocks, self.get_parts()))

    @property
    def reshuffles_batches(self) -> bool:
        return self.get_parts().estimator.reshuffles_batches

    @abc.abstractmethod
    def get_parts(self) -> Parts:
        """Return the direction, the estimator and the exchange."""

    def check(self, problem: Problem, network: Network) -> Any:
        direction, _, exchange = self.get_parts()
        check_lower_prox(problem, self, direction=direction, exchange=exchange)
        exchange.check(network)
        return False

    def for_problem(self, problem: Problem) -> Self:
        direction, estimator, exchange = self.get_parts()
        parts = Parts(direction, estimator.for_problem(problem), exchange.for_problem(problem))
        normal_map = NormalMap.from_problem(problem, self.lower_step)
        return replace_fields(self, _configured_parts=parts, _normal_map=normal_map)

    def init(self, x: Vector, y: Vector) -> ComposedState:
        direction, estimator, exchange = self._configured_parts or self.get_parts()
        x, y, z = w = direction.start(x, y)
        prox = None if self._normal_map is None else self._normal_map.init(w)
        return ComposedState(x, y, z, estimator.init(w), exchange.init(w), prox)

    def step(self, state: ComposedState, t: Step, oracle: Oracle, network: Gossip) -> ComposedState:
        direction, estimator, exchange = self._configured_parts or self.get_parts()
        w: Vectors = state[:3]
        gamma = self.lower_step(t)
        is_active = exchange.working(network, oracle.layout.padded_agent_count)
        sampler = Sampler(direction, t, oracle.among(is_active))
        e, estimator_state = estimator(w, state.estimator, sampler)
        step_sizes = self.upper_step(t), gamma, gamma
        prox, normal_map = state.prox, self._normal_map
        if normal_map is not None:
            w = state.x, *normal_map.descend_subgradients(w, gamma, prox)
            e = e[0] + prox.upper_direction, *e[1:]
        w, exchange_state = exchange(w, e, step_sizes, state.exchange, network)
        if normal_map is not None:
            y, z, prox = normal_map.apply_prox(direction, state.x, w[1:], t, oracle.problem)
            w = w[0], y, z
        estimator_state = select_agents(is_active, estimator_state, state.estimator)
        x, y, z = direction.bounded(w)
        return ComposedState(x, y, z, estimator_state, exchange_state, prox)

    def answer(self, state: ComposedState) -> tuple[Vector, Vector]:
        return self.get_parts().direction.answer(state[:3])

    def get_prox_input(self, state: ComposedState, term: LowerTerm) -> ProxInput:
        v, s = state.prox.inputs
        point = self.answer(state._replace(y=v, z=s))[1]
        return ProxInput.from_agent_steps(point, state.prox.step)

    def watched(self, state: ComposedState) -> dict[str, Any]:
        return {name: part for name, part in state._asdict().items() if jax.tree.leaves(part)}


class Composed(SingleLoop):
    """A single-loop solver composed of three parts. Each step is

        e = estimator(direction at x, y and z);   x, y, z = exchange(x, y, z, along e)

    Args:
        upper_step: alpha, the step size of x.
        lower_step: gamma, the step size of y and z.
        direction: An instance from `directions`. The default is `Implicit()`.
        estimator: An instance from `estimators`. The default is `Plain()`.
        exchange: An instance from `exchanges`. The default is `ExactDiffusion()`.
    """

    direction: Direction
    estimator: Estimator
    exchange: Exchange

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        *,
        direction: Direction | None = None,
        estimator: Estimator | None = None,
        exchange: Exchange | None = None,
    ):
        super().__init__(upper_step, lower_step)
        self.direction = validate_type(direction or Implicit(), Direction, "direction")
        self.estimator = validate_type(estimator or Plain(), Estimator, "estimator")
        self.exchange = validate_type(exchange or ExactDiffusion(), Exchange, "exchange")

    def get_parts(self) -> Parts:
        return Parts(self.direction, self.estimator, self.exchange)
