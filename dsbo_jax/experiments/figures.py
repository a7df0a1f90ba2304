"""Creating the command's figures, and saving each with the table that it shows."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# From the Okabe-Ito palette.
BLUE, RED, GREEN = "#0072B2", "#D55E00", "#009E73"


def create_figure(
    title: str, columns: int, rows: int = 1, size: tuple[float, float] | None = None
) -> "tuple[Figure, list[Axes]]":
    """Create a figure with `rows` by `columns` axes, and return it and the axes in row order.

    `title` is plain text, because it may contain a file name. `size` is in inches.
    """
    # Importing matplotlib takes a third of a second, so commands with no figure avoid it.
    from matplotlib.figure import Figure

    figure = Figure(figsize=size or (4.4 * columns, 3.3 * rows + 0.3), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=False)
    for ax in figure.subplots(rows, columns, squeeze=False).flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def escape_formulas(names: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each of `names` that a spreadsheet would evaluate as a formula."""
    return names.str.replace(r"^(?=[-+=@\t\r])", "'", regex=True)


def save_figure(figure: "Figure", table: pd.DataFrame, stem: Path) -> None:
    """Write `figure` to `stem`.png and `table` to `stem`.csv."""
    table.to_csv(stem.with_suffix(".csv"), index=False)
    figure.savefig(stem.with_suffix(".png"), dpi=130)
