"""A device for each core: their number, and that splitting a batch of any size over them changes no result."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from exgrad_jax import NO_GRADS, PGD, cross_entropy, exgrad_transform, model_state, use_all_cores
from exgrad_jax.backend import as_written
from exgrad_jax.backend.cores import usable_cores
from tests import processes, toys

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/not/mounted/here", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_usable_cores_respect_the_mask_and_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("del os.environ['JAX_NUM_CPU_DEVICES']; cores.usable_cores = lambda: 5", "5 devices"),
        ("cores.usable_cores = lambda: 5", "3 devices"),
        ("del os.environ['JAX_NUM_CPU_DEVICES']; import jax; jax.devices()", "before JAX computes"),
    ],
    ids=["default", "the user's number", "too late"],
)
def test_use_all_cores(before, after):
    code = f"import os; from exgrad_jax.backend import cores; {before}; cores.use_all_cores(); import jax"
    process = processes.start("-c", code + "; print(jax.device_count(), 'devices')", devices=3)
    assert after in processes.finish(process, status=int("devices" not in after))


class Net(nn.Module):
    """A layer of each form: thin, Winograd's, Fourier's, depthwise and strided."""

    @nn.compact
    def __call__(self, x):
        for options in ({}, {}, {"kernel_size": (5, 5)}, {"feature_group_count": 32}, {"strides": 2}):
            x = jnp.tanh(
                nn.BatchNorm(False, momentum=0.5)(nn.Conv(32, use_bias=False, **{"kernel_size": (3, 3)} | options)(x))
            )
        return nn.Dense(5)(x.mean((1, 2)))


def step_on_seven_images():
    (x, y), variables = toys.batch(count=7, side=8), jax.jit(Net().init)(jax.random.key(0), jnp.zeros((1, 8, 8, 1)))
    tx = exgrad_transform(attack=PGD(0.5, steps=1, norm="l2"), model_state=variables["batch_stats"])

    def loss_fn(params, statistics, inputs, labels):
        logits, new = Net().apply({"params": params, "batch_stats": statistics}, inputs, mutable=True)
        return cross_entropy(logits, labels), (logits, new["batch_stats"])

    def step(params, x, y):
        updates, state = tx.update(NO_GRADS, tx.init(params), params, loss_fn=loss_fn, inputs=x, labels=y)
        return updates, model_state(state)

    return jax.tree.leaves(jax.jit(step)(variables["params"], x, y))


def save_step_on_all_cores(path):
    use_all_cores()
    leaves = step_on_seven_images()
    assert len(leaves[0].devices()) == 3
    np.savez(path, *leaves)


@pytest.mark.slow
def test_a_users_own_jit_on_three_cores_takes_the_step_of_plain_convolutions_on_one(tmp_path):
    processes.call(save_step_on_all_cores, tmp_path / "step.npz", devices=3)
    with as_written(True):
        expected = step_on_seven_images()
    for found, wanted in zip(np.load(tmp_path / "step.npz").values(), expected, strict=True):
        toys.assert_close(found, wanted, 2e-3)
