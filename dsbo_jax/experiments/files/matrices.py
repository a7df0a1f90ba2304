"""Reading of LIBSVM files with scikit-learn, and of MATLAB files with SciPy."""

import contextlib
import io
import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
from sklearn.datasets import load_svmlight_file

from .cells import check_dense_size, quote_cell
from .encoding import parse_labels

MAX_INDEX = 100_000_000

_LIBSVM_ROW = re.compile(r"(?i)[^\s,;]+\s+(qid|\d+):")
# A row of zeros is written as its label alone.
_LABEL_ONLY_ROW = re.compile(r"[^\s,;]+\s*(#|$)")
# The whole row must match, because a table's cell such as "Mon 9:00" resembles a pair.
_MULTILABEL_ROW = re.compile(
    r"(?i)(-?\d+(([,;] ?| )-?\d+(?!\d*:)){1,999}|[a-z][\w-]*([,;] ?[a-z][\w-]*){1,999})"
    r"(\s+(qid|\d+):[^\s,;:#]+)++\s*(#|$)"
)

_MAT_HEADER_SIZE, _MAT_COMPRESSED_TYPE, _MAT_SPARSE_CLASS = 128, 15, 5
_MAT_BYTE_ORDERS = {b"IM": "<", b"MI": ">"}
_MAT_NUMERIC_CLASS = re.compile(r"double|single|u?int\d+|logical|sparse")


def is_libsvm(lines: pd.Series, sample: list[str]) -> bool:
    """Return whether most of `sample`, which is typical of `lines`, consists of LIBSVM rows."""

    def has_pairs(line: str) -> bool:
        return bool(_LIBSVM_ROW.match(line.strip()) or _MULTILABEL_ROW.match(line.strip()))

    count = sum(has_pairs(line) or bool(_LABEL_ONLY_ROW.match(line)) for line in sample)
    # A table's row such as "Store #4,900,1" looks like a label and a comment, but has no pairs.
    return 2 * count > len(sample) and any(has_pairs(line.split("#")[0]) for line in lines)


def read_libsvm(lines: pd.Series) -> tuple[scipy.sparse.csr_array, pd.Series]:
    """Return the features of `lines`, with a column for the index 0, and the labels."""
    rows = {n: parts for n, line in lines.items() if (parts := line.split("#")[0].split(None, 1))}
    labels = pd.Series([row[0] for row in rows.values()], list(rows), object)
    if (is_pair := labels.str.contains(":")).any():
        raise ValueError(
            f"line {is_pair.idxmax()}: the label is missing. Give one or delete the row."
        )
    if (is_list := labels.str.contains("[,;|]")).any():
        raise ValueError(
            f"line {is_list.idxmax()}: {quote_cell(labels[is_list].iloc[0])} is a list of labels, "
            "and multilabel files are not supported. Give each row one label, with no comma; "
            "start a title with #."
        )
    # scikit-learn accepts only numeric labels, so it gets a placeholder.
    pairs = ["".join(row[1:]).lower() for row in rows.values()]
    stream = io.BytesIO("".join(f"0 {row}\n" for row in pairs).encode())
    try:
        features = scipy.sparse.csr_array(load_svmlight_file(stream, zero_based=True)[0])
    except (ValueError, OverflowError) as error:
        # The message names no line, but the stream's position is at the end of the invalid one.
        row = stream.getvalue().count(b"\n", 0, stream.tell()) - 1
        raise ValueError(
            f"line {labels.index[row]}: cannot read {quote_cell(pairs[row])} ({str(error)[:80]}). "
            "Write one label, then index:number pairs with rising indices; start a title with #."
        ) from None
    if not features.nnz:
        raise ValueError("there are no features. Write LIBSVM rows as 'label index:value ...'.")
    _check_entries(features, labels.index)
    return features, parse_labels(labels)


def is_matlab(content: bytes, suffix: str) -> bool:
    """Return whether `content` is a MATLAB file. Version 4 has no signature but its `suffix`."""
    has_signature = content[_MAT_HEADER_SIZE - 2 : _MAT_HEADER_SIZE] in _MAT_BYTE_ORDERS
    is_binary = b"\0" in content[:_MAT_HEADER_SIZE]
    return is_binary and (has_signature or content.startswith(b"MATLAB") or suffix == ".mat")


def read_matlab(content: bytes, label: str | None) -> tuple[scipy.sparse.csr_array, pd.Series]:
    """Return the matrix that has a row or column for each label, and the vector of labels.

    `label` is the name of that vector, or None if the file has only one candidate.
    """
    with _translate_matlab_errors():
        variables = {name: (shape, size) for name, shape, size in _list_matrices(content)}
    shapes = {name: shape for name, (shape, _) in variables.items()}
    candidates = [
        (matrix, vector)
        for vector, vector_shape in shapes.items()
        if min(vector_shape) == 1 and (label or vector).casefold() == vector.casefold()
        for matrix, shape in shapes.items()
        if min(shape) > 1 and max(vector_shape) in shape
    ]
    if len(candidates) != 1:
        raise ValueError(
            f"one matrix of features and one vector of labels are needed, but the numeric "
            f"variables are {shapes}; text, cell arrays, structs and objects are skipped. "
            "Name the labels with --label, or save only those two variables."
        )
    for name in candidates[0]:
        check_dense_size(*variables[name][1])
    with _translate_matlab_errors():
        loaded = scipy.io.loadmat(io.BytesIO(content), variable_names=candidates[0], spmatrix=False)
        arrays = [loaded[name] for name in candidates[0]]
    if any(map(np.iscomplexobj, arrays)):
        raise ValueError(
            f"the variables {candidates[0]} hold complex numbers. Save the real and imaginary "
            "parts as separate columns."
        )
    # The cast also converts big-endian arrays, which scipy.sparse rejects.
    features, labels = (scipy.sparse.csr_array(array.astype(float)) for array in arrays)
    column = pd.Series(labels.toarray().ravel(), range(1, max(labels.shape) + 1))
    features = features if features.shape[0] == len(column) else features.T.tocsr()
    _check_entries(features, column.index)
    return features, parse_labels(column)


@contextlib.contextmanager
def _translate_matlab_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # SciPy raises many types for a corrupt file.
        raise ValueError(f"cannot read this MATLAB file ({error}). Save it with -v7.") from None


def _list_matrices(content: bytes) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """Yield the name and shape of each numeric matrix, and the dense shape that loading needs."""
    streams = [io.BytesIO(content)]
    major_version, _ = scipy.io.matlab.matfile_version(streams[0])
    if major_version == 2:
        raise NotImplementedError("version 7.3, which is HDF5, is not supported")
    if major_version == 1:
        # whosmat fails on a whole file if one variable is an opaque object, such as a string.
        streams = [stream for _, stream in scipy.io.matlab.varmats_from_mat(streams[0])]
    for stream in streams:
        with contextlib.suppress(TypeError):
            for name, shape, kind in scipy.io.whosmat(stream):
                is_numeric = _MAT_NUMERIC_CLASS.fullmatch(kind) and not name.startswith("__")
                if is_numeric and len(shape) == 2 and math.prod(shape) > 1:
                    is_sparse = kind == "sparse" or (kind == "logical" and _is_sparse(stream))
                    yield name, shape, (1, max(shape)) if is_sparse else shape


def _is_sparse(stream: io.BytesIO) -> bool:
    """Return whether the only variable in `stream` is sparse, which whosmat omits for logicals."""
    content = stream.getvalue()
    byte_order = _MAT_BYTE_ORDERS[content[_MAT_HEADER_SIZE - 2 : _MAT_HEADER_SIZE]]
    element = content[_MAT_HEADER_SIZE:]
    # Two tags of 8 bytes precede the array flags, whose low byte is the class.
    flags = struct.Struct(f"{byte_order}16xI")
    if struct.unpack_from(f"{byte_order}I", element) == (_MAT_COMPRESSED_TYPE,):
        element = zlib.decompressobj().decompress(element[8:], flags.size)
    return flags.unpack_from(element)[0] & 0xFF == _MAT_SPARSE_CLASS


def _check_entries(features: scipy.sparse.csr_array, line_numbers: pd.Index) -> None:
    """Reject non-finite values and indices above `MAX_INDEX`, naming the line of the row."""

    def get_line_number(entry: Any) -> int:
        return line_numbers[np.searchsorted(features.indptr, entry, "right") - 1]

    if not (is_finite := np.isfinite(features.data)).all():
        entry = is_finite.argmin()
        raise ValueError(
            f"line {get_line_number(entry)}: the value {features.data[entry]} is not finite. "
            "Give a finite number or delete the row."
        )
    if features.shape[1] > MAX_INDEX + 1:
        raise ValueError(
            f"line {get_line_number(features.indices.argmax())} has the index "
            f"{features.indices.max():,}, and the limit is {MAX_INDEX:,}. Renumber the features."
        )
