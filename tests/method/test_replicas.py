"""Four replicas under `shard_map` and `pmap` take the step that one takes on the whole batch."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from exgrad_jax import PGD, diagnostics, exgrad_transform, model_state
from tests import processes
from tests.toys import assert_close, batch, mlp, mlp_loss

X, Y = batch(classes=3)  # so few classes that the median of the whole batch counts


def step(params, inputs, labels, axis_name=None, response="probe"):
    def loss_fn(params, statistics, inputs, labels):  # it centres each pixel over the batch, as BatchNorm would
        mean = jax.lax.pmean(inputs.mean(0), axis_name) if axis_name else inputs.mean(0)
        layout = ("NHWC", "HWIO", "NHWC")
        maps = jax.lax.conv_general_dilated(inputs - mean, params["conv"], (2, 2), "SAME", dimension_numbers=layout)
        loss, logits = mlp_loss(params, maps + 0.5, labels)
        return loss, (logits, inputs.mean())

    tx = exgrad_transform(attack=PGD(steps=2, start="none"), response=response, axis_name=axis_name, model_state=0.0)
    grads, _ = jax.grad(loss_fn, has_aux=True)(params, 0.0, inputs, labels)
    return tx.update(grads, tx.init(params), params, loss_fn=loss_fn, inputs=inputs, labels=labels)


def compare():
    params, mesh = (
        mlp(classes=3) | {"conv": jnp.sin(jnp.arange(36.0)).reshape(3, 3, 1, 4)},
        Mesh(jax.devices(), ("data",)),
    )

    def check(found, expected):
        assert_close(found[0], expected[0], 1e-3)
        assert_close(diagnostics(found[1]), diagnostics(expected[1]), 1e-3)
        assert_close(model_state(found[1]), model_state(expected[1]), 1e-6)

    whole = {r: jax.jit(functools.partial(step, response=r))(params, X, Y) for r in ("probe", "adjoint")}
    for response, check_vma in itertools.product(whole, (True, False)):
        part = functools.partial(step, axis_name="data", response=response)
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P()}
        sharded = jax.jit(jax.shard_map(part, mesh=mesh, check_vma=check_vma, **specs))
        check(sharded(params, X, Y), whole[response])
    with pytest.raises(ValueError, match="labels range from 0 to 7"):  # on the last replica alone
        diagnostics(sharded(params, X, np.append(Y[:-1], 7))[1])

    mapped = jax.pmap(functools.partial(step, axis_name="data"), "data", in_axes=(None, 0, 0))
    found = mapped(params, X.reshape(4, 4, *X.shape[1:]), Y.reshape(4, 4))
    check(jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)[3]), found), whole["probe"])
    print("compared")


@pytest.mark.cpu
def test_replicas_match_one_device():
    assert "compared" in processes.call(compare, devices=4)
