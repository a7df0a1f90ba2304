"""Comparing solvers at an equal budget, for `dsbo compare` and `dsbo survey`."""

from .ranking import COSTS, compare_solvers, survey_solvers
from .settings import Comparison

__all__ = ["COSTS", "Comparison", "compare_solvers", "survey_solvers"]
