"""The networks and solvers that the command accepts by name."""

import math
from collections.abc import Callable
from typing import Any

import optax

from .. import networks
from ..networks import Network
from ..schedules import PolynomialDecay, Schedule
from ..solvers import (
    CSOBA,
    DBSA,
    DSBO,
    DSGD,
    DSGDAGT,
    DSOBA,
    F2SA,
    MADSBO,
    MDBO,
    MEHA,
    SABA,
    SLDBO,
    SRBA,
    VRDBO,
    Alternating,
    Composed,
    DenseDSBO,
    Federated,
    FedNest,
    SelfTuning,
    SimFBO,
    Solver,
    Sparkle,
    exchanges,
    hypergradients,
)
from ..solvers.compressors import Quantise
from .tasks.task import Task

DENSE_DEPTH = 50
# These solve for y exactly, form its Hessian, or store a gradient for each row.
_CONVEX_ONLY_SOLVERS = "self-tuning", "dense", "saba"

# A factory takes the task, and the initial upper and lower step sizes.
SolverFactory = Callable[[Task, Any, Any], Solver]

NETWORKS: dict[str, Callable[..., Network]] = {
    builder.__name__.replace("_", "-"): builder
    for builder in (
        networks.ring,
        networks.complete,
        networks.star,
        networks.path,
        networks.torus,
        networks.exponential,
        networks.random,
        networks.one_peer_exponential,
        networks.base_two,
    )
}


def _build_schedules(upper: Any, lower: Any) -> tuple[Schedule, Schedule, Schedule]:
    """Return decaying schedules for alpha, gamma and beta, from the first two initial values."""
    return PolynomialDecay(upper), PolynomialDecay(lower), PolynomialDecay(0.1)


def _build_dense_solver(task: Task, upper: Any, lower: Any) -> Solver:
    convexity, smoothness = task.curvature
    depth = 1 if convexity == smoothness else DENSE_DEPTH
    return DenseDSBO(
        *_build_schedules(upper, lower), depth=depth, smoothness=smoothness, convexity=convexity
    )


def _build_alternating_solver(task: Task, upper: Any, lower: Any) -> Solver:
    upper_optimizer, lower_optimizer = map(optax.sgd, _build_schedules(upper, lower)[:2])
    return Alternating(upper_optimizer, lower_optimizer, hypergradient=hypergradients.Neumann(5))


def _make_factory(solver_class: Any, factor: float = 1, **options: Any) -> SolverFactory:
    """Return a factory of `solver_class` with `options`, and step sizes scaled by `factor`."""
    return lambda task, upper, lower: solver_class(
        *_build_schedules(factor * upper, factor * lower)[:2], **options
    )


SOLVERS: dict[str, SolverFactory] = {
    "self-tuning": lambda task, upper, lower: SelfTuning(),
    "alternating": _build_alternating_solver,
    "dsbo": lambda task, upper, lower: DSBO(*_build_schedules(upper, lower)),
    "sparkle": lambda task, upper, lower: Sparkle(*_build_schedules(upper, lower)),
    "extra": lambda task, upper, lower: Sparkle(*_build_schedules(upper, lower), "extra"),
    "tracking": lambda task, upper, lower: Sparkle(*_build_schedules(upper, lower), "tracking"),
    "d-soba": lambda task, upper, lower: DSOBA(*_build_schedules(upper, lower)),
    "sldbo": _make_factory(SLDBO, radius=1000),
    "ma-dsbo": lambda task, upper, lower: MADSBO(*_build_schedules(upper, lower)),
    "dsgda-gt": _make_factory(DSGDAGT),
    # Variance reduction needs no decay.
    "saba": lambda task, upper, lower: SABA(upper, lower),
    "srba": lambda task, upper, lower: SRBA(upper, lower),
    # The updates of these two are scaled by 0.1.
    "mdbo": _make_factory(MDBO, factor=10),
    "vrdbo": _make_factory(VRDBO, factor=10),
    "f2sa": _make_factory(F2SA),
    "meha": _make_factory(MEHA),
    "lead": _make_factory(Composed, exchange=exchanges.Lead(Quantise(2))),
    "beer": _make_factory(Composed, exchange=exchanges.Beer(Quantise(2))),
    "local": _make_factory(Composed, exchange=exchanges.Local(5)),
    "push-pull": _make_factory(Composed, exchange=exchanges.PushPull()),
    "simfbo": _make_factory(SimFBO),
    "c-soba": _make_factory(CSOBA),
    "fednest": lambda task, upper, lower: FedNest(
        *_build_schedules(upper, lower)[:2], task.curvature[1]
    ),
    "dense": _build_dense_solver,
    "federated": lambda task, upper, lower: Federated(DSBO(*_build_schedules(upper, lower))),
    "dbsa": lambda task, upper, lower: DBSA(PolynomialDecay(upper), lower),
    "dsgd": lambda task, upper, lower: DSGD(PolynomialDecay(upper)),
}


def compute_default_steps(solver: str, batches: int) -> int:
    """Return the number of steps in which `solver` uses about `batches` batches."""
    if solver.lower() == "fednest":
        # A step has 24 rounds of communication.
        return max(1, batches // 24)
    # The inner loops of these two grow linearly with the step.
    return math.isqrt(2 * batches) if solver.lower() in ("dbsa", "dsgd") else batches


def build_network(name: str, agents: int, seed: int) -> Network:
    """Build the network `name` with `agents` agents. Only "random" depends on `seed`."""
    builder = get_choice(NETWORKS, name, "network")
    return builder(agents, seed=seed) if builder is networks.random else builder(agents)


def build_solver(name: str, task: Task, steps: int | None = None) -> Solver:
    """Build the solver `name`, with the step sizes of `task`, for a run of `steps` steps."""
    if task.build_neural_solver and name == "alternating":
        return task.build_neural_solver(task.steps if steps is None else steps)
    if task.build_neural_solver and name in _CONVEX_ONLY_SOLVERS:
        raise ValueError(
            f"The solver {name} does not support a neural network as the lower level. Use "
            "alternating, or a single-loop solver such as dsbo."
        )
    return get_choice(SOLVERS, name, "solver")(task, task.upper_step, task.lower_step)


def get_choice(choices: dict[str, Any], name: str, kind: str) -> Any:
    """Return the entry of `choices` for `name`, in any letter case. `kind` names it in errors."""
    if name.lower() not in choices:
        raise ValueError(f"There is no {kind} {name!r}. Choose from {', '.join(choices)}.")
    return choices[name.lower()]
