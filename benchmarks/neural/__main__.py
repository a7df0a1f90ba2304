"""Measure `Alternating` beside plain JAX and Betty. docs/performance.md describes the sections."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from ..machine import describe_machine, run_in_subprocess
from ..tables import report_table
from ..timing import Rows
from . import quality
from .against_betty import compare_with_betty
from .peak_memory import compare_memory
from .runners import DRIVERS, MODELS, PARTS, Variant, Workload
from .step_time import time_variants
from .tasks import AGENT_COUNT, LOWER_STEPS


def parse_step_count(text: str) -> int:
    if (steps := int(text)) <= 0 or steps % LOWER_STEPS:
        raise argparse.ArgumentTypeError(f"{steps} is not a positive multiple of {LOWER_STEPS}")
    return steps


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neural", description=__doc__)
    sections = parser.add_subparsers(dest="section", required=True)

    def add_section(name: str, description: str, steps: int | None) -> Any:
        section = sections.add_parser(
            name, help=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        add = section.add_argument
        add("--out", type=Path, default="results/benchmarks", help="The output directory.")
        add("--steps", type=parse_step_count, default=steps, help="The steps of y in a run.")
        return add

    add = add_section("quality", "Test scores after whole runs, which accumulate in --out.", None)
    add("--tasks", nargs="+", choices=quality.TASKS, default=quality.TASKS)
    add(
        "--methods",
        nargs="*",
        choices=quality.METHODS,
        default=quality.METHODS,
        help="With no value, only print the table of earlier runs.",
    )
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="The seeds of the batches.")
    add(
        "--images",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="The directory of Fashion-MNIST's IDX files.",
    )

    for name, description, size, steps in (
        ("step", "The time of a step, over AdamW alone.", "0.9m", 20),
        ("betty", "Steps per second with one agent, over Betty's.", "0.9m", 20),
        ("memory", "Peak memory, over AdamW alone.", "9m", 10),
    ):
        add = add_section(name, description, steps)
        add("--size", choices=MODELS, default=size, help="The transformer's parameter count.")
        add("--batch-size", type=int, default=32 if name == "betty" else 8, help="Per agent.")
        add("--bfloat16", action="store_true", help="Compute in bfloat16.")
        add("--cudnn", action="store_true", help="Use cuDNN attention. It implies --bfloat16.")
        add("--parts", nargs="+", choices=PARTS, help="None is plain JAX's part; in step, all.")
        add(
            "--solver-options",
            type=json.loads,
            default={},
            help="""Arguments of Alternating as JSON, such as '{"drift_correction": 0}'.""",
        )
        fractions = [1.0, 0.25] if name == "step" else [1.0]
        add("--fractions", nargs="+", type=float, default=fractions, help="Each batch_fraction.")
        if name != "memory":
            drivers = DRIVERS if name == "step" else ["solve"]
            add("--drivers", nargs="+", choices=DRIVERS, default=drivers, help="The entry points.")
            add("--repeats", type=int, default=5, help="The timed runs of each implementation.")
        if name == "betty":
            add("--python", default=sys.executable, help="An interpreter that has betty-ml.")
            add("--torch-compile", action="store_true", help="Compile Betty's model.")
    return parser


def measure_quality(options: argparse.Namespace) -> Rows:
    log_path = options.out / "neural-quality-runs.jsonl"
    if options.methods:
        quality.append_runs(
            log_path, options.tasks, options.methods, options.seeds, options.steps, options.images
        )
    return quality.summarize_log(log_path, options.steps)


def measure_cost(options: argparse.Namespace, workload: Workload) -> Rows:
    use_all_parts = options.section == "step" and not workload.use_cudnn
    parts = options.parts or (PARTS if use_all_parts else [workload.default_part])
    drivers = getattr(options, "drivers", ["solve"])
    variants = [
        Variant(driver, part, fraction)
        for part, fraction, driver in itertools.product(parts, options.fractions, drivers)
    ]
    if options.section == "memory":
        return compare_memory(workload, variants, options.steps)
    arguments = workload, variants, options.steps, options.repeats
    if options.section == "step":
        return time_variants(*arguments)
    return compare_with_betty(*arguments, options.python, options.torch_compile)


def main() -> None:
    options = build_parser().parse_args()
    if options.section == "betty":
        # PyTorch shares the GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    options.out.mkdir(parents=True, exist_ok=True)
    # In the section "memory", only the child processes may use the device.
    is_device_owner = options.section != "memory"
    context = describe_machine() if is_device_owner else run_in_subprocess(describe_machine)
    name = f"neural-{options.section}"
    if options.section != "quality":
        workload = Workload(
            options.size,
            options.batch_size,
            agent_count=1 if options.section == "betty" else AGENT_COUNT,
            use_bfloat16=options.bfloat16 or options.cudnn,
            use_cudnn=options.cudnn,
            solver_options=options.solver_options,
        )
        context |= dataclasses.asdict(workload) | {"steps": options.steps}
        name += f"-{workload.size}{'-bfloat16' * workload.use_bfloat16}{'-cudnn' * options.cudnn}"
    print(", ".join(f"{key}: {value}" for key, value in context.items()), flush=True)
    is_quality = options.section == "quality"
    rows = measure_quality(options) if is_quality else measure_cost(options, workload)
    report_table(name, rows, context, options.out, significant_digits=4)
    sys.exit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
