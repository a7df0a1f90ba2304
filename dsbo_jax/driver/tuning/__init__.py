"""Comparing solvers, each at the best settings of a moving grid."""

from .tune import TuningTable, tune

__all__ = ["TuningTable", "tune"]
