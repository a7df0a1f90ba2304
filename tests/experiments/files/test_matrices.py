"""LIBSVM and MATLAB files."""

import gzip
import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from dsbo_jax.experiments.files import read_data, read_labelled

FEATURES, LABELS = np.array([[1.5, 0], [0, 4], [7, 8]]), np.array([[1], [-1], [1]])
EXPECTED = np.column_stack([FEATURES, LABELS])
# The codes of data types and array classes in the MAT-file format, level 5.
INT8, INT32, UINT32, DOUBLE, MATRIX = 1, 5, 6, 9, 14
DOUBLE_CLASS, OPAQUE_CLASS, LOGICAL_UINT8_CLASS = 6, 17, 0x209


def encode_element(byte_order, data_type, content):
    padding = bytes(-len(content) % 8)
    return struct.pack(f"{byte_order}2I", data_type, len(content)) + content + padding


def encode_variable(byte_order, array_class, *elements):
    flags = UINT32, struct.pack(f"{byte_order}2I", array_class, 0)
    content = b"".join(encode_element(byte_order, *element) for element in (flags, *elements))
    return encode_element(byte_order, MATRIX, content)


def encode_matrix(byte_order, name, array, array_class=DOUBLE_CLASS, shape=None):
    dimensions = INT32, struct.pack(f"{byte_order}2i", *(shape or array.shape))
    values = DOUBLE, array.T.astype(f"{byte_order}f8").tobytes()
    return encode_variable(byte_order, array_class, dimensions, (INT8, name), values)


def encode_header(byte_order, version=0x100):
    return b"MATLAB".ljust(124) + struct.pack(f"{byte_order}2H", version, 0x4D49)


@pytest.mark.parametrize(
    "labels",
    ["1|2|1,2|3", "1,2|2,3|1,3", "1, 2|2, 3", "1;2|2;3", "1 2|2 3", "news,sport|art,news"],
)
def test_multilabel_libsvm_file_is_rejected(tmp_path, labels):
    (path := tmp_path / "rows").write_text("".join(f"{y} 1:2 3:1\n" for y in 3 * labels.split("|")))
    with pytest.raises(ValueError, match=r"line \d.*one label"):
        read_data(path)


def test_table_of_times_is_not_multilabel_libsvm(tmp_path):
    (path := tmp_path / "rows").write_text("3,Mon 9:00,0\n5,Tue 9:00,1\n")
    assert read_labelled(path)[0].tolist() == [[3, 1, 0], [5, 0, 1]]


def test_libsvm_file_may_consist_mostly_of_zero_rows(tmp_path):
    (path := tmp_path / "rows").write_text("1 2:5\n" + "0\n" * 300)
    assert read_labelled(path)[0].sum(axis=0).tolist() == [0, 5]


@pytest.mark.parametrize("version", ["4", "5"])
@pytest.mark.parametrize("convert", [np.array, np.transpose, scipy.sparse.csc_array])
def test_matlab_matrix_may_be_dense_transposed_or_sparse(tmp_path, convert, version):
    path, variables = tmp_path / "rows.mat", {"A": convert(FEATURES), "b": LABELS}
    scipy.io.savemat(path, variables | {"n": 3, "note": "abc"}, format=version)
    assert_array_equal(np.column_stack(read_labelled(path)), EXPECTED)
    (archive := tmp_path / "rows.mat.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert_array_equal(np.column_stack(read_labelled(archive)), EXPECTED)
    scipy.io.savemat(path, variables | {"weights": [1, 2, 2]}, format=version)
    with pytest.raises(ValueError, match="Name the labels with --label"):
        read_labelled(path)
    assert read_labelled(path, label="Weights")[1].tolist() == [-1, 1, 1]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_sparse_logical_matrix_is_exempt_from_the_dense_limit(tmp_path, is_compressed):
    path, features = tmp_path / "rows.mat", scipy.sparse.eye_array(30_000, dtype=bool).tocsc()
    labels = np.arange(30_000) % 3 == 0
    scipy.io.savemat(path, {"A": features, "b": labels}, do_compression=is_compressed)
    (rows,), _ = read_data(path)
    assert (rows.features != features).nnz == 0
    assert_array_equal(rows.labels, labels)


@pytest.mark.parametrize("array_class", [DOUBLE_CLASS, LOGICAL_UINT8_CLASS])
def test_dense_matrix_size_is_checked_before_loading(tmp_path, array_class):
    matrix = encode_matrix("<", b"A", FEATURES, array_class, shape=(3, 10**8))
    path = tmp_path / "rows.mat"
    path.write_bytes(encode_header("<") + matrix + encode_matrix("<", b"b", LABELS))
    with pytest.raises(ValueError, match=r"need 2\.4 GB"):
        read_data(path)


@pytest.mark.parametrize("byte_order", "<>")
def test_either_byte_order_is_read_and_objects_are_skipped(tmp_path, byte_order):
    names = [(INT8, name) for name in (b"created", b"MCOS", b"datetime")]
    variables = [
        encode_variable(byte_order, OPAQUE_CLASS, *names),
        encode_matrix(byte_order, b"A", FEATURES),
        encode_matrix(byte_order, b"b", LABELS),
        # MATLAB stores the contents of objects in an unnamed vector.
        encode_matrix(byte_order, b"", LABELS),
    ]
    (path := tmp_path / "rows").write_bytes(encode_header(byte_order) + b"".join(variables))
    assert_array_equal(np.column_stack(read_labelled(path)), EXPECTED)


def test_cell_arrays_and_structs_are_skipped(tmp_path):
    path, others = tmp_path / "rows.mat", {"names": np.array([*"abc"], object), "info": {"n": 1}}
    scipy.io.savemat(path, others | {"A": FEATURES, "b": LABELS})
    assert_array_equal(np.column_stack(read_labelled(path)), EXPECTED)
    scipy.io.savemat(path, others | {"A": FEATURES})
    with pytest.raises(ValueError, match="cell arrays, structs and objects are skipped"):
        read_data(path)


def test_complex_matrix_and_version_7_3_are_rejected(tmp_path):
    scipy.io.savemat(path := tmp_path / "rows.mat", {"A": 1j * FEATURES, "b": LABELS})
    with pytest.raises(ValueError, match="complex numbers"):
        read_data(path)
    path.write_bytes(encode_header("<", version=0x200) + bytes(384) + b"\x89HDF")
    with pytest.raises(ValueError, match=r"version 7\.3.*-v7"):
        read_data(path)
