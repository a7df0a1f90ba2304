"""A problem with a closed-form solution."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..bilevel.problem import Problem


class Solved(NamedTuple):
    """A problem, with its exact minimizer x and y*(x) in float64."""

    problem: Problem
    x: Float[np.ndarray, " p"]
    y: Float[np.ndarray, " q"]
