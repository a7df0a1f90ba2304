"""The benchmarks import, and the names that refer to them exist."""

import re
from pathlib import Path

from benchmarks.__main__ import COMPARISONS, SECTIONS
from benchmarks.accelerator import TEST_FILES

ROOT = Path(__file__).parents[1]


def test_documented_sections_exist():
    text = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    names = " ".join(re.findall(r"python -m benchmarks((?: \w[\w-]*)+)", text)).split()
    assert names
    assert set(names) <= {*COMPARISONS, *SECTIONS}


def test_accelerator_check_lists_existing_files():
    assert [path for path in TEST_FILES if not (ROOT / path).exists()] == []
