"""Printing and saving a table of results."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from .timing import Rows


def print_row(row: dict[str, Any]) -> dict[str, Any]:
    """Print `row` on one line, and return it."""
    cells = {k: f"{float(f'{v:.3g}'):g}" if isinstance(v, float) else v for k, v in row.items()}
    print("  ".join(f"{name}={cell}" for name, cell in cells.items()), flush=True)
    return row


def report_table(
    name: str,
    rows: Rows,
    context: dict[str, Any],
    output_directory: Path,
    significant_digits: int = 3,
) -> pd.DataFrame:
    """Print `rows`, save them with `context` as `name`.json, and return them as a table."""
    table = pd.DataFrame(rows)
    text = table.to_string(
        index=False, na_rep="-", float_format=lambda v: f"{float(f'{v:.{significant_digits}g}'):g}"
    )
    print(f"\n{name}\n{text}", flush=True)
    results = {**context, "results": json.loads(table.to_json(orient="records"))}
    (output_directory / f"{name}.json").write_text(json.dumps(results, indent=1))
    return table
