"""The direction on a single batch, and its moving average."""

from typing import Any

import equinox as eqx
from optax import tree

from ...schedules import Schedule, Setting, as_schedule
from ..parts import Estimator, Sampler, Vectors, scale_vectors


class Plain(Estimator):
    """The direction on the current batch: e = D."""

    def __call__(self, w: Vectors, state: Any, sampler: Sampler) -> tuple[Vectors, Any]:
        return sampler(w), state


class MovingAverage(Estimator):
    """An exponential moving average: e+ = (1 - b) e + b D, from e = 0.

    Args:
        averaging: b, a number or a schedule, at most 1.
        only_x: Whether to average only x's direction. y and z then use the current batch.
    """

    averaging: Schedule
    only_x: bool = eqx.field(static=True)

    def __init__(self, averaging: Setting = 0.1, *, only_x: bool = False):
        self.averaging, self.only_x = as_schedule(averaging, "averaging", most=1), only_x

    def init(self, w: Vectors) -> Vectors:
        return tree.zeros_like(w[:1] if self.only_x else w)

    def __call__(self, w: Vectors, e: Vectors, sampler: Sampler) -> tuple[Vectors, Vectors]:
        b, d = self.averaging(sampler.t), sampler(w)
        e = tree.add(scale_vectors(1 - b, e), scale_vectors(b, d[: len(e)]))
        return e + d[len(e) :], e
