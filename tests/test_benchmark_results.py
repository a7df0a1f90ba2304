"""The baselines are correct, and the benchmarks report what was measured."""

import json
import signal
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import comparison, plain
from benchmarks.accelerator import PYTEST_COMMAND, Job, run_jobs, write_report
from benchmarks.cases import READY_LINE
from benchmarks.hlo import HloModule
from benchmarks.limits import count_product_flops
from benchmarks.neural.plain import build_plain_solver
from benchmarks.neural.quality import summarize_log
from benchmarks.neural.tasks import Task
from benchmarks.steps import compare_with_scans
from benchmarks.workloads import build_logistic


@pytest.mark.parametrize(("derivative", "expected_x"), [("forward", 0.5), (None, 0.0)])
def test_plain_solver_reaches_the_closed_form(derivative, expected_x):
    # y*(x) is x plus the offset 0.1, and the mean target of y is 0.6.
    offsets = np.full((4, 1), 0.1, np.float32)
    targets = np.float32([0.0, 0.3, 0.9, 1.2]).reshape(4, 1)
    task = Task(
        lambda x, y, batch: ((y - batch[0]) ** 2).sum() / 2,
        lambda x, y, batch: ((y - x - batch[0]) ** 2).sum() / 2,
        x0=np.zeros(1, np.float32),
        y0=np.zeros(1, np.float32),
        validation=(targets,),
        training=(offsets,),
        batch_size=1,
        steps=2000,
        upper_learning_rate=0.01,
        lower_learning_rate=0.02,
    )
    x, y = build_plain_solver(task, derivative)(task.steps)
    np.testing.assert_allclose([x[0], y[0]], [expected_x, expected_x + 0.1], atol=0.01)


def summarize_runs(path, *runs):
    defaults = {"task": "mixture", "seed": 0, "steps": 1500, "steps_option": None}
    path.write_text("".join(json.dumps(defaults | run) + "\n" for run in runs))
    return {(row["method"], row["measure"]): row for row in summarize_log(path, None)}


@pytest.mark.parametrize(("loss", "status"), [(2.03, "met"), (2.05, "MISSED"), (np.nan, "MISSED")])
def test_quality_compares_the_last_runs_with_equal_seeds(tmp_path, loss, status):
    row = summarize_runs(
        tmp_path / "runs.jsonl",
        {"method": "plain", "test_loss": 2.0},
        {"method": "plain", "test_loss": 9.0, "seed": 1},
        {"method": "alternating", "test_loss": 1.0},
        {"method": "alternating", "test_loss": loss},
        {"method": "alternating", "test_loss": 5.0, "steps_option": 10},
    )["alternating", "test_loss"]
    assert (row["target"], row["status"]) == ("<= 2.04", f"{status} on 1 of 3 seeds")


def test_low_communication_ignores_runs_with_earlier_settings(tmp_path):
    run = {"method": "low-communication", "test_loss": 1.9}
    rows = summarize_runs(
        tmp_path / "runs.jsonl",
        {"method": "alternating", "test_loss": 1.8, "bits_sent": 900},
        run | {"bits_sent": 1, "settings": "earlier", "seed": 1},
        run | {"bits_sent": 10, "settings": "current"},
    )
    row = rows["low-communication", "bit_reduction"]
    assert (row["mean"], row["status"]) == (90, "MISSED")
    assert rows["alternating", "test_loss"]["status"] == "needs plain with the same seeds"


@pytest.fixture
def module_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_accelerator_report_keeps_the_tracebacks_of_an_aborted_run(module_directory):
    (module_directory / "test_example.py").write_text(
        "import os\ndef test_failure(): raise KeyError(6 * 7)\ndef test_abort(): os._exit(1)\n"
    )
    jobs = [Job(f"{PYTEST_COMMAND} test_example.py") for _ in range(2)]
    path = module_directory / "report.md"
    run_jobs(
        jobs[:1], module_directory, 1, time.monotonic() + 300, partial(write_report, path, "", jobs)
    )
    report = path.read_text()
    assert report.startswith("# 0 of 2 parts passed")
    assert "KeyError: 42" in report
    assert "`pytest test_example.py`: not started" in report


@pytest.mark.skipif(sys.platform != "linux", reason="The timed job reads /proc.")
def test_other_jobs_are_suspended_only_while_one_is_timed(module_directory):
    (module_directory / "check.py").write_text(
        "import os, time\n"
        "os.symlink(f'/proc/{os.getpid()}/status', 'status')\n"
        "while not os.path.exists('timed'): time.sleep(0.01)\n"
    )
    (module_directory / "timing.py").write_text(
        "import os, sys, time\n"
        "while not os.path.exists('status'): time.sleep(0.01)\n"
        f"print({READY_LINE!r}); sys.stdin.read()\n"
        "while '(stopped)' not in open('status').read(): time.sleep(0.01)\n"
        "os.mkdir('timed')\n"
    )
    jobs = [Job("check"), Job("timing")]
    run_jobs(jobs, module_directory, 2, time.monotonic() + 60, lambda: None)
    assert [job.status for job in jobs] == ["passed", "passed"]


def test_jobs_are_killed_at_the_deadline(module_directory):
    (module_directory / "endless.py").write_text("import signal; signal.pause()")
    jobs = [Job("endless"), Job("endless")]
    run_jobs(jobs, module_directory, 1, time.monotonic() + 0.5, lambda: None)
    assert [job.status for job in jobs] == ["timed out", "not started"]
    assert jobs[0].process.returncode == -signal.SIGKILL


def test_plain_scans_match_solve_and_a_wrong_rule_is_rejected(monkeypatch):
    arguments = build_logistic(agent_count=4, feature_count=3), 100
    variants = [plain.Variant(uses_roll=True), plain.Variant(uses_roll=False, draws_ahead=False)]
    assert len(compare_with_scans(*arguments, variants, plain.DSBO()).baselines) == 2
    monkeypatch.setattr(plain, "GAMMA", 1.1 * plain.GAMMA)
    with pytest.raises(AssertionError, match="differs by"):
        compare_with_scans(*arguments, variants[:1], plain.DSBO())


def test_comparison_reports_the_fastest_baseline(monkeypatch):
    monkeypatch.setattr(comparison, "measure_seconds", lambda call: call())
    baselines = {"slow": lambda: 9.0, "fast": lambda: 3.0, "close": lambda: 3.3}
    row = comparison.Comparison(lambda: 2.0, baselines, steps=10, target=1.6).measure_row("cpu")
    assert (row["baseline"], row["status"]) == ("fast", "MISSED")
    assert (row["library_us"], row["speedup"]) == pytest.approx((2e5, 1.5))


def test_product_flops_match_the_formulas():
    def apply_layers(images, kernel, weights):
        return jax.lax.conv(images, kernel, (1, 1), "VALID").reshape(2, -1) @ weights

    arguments = np.zeros((2, 3, 6, 6)), np.zeros((5, 3, 3, 3)), np.zeros((5 * 4 * 4, 7))
    assert count_product_flops(apply_layers, *arguments) == 2 * (2 * 80 * 27) + 2 * (2 * 80 * 7)


def test_hlo_counts_multiply_by_the_trip_count():
    text = """
%body (p: f32[256]) -> f32[256] {
  %p = f32[256]{0} parameter(0)
  %scale = f32[] constant(2)
  %sent = (f32[256]{0}, f32[256]{0}) collective-permute-start(%p), channel_id=1
  %scaled = bf16[256]{0} fusion(%p, %scale), kind=kLoop
  %received = f32[256]{0} collective-permute-done(%sent)
  ROOT %sum = f32[256]{0} fusion(%scaled, %received), kind=kLoop
}
ENTRY %main (q: f32[256]) -> f32[256] {
  %q = f32[256]{0} parameter(0)
  ROOT %loop = f32[256]{0} while(%q), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}"""
    assert +HloModule(text, min_array_bytes=100).count_operations("main") == {
        "launches": 6,
        "overlapped_launches": 3,
        "bytes": 3 * ((1024 + 512) + (512 + 1024 + 1024)),
        "exchanges": 3,
        ("collective-permute", 1024): 3,
    }
