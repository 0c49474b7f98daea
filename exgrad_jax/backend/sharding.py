"""Splits a batch of any size over a CPU's cores, inside `jit`. Arguments and results stay whole on every core."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from exgrad_jax.backend import cores, processor

# The mesh whose devices share the batch that is being traced. It is None on one core, and inside one core's share.
mesh = jax.make_user_context(None)


def on_all_cores(update: Callable[..., Any]) -> Callable[..., Any]:
    """For a user's own `jit`: after `use_all_cores`, the cores share the batch that `update` gets as `inputs`."""

    @functools.wraps(update)
    def shared(*arguments: Any, inputs: Any = None, **keywords: Any) -> Any:
        is_wanted = cores.requested and processor.is_cpu() and jax.local_device_count() > 1
        is_traced = isinstance(inputs, jax.core.Tracer) and inputs.ndim > 0
        # A caller who has a mesh has chosen how to split the batch.
        if not (is_wanted and is_traced and mesh.value is None and jax.typeof(inputs).sharding.mesh.empty):
            return update(*arguments, inputs=inputs, **keywords)
        with mesh(Mesh(np.array(jax.local_devices()), ("core",))):
            return update(*arguments, inputs=over_cores(inputs), **keywords)

    return shared


def over_cores(array: jax.Array, axis: int = 0) -> jax.Array:
    """Lets each core work on its own part of the axis, such as a batch's images. XLA adds up whatever sums over it."""
    if mesh.value is None:
        return array
    parts = PartitionSpec(*[None] * axis, mesh.value.axis_names)
    return lax.with_sharding_constraint(array, NamedSharding(mesh.value, parts))


def gathered(rows: jax.Array) -> jax.Array:
    """A small array, whole on every device. Otherwise each later sum over its rows would be an exchange."""
    over = mesh.value or jax.typeof(rows).sharding.mesh
    if over.empty or set(over.axis_types) != {AxisType.Auto}:
        return rows
    return lax.with_sharding_constraint(rows, NamedSharding(over, PartitionSpec()))


def on_each_core(
    function: Callable[..., jax.Array], *batches: jax.Array, whole: tuple[Any, ...] = (), summed: bool = False
) -> jax.Array:
    """`function(*whole, *batches)`, which treats their images one by one or sums over them, run on each core's share.

    Pass a user's weights as `whole`. If they were closed over, their types would name the mesh outside the share, and
    JAX could not make the zeros that a custom derivative needs for them.
    """
    if (shared_by := mesh.value) is None:
        return function(*whole, *batches)
    rows = PartitionSpec(shared_by.axis_names)

    def of_share(whole: tuple[Any, ...], shares: list[jax.Array]) -> jax.Array:
        with mesh(None):
            result = function(*whole, *shares)
        return lax.psum(result, shared_by.axis_names) if summed else result

    out: Any = PartitionSpec() if summed else rows
    mapped = jax.shard_map(of_share, mesh=shared_by, in_specs=(PartitionSpec(), rows), out_specs=out, check_vma=False)
    result = mapped(whole, [padded(batch, shared_by.size) for batch in batches])
    return result if summed else result[: len(batches[0])]


def padded(batch: jax.Array, multiple: int) -> jax.Array:
    """With images of zeros at the end, which add nothing to a layer's gradient."""
    missing = -len(batch) % multiple
    return jnp.pad(batch, [(0, missing)] + [(0, 0)] * (batch.ndim - 1)) if missing else batch
