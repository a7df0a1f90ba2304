"""What is solved: the problem, its variables and data, and the derivatives of its losses."""

from . import prox

__all__ = ["prox"]
