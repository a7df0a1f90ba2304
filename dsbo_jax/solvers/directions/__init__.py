"""The directions that x, y and z descend."""

from ..parts import Direction
from .finite_differences import FiniteDifferences
from .implicit import Implicit
from .penalty import Penalty

__all__ = ["Direction", "FiniteDifferences", "Implicit", "Penalty"]
