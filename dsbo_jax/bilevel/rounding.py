"""The effective machine epsilon of a problem's losses, read from their jaxprs."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..common.devices import get_platform
from ..common.jaxprs import (
    CALL_PRIMITIVES,
    find_dependent_equations,
    get_called_jaxpr,
    walk_equations,
)
from .losses import build_levels
from .problem import Problem
from .programs import trace_loss

# The epsilon of each number format, by its name in a `lax.DotAlgorithmPreset`. The presets that
# take any float8 have no entry, because their operands' dtypes show the rounding.
_EPSILONS = {"F8E4M3FN": 2**-3, "BF16": 2**-7, "F16": 2**-10, "TF32": 2**-10, "F32": 2**-23}
# The epsilon of a float32 product below the highest precision.
_PLATFORM_EPSILONS = {"cpu": 0.0, "gpu": _EPSILONS["TF32"], "tpu": _EPSILONS["BF16"]}
_HIGHEST = (lax.Precision.HIGHEST,) * 2


class EffectiveEpsilon(NamedTuple):
    """The largest relative rounding error of any value that depends on x, and on y."""

    x: float
    y: float

    @classmethod
    @jax.default_matmul_precision("highest")
    def from_problem(cls, problem: Problem) -> "EffectiveEpsilon":
        """Trace the losses of `problem` at the highest precision, and find any that they lower."""
        x_count, y_count = (len(jax.tree.leaves(space.zeros())) for space in problem.spaces)
        jaxprs = [trace_loss(level, 1) for level in build_levels(problem)]

        def find_max_epsilon(inputs: slice) -> float:
            equations = (e for v in jaxprs for e in _walk_dependent_equations(v, v.invars[inputs]))
            working_epsilon = float(jnp.finfo(problem.spaces[0].dtype).eps)
            return max([working_epsilon, *map(_get_equation_epsilon, equations)])

        return cls(*map(find_max_epsilon, (slice(x_count), slice(x_count, x_count + y_count))))

    @property
    def tolerance(self) -> float:
        """The smallest relative error in y* that is safe to request."""
        return 1e-9 if self.y < 1e-12 else max(1e-4, 4 * self.y)


def _walk_dependent_equations(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> Iterator[core.JaxprEqn]:
    """Yield the equations that depend on `inputs`, with all those of a dependent branch or loop."""
    equations = find_dependent_equations(jaxpr, inputs)
    dependent_ids = {*map(id, inputs), *(id(v) for equation in equations for v in equation.outvars)}
    for equation in equations:
        if equation.primitive.name in (*CALL_PRIMITIVES, "custom_jvp_call", "custom_vjp_call"):
            callee = get_called_jaxpr(equation)
            pairs = zip(callee.invars, equation.invars, strict=True)
            parameters = [inner for inner, outer in pairs if id(outer) in dependent_ids]
            yield from _walk_dependent_equations(callee, parameters)
        else:
            yield from walk_equations([equation])


def _get_equation_epsilon(equation: core.JaxprEqn) -> float:
    if equation.primitive is lax.reduce_precision_p:
        return 2.0 ** -equation.params["mantissa_bits"]
    dtypes = [v.aval.dtype for v in equation.outvars if hasattr(v.aval, "dtype")]
    epsilons = [float(jnp.finfo(v).eps) for v in dtypes if jnp.issubdtype(v, jnp.floating)]
    precision = equation.params.get("precision", _HIGHEST)
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_algorithm and precision is not lax.DotAlgorithmPreset.DEFAULT:
        epsilons.append(_get_algorithm_epsilon(precision))
    elif jnp.float32 in dtypes and precision != _HIGHEST:
        epsilons.append(_PLATFORM_EPSILONS.get(get_platform(), _EPSILONS["TF32"]))
    return max(epsilons, default=0.0)


def _get_algorithm_epsilon(algorithm: Any) -> float:
    """Return the epsilon of a product with a `lax.DotAlgorithm` or a preset, on any platform."""
    if isinstance(algorithm, lax.DotAlgorithm):
        dtypes = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        epsilon = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        product_count = algorithm.num_primitive_operations
    else:
        epsilon = _EPSILONS.get(algorithm.name.partition("_")[0], 0.0)
        product_count = int(match[1]) if (match := re.search(r"_X(\d)$", algorithm.name)) else 1
    # With each operand split into n terms, an algorithm takes n (n + 1) / 2 to n^2 products.
    term_count = math.ceil(math.sqrt(product_count))
    return max(epsilon**term_count, float(jnp.finfo(algorithm.accumulation_type or float).eps))
