"""The hypergradient estimates of `Alternating`. Each is grad_x f - J z, for its own z."""

from .alignment import FiniteDifference, GradientAlignment
from .base import Context, Hypergradient
from .linear_systems import ConjugateGradient, Neumann
from .unrolled import Unrolled

__all__ = [
    "ConjugateGradient",
    "Context",
    "FiniteDifference",
    "GradientAlignment",
    "Hypergradient",
    "Neumann",
    "Unrolled",
]
