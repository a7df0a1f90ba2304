import gzip
import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from dsbo_jax.experiments.files.content import MAX_BYTES
from dsbo_jax.experiments.files.labelled import read_data, read_labelled, read_named_data
from dsbo_jax.experiments.files.tables import TableOptions

FEATURES = [[1.5, 0, -2], [0, 4, 0.25], [7, 8, 9]]
LABELS = [1, -1, 1]
ROWS = "1.5,0,-2,yes\n0,4,0.25,no\n7,8,9,yes\n"
TABLE = "a,b,c,class\n" + ROWS
LIBSVM = "+1 1:1.5 3:-2\n-1 2:4 3:0.25\n+1 1:7 2:8 3:9\n"
FRAME = pd.read_csv(io.StringIO(TABLE))
LABEL_FIRST = FRAME[["class", "a", "b", "c"]].to_csv(index=False)


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "data"

    def write_and_read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labelled(path, **options)

    return write_and_read


EQUIVALENT_FILES = {
    "header": (TABLE, {}),
    "no header": (ROWS, {}),
    "explicit header=False": (ROWS, {"header": False}),
    "decimal commas": (TABLE.replace(",", ";").replace(".", ","), {}),
    "aligned": (FRAME.to_string(index=False), {}),
    "windows": ("\ufeff" + ROWS.replace("\n", "\r\n"), {}),
    "letter case": (TABLE.replace("yes", "YES", 1), {"label": "CLASS"}),
    "empty rows": (TABLE.replace("\n", "\n\n,,,\n"), {}),
    "empty margins": ("".join(f",{line},\n" for line in TABLE.split()), {}),
    "padded quotes": (TABLE.replace("yes", ' "yes" ').replace("a,", '"a" ,'), {}),
    "multiline name": (TABLE.replace("a,", '"a\n(kg)",'), {}),
    "titles": ("Credit data, 2024\nExported today,,,\n\n" + TABLE, {"label": "class"}),
    "title, no header": ("Credit data\n" + ROWS, {}),
    "title as wide as the rows": ("Data of the year\n" + TABLE.replace(",", " "), {"label": "4"}),
    "comments": ("# made by hand\n" + TABLE + "# end\n", {}),
    "savetxt header": ("# " + TABLE, {"header": True, "label": "class"}),
    "savetxt header, inferred": ("# Export\n# " + TABLE, {"label": "class"}),
    "comment with as many cells": ("# one, two, three, 4\n" + TABLE + "# a, b, c, d\n", {}),
    "comment above rows": ("# Smith, Jones, Lee, 2020\n" + ROWS, {}),
    "commented-out row, spaces": (("# 1 2 3 no\n" + ROWS).replace(",", " "), {}),
    "commented-out row": (TABLE + "# 1,2,3,no\n", {"comments": True}),
    "numbers as names": ("0,1,2,3\n" + ROWS, {"header": True}),
    "pandas index": (FRAME.to_csv(), {}),
    "pandas index, twice": (pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(), {}),
    "a feature named y": (TABLE.replace("b,c,class", "y,c,d"), {}),
    "label by name": (LABEL_FIRST, {"label": "class"}),
    "label by number": (LABEL_FIRST, {"label": "1"}),
    "label first": (LABEL_FIRST, {"label": "first"}),
    "libsvm": (LIBSVM, {}),
    "libsvm from 0": ("1 0:1.5 2:-2\n0 1:4 2:0.25\n1 0:7 1:8 2:9", {}),
    "libsvm comments": ("#title\n" + LIBSVM.replace("\n", " # 9:9, x\n\n"), {}),
    "libsvm qid": (LIBSVM.replace("+1", "+1 qid:3").replace("-1", "-1 QID:4"), {}),
}


@pytest.mark.parametrize(("text", "options"), EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_equivalent_files_give_equal_rows(read_content, text, options):
    features, labels = read_content(text, **options)
    assert_array_equal(features, np.array(FEATURES), strict=True)
    assert_array_equal(labels, LABELS)


@pytest.mark.parametrize("row", ["{1},{0}\n", "{0} 1:{1}\n"])
@pytest.mark.parametrize(
    "pair", ["0 1", "9 10", "No yes", "- +", "<=50K >50K", "0 spam", "(1) 1", "1- 1", "\u20131 1"]
)
def test_larger_label_is_positive(read_content, row, pair):
    low, high = pair.split()
    _, labels = read_content(row.format(high, 5) + row.format(low, 6) + row.format(low, 7))
    assert_array_equal(labels, [1, -1, -1])


@given(
    features=arrays(
        np.float64,
        st.tuples(st.integers(2, 6), st.integers(1, 5)),
        elements=st.floats(allow_nan=False, allow_infinity=False),
    ),
    classes=st.sampled_from([("-1", "+1"), ("7", "12"), ("ham", "spam")]),
    data=st.data(),
)
def test_round_trip_is_exact_in_every_format(read_content, features, classes, data):
    # LIBSVM cannot show a last column of zeros, and a first row 0, 1, 2 may be a header.
    features[0, [0, -1]] = 0.5
    labels = data.draw(st.permutations([(-1) ** n for n in range(len(features))]))
    rows = [(row, classes[sign > 0]) for row, sign in zip(features.tolist(), labels, strict=True)]
    table = "".join(",".join([*map(repr, row), label]) + "\n" for row, label in rows)
    names = "".join(f"x{n}," for n in range(features.shape[1])) + "y\n"
    libsvm = "".join(
        label + "".join(f" {n}:{value!r}" for n, value in enumerate(row, 1) if value) + "\n"
        for row, label in rows
    )
    tables = [(top + table).replace(",", mark) for top in ("", names) for mark in ",;\t "]
    for text in [libsvm, *tables]:
        actual, signs = read_content(text)
        assert actual.tobytes() == (features + 0.0).tobytes()
        assert_array_equal(signs, labels)


INVALID_FILES = [
    (TABLE.replace("0,4", "0,"), {}, r"line 3, column 2 \('b'\): the cell is missing"),
    (TABLE.replace(",no", ""), {}, "line 3: the label is missing"),
    (TABLE.replace(",no", ",no,5"), {}, "line 3: there are too many cells"),
    (TABLE.replace("a,", '"a\nkg",').replace("4", "?"), {}, "line 4, column 2.*missing"),
    (ROWS.replace("1.5", "NaN"), {}, "line 1, column 1: 'NaN' is not finite"),
    (ROWS.replace("1.5", "1_5"), {}, "line 1, column 1: '1_5' is not a plain number"),
    (ROWS.replace("1.5", "1\x005"), {}, "holds zero bytes"),
    (ROWS.replace("no", "NA"), {}, "line 2: the label is 'NA'"),
    (ROWS.replace("no", "Yes"), {}, "every row has the label 'yes'"),
    (ROWS + "1,2,3,maybe", {}, "two classes are needed.*'maybe'"),
    (ROWS.replace("no", '"no'), {}, "line 2: cannot split.*quotes"),
    ('"Title\n' + ROWS.replace("yes", '"yes"'), {}, "title runs over several lines"),
    ("low,low,high,yes\n" + ROWS, {}, "line 1, column 1: 'low' is not"),
    ("2.5,yes\n" + ROWS, {}, "line 1: the label is missing"),
    ("1;2;3;yes\n" + ROWS, {}, "line 1: the label is"),
    ("a,b,c,class\nbroken\n" + ROWS, {}, "line 2: the label is missing"),
    ("0,1,2,3\n" + ROWS, {}, "Pass --header or --no-header"),
    ("a,b,c\n" + ROWS, {}, "line 1 has 3 cells, but the rows have 4"),
    (",b,c,class\n" + ROWS, {}, "may not be a row index"),
    ("1,5;2.5;a\n3;4;b", {}, "'1,5' on line 1 is among numbers that have points"),
    ("1,500\ta\n3\tb", {}, "may mark decimals or thousands"),
    ("Label,a,b\n0,5,1\n1,6,1\n1,7,0\n", {}, "'Label', looks like the label.*--label 1 or"),
    ("Label,a,b\n0,5,1\n1,6,1\n1.0,7,0\n", {}, "'Label', looks like the label"),
    (TABLE, {"header": False}, "line 1, column 1: 'a' is not a plain number"),
    (TABLE, {"label": "5"}, "no column '5'.*'a', 'b', 'c', 'class'"),
    (TABLE.replace("b,", "A,"), {"label": "a"}, "several columns are named 'a'"),
    ("1,2,3\n", {"header": True}, "no rows below the header"),
    ("a,b,c\n", {}, "no rows below"),
    ("1,\n2,\n", {}, "only one column"),
    ("1|2|a\n3|4|b\n", {}, "there are no features"),
    ("\n,,\n", {}, "the file is empty"),
    (TABLE.encode("utf-16"), {}, "not UTF-8"),
    (LIBSVM, {"header": True}, "a LIBSVM file has no header"),
    (LIBSVM.replace("-1 ", ""), {}, "line 2: the label is missing"),
    ("\n" + LIBSVM.replace("2:4", "2:"), {}, "line 3: cannot read '2: 3:0.25'"),
    (LIBSVM.replace("2:4", "3:4"), {}, "line 2: cannot read.*rising indices"),
    (LIBSVM.replace("2:4", "2:nan"), {}, "line 2: the value nan is not finite"),
    (LIBSVM.replace("3:0.25", "99999999999:1"), {}, "line 2: cannot read.*too large"),
    (LIBSVM.replace("3:0.25", "2000000000:1"), {}, "line 2 has the index 2,000,000,000"),
    (LIBSVM.replace("3:0.25", "99999999:1"), {}, r"need 2\.4 GB"),
    ("".join(f"{n % 3},{n}.5\n" for n in range(50)), {}, "Pass --label first or"),
    (LIBSVM, {"width": 2}, "3 features, more than the width of 2"),
    ("a,b\n" + "$5,0\n$7,1\n", {}, r"line 2, column 1 \('a'\): '\$5' is not a plain number"),
    ("a,b,c\n" + "red,1,0\n?,2,1\nblue,3,1\n", {}, r"line 3, column 1 \('a'\): '\?' is missing"),
    ("".join(f"p{n},1,{n % 2}\n" for n in range(50)), {}, "50 different words"),
    (LIBSVM, {"ignore": ["1"]}, "LIBSVM file, but --ignore.*only to tables"),
    (TABLE, {"ignore": ["d"]}, "no column 'd'. Give --ignore"),
    (TABLE, {"decimal": ";"}, "no decimal ';'"),
    (TABLE, {"summary_rows": "drop"}, "no summary_rows 'drop'"),
    (gzip.compress(TABLE.encode(), mtime=0), {}, r"If it is compressed.*\.gz"),
    ("# Created by Octave\n# name: A\n1 2\n# name: B\n3 4\n", {}, "Octave's text format"),
    (b"MATLAB 5.0" + bytes(50), {}, "MATLAB file"),
]


@pytest.mark.parametrize(
    ("text", "options", "cause"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES]
)
def test_invalid_file_raises_one_line_with_the_cause(read_content, text, options, cause):
    with pytest.raises(ValueError, match=cause) as error:
        read_content(text, **options)
    assert "\n" not in str(error.value)


def test_missing_and_oversized_files_are_rejected(tmp_path):
    path = tmp_path / "data"
    with pytest.raises(ValueError, match="no such file"):
        read_labelled(path)
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 200,000,000 bytes"):
        read_labelled(path)


@pytest.mark.parametrize("suffix", ["gz", "BZ2", "xz", "zip"])
def test_compressed_file_is_read_and_truncation_is_reported(tmp_path, suffix):
    FRAME.to_csv(path := tmp_path / f"rows.csv.{suffix}", index=False)
    assert_array_equal(read_labelled(path)[0], FEATURES)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cannot read it"):
        read_labelled(path)


def test_zstandard_file_is_read_and_truncation_is_reported(tmp_path):
    content = pytest.importorskip("compression.zstd").compress(TABLE.encode())
    (path := tmp_path / "rows.csv.zst").write_bytes(content)
    assert_array_equal(read_labelled(path)[0], FEATURES)
    path.write_bytes(content[:-10])
    with pytest.raises(ValueError, match="cannot read it"):
        read_labelled(path)


@pytest.mark.parametrize("name", ["a.mat.csv", "a.MAT.csv.gz", "a.gz.csv", "a.zst.txt", "a.mat"])
def test_suffixes_do_not_override_the_content(tmp_path, name):
    FRAME.to_csv(path := tmp_path / name, index=False)
    assert_array_equal(read_labelled(path)[0], FEATURES)


def test_column_limit_is_checked_before_parsing(read_content):
    with pytest.raises(ValueError, match="1,000,001 cells, and the limit is 1,000,000 columns"):
        read_content(("1," * 1_000_000 + "0\n") * 4)


def test_wide_table_is_read(read_content):
    expected = np.random.default_rng(0).integers(2, size=(4, 5000))
    words = np.array(["no", "yes"])[expected]
    table = pd.DataFrame(np.column_stack([expected, words, [0, 1, 0, 1]]))
    # Each column of words has one indicator per word that occurs in it.
    indicators = [column == word for column in words.T for word in np.unique(column)]
    features, _ = read_content(table.to_csv(index=False, header=False))
    assert_array_equal(features, np.column_stack([expected, *indicators]))


def test_decompression_stops_at_the_size_limit(tmp_path):
    (path := tmp_path / "rows.gz").write_bytes(gzip.compress(bytes(10**7)) * 1000)
    with pytest.raises(ValueError, match="limit of 200,000,000 bytes"):
        read_labelled(path)


def test_words_are_one_hot_encoded_and_booleans_are_numbers(read_content):
    features, _ = read_content(
        "colour,age,smokes,y\nred,50,True,1\nBlue,40,FALSE,0\n RED,30,true,0\n"
    )
    assert features.tolist() == [[50, 1, 0, 1], [40, 0, 1, 0], [30, 1, 0, 1]]
    words = "round,red,eat\nflat,red,avoid\nround,red,eat\nflat,white,eat\n"
    for text in (words, "cap,colour,advice\n" + words):
        assert read_content(text)[0].tolist() == [
            [0, 1, 1, 0],
            [1, 0, 1, 0],
            [0, 1, 1, 0],
            [1, 0, 0, 1],
        ]


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        ("3 1 2 3 1 2", None, [1, 2, 3]),
        ("b C a A c b", None, ["a", "b", "c"]),
        ("0.5 1.5 2.5 0.5 1.5 2.5", None, None),
        ("151 75 141 206 135 97", None, None),
        ("3 1 2 3 1 2", "regression", None),
        ("3 1 2 3 1 1", "classification", [1, 2, 3]),
    ],
)
def test_labels_are_classes_or_targets(tmp_path, labels, task, classes):
    (path := tmp_path / "rows").write_text("".join(f"{y} 1:2\n" for y in labels.split()))
    (rows,), actual_classes = read_data(path, task=task)
    assert actual_classes == classes
    expected = [y.lower() if y.isalpha() else float(y) for y in labels.split()]
    assert (np.take(classes, rows.labels) if classes else rows.labels).tolist() == expected


def test_class_with_one_row_is_rejected(tmp_path):
    (path := tmp_path / "rows").write_text(ROWS * 2 + "1,2,3,yse\n")
    with pytest.raises(ValueError, match="3 label values, the rarest 'yse' on line 7"):
        read_data(path)


@pytest.mark.parametrize(
    ("training", "test", "expected"),
    [
        ("a 0:1 2:5\nb 1:1\n", "b 1:7\n", [0, 7, 0]),
        ("a 1:1\nb 2:1\n", "B 3:7\n", [0, 0, 7]),
        ("n,hue,y\n1,red,a\n2,blue,b\n", "Hue;N;Y\nred;7;b\n", [7, 0, 1]),
    ],
)
def test_second_file_gets_the_columns_and_classes_of_the_first(tmp_path, training, test, expected):
    paths = tmp_path / "training", tmp_path / "test"
    for path, text in zip(paths, (training, test), strict=True):
        path.write_text(text)
    (first, second), _ = read_data(*paths)
    assert first.features.shape == (2, 3)
    assert scipy.sparse.csr_array(second.features).toarray().tolist() == [expected]
    assert second.labels.tolist() == [1]
    paths[1].write_text("m,hue,y\n7,red,b\n")
    with pytest.raises(ValueError, match="the files must have"):
        read_data(*paths)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("australian", (690, 14)),
        ("australian_scale", (690, 14)),
        ("heart_scale", (270, 13)),
        ("a9a", (32_561, 123)),
        ("a9a.t", (16_281, 122)),
    ],
)
def test_public_libsvm_files_match_a_python_parser(data_directory, name, shape):
    rows = [
        line.split() for line in (data_directory / name).read_text().splitlines() if line.strip()
    ]
    expected = np.zeros(shape)
    for row, (_, *pairs) in zip(expected, rows, strict=True):
        for index, value in (pair.split(":") for pair in pairs):
            row[int(index) - 1] = float(value)
    features, labels = read_labelled(data_directory / name)
    assert_array_equal(features, expected)
    assert read_labelled(data_directory / name, width=123)[0].shape[1] == 123
    assert_array_equal(labels, [float(row[0]) for row in rows])


def test_public_table_matches_numpy_loadtxt(data_directory):
    expected = np.loadtxt(data_directory / "australian.csv", delimiter=",", skiprows=1)
    assert_array_equal(np.column_stack(read_labelled(data_directory / "australian.csv")), expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            'id,Hue,"net\narea",y\n1,Red,5,0\n2,blue,6,1\n3,red,7,1\n',
            {"net area": 5, "Hue=blue": 0, "Hue=red": 1},
        ),
        (
            "a,a,,b,y\n5,6,7,8,0\n1,2,3,4,1\n",
            {"a (column 1)": 5, "a (column 2)": 6, "column 3": 7, "b": 8},
        ),
        ("a,y\n\xe9,0\ne\u0301,1\nb,1\n", {"a=b": 0, "a=\xe9": 1}),
        ("5,6,0\n7,8,1\n", {"column 1": 5, "column 2": 6}),
        ("0 2:5\n1 1:6\n", {1: 0, 2: 5}),
        ("0 1:5\n1 0:6\n", {0: 0, 1: 5}),
    ],
)
def test_feature_names_match_the_columns(tmp_path, content, expected):
    (path := tmp_path / "rows").write_text(content, "utf-8")
    data, names = read_named_data([path], None, TableOptions())
    first_row = scipy.sparse.csr_array(data.files[0].features).toarray()[0]
    assert dict(zip(names.features, first_row, strict=True)) == expected
