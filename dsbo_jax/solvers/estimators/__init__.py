"""Estimators of the direction from batches."""

from ..parts import Estimator
from .averages import MovingAverage, Plain
from .recursive import Sarah, Storm
from .saga import Saga

__all__ = ["Estimator", "MovingAverage", "Plain", "Saga", "Sarah", "Storm"]
