"""The host synchronizations of a whole run of the default solver on an accelerator.

An accelerator synchronizes with the host at each branch, and at each condition of a loop whose trip
count is not static. This traces the jaxpr that `solve` gives an accelerator, evaluates it on the
default device, and counts those. It needs no accelerator, and measures no time.
"""

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import equinox as eqx
import jax
import numpy as np

import dsbo_jax as dsbo
from dsbo_jax.common.jaxprs import bind_equation, evaluate_jaxpr, get_called_jaxpr, walk_equations
from dsbo_jax.driver.plan import Plan
from dsbo_jax.driver.run import Run
from dsbo_jax.driver.scan import StepRange, run_segment

from ..timing import Rows
from .against_baseline import build_softmax

_MAX_STEPS, _RECORD_INTERVAL = 1000, 10


class SynchronizationCounter:
    """Evaluates a jaxpr, and counts its branches and loop conditions."""

    def __init__(self) -> None:
        self.count = 0

    def evaluate_jaxpr(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        return evaluate_jaxpr(jaxpr, arguments, self.apply_equation)

    def apply_equation(self, equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if not any(
            inner.primitive.name in ("cond", "while") for inner in walk_equations([equation])
        ):
            return bind_equation(equation, inputs)
        if name == "cond":
            self.count += 1
            return self.evaluate_jaxpr(params["branches"][int(inputs[0])], inputs[1:])
        if name == "while":
            return self.run_while(params, inputs)
        if name == "scan":
            return self.run_scan(equation, inputs)
        return self.evaluate_jaxpr(get_called_jaxpr(equation), inputs)

    def run_while(self, params: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        ends = np.cumsum([0, params["cond_nconsts"], params["body_nconsts"], len(inputs)])
        cond_constants, constants, carry = (inputs[a:b] for a, b in itertools.pairwise(ends))
        while True:
            self.count += 1
            if not self.evaluate_jaxpr(params["cond_jaxpr"], [*cond_constants, *carry])[0]:
                return carry
            carry = self.evaluate_jaxpr(params["body_jaxpr"], [*constants, *carry])

    def run_scan(self, equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run a scan that has no stacked outputs, like all scans of the driver."""
        body, carry_count = equation.params["jaxpr"], len(equation.outvars)
        is_unstacked = [
            np.shape(v) == aval.shape for v, aval in zip(inputs, body.in_avals, strict=True)
        ]
        end = sum(is_unstacked)
        constants, carry = inputs[: end - carry_count], inputs[end - carry_count : end]
        for index in range(equation.params["length"]):
            carry = self.evaluate_jaxpr(
                body, [*constants, *carry, *(v[index] for v in inputs[end:])]
            )
        return carry


def count_synchronizations(row_count: int = 100_000, feature_count: int = 784) -> Rows:
    """Return the number of synchronizations and of steps on the softmax workload."""
    workload = build_softmax(row_count, feature_count)
    problem, solver = workload.build_problem(), dsbo.SelfTuning(workload.tolerance)
    network = dsbo.networks.ring(workload.agent_count)
    steps = StepRange(0, _MAX_STEPS, _MAX_STEPS, _RECORD_INTERVAL, may_finish=True).to_arrays()
    with mock.patch("jax.default_backend", return_value="gpu"):
        run = Run.from_arguments(problem, network, solver, jax.random.key(0))
        with run.layout.enter_mesh():
            carry = eqx.filter_jit(Run.init_carry)(run)
            plan = Plan.from_run(run, carry.variables, _RECORD_INTERVAL)
            arrays, static = eqx.partition((carry, run, steps), eqx.is_array)

            def run_steps(arrays: Any) -> Any:
                result = run_segment(*eqx.combine(arrays, static), plan)[1]
                return result.converged, result.step

            jaxpr = jax.make_jaxpr(run_steps)(arrays)
    counter = SynchronizationCounter()
    converged, step = counter.evaluate_jaxpr(jaxpr, jax.tree.leaves(arrays))
    return [{"synchronizations": counter.count, "steps": int(step), "converged": bool(converged)}]
