"""A call of the library beside its baselines, and the row that reports their times."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from .limits import measure_bandwidth, measure_matmul_rate
from .targets import compare_with_target
from .timing import measure_seconds
from .workloads import Size, select_by_size

Call = Callable[[], Any]

# A baseline whose first timed call is this much slower than the fastest is not timed again.
_MAX_SLOWDOWN, _MAX_CANDIDATE_COUNT = 1.3, 3
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 5, 101


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Calls that do the same job. They are already compiled.

    Attributes:
        library: The library's call.
        baselines: The plain versions, or a lower bound, by name.
        steps: The steps in a call, if times are reported per step.
        target: The smallest acceptable speedup on two CPU cores.
        max_seconds: The longest acceptable call of the library on two CPU cores.
        step_bytes: The bytes that a step must read and write, if it is large.
        step_flops: The flops in such a step's matrix products and convolutions.
        details: Text for the row.
    """

    library: Call
    baselines: dict[str, Call]
    steps: int = 1
    target: float | None = None
    max_seconds: float | None = None
    step_bytes: int = 0
    step_flops: int = 0
    details: str = ""

    @classmethod
    def from_first_calls(cls, library: Call, baselines: dict[str, Call], **options: Any) -> Self:
        """Return the comparison of calls that are not yet compiled."""
        jax.block_until_ready([call() for call in (library, *baselines.values())])
        return cls(library, baselines, **options)

    def measure_row(self, size: Size) -> dict[str, Any]:
        """Return the median times of interleaved calls, for the library and the best baseline.

        `spread` is the interquartile range of the speedup over the rounds, relative to its median.
        """
        calls = {"": self.library} | self.baselines
        seconds = {name: [measure_seconds(call)] for name, call in calls.items()}
        max_seconds = _MAX_SLOWDOWN * min(seconds[name][0] for name in self.baselines)
        candidates = [name for name in self.baselines if seconds[name][0] <= max_seconds]
        candidates = sorted(candidates, key=seconds.__getitem__)[:_MAX_CANDIDATE_COUNT]
        total_seconds = select_by_size(size, tiny=0.0, cpu=4.0, full=1.0)
        round_count = total_seconds / sum(seconds[n][0] for n in ["", *candidates])
        for _ in range(int(np.clip(round_count, _MIN_ROUND_COUNT, _MAX_ROUND_COUNT)) - 1):
            for name in ["", *candidates]:
                seconds[name].append(measure_seconds(calls[name]))
        best = min(candidates, key=lambda name: np.median(seconds[name]))
        library_us, baseline_us = (1e6 * np.median(seconds[n]) / self.steps for n in ("", best))
        low, median, high = np.quantile(np.divide(seconds[best], seconds[""]), [0.25, 0.5, 0.75])
        unit = "step" if self.steps > 1 else "call"
        row = {"unit": unit, "library_us": library_us, "baseline_us": baseline_us}
        row |= {"speedup": baseline_us / library_us, "spread": (high - low) / median}
        if size == "cpu" and self.target:
            row |= compare_with_target(row["speedup"], ">=", self.target)
        if size == "cpu" and self.max_seconds:
            row |= compare_with_target(library_us, "<=", 1e6 * self.max_seconds)
        if self.step_bytes:
            row["bandwidth_fraction"] = 1e6 * self.step_bytes / library_us / measure_bandwidth()
        if self.step_flops:
            row["matmul_fraction"] = 1e6 * self.step_flops / library_us / measure_matmul_rate()
        return row | {"baseline": best} | ({"details": self.details} if self.details else {})
