"""Rewrites that XLA runs faster or in less memory on a CPU, with the same result."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from .devices import Layout, get_platform
from .jaxprs import bind_equation, evaluate_jaxpr, get_called_jaxpr, walk_equations

# From this number of elements, a copy of an array costs more than another kernel.
_LARGE_ARRAY_SIZE = 2**18
# The patches of a convolution take as many copies of the image as its kernel has positions.
_MAX_KERNEL_POSITIONS = 49
# The entries in all agents' batches, and in one agent's, from which a loop over agents is faster.
_MIN_TOTAL_BATCH_SIZE, _MIN_LOOP_BATCH_SIZE = 2**20, 2**14
HAS_FEW_CORES = (os.cpu_count() or 1) <= 4


def is_large(tree: Any) -> bool:
    """Return whether the platform is a CPU and an array of `tree` is expensive to copy."""
    return get_platform() == "cpu" and any(
        v.size >= _LARGE_ARRAY_SIZE for v in jax.tree.leaves(tree)
    )


def prefers_loop(layout: Layout, batch_entry_count: int, variable_entry_count: int) -> bool:
    """Return whether to loop over agents whose batch and variables have these sizes.

    A large batch is then read from memory once, and not once for each product. Many cores need
    the parallelism of `vmap`.
    """
    min_count = max(_MIN_TOTAL_BATCH_SIZE / layout.agents, _MIN_LOOP_BATCH_SIZE)
    is_large_batch = batch_entry_count >= max(min_count, 4 * variable_entry_count)
    is_one_cpu = layout.platform == "cpu" and layout.mesh is None
    return is_large_batch and is_one_cpu and HAS_FEW_CORES


def apply_optimization_barrier[Tree](tree: Tree) -> Tree:
    """Return `tree`. If it `is_large`, all its arrays are computed once, before any is used.

    XLA would recompute an array for each use, and start later work while its inputs are live.
    """
    return lax.optimization_barrier(tree) if is_large(tree) else tree


def rewrite_for_cpu(function: Callable[..., Array], *arrays: Any) -> Array:
    """Return `function(*arrays)`, with faster products outside its loops and branches."""
    jaxpr = jax.make_jaxpr(function)(*arrays)
    return evaluate_jaxpr(jaxpr, jax.tree.leaves(arrays), _rewrite_equation)[0]


def _rewrite_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    if _is_highest_precision_product(equation):
        left, right = inputs
        is_tall = right.ndim == 2 and left.size >= _LARGE_ARRAY_SIZE > right.size
        if is_tall and equation.params["dimension_numbers"] == (((1,), (0,)), ((), ())):
            # XLA would fold a transpose into the gradient's product, and then transpose the rows.
            right = lax.optimization_barrier(right.T).T
        # A CPU never rounds float32, but uses its fastest kernels only at the default precision.
        params = equation.params | {"precision": (lax.Precision.DEFAULT,) * 2}
        return bind_equation(equation.replace(params=params), [left, right])
    if _is_small_convolution(equation):
        return [_convolve_patches(*inputs, **equation.params)]
    if equation.primitive.name == "jit" and any(
        _is_highest_precision_product(v) or _is_small_convolution(v)
        for v in walk_equations([equation])
    ):
        return evaluate_jaxpr(get_called_jaxpr(equation), inputs, _rewrite_equation)
    return bind_equation(equation, inputs)


def _is_highest_precision_product(equation: Any) -> bool:
    return (
        equation.primitive is lax.dot_general_p
        and all(v.aval.dtype == np.float32 for v in equation.invars)
        and equation.params["precision"] == (lax.Precision.HIGHEST,) * 2
    )


def _is_small_convolution(equation: Any) -> bool:
    if equation.primitive is not lax.conv_general_dilated_p:
        return False
    params, kernel, result = equation.params, equation.invars[1].aval, equation.outvars[0].aval
    position_count = math.prod(kernel.shape[n] for n in params["dimension_numbers"].rhs_spec[2:])
    is_supported = params["batch_group_count"] == 1 and kernel.dtype == result.dtype
    return is_supported and position_count <= _MAX_KERNEL_POSITIONS and result.size > 0


def _convolve_patches(
    images: Array,
    kernel: Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    **_: Any,
) -> Array:
    """Convolve as patches times a matrix (im2col). XLA's own derivatives are slow in a loop."""
    (batch, channel, *spatial), (out_channel, in_channel, *window), order = dimension_numbers
    margins = [(*ends, dilation - 1) for ends, dilation in zip(padding, lhs_dilation, strict=True)]
    images = lax.transpose(images, (batch, *spatial, channel))
    images = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    images = images.reshape(*images.shape[:-1], feature_group_count, -1)
    kernel = lax.transpose(kernel, (*window, in_channel, out_channel))
    max_offset, strides = np.subtract(kernel.shape[:-2], 1), (1, *window_strides, 1, 1)

    def slice_images(offset: tuple[int, ...]) -> Array:
        before, after = np.multiply(rhs_dilation, np.array([offset, max_offset - offset]))
        ends = np.subtract(images.shape, (0, *after, 0, 0))
        return lax.slice(images, (0, *before.tolist(), 0, 0), ends.tolist(), strides)

    patches = jnp.concatenate(list(map(slice_images, np.ndindex(kernel.shape[:-2]))), axis=-1)
    kernel = kernel.reshape(patches.shape[-1], feature_group_count, -1)
    # `einsum` would swap the operands, and XLA would then transpose the patches.
    axes = ([patches.ndim - 1], [0]), ([patches.ndim - 2], [1])
    result = jnp.moveaxis(lax.dot_general(patches, kernel, axes, lax.Precision.DEFAULT), 0, -2)
    # Keeps the gradient's sum over patches out of the strided loop of a transpose.
    result = lax.optimization_barrier(result)
    result = result.reshape(*result.shape[:-2], -1)
    return lax.transpose(result, np.argsort([order[0], *order[2:], order[1]]).tolist())
