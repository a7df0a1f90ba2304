"""Traversal and evaluation of jaxprs, one equation at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jaxtyping import Array, PyTree

# Computes the outputs of an equation from its inputs.
EquationRule = Callable[[core.JaxprEqn, Sequence[Any]], Sequence[Any]]
# The primitives that only call the one jaxpr among their parameters.
CALL_PRIMITIVES = "jit", "eval_jaxpr", "remat2"


def bind_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """Apply the primitive of `equation` to `inputs`, and return its outputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def evaluate_jaxpr(jaxpr: core.Jaxpr, arguments: Sequence[Any], rule: EquationRule) -> list[Any]:
    """Return the outputs of `jaxpr` for `arguments`, evaluating each equation with `rule`."""
    inputs = zip(jaxpr.all_invars, (*jaxpr.consts, *arguments), strict=True)
    return _evaluate_equations(jaxpr.eqns, dict(inputs), jaxpr.outvars, rule)


def walk_equations(equations: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Yield each of `equations`, and recursively those in its calls, branches and loops."""
    for equation in equations:
        yield equation
        for inner_jaxpr in core.jaxprs_in_params(equation.params):
            yield from walk_equations(inner_jaxpr.eqns)


def get_called_jaxpr(equation: core.JaxprEqn) -> core.Jaxpr:
    """Return the jaxpr that `equation` calls."""
    return next(iter(core.jaxprs_in_params(equation.params)))


def find_dependent_equations(jaxpr: core.Jaxpr, inputs: Iterable[Any]) -> list[core.JaxprEqn]:
    """Return the top-level equations of `jaxpr` that depend on any variable in `inputs`."""
    dependent_variables, result = set(inputs), []
    for equation in jaxpr.eqns:
        if not dependent_variables.isdisjoint(_drop_literals(equation.invars)):
            result.append(equation)
            dependent_variables.update(equation.outvars)
    return result


def hoist_invariants(function: Callable[[PyTree], Array], y: PyTree) -> tuple[Any, list[Any]]:
    """Evaluate the part of `function` that does not depend on its argument, which is like `y`.

    Returns:
        `(finish, invariants)`, where `finish(invariants, y)` equals `function(y)`.
    """
    jaxpr = jax.make_jaxpr(function)(y)
    dependent = find_dependent_equations(jaxpr, jaxpr.invars)
    dependent_ids = set(map(id, dependent))
    independent = [equation for equation in jaxpr.eqns if id(equation) not in dependent_ids]
    varying = {*jaxpr.invars, *(v for equation in dependent for v in equation.outvars)}
    operands = [*(v for equation in dependent for v in equation.invars), *jaxpr.outvars]
    hoisted = [v for v in dict.fromkeys(_drop_literals(operands)) if v not in varying]

    def finish_evaluation(invariants: list[Any], y: PyTree) -> Array:
        inputs = zip((*hoisted, *jaxpr.invars), (*invariants, *jax.tree.leaves(y)), strict=True)
        return _evaluate_equations(dependent, dict(inputs), jaxpr.outvars)[0]

    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    return finish_evaluation, _evaluate_equations(independent, constants, hoisted)


def _drop_literals(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _evaluate_equations(
    equations: list[core.JaxprEqn],
    values: dict[Any, Any],
    outputs: Sequence[Any],
    rule: EquationRule = bind_equation,
) -> list[Any]:
    def read_atoms(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in equations:
        results = rule(equation, read_atoms(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read_atoms(outputs)
