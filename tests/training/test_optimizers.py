"""The built-in optimizers' first steps, against NumPy."""

import jax
import numpy as np
import pytest

from exgrad_jax import Config
from exgrad_jax.backend.devices import Devices
from exgrad_jax.training.components import assemble
from tests import processes


def first_step(config, params, gradient, rate):
    optimizer = assemble(config).optimizer(lambda _: rate)
    return optimizer.update(gradient, optimizer.init(params), params)[0]


def test_scaled_adamw_is_adamw_for_small_weights_and_grows_with_large_ones():
    params = {"small": np.array([0.01, -0.02], np.float32), "large": np.array([0.1, -0.7], np.float32)}  # RMS 0.5
    updates = first_step(Config(recipe="finetune"), params, jax.tree.map(lambda _: np.array([3.0, -0.2]), params), 1e-3)
    for name, factor in {"small": 1, "large": 20}.items():  # Adam's first step is the gradient's sign
        np.testing.assert_allclose(updates[name], -1e-3 * (factor * np.array([1, -1]) + 0.05 * params[name]), 1e-4)


@pytest.mark.parametrize(
    ("shape", "matrix"),
    [((3, 3, 8, 16), (72, 16)), ((16, 8, 3, 3), (16, 72)), ((40, 20), (40, 20)), ((32, 2, 8), (32, 16))],
    ids=["Flax's convolution", "PyTorch's convolution", "dense", "attention"],
)
def test_muon_evens_out_the_singular_values_of_a_kernels_gradient(shape, matrix):
    random = np.random.RandomState(0)
    left, _, right = np.linalg.svd(random.normal(size=matrix), full_matrices=False)
    gradient = (left * np.geomspace(1, 0.02, len(right))) @ right
    weight = random.normal(size=shape).astype(np.float32)
    update = first_step(Config(optimizer="muon"), weight, gradient.reshape(shape).astype(np.float32), 0.01)
    # With all singular values at 1, an entry's root mean square is max(matrix) ** -0.5. The step's is 0.2.
    direction = (update / -0.01 - 0.1 * weight).reshape(matrix) / (0.2 * max(matrix) ** 0.5)
    values = np.diag(left.T @ direction @ right.T)
    np.testing.assert_allclose(direction, (left * values) @ right, atol=1e-3)
    assert values.min() > 0.65 and values.max() < 1.25


def muon_on_several_cores():
    def step(weight, gradient):
        return first_step(Config(optimizer="muon"), weight, gradient, 0.01)

    devices = Devices()
    for shape in (3, 3, 70, 64), (64, 70, 3, 3), (700, 50), (50, 700):  # three cores divide none of the long sides
        arrays = np.random.RandomState(0).normal(size=(2, *shape)).astype(np.float32)
        shared = devices.jit(step, out_shardings=devices.copied).lower(*devices.put_copies(tuple(arrays))).compile()
        alone = jax.jit(step).lower(*arrays).compile()
        np.testing.assert_allclose(shared(*arrays), alone(*arrays), atol=1e-6)
        assert shared.cost_analysis()["flops"] < 0.45 * alone.cost_analysis()["flops"], shape


def test_cores_share_the_work_of_muons_step():
    processes.call(muon_on_several_cores, devices=3)


@pytest.mark.parametrize("shape", [(), (32,), (64, 10), (3, 3, 1, 32), (32, 1, 3, 3)], ids=str)
def test_muon_leaves_vectors_and_thin_matrices_to_adam(shape):
    weight, gradient = np.random.RandomState(0).normal(size=(2, *shape)).astype(np.float32)
    update = first_step(Config(optimizer="muon"), weight, gradient, 0.01)
    nesterov = 1 + 0.9 / 1.9  # Dozat's first step, beside Adam's
    np.testing.assert_allclose(update, -0.01 * (nesterov * np.sign(gradient) + 0.01 * weight), 1e-3)


@pytest.mark.parametrize(("name", "shape"), [("scale", (24, 64)), ("bias", (16, 64)), ("bias", (12, 4, 16))])
def test_muon_leaves_the_biases_and_scales_of_stacked_and_attention_layers_to_adam(name, shape):
    weight, gradient = np.random.RandomState(0).normal(size=(2, *shape)).astype(np.float32)
    update = first_step(Config(optimizer="muon"), *({name: x, "kernel": x} for x in (weight, gradient)), 0.01)
    adams = -0.01 * ((1 + 0.9 / 1.9) * np.sign(gradient) + 0.01 * weight)
    np.testing.assert_allclose(update[name], adams, 1e-3)
    assert not np.allclose(update["kernel"], adams, 0.5)
