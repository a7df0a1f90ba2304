"""y*(x), z = H^-1 grad_y f and the hypergradient, for `evaluate` and the default solver."""

from .estimate import Estimate, Precision, refine_estimate
from .status import MESSAGES, Status

__all__ = ["MESSAGES", "Estimate", "Precision", "Status", "refine_estimate"]
