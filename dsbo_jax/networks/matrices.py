"""Validation and spectra of mixing matrices, on the host, in sparse float64."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

# Accepts a matrix that was rounded to float32.
_TOLERANCE = 1e-6
_MAX_DENSE_SPECTRUM_SIZE = 1500


def extract_edge_weights(matrix: Any) -> sparse.csr_array:
    """Check that `matrix` is symmetric and doubly stochastic, and return its off-diagonal part."""
    shape = np.shape(matrix)
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise ValueError(
            f"W must be a square matrix with one row per agent, but has shape {shape}."
        )
    w = sparse.csr_array(matrix if sparse.issparse(matrix) else np.asarray(matrix), dtype=float)
    entries = w.tocoo()
    if (is_invalid := ~np.isfinite(entries.data) | (entries.data < -_TOLERANCE)).any():
        index = is_invalid.argmax()
        raise ValueError(
            f"W is not doubly stochastic: W[{entries.row[index]}, {entries.col[index]}] is "
            f"{entries.data[index]:g}. Weights must be finite and nonnegative."
        )
    for axis, axis_name in ((1, "row"), (0, "column")):
        sums = w.sum(axis=axis)
        index = np.abs(sums - 1).argmax()
        if abs(sums[index] - 1) > _TOLERANCE:
            raise ValueError(
                f"W is not doubly stochastic: {axis_name} {index} sums to {sums[index]:.8g}. Make "
                "every row and column sum to 1, or let networks.from_graph choose the weights."
            )
    asymmetry = abs(w - w.T)
    if asymmetry.max() > _TOLERANCE:
        i, j = np.unravel_index(asymmetry.argmax(), shape)
        raise ValueError(
            f"W is not symmetric: W[{i}, {j}] is {w[i, j]:g}, but W[{j}, {i}] is {w[j, i]:g}. "
            "Give each edge the same weight in both directions, as in (W + W.T) / 2."
        )
    upper_triangle = sparse.triu((w + w.T).maximum(0) / 2, k=1, format="csr")
    upper_triangle.eliminate_zeros()
    return upper_triangle + upper_triangle.T


def fill_diagonal(edge_weights: sparse.csr_array) -> sparse.csr_array:
    """Return `edge_weights` plus the diagonal that makes every row sum to 1."""
    return sparse.csr_array(edge_weights + sparse.diags_array(1 - edge_weights.sum(axis=1)))


def check_ergodic(edge_weights: sparse.csr_array) -> None:
    """Reject disconnected or periodic `edge_weights`, on which gossip never reaches consensus."""
    component_count, labels = csgraph.connected_components(edge_weights, directed=False)
    if component_count > 1:
        raise ValueError(
            f"The network is disconnected: W has {component_count} components, and agent 0 cannot "
            f"reach agent {(labels != labels[0]).argmax()}. Add edges between the components."
        )
    if (edge_weights.sum(axis=1) < 1 - _TOLERANCE).any():
        return
    # A connected graph is bipartite if and only if its double cover is disconnected.
    double_cover = sparse.block_array([[None, edge_weights], [edge_weights, None]])
    if csgraph.connected_components(double_cover, directed=False)[0] > 1:
        raise ValueError(
            "W is periodic: it has the eigenvalue -1, so gossip oscillates. "
            "Give W a positive diagonal, as in (I + W) / 2."
        )


def compute_directed_gap(w: sparse.csr_array) -> float:
    """Return one minus the second largest modulus of the eigenvalues of `w`."""
    return float(1 - np.sort(np.abs(np.append(np.linalg.eigvals(w.toarray()), 0)))[-2])


def compute_spectral_gap(w: sparse.csr_array) -> float:
    """Return one minus the spectral norm of `w` - 11'/K, for a symmetric `w`."""
    agent_count = w.shape[0]
    if agent_count <= _MAX_DENSE_SPECTRUM_SIZE:
        return float(1 - np.abs(np.linalg.eigvalsh(w.toarray() - 1 / agent_count)).max())
    initial_vector = np.random.default_rng(0).normal(size=agent_count)
    options = {"v0": initial_vector, "return_eigenvectors": False, "tol": 1e-8}
    try:
        centered = linalg.LinearOperator(w.shape, lambda v: w @ v - v.mean(), dtype=float)
        return float(1 - abs(linalg.eigsh(centered, k=1, maxiter=60, ncv=40, **options)[0]))
    except linalg.ArpackNoConvergence:
        # Lanczos stalls on graphs that mix slowly. Those have small cuts, so the factorization of
        # shift-invert mode is sparse.
        shift, identity = -1e-12, sparse.eye_array(agent_count)
        gap = linalg.eigsh((identity - w).tocsc(), k=2, sigma=shift, **options).max()
        if 2 * w.diagonal().min() >= gap:
            return float(gap)
        return float(min(gap, linalg.eigsh((identity + w).tocsc(), k=1, sigma=shift, **options)[0]))
