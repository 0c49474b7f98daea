"""The model is trained as the user believes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from exgrad_jax import Config, load_model, train
from exgrad_jax.backend import as_written
from tests.faults import bars

pytestmark = pytest.mark.slow

IMAGES = bars.arrays()["x_test"][..., None] / np.float32(255)


def test_variables_in_bfloat16_are_trained_in_float32(tmp_path):
    # From weights this large, updates at this rate are below bfloat16's rounding.
    variables = {"params": {"Dense_0": {"kernel": np.ones((144, 12)), "bias": np.ones(12)}}}
    model = bars.Linear(), jax.tree.map(jnp.bfloat16, variables)
    run = train(bars.config(tmp_path, learning_rate=1e-3), model=model, data=bars.arrays())
    assert bars.results(run)["clean"] == 100


class Flagged(nnx.Module):
    def __init__(self, classes, image_shape, key):
        self.norm = nnx.BatchNorm(144, momentum=0.5, use_bias=False, use_scale=False, rngs=nnx.Rngs(key))
        self.offset = nnx.Param(jnp.zeros(classes))

    def __call__(self, images, train=False):
        normalised = self.norm(images.reshape(len(images), -1), use_running_average=not train)
        return normalised[:, ::12] + 0 * self.offset[...][None]


def test_an_nnx_model_with_a_train_argument_updates_its_statistics(tmp_path):
    run = train(bars.config(tmp_path), model=Flagged, data=bars.arrays())
    # With the initial statistics, the mean would be that of the pixels, 0.34.
    assert abs(load_model(run, model=Flagged)(IMAGES).mean()) < 0.15


def test_mixed_precision_rounds_the_products_and_not_the_pixels(tmp_path):
    seen = set()

    class Normalising(nn.Module):
        @nn.compact
        def __call__(self, images, train):
            seen.add(images.dtype.name)
            features = nn.Conv(2, (3, 3))((images - jnp.array([0.35])) / jnp.array([0.2]))
            return nn.Dense(12)(features.reshape(len(images), -1))

    jax.config.update("jax_dump_ir_to", str(tmp_path / "programs"))
    try:
        with as_written(True):  # as on an accelerator; a CPU's program has matrix products in their place
            train(bars.config(tmp_path / "run", precision="mixed", epochs=1), model=Normalising(), data=bars.arrays())
    finally:
        jax.config.update("jax_dump_ir_to", "")
    lines = next(tmp_path.glob("programs/*jit_step*")).read_text().splitlines()
    assert any("convolution" in line and "xbf16>) ->" in line for line in lines)
    assert seen == {"float32"}


@pytest.mark.parametrize(
    "settings",
    [
        {"trades_lambda": 3},
        {"method": "awp", "radius": 0.8},
        {"method": "pgd-at", "gamma": 0.005},
        {"method": "trades", "kappa": 0.2},
        {"response": "adjoint", "kappa": 0.2},
        {"beta_clean": 0, "beta_adv": 0.5, "beta_awp": 0.5, "radius": 0.8},
    ],
    ids=str,
)
def test_a_setting_that_would_be_ignored_is_refused(settings, tmp_path):
    message = f"--{list(settings)[-1].replace('_', '-')}=.* would be ignored"
    with pytest.raises(ValueError, match=message):
        Config(**{"method": "exgrad"} | settings)
    with pytest.raises(ValueError, match=message):
        train(Config(out=tmp_path / "run", **settings))
    assert not list(tmp_path.iterdir())


class Softmax(bars.Linear):
    def __call__(self, images, train=False):
        return nn.softmax(super().__call__(images))


class Noisy(bars.Linear):
    def prepared(self, images):
        return images + jax.random.normal(jax.random.key(0), images.shape)


@pytest.mark.parametrize(
    ("model", "doubt"), [(Softmax(), "final softmax"), (Noisy(), "randomised")], ids=["softmax", "noise"]
)
def test_a_doubtful_model_is_named_before_the_first_step(tmp_path, capsys, model, doubt):
    train(bars.config(tmp_path, epochs=1), model=model, data=bars.arrays())
    assert doubt in capsys.readouterr().out.split("epoch 1/")[0]
