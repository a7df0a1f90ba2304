"""Published single-loop methods, composed of parts. The manual lists deviations from the papers."""

from typing import Any, Literal

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float

from ..common.checks import validate_scalar
from ..common.vectors import Vector
from ..schedules import Schedule, Setting, as_schedule
from . import exchanges
from .composed import Composed, ComposedState, Parts, SingleLoop
from .compressors import Compressor, Quantise
from .directions import Implicit, Penalty
from .estimators import MovingAverage, Plain, Saga, Sarah, Storm
from .exchanges import DampedTracking, ExactDiffusion, Extra, Server, Tracking

_CORRECTIONS: dict[str, Any] = {
    "exact_diffusion": ExactDiffusion,
    "extra": Extra,
    "tracking": Tracking,
}


class DSOBA(SingleLoop):
    """D-SOBA (Kong et al., 2024): a moving average for x, and plain gossip.

    On heterogeneous data, constant step sizes leave a bias, as in `DSBO`.

    Args:
        upper_step: alpha, the step size of x.
        lower_step: gamma, the step size of y and z.
        averaging: beta, the weight of a new sample in the moving average, at most 1.
    """

    averaging: Schedule

    def __init__(self, upper_step: Setting, lower_step: Setting, averaging: Setting = 0.1):
        super().__init__(upper_step, lower_step)
        self.averaging = as_schedule(averaging, "averaging", most=1)

    def get_parts(self) -> Parts:
        return Parts(Implicit(), MovingAverage(self.averaging, only_x=True), exchanges.Plain())


class Sparkle(DSOBA):
    """SPARKLE (Zhu et al., 2024): `DSOBA` with a correction that removes its bias.

    Args:
        upper_step: alpha, the step size of x. The bounds of `DSBO` apply.
        lower_step: gamma, the step size of y and z. With L the largest curvature of any batch's g,
            1 / L is stable for exact diffusion.
        averaging: beta, the weight of a new sample in the moving average, at most 1.
        correction: "exact_diffusion" or "extra", with one gossip round per step, or "tracking",
            with two.
    """

    correction: str = eqx.field(static=True)

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        averaging: Setting = 0.1,
        correction: Literal["exact_diffusion", "extra", "tracking"] = "exact_diffusion",
    ):
        super().__init__(upper_step, lower_step, averaging)
        if correction not in _CORRECTIONS:
            raise ValueError(f"correction must be one of {list(_CORRECTIONS)}, not {correction!r}.")
        self.correction = correction

    def get_parts(self) -> Parts:
        return super().get_parts()._replace(exchange=_CORRECTIONS[self.correction]())


class SLDBO(SingleLoop):
    """SLDBO (Dong et al., 2023): tracking in one round, and z projected onto a ball.

    The ball of `radius` must contain H^-1 grad_y f, or the solution is biased. A bound on the
    gradient of f divided by the strong convexity of g is sufficient.
    """

    radius: Float[Array, ""]

    def __init__(self, upper_step: Setting, lower_step: Setting, radius: ArrayLike):
        super().__init__(upper_step, lower_step)
        self.radius = validate_scalar(radius, "radius", positive=True)

    def get_parts(self) -> Parts:
        return Parts(Implicit(self.radius), Plain(), Tracking(rounds=1))


class DSGDAGT(SingleLoop):
    """DSGDA-GT (Wang et al., 2024): a fixed penalty, and tracking. It uses gradients only.

    The solution has a bias of order 1 / `penalty` for any step sizes. The returned y is the
    minimizer of g, not the z of `directions.Penalty`.
    """

    penalty: Float[Array, ""]

    def __init__(self, upper_step: Setting, lower_step: Setting, penalty: ArrayLike = 100.0):
        super().__init__(upper_step, lower_step)
        self.penalty = validate_scalar(penalty, "penalty", positive=True)

    def get_parts(self) -> Parts:
        return Parts(Penalty(self.penalty), Plain(), Tracking())

    def answer(self, state: ComposedState) -> tuple[Vector, Vector]:
        return state.x, state.y


class SABA(Composed):
    """SABA (Dagreou et al., 2022): SAGA, here with exact diffusion.

    `reshuffle` is passed to `estimators.Saga`.
    """

    def __init__(self, upper_step: Setting, lower_step: Setting, *, reshuffle: bool = True):
        super().__init__(upper_step, lower_step, estimator=Saga(reshuffle=reshuffle))


class SRBA(Composed):
    """SRBA (Dagreou et al., 2023): SARAH, here with exact diffusion.

    `period` is passed to `estimators.Sarah`, whose default is half an epoch.
    """

    def __init__(self, upper_step: Setting, lower_step: Setting, period: int | None = None):
        super().__init__(upper_step, lower_step, estimator=Sarah(period))


class MDBO(Composed):
    """MDBO (Gao, Gu and Thai, 2023): a moving average and damped tracking.

    `share` is both the weight of a new sample in the average and the damping factor.
    """

    def __init__(self, upper_step: Setting, lower_step: Setting, share: ArrayLike = 0.1):
        exchange = DampedTracking(share)
        estimator = MovingAverage(exchange.share)
        super().__init__(upper_step, lower_step, estimator=estimator, exchange=exchange)


class VRDBO(Composed):
    """VRDBO (Gao, Gu and Thai, 2023): STORM and damped tracking.

    `share` is the damping factor, and its square is the `averaging` of `estimators.Storm`.
    """

    def __init__(self, upper_step: Setting, lower_step: Setting, share: ArrayLike = 0.1):
        exchange = DampedTracking(share)
        estimator = Storm(exchange.share**2)
        super().__init__(upper_step, lower_step, estimator=estimator, exchange=exchange)


class SimFBO(Composed):
    """SimFBO (Yang, Xiao and Ji, 2023): plain local steps, and a server that samples agents.

    `share`, `steps` and `factor` are passed to `exchanges.Server`, and `radius` to
    `directions.Implicit`.
    """

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        steps: int = 5,
        share: ArrayLike = 1.0,
        factor: ArrayLike = 1.0,
        radius: ArrayLike | None = None,
    ):
        exchange = Server(share, steps, corrected=False, factor=factor)
        super().__init__(upper_step, lower_step, direction=Implicit(radius), exchange=exchange)


class CSOBA(Composed):
    """C-SOBA (He et al., 2024): a server receives compressed directions, by default `Quantise(5)`.

    The compression noise does not vanish at the solution. `radius` is passed to
    `directions.Implicit`.
    """

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        compressor: Compressor | None = None,
        radius: ArrayLike | None = None,
    ):
        exchange = Server(compressor=compressor or Quantise(5), corrected=False)
        super().__init__(upper_step, lower_step, direction=Implicit(radius), exchange=exchange)


class F2SA(Composed):
    """F2SA (Kwon et al., 2023): a penalty whose `weight` grows, here with exact diffusion."""

    def __init__(self, upper_step: Setting, lower_step: Setting, weight: Setting | None = None):
        super().__init__(upper_step, lower_step, direction=Penalty(weight))


class MEHA(Composed):
    """MEHA (Liu et al., 2024): `F2SA` with the proximal term of `directions.Penalty`."""

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        proximal: ArrayLike = 2.0,
        weight: Setting | None = None,
    ):
        super().__init__(upper_step, lower_step, direction=Penalty(weight, proximal))
