"""Reading a checkpoint of format 1 through the interface of the current format."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...common.costs import COSTS
from ...common.vectors import Vector
from .contents import Checkpoint
from .directory import Arrays, CheckpointDirectory, Metadata

_STORED_COSTS = "samples", "hvps", "rounds", "floats_sent"


class Format1(Checkpoint):
    """Format 1 names a state's arrays by their paths, counts no bits, and stores no answer.

    Its default solver had another state, of which only the answer can be used.
    """

    def __init__(self, directory: CheckpointDirectory, step: int, metadata: Metadata):
        identity = dict(metadata["identity"])
        entries = re.findall(r"[( ]([^ (]+): ([^ ]+\[[\d, ]*\])", identity["the variables"])
        paths, signatures = zip(*entries, strict=True)
        self._names = ["-".join(re.findall(r"\w+", path)) for path in paths]
        self._float_bits = 64 if signatures[0].startswith("float64") else 32
        self._agent_count = identity["the number of agents"]
        # Every agent sent the same amount, over its own link or over the server's.
        self._link_count = 1 if identity["the solver"] == "Federated" else self._agent_count
        self._is_default = identity["the solver"] == "SelfTuning"

        columns = re.findall(r"(?:^|\], )\[(['\"])(.*?)\1\]", identity["the metrics"])
        identity["the variables"] = ", ".join(signatures)
        for cost in COSTS:
            identity["the metrics"] = identity["the metrics"].replace(f"['{cost}'][], ", "")
        if self._is_default:
            del identity["the variables"]
        migrated = {
            "identity": identity,
            "traces": {},
            "converged": None,
            "spent": self._add_bits(dict(zip(_STORED_COSTS, metadata["spent"], strict=True))),
            "scales": None if self._is_default else metadata["watch"]["scales"],
            "columns": [*dict.fromkeys(name for _, name in columns), *COSTS[len(_STORED_COSTS) :]],
        }
        super().__init__(directory, step, migrated)

    def get_identity(self, current: dict[str, Any]) -> dict[str, Any]:
        # Entries that format 1 does not store are assumed to match.
        return current | self.metadata["identity"]

    def read_history(self) -> Arrays:
        return self._add_bits(super().read_history())

    def read_answer(self) -> list[tuple[list[Any], np.ndarray]]:
        return [
            ([index] if vector.private is None else [index, part], getattr(vector, part))
            for index, vector in enumerate(self._read_point())
            for part in ("shared", "private")
            if getattr(vector, part) is not None
        ]

    def read_variables(self, like: Any, restart: Callable[..., Any]) -> Any:
        if self._is_default:
            return restart(*self._read_point())
        return self._read_like(like, self._names)

    def _add_bits(self, counts: dict[str, Any]) -> dict[str, Any]:
        bits = self._float_bits * counts["floats_sent"]
        return counts | {"bits_sent": bits, "busiest_link_bits": bits // self._link_count}

    def _read_point(self) -> list[Vector]:
        """Return the answer as flat vectors."""
        stored = self.directory.read_arrays(self.step, "variables")
        stored = {name: array[: self._agent_count] for name, array in stored.items()}

        def compute_rows(index: int, part: str) -> Any:
            last = stored.get(f"{'xy'[index]}-{part}")
            if last is None or not self._is_default:
                return last
            # The answer of that default solver was its mean over the last two epochs.
            current, previous = (
                stored[f"late-{n}-{index}-{part}"] for n in ("current", "previous")
            )
            previous_count = stored["late-previous_readings"][:, None]
            total_count = np.maximum(previous_count + stored["late-readings"][:, None], 1)
            return current + previous_count / total_count * (previous - current)

        parts = [(compute_rows(n, "shared"), compute_rows(n, "private")) for n in range(2)]
        return [Vector(None if v is None else v.mean(0), private) for v, private in parts]
