"""The other solvers and a large sweep, each beside its plain version."""

from collections.abc import Callable
from functools import partial

import jax

import dsbo_jax as dsbo

from . import plain
from .comparison import Comparison
from .default import against_baseline
from .features import compare_sweep
from .neural import runners
from .steps import SETTINGS, compare_with_scans
from .workloads import ALPHA, GAMMA, Size, build_workload, select_by_size


def compare_exact_diffusion(name: str, l1_weight: float | None, size: Size) -> Comparison:
    """Compare a step of `Composed` on the workload `name`, with an optional L1 `lower_prox`."""
    workload, settings = build_workload(name, size), SETTINGS[name]
    if l1_weight is not None:
        workload = workload._replace(lower_prox=dsbo.prox.L1(l1_weight))
    return compare_with_scans(
        workload,
        settings.get_step_count(size),
        plain.list_variants(workload.agent_count, settings.unroll, tries_all=False),
        plain.ExactDiffusion(l1_weight),
        solver=dsbo.Composed(ALPHA, GAMMA),
        every=settings.every,
    )


def compare_alternating(size: Size) -> Comparison:
    """Compare a step on a transformer with that of a scan which has no drift correction."""
    model, steps = select_by_size(size, ("12k", 5), ("0.9m", 10), ("9m", 100))
    workload = runners.Workload(model, batch_size=8)
    task = workload.build_task()
    run_solve, run_scan = (
        partial(workload.build_runner(task, runners.Variant(driver, "alignment")), steps)
        for driver in ("solve", "plain")
    )
    return Comparison.from_first_calls(run_solve, {"AdamW scan": run_scan}, steps=steps, target=1.0)


def compare_default(
    build: Callable[..., against_baseline.Workload], arguments: tuple[tuple, ...], size: Size
) -> Comparison:
    """Compare the time to the solution. `arguments` has those of `build` for each size."""
    workload = build(*select_by_size(size, *arguments))
    problem, network = workload.build_problem(), dsbo.networks.ring(workload.agent_count)
    options = {"key": jax.random.key(0), "tolerance": workload.tolerance}
    run_solve = partial(dsbo.solve, problem, network, **options)
    run_baseline = against_baseline.build_baseline(workload)
    solution, result = run_solve(), run_baseline()
    # A time means nothing if the solver stopped at a wrong point, so the row shows both values.
    values = against_baseline.compute_reference_values(workload, [solution.x, result.x])
    details = f"F {values[0]:.6f} against {values[1]:.6f}, converged {bool(solution.converged)}"
    return Comparison(lambda: run_solve().x, {"L-BFGS-B": run_baseline}, details=details)


def compare_many_runs(size: Size) -> Comparison:
    run_count, steps = select_by_size(size, (2, 10), (256, 1000), (256, 1000))
    return compare_sweep(build_workload("small", size), size, run_count, steps)


CASES = {
    "exact-diffusion-small": partial(compare_exact_diffusion, "small", None),
    "exact-diffusion-wide": partial(compare_exact_diffusion, "wide", None),
    "lower-prox-wide": partial(compare_exact_diffusion, "wide", 3e-3),
    "alternating": compare_alternating,
    "default-ridge": partial(compare_default, against_baseline.build_ridge, ((), (), ())),
    "default-softmax": partial(
        compare_default, against_baseline.build_softmax, ((200, 8, 3), (10_000, 200), ())
    ),
    "default-million": partial(
        compare_default, against_baseline.build_million, ((2000,), (100_000,), ())
    ),
    "sweep-256": compare_many_runs,
}
