"""How the cost of a step depends on the solver and the problem's sizes."""

import optax

import dsbo_jax as dsbo

from .timing import Rows, time_runners
from .workloads import ALPHA, BETA, GAMMA, build_logistic

SMALL, STEP_SIZES = build_logistic(), (ALPHA, GAMMA, BETA)
# The parameter of `build_logistic` behind each size in the results.
_FIELDS = {"agents": "agent_count", "batch": "batch_size", "features": "feature_count"}


def _build_dense_dsbo(depth: int) -> dsbo.Solver:
    return dsbo.DenseDSBO(*STEP_SIZES, depth=depth, smoothness=2, convexity=1)


def time_solvers() -> Rows:
    """Time a step of each solver on "small". Those of DBSA and DSGD are means over 300 steps."""
    solvers = {
        "DSBO": dsbo.DSBO(*STEP_SIZES),
        "Sparkle": dsbo.Sparkle(*STEP_SIZES),
        "Sparkle, EXTRA": dsbo.Sparkle(*STEP_SIZES, "extra"),
        "Sparkle, tracking": dsbo.Sparkle(*STEP_SIZES, "tracking"),
        "DSOBA": dsbo.DSOBA(*STEP_SIZES),
        "SLDBO": dsbo.SLDBO(ALPHA, GAMMA, radius=10),
        "MADSBO": dsbo.MADSBO(*STEP_SIZES),
        "DSGDAGT": dsbo.DSGDAGT(ALPHA, GAMMA),
        "WithOptax, Adam": dsbo.WithOptax(optax.adam(1e-3), GAMMA),
        "Federated": dsbo.Federated(dsbo.DSBO(*STEP_SIZES)),
        "DenseDSBO, depth 10": _build_dense_dsbo(10),
    }
    runners = {name: SMALL.build_solve_runner(solver) for name, solver in solvers.items()}
    # DSGD needs the identity as the lower Hessian, so it gets another problem of the same size.
    problem = dsbo.problems.policy_evaluation(*dsbo.problems.random_chain(20, 14, 14)).problem
    # The inner loops of these two solvers grow with the step.
    double_loop_runners = {
        "DBSA": SMALL.build_solve_runner(dsbo.DBSA(ALPHA, GAMMA)),
        "DSGD, on policy evaluation": SMALL.build_solve_runner(dsbo.DSGD(0.01), problem=problem),
    }
    return time_runners(runners, call_seconds=0.4) + time_runners(double_loop_runners, steps=300)


def time_sizes() -> Rows:
    """Time a step while one size of "small" varies, for DSBO and for DenseDSBO."""
    series = [
        ("DSBO", "agents", [4, 64, 1024, 16384]),
        ("DSBO", "batch", [1, 8, 64, 512]),
        ("DSBO", "features", [1, 4, 16, 64, 1024, 16384]),
        ("DenseDSBO, depth 1", "features", [1, 4, 16, 64]),
        ("DenseDSBO", "depth", [1, 8, 64, 200]),
    ]
    rows = []
    for name, size, values in series:
        for value in values:
            if size == "depth":
                runner = SMALL.build_solve_runner(_build_dense_dsbo(value))
            else:
                workload = build_logistic(**{_FIELDS[size]: value})
                solver = None if name == "DSBO" else _build_dense_dsbo(1)
                runner = workload.build_solve_runner(solver)
            (row,) = time_runners({name: runner}, call_seconds=0.2, repeat_count=3)
            rows.append({"size": size, "value": value, **row})
    return rows
