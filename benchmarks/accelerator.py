"""Report the numerical tests, the ordinary problems and the timings on a GPU or TPU."""

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

from .cases import CASES, READY_LINE
from .machine import describe_machine, run_in_subprocess
from .workloads import Size

TEST_FILES = (
    "tests/solvers/self_tuning/test_solver.py",
    "tests/solvers/self_tuning/test_convergence_test.py",
    "tests/driver/test_accelerator.py",
    "tests/solvers/test_known_solutions.py",
    "tests/solvers/test_paper_algorithms.py",
    "tests/networks/test_mixing.py",
    "tests/bilevel/data/test_sparse.py",
)
PYTEST_COMMAND = (
    "pytest -q --tb=short --no-summary -p no:cacheprovider -p benchmarks.immediate_failures"
)
_COMMAND_BUFFER_FLAG = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
)
_SHARD_COUNT, _TIMING_JOB_COUNT = 4, 13
# The seconds after which the whole check, and one job's exclusive use of the device, are ended.
_TIMEOUT, _EXCLUSIVE_TIMEOUT = 560, 100
_POLL_INTERVAL_SECONDS = 0.25


@dataclasses.dataclass
class Job:
    """A run of `python -m command` in its own process group, with its output in `log_path`."""

    command: str
    xla_flags: str = ""
    status: str = "not started"
    process: subprocess.Popen | None = None
    log_path: Path | None = None

    @property
    def title(self) -> str:
        command = self.command.replace(PYTEST_COMMAND, "pytest")
        return f"`{command}`{f' with `{self.xla_flags}`' * bool(self.xla_flags)}: {self.status}"

    def read_output(self) -> str:
        return self.log_path.read_text("utf-8", errors="replace").strip() if self.log_path else ""

    def start(self, log_path: Path) -> None:
        # Several processes share the device, and the tests use the compiler's default flags.
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
        environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {self.xla_flags}".strip()
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", *self.command.split()],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.status, self.log_path = "running", log_path

    def send_signal(self, number: int) -> None:
        """Send a signal to the job's processes, unless the job has ended."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def finish(self, timeout: float = 0) -> None:
        """Close the job's input, wait up to `timeout` seconds for its end, and then kill it."""
        self.process.stdin.close()
        try:
            self.status = "failed" if self.process.wait(max(0, timeout)) else "passed"
        except subprocess.TimeoutExpired:
            self.send_signal(signal.SIGKILL)
            self.process.wait()
            self.status = "timed out"
        lines = self.read_output().splitlines()
        rows = [line for line in lines if line.startswith("case=")]
        print(
            self.title, *rows if self.status == "passed" else lines[-15:], sep="\n    ", flush=True
        )


def list_jobs(size: str, is_selected: Callable[[str], bool]) -> list[Job]:
    """Return the timing jobs, among which the cases are distributed, and then the checks."""
    timing_command, names = f"benchmarks.cases {size}", list(filter(is_selected, CASES))
    groups = filter(None, (names[index::_TIMING_JOB_COUNT] for index in range(_TIMING_JOB_COUNT)))
    jobs = [Job(" ".join([timing_command, *group])) for group in groups]
    # Command buffers may crash a process, so they get their own.
    if buffered_names := [name for name in ("small", "wide", "conv") if name in names]:
        jobs.append(Job(" ".join([timing_command, *buffered_names]), _COMMAND_BUFFER_FLAG))
    check_commands = [
        *(f"benchmarks.default.outcomes {index} {_SHARD_COUNT}" for index in range(_SHARD_COUNT)),
        *(f"{PYTEST_COMMAND} {path}" for path in TEST_FILES),
    ]
    return jobs + list(map(Job, filter(is_selected, check_commands)))


def run_jobs(
    jobs: list[Job],
    log_directory: Path,
    max_job_count: int,
    deadline: float,
    report: Callable[[], object],
) -> None:
    """Run `jobs` in parallel until `time.monotonic()` reaches `deadline`, and often call `report`.

    When a job prints `READY_LINE`, all others are suspended until it ends, so it is timed alone.
    """
    pending = list(enumerate(jobs))

    def list_running() -> list[Job]:
        return [job for job in jobs if job.status == "running"]

    try:
        while (pending or list_running()) and time.monotonic() < deadline:
            while pending and len(list_running()) < max_job_count:
                index, job = pending.pop(0)
                job.start(log_directory / f"{index}.log")
            for job in list_running():
                if job.process.poll() is not None:
                    job.finish()
                elif READY_LINE in job.read_output():
                    others = [other for other in list_running() if other is not job]
                    for other in others:
                        other.send_signal(signal.SIGSTOP)
                    job.finish(min(_EXCLUSIVE_TIMEOUT, deadline - time.monotonic()))
                    report()
                    for other in others:
                        other.send_signal(signal.SIGCONT)
            report()
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        for job in list_running():
            job.finish()


def write_report(path: Path, description: str, jobs: list[Job]) -> str:
    """Replace the file `path` atomically with the output of `jobs` so far. Return its heading."""
    summary = f"{sum(job.status == 'passed' for job in jobs)} of {len(jobs)} parts passed"
    sections = [f"## {job.title}\n\n```\n{job.read_output()}\n```\n" for job in jobs]
    partial_path = path.with_name(f"{path.name}.partial")
    partial_path.write_text("\n".join([f"# {summary}\n\n{description}\n", *sections]), "utf-8")
    partial_path.replace(path)
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/accelerator-check.md"))
    parser.add_argument("--allow-cpu", action="store_true", help="Run even with no accelerator.")
    parser.add_argument("--size", choices=get_args(Size), default="full")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        help="Cases, or substrings of cases and checks.",
    )
    options, start_time = parser.parse_args(), time.monotonic()
    machine = run_in_subprocess(describe_machine)
    if machine["platform"] == "cpu" and not options.allow_cpu:
        parser.exit(1, "JAX sees no GPU or TPU. Pass --allow-cpu to run on the CPU.\n")

    description = ", ".join(f"{name}: {value}" for name, value in machine.items())
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def is_selected(name: str) -> bool:
        return any(text == name if text in CASES else text in name for text in options.only)

    jobs = list_jobs(options.size, is_selected)
    if not jobs:
        parser.error(f"--only {options.only} matches no case and no check.")
    report = partial(write_report, options.out, description, jobs)
    # A job mostly compiles or waits. A TPU serves only one process.
    max_job_count = 1 if machine["platform"] == "tpu" else 2 * os.cpu_count()
    with tempfile.TemporaryDirectory() as directory:
        run_jobs(jobs, Path(directory), max_job_count, start_time + _TIMEOUT, report)
        summary = f"{report()} in {time.monotonic() - start_time:.0f} s"
    has_failure = any(job.status != "passed" for job in jobs)
    parser.exit(has_failure, f"{summary}. The report is {options.out}.\n")


if __name__ == "__main__":
    main()
