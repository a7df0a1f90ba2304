"""Tables that parse without error, but whose meaning needs an option."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dsbo_jax.experiments.files import read_data

ROW_COUNT = 12
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"units": RNG.integers(10, 99, ROW_COUNT), "sales": RNG.uniform(1, 9, ROW_COUNT).round(2)}
).assign(price=np.sort(RNG.uniform(1, 9, ROW_COUNT).round(2)))
FEATURES = FRAME[["units", "sales"]].to_numpy()
COUNTER = np.arange(1, ROW_COUNT + 1)


@pytest.fixture
def read_rows(tmp_path_factory):
    """Return a function that writes a text or a frame, and reads its rows."""
    path = tmp_path_factory.mktemp("files") / "data"

    def write_and_read(content, **options):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        path.write_text(text, encoding="utf-8")
        return read_data(path, **options).files[0]

    return write_and_read


def insert_column(name, values, index=0):
    frame = FRAME.copy()
    frame.insert(index, name, values)
    return frame


@pytest.mark.parametrize("name", ["id", "ID", "PassengerId", "patient_id", "Row number"])
@pytest.mark.parametrize("values", [COUNTER, 977 * COUNTER**2, [f"p{n}" for n in COUNTER]])
def test_identifier_column_is_skipped(read_rows, name, values):
    assert_array_equal(read_rows(insert_column(name, values, 1)).features, FEATURES)


def test_identifier_column_counts_for_label_and_can_be_kept(read_rows):
    frame = insert_column("id", COUNTER)
    assert_array_equal(read_rows(frame, label="3").labels, FRAME["sales"])
    assert_array_equal(read_rows(frame, keep="ID").features[:, 0], COUNTER)
    with pytest.raises(ValueError, match=r"default label, column 4 \('id'\)"):
        read_rows(insert_column("id", COUNTER, 3))
    with pytest.raises(ValueError, match=r"no features.*--keep 1"):
        read_rows(frame[["id", "price"]])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("#", COUNTER),
        ("Zeile", COUNTER - 1),
        ("case", 5000 - COUNTER),
        ("X", RNG.permutation(COUNTER)),
        ("record", COUNTER + 3 * (COUNTER > 6)),
        ("Invoice no.", 7 * COUNTER**2),
        (None, COUNTER),
    ],
)
def test_possible_row_number_needs_an_option(read_rows, name, values):
    text = insert_column(name, values, 1).to_csv(index=False, header=bool(name))
    with pytest.raises(ValueError, match=r"column 2.*row number.*--ignore 2.*--keep 2"):
        read_rows(text)
    assert_array_equal(read_rows(text, ignore=["2"]).features, FEATURES)
    assert_array_equal(read_rows(text, keep=["2"]).features[:, 1], values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Jahr", 1989 + COUNTER),
        ("day", COUNTER),
        ("area", 7 * COUNTER**2),
        ("acid", 7 * COUNTER**2),
        ("store_id", COUNTER % 3),
        ("index", COUNTER + 0.25),
    ],
)
def test_measurement_is_not_an_identifier(read_rows, name, values):
    assert_array_equal(read_rows(insert_column(name, values)).features[:, 0], values)


def test_first_file_determines_the_identifier_columns(tmp_path):
    frame = insert_column("store_id", COUNTER % 3).assign(id=COUNTER)
    frame.to_csv(tmp_path / "training", index=False)
    frame.iloc[:2, ::-1].to_csv(tmp_path / "test", index=False)
    _, test = read_data(tmp_path / "training", tmp_path / "test", label="price").files
    assert_array_equal(test.features, frame[["store_id", "units", "sales"]][:2])


def test_ignored_columns_are_not_validated_or_used_as_the_label(read_rows):
    rows = read_rows(FRAME.assign(cost="1,200", note=""), ignore=["cost", "last"])
    assert_array_equal(np.column_stack(rows), FRAME)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(("cell", "separator"), [("# 1 grade", ","), ("# 1", ";"), ("#", " ")])
def test_row_that_starts_with_hash_needs_an_option(read_rows, cell, separator, header):
    frame = insert_column("grade", [cell, "low", "high"] * 4)
    text = frame.to_csv(index=False, header=header, sep=separator)
    with pytest.raises(ValueError, match=f"line {1 + header}: '#.*--no-comments.*--comments"):
        read_rows(text)
    assert_array_equal(read_rows(text, comments=False).labels, FRAME["price"])
    assert len(read_rows(text, comments=True).labels) == 8


def test_table_of_only_hash_rows_names_the_option(read_rows):
    text = insert_column("grade", ["# 1 grade", "# 2 grade"] * 6).to_csv(index=False)
    with pytest.raises(ValueError, match="--no-comments"):
        read_rows(text)
    assert_array_equal(read_rows(text, comments=False).labels, FRAME["price"])


@pytest.mark.parametrize("preamble", ["", "# Exported today\n"])
@pytest.mark.parametrize("header", [None, True])
def test_header_may_start_with_hash(read_rows, preamble, header):
    text = preamble + FRAME.rename(columns={"units": "# of units"}).to_csv(index=False)
    rows = read_rows(text, header=header, label="# of units", task="regression")
    assert_array_equal(rows.labels, FRAME["units"])


@pytest.mark.parametrize("cells", [["C#", "F#"], ["Store #4", "Store #5"], ["#ff0000", "#ff00ff"]])
def test_hash_inside_a_cell_is_text(read_rows, cells):
    features = read_rows(insert_column("name", cells * 6)).features
    assert_array_equal(features, np.column_stack([FEATURES, COUNTER % 2, 1 - COUNTER % 2]))


def build_table(cells, separator, as_label=False):
    rows = [[f'"{cell}"', str(n % 2)][:: -1 if as_label else 1] for n, cell in enumerate(cells)]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [
        ("1.200", ",", 1200),
        ("1,200", ".", 1200),
        ("-1.200.000", ",", -1_200_000),
        ("1.200,5", ",", 1200.5),
        ("1,200.5", ".", 1200.5),
        ("1,20,000", ".", 120_000),
        ("1'200", ".", 1200),
        ("1\u202f200,5", ",", 1200.5),
    ],
)
def test_thousands_separator_needs_the_decimal_mark(read_rows, separator, cell, decimal, expected):
    cells = [cell, "950", "875"]
    for as_label in (False, True):
        text = build_table(cells, separator, as_label)
        with pytest.raises(ValueError, match=r"on line 1.*--decimal.*thousands"):
            read_rows(text)
        rows = read_rows(text, decimal=decimal)
        assert list(rows.labels if as_label else rows.features[:, 0]) == [expected, 950, 875]


@pytest.mark.parametrize(
    ("cells", "separator", "decimal", "expected"),
    [
        (["1.200", "0.250"], ";", None, [1.2, 0.25]),
        (["1,200", "2,5"], ";", None, [1.2, 2.5]),
        (["1.200", "2.500"], ",", None, [1.2, 2.5]),
        (["1.234", "950"], ",", None, [1.234, 950]),
        (["1.200", "950"], ";", ".", [1.2, 950]),
        (["1,200", "950"], ";", ",", [1.2, 950]),
    ],
)
def test_decimal_mark_follows_from_other_cells_or_the_option(
    read_rows, cells, separator, decimal, expected
):
    features = read_rows(build_table(cells, separator), decimal=decimal).features
    assert features[:, 0].tolist() == expected


@pytest.mark.parametrize(("cell", "decimal"), [("1.5", ","), ("1,5", "."), ("1.200,5", ".")])
def test_cell_that_contradicts_the_decimal_mark_is_rejected(read_rows, cell, decimal):
    with pytest.raises(ValueError, match=f"'{cell}' on line 2 is not a number with the decimal"):
        read_rows(build_table(["3", cell], ";"), decimal=decimal)


def test_unquoted_thousands_comma_is_reported(read_rows):
    with pytest.raises(ValueError, match=r"line 3.*thousands"):
        read_rows("rent,y\n950,0\n1,200,1\n875,0\n")


REGIONS = insert_column("region", ["north"] * 6 + ["south"] * 6)


def build_summary(name, statistic="sum", rows=FRAME):
    return pd.DataFrame([rows.agg(statistic)]).assign(region=name)


def build_subtotals(name, total_name):
    north, south = (build_summary(name, rows=rows) for rows in (FRAME[:6], FRAME[6:]))
    return [REGIONS[:6], north, REGIONS[6:], south, build_summary(total_name)]


SUMMARIES = {
    "total": [REGIONS, build_summary("Total")],
    "rounded": [REGIONS, build_summary("GRAND TOTAL:").round()],
    "incomplete": [REGIONS, build_summary("Totals").assign(price=np.nan)],
    "unknown word": [REGIONS, build_summary("Razem")],
    "no word": [REGIONS, build_summary("")],
    "first row": [REGIONS[:0], build_summary("World"), REGIONS],
    "first row of means": [REGIONS[:0], build_summary("Total", "mean"), REGIONS],
    "statistics": [REGIONS, build_summary("Mean", "mean"), build_summary("Std", "std")],
    "subtotals": build_subtotals("Subtotal", "Total"),
    "repeated word": build_subtotals("Total", "Total"),
}


@pytest.mark.parametrize("parts", SUMMARIES.values(), ids=SUMMARIES)
def test_summary_rows_need_an_option(read_rows, parts):
    frame = pd.concat(parts)
    with pytest.raises(ValueError, match=r"looks like a total.*--summary-rows skip"):
        read_rows(frame)
    rows = read_rows(frame, summary_rows="skip")
    assert_array_equal(np.column_stack([rows.features[:, :2], rows.labels]), FRAME)


def test_summary_row_is_found_in_an_index_or_without_text(read_rows):
    indexed = pd.concat([FRAME, FRAME.agg(["mean"])])
    for content in (indexed.to_csv(), pd.concat([FRAME, FRAME.agg(["sum"])])):
        with pytest.raises(ValueError, match=r"line 14.*summary"):
            read_rows(content)
        assert len(read_rows(content, summary_rows="keep").labels) == ROW_COUNT + 1


@pytest.mark.parametrize("word", ["average", "total"])
def test_category_is_not_a_summary(read_rows, word):
    assert len(read_rows(insert_column("kind", ["good", "poor", word] * 4)).labels) == ROW_COUNT
