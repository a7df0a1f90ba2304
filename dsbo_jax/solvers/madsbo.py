"""A double-loop method with a moving average."""

from typing import ClassVar, NamedTuple

import equinox as eqx

from ..bilevel.oracle import Oracle
from ..common.checks import validate_integer
from ..common.vectors import Vector
from ..networks.gossip import Gossip
from ..schedules import Setting
from .base import Step, ThreeSteps
from .exchanges import Tracking
from .parts import Vectors


class MADSBOState(NamedTuple):
    x: Vector
    y: Vector
    z: Vector
    m: Vector
    dual: Vectors


class MADSBO(ThreeSteps):
    """MA-DSBO (Chen et al., ICML 2023), in a modified form. Each step runs, on fresh batches,

        y+ = W y - gamma Dy                        `y_steps` times
        z+ = a step along the tracked mean of Dz   `z_steps` times
        m+ = (1 - beta) m + beta Dx,   x+ = W x - alpha m+

    y, z and the tracker continue from the previous step. Constant step sizes leave a bias, as in
    `DSBO`.

    Args:
        upper_step: alpha, the step size of x. The bounds of `DSBO` apply.
        lower_step: gamma, the step size of y and z. The bounds of `DSBO` apply.
        averaging: beta, the weight of a new sample in the moving average, at most 1.
        y_steps: The length of the inner loop on y.
        z_steps: The length of the inner loop on z.
    """

    supports_blocks: ClassVar[bool] = True
    y_steps: int = eqx.field(static=True)
    z_steps: int = eqx.field(static=True)

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        averaging: Setting = 0.1,
        y_steps: int = 5,
        z_steps: int = 5,
    ):
        super().__init__(upper_step, lower_step, averaging)
        self.y_steps = validate_integer(y_steps, "y_steps")
        self.z_steps = validate_integer(z_steps, "z_steps")

    def init(self, x: Vector, y: Vector) -> MADSBOState:
        return MADSBOState(x, y, z=y.zeros(), m=x.zeros(), dual=(y.zeros(),))

    def step(self, state: MADSBOState, t: Step, oracle: Oracle, network: Gossip) -> MADSBOState:
        alpha, beta, gamma = self.rates(t)

        def update_y(i: Step, y: Vector) -> Vector:
            return network.mix(y) - gamma * oracle.lower_gradients(state.x, y, draw=1 + i)[1]

        def update_z(i: Step, carry: tuple[Vectors, Vectors]) -> tuple[Vectors, Vectors]:
            (z,), dual = carry
            _, _, dz = oracle.directions(state.x, y, z, draw=1 + self.y_steps + i)
            return Tracking()((z,), (dz,), (gamma,), dual, network)

        y = oracle.repeat(update_y, state.y, self.y_steps)
        initial: tuple[Vectors, Vectors] = (state.z,), state.dual
        (z,), dual = oracle.repeat(update_z, initial, self.z_steps)
        m = (1 - beta) * state.m + beta * oracle.directions(state.x, y, z)[0]
        return MADSBOState(network.mix(state.x) - alpha * m, y, z, m, dual)
