"""The implementations whose time and memory are compared, on a transformer with random tokens."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import dsbo_jax as dsbo

from ..timing import run_python_loop
from .plain import build_plain_solver
from .tasks import AGENT_COUNT, LOWER_STEPS, Task, build_synthetic_task
from .transformer import Transformer

# By approximate parameter count.
MODELS = {
    "12k": Transformer(block_count=1, width=16, sequence_length=16),
    "0.9m": Transformer(block_count=4, width=128, sequence_length=64),
    "9m": Transformer(block_count=5, width=384, sequence_length=64),
    "100m": Transformer(block_count=14, width=768, sequence_length=512),
}
PARTS = {
    "alignment": dsbo.hypergradients.GradientAlignment,
    "finite-difference": dsbo.hypergradients.FiniteDifference,
    "neumann": partial(dsbo.hypergradients.Neumann, term_count=3),
    "cg": partial(dsbo.hypergradients.ConjugateGradient, max_iterations=3),
    "unrolled": partial(dsbo.hypergradients.Unrolled, step_count=2),
}
DRIVERS = "solve", "Stepper"


class Variant(NamedTuple):
    """An implementation. `driver` is one of `DRIVERS`, or "plain"; with no `part`, x is fixed."""

    driver: str
    part: str | None = None
    batch_fraction: float = 1.0

    @property
    def name(self) -> str:
        if self.driver == "plain":
            return f"plain JAX, {self.part or 'AdamW alone'}"
        return f"{self.driver}, {self.part}, batch_fraction={self.batch_fraction:g}"


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, its precision, each agent's batch size, and further arguments of `Alternating`."""

    size: str
    batch_size: int
    agent_count: int = AGENT_COUNT
    use_bfloat16: bool = False
    use_cudnn: bool = False
    solver_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def model(self) -> Transformer:
        return MODELS[self.size]._replace(
            attention="cudnn" if self.use_cudnn else "xla",
            compute_dtype=jnp.bfloat16 if self.use_bfloat16 else jnp.float32,
        )

    @property
    def default_part(self) -> str:
        """The first of `PARTS` that works. cuDNN attention has no forward derivative."""
        return "finite-difference" if self.use_cudnn else "alignment"

    def list_baselines(self) -> list[Variant]:
        """Return AdamW alone and the bilevel method, both in plain JAX."""
        return [Variant("plain"), Variant("plain", self.default_part)]

    def build_task(self) -> Task:
        return build_synthetic_task(self.model, self.agent_count, self.batch_size)

    def build_runner(self, task: Task, variant: Variant) -> partial[Any]:
        """Return a function that runs a number of steps from the initial point.

        Its one bound argument holds all input arrays, so that `.func` can be compiled alone.
        """
        if variant.driver == "plain":
            derivatives = {None: None, "alignment": "forward", "finite-difference": "numerical"}
            return build_plain_solver(task, derivatives[variant.part])
        solver = dsbo.Alternating(
            task.build_upper_optimizer(),
            task.build_lower_optimizer(),
            hypergradient=PARTS[variant.part](batch_fraction=variant.batch_fraction),
            lower_steps=LOWER_STEPS,
            **self.solver_options,
        )
        problem, network, key = task.build_problem(), task.build_network(), jax.random.key(0)
        if variant.driver == "Stepper":
            return partial(_run_stepper, dsbo.Stepper(problem, network, solver, key=key))

        def run_solve(problem: dsbo.Problem, steps: int) -> tuple[Any, Any]:
            # The default would record each step of a run this short.
            solution = dsbo.solve(problem, network, solver, steps=steps, every=steps, key=key)
            return solution.x, solution.y

        return partial(run_solve, problem)


_step_in_place = jax.jit(dsbo.Stepper.step, donate_argnums=1)


def _run_stepper(stepper: dsbo.Stepper, steps: int) -> Any:
    return run_python_loop(partial(_step_in_place, stepper), stepper.init(), steps)
