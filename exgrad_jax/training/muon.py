"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for the other weights."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from exgrad_jax import backend
from exgrad_jax.method.kernels import is_kernel

_THINNEST_MATRIX = 16  # a shorter side leaves Muon few directions to even out
_FEWEST_SHARED = 2**15  # entries; a smaller matrix has too little work to be worth the cores' exchanges


def muon(config: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    """optax's Muon, on kernels that are flattened to matrices first, so that a CPU's cores can share each one.

    If optax did the flattening, a kernel whose channels do not divide among the cores would be whole on each of them.
    """
    of_matrices = optax.contrib.muon(
        schedule,
        beta=config.momentum,
        weight_decay=config.weight_decay,
        adam_weight_decay=config.weight_decay / 10,
        consistent_rms=0.2,  # about the size of Adam's step, so that one rate suits both
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda weight: None if _lone_axis(weight) is None else optax.contrib.MuonDimensionNumbers(), params
        ),
    )

    def update(gradient: optax.Updates, state: optax.OptState, params: Any = None) -> Any:
        matrices = jax.tree.map(_shared_out, _flattened(gradient))
        steps, state = of_matrices.update(matrices, state, _flattened(params))
        return jax.tree.map(lambda step, weight: step.reshape(weight.shape), steps, params), state

    return optax.GradientTransformation(lambda params: of_matrices.init(_flattened(params)), update)


def _lone_axis(weight: jax.Array) -> int | None:
    """The axis that is one side of the matrix, or `None` for a vector or a thin matrix, such as a head for ten classes.

    A kernel's output channels come last in Flax and first in PyTorch. At its other end is the window, which is shorter.
    """
    if weight.ndim < 2:
        return None
    axis = 0 if weight.shape[0] > weight.shape[-1] else -1
    side = weight.shape[axis]
    return axis if side >= _THINNEST_MATRIX and weight.size >= side * _THINNEST_MATRIX else None


def _flattened(weights: Any) -> Any:
    """Kernels become matrices. A bias or a scale that looks like a matrix becomes a vector, so that AdamW takes it."""

    def flatten(path: jax.tree_util.KeyPath, weight: jax.Array) -> jax.Array:
        axis = _lone_axis(weight)
        if axis is None:
            return weight
        if not is_kernel(path, weight):
            return jnp.ravel(weight)
        return jnp.reshape(weight, (len(weight), -1) if axis == 0 else (-1, weight.shape[-1]))

    return jax.tree.map_with_path(flatten, weights)


def _shared_out(matrix: jax.Array) -> jax.Array:
    """Splits a large matrix's longer side between a CPU's cores. Each would otherwise repeat all of Muon's products."""
    if _lone_axis(matrix) is None or matrix.size < _FEWEST_SHARED:
        return matrix
    return backend.over_cores(matrix, matrix.shape.index(max(matrix.shape)))
