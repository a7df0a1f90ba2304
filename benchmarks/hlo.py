"""Counting the operations in the text of an optimized HLO module for a GPU."""

import math
import re
from collections import Counter

_COMPUTATION = r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}"
_INSTRUCTION = r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$"
_NAME = r"%([\w.\-]+)"
_COLLECTIVE = r"(collective-permute|all-gather|all-reduce|all-to-all|reduce-scatter)(-start)?"
_MATRIX_PRODUCT = r"__cublas|__triton\w*gemm|__cudnn"


def list_array_bytes(shape: str) -> list[int]:
    """Return the bytes of each numeric array in `shape`, such as "(f32[8,4]{1,0}, s32[])"."""
    return [
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", dimensions)))
        for bits, dimensions in re.findall(r"\b[a-z]+(\d+)\[([\d,]*)\]", shape)
    ]


class HloModule:
    """The computations in `text`, the result of an executable's `as_text()`.

    The count "bytes" includes only arrays of at least `min_array_bytes`.
    """

    def __init__(self, text: str, min_array_bytes: int = 0):
        self._computations = dict(re.findall(_COMPUTATION, text, re.M | re.S))
        self._loop_bodies = re.findall(f"body={_NAME}", text)
        self._min_array_bytes = min_array_bytes

    def count_loop_bodies(self) -> list[Counter]:
        """Return the counts of one iteration of each loop."""
        return list(map(self.count_operations, self._loop_bodies))

    def count_operations(self, name: str) -> Counter:
        """Count the launches, bytes, synchronizations and collectives of the computation `name`.

        A launch is a kernel or a copy, which reads its operands and writes its results once. It is
        overlapped if an asynchronous operation is in flight. A loop counts once per iteration, or
        once if its trip count is unknown. A conditional counts as its most expensive branch. The
        key of a collective is the pair of its kind and its operands' bytes.
        """
        counts, in_flight_count = Counter(), 0
        instructions = re.findall(_INSTRUCTION, self._computations[name], re.M)
        shapes = {name: shape for name, shape, *_ in instructions}
        for _, shape, operation, operands, attributes in instructions:
            operand_bytes = list_array_bytes(" ".join(map(shapes.get, re.findall(_NAME, operands))))
            callees = [n for n in re.findall(_NAME, attributes) if n in self._computations]
            if operation == "while":
                trip_count = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
                body = re.findall(f"body={_NAME}", attributes)[0]
                for kind, count in self.count_operations(body).items():
                    counts[kind] += count * (int(trip_count[1]) if trip_count else 1)
                counts["synchronizations"] += 0 if trip_count else 2
            elif operation == "conditional":
                counts += max(map(self.count_operations, callees), key=Counter.total)
                counts["synchronizations"] += 1
            elif operation in ("call", "async-start"):
                counts += self.count_operations(callees[0])
            elif operation in ("fusion", "copy", "custom-call"):
                # The bytes (s8) that a library call returns are its workspace.
                sizes = operand_bytes + list_array_bytes(re.sub(r"s8\[\d+\]", "", shape))
                counts["bytes"] += sum(size for size in sizes if size >= self._min_array_bytes)
                is_product = bool(re.search(_MATRIX_PRODUCT, attributes))
                for kind in ["launches", "products"][: 1 + is_product]:
                    counts.update({kind: 1, f"overlapped_{kind}": in_flight_count > 0})
            elif collective := re.fullmatch(_COLLECTIVE, operation):
                counts[collective[1], sum(operand_bytes)] += 1
                is_exchange = collective[1] == "collective-permute"
                counts["exchanges" if is_exchange else "other_collectives"] += 1
            in_flight_count += operation.endswith("-start") - operation.endswith("-done")
        return counts
