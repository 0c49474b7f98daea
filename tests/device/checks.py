"""What `make check-device` measures. Each check yields (what, measured, limit), and passes if measured <= limit."""

import functools
import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from sklearn.datasets import load_digits

from exgrad_jax import NO_GRADS, Config, autoattack, cross_entropy, diagnostics, exgrad_transform, train
from exgrad_jax.backend import as_written
from exgrad_jax.backend.devices import Devices
from exgrad_jax.commands import shell
from exgrad_jax.models.building import make_network
from exgrad_jax.models.network import Weights
from exgrad_jax.runs.folder import Run
from exgrad_jax.training.adversary import Adversary
from exgrad_jax.training.components import assemble
from exgrad_jax.training.step import TrainStep
from tests import processes, reference, toys
from tests.attacks.toys import linear_distances, size

STEPS = 100


def digits(count, zoom=1):
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels[:count].reshape(-1, 8, 8, 1) * 255 / 16).astype(np.uint8)
    return images.repeat(zoom, 1).repeat(zoom, 2), labels[:count].astype(np.int32)


def with_noise(pixels):
    """Fixed adversarial images, so that every precision takes its gradients at the same points."""
    noise = np.random.default_rng(0).choice([-8, 8], pixels.shape)
    return np.clip((pixels + noise) / 255, 0, 1).astype(np.float32)


def compiled_step(network, attack=None, **settings):
    """The trainer's step, and its first state."""
    devices, trainer = Devices(), TrainStep(assemble(Config(weight_decay=0, **settings), attack=attack), network, STEPS)
    step = devices.jit(trainer.step, out_shardings=devices.copied)
    state = devices.put_copies(jax.jit(trainer.init)(network.init()))
    return lambda state, *batch: step(state, *devices.put_rows(batch)), state


def first_gradient(step, state, *batch):
    """The coefficients and the combined gradient, which is all that SGD's momentum holds after one step."""
    state, row = step(state, *batch)
    return np.asarray(row[2:5]), flat(optax.tree.get(state.opt_state, "trace"))


def flat(params):
    return reference.flat({name: np.asarray(value, float) for name, value in flatten_dict(params, sep="/").items()})


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def the_step_against_numpy(folder):
    random = np.random.default_rng(0)
    pixels, labels = random.integers(20, 235, (16, 4, 4, 1), np.uint8), random.integers(5, size=16, dtype=np.int32)
    network, adversarial = make_network(toys.Tiny(), 5, (4, 4, 1), None, seed=0), with_noise(pixels)
    step, state = compiled_step(network, lambda *_: jnp.asarray(adversarial), precision="float32")
    weights = {name: np.asarray(value, float) for name, value in flatten_dict(state.weights.params, sep="/").items()}
    expected = reference.step(weights, pixels / 255, adversarial.astype(float), labels, fixed=(None, None, None))
    beta, gradient = first_gradient(step, state, pixels, labels)
    yield "a tiny CNN against NumPy in float64: largest gap in β", np.abs(beta - expected[0]).max(), 0.01
    yield "the same: relative error of the gradient", relative_error(gradient, expected[1]), 0.01


def the_step_against_float64(folder):
    """On layers that are wide enough for a GPU's tensor cores. The lower rate has the smallest probes.

    Rounding flips some ReLUs, so a gradient's error goes with the square root of the rounding: it is large in 16 bits.
    """
    pixels, labels = digits(32, zoom=2)
    network, adversarial = make_network("wrn-10-4", 10, (16, 16, 1), ((0.3,), (0.4,)), seed=0), with_noise(pixels)
    weights = jax.tree.map(lambda leaf: np.asarray(leaf, float), network.init())

    def loss_fn(params, statistics, images, labels):
        logits, statistics = network.apply(Weights(params, statistics), images, jax.random.key(0))
        return cross_entropy(logits, labels), (logits, statistics)

    @functools.partial(jax.jit, static_argnums=0)
    def in_float64(response, rate, params):
        transform = exgrad_transform(rate, response=response, model_state=weights.statistics)
        batch = {"inputs": pixels / 255, "adversarial": adversarial.astype(float), "labels": labels}
        return transform.update(NO_GRADS, transform.init(params), params, loss_fn=loss_fn, **batch)

    for precision, response, cases, limits in (
        ("mixed", "probe", {0: 0.1, STEPS - 1: 0.001}, (0.02, 0.1)),
        ("bfloat16", "adjoint", {0: 0.1}, (0.1, 0.4)),
    ):
        step, state = compiled_step(network, lambda *_: jnp.asarray(adversarial), precision=precision)
        for number, rate in cases.items():
            with jax.enable_x64(), as_written(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
                expected, after = jax.device_get(in_float64(response, rate, weights.params))
            beta, gradient = first_gradient(step, state._replace(step=state.step + number), pixels, labels)
            gap = np.abs(beta - diagnostics(after).beta).max()
            yield f"WRN-10-4 in {precision} at rate {rate} against float64: largest gap in β", gap, limits[0]
            yield "the same: relative error of the gradient", relative_error(gradient, flat(expected)), limits[1]


def training_in_sixteen_bits(folder):
    (pixels, labels), settings = digits(1792), {"epsilon": 0.1, "attack_steps": 3}
    network, betas = make_network("small-cnn", 10, (8, 8, 1), ((0.3,), (0.4,)), seed=0), {}
    for precision in ("bfloat16", "mixed", "float32"):
        (step, state), rows = compiled_step(network, precision=precision, **settings), []
        for batch in np.random.default_rng(0).integers(len(labels), size=(STEPS, 128)):
            state, row = step(state, pixels[batch], labels[batch])
            rows.append(np.asarray(row))
        betas[precision] = np.mean(rows, 0)[2:5]
    for precision in ("mixed", "bfloat16"):
        gap = np.abs(betas[precision] - betas["float32"]).max()
        yield f"{STEPS} steps in {precision} against float32: largest gap in the mean β", gap, 0.05

    def robust(precision, weights):
        key, components = jax.random.key(0), assemble(Config(precision=precision, epsilon=0.15))
        found = Adversary(components, network, weights, key)(jnp.float32(pixels / 255), jnp.asarray(labels), key)
        with jax.default_matmul_precision("highest"):
            return 100 * jnp.mean(network.apply(weights, found)[0].argmax(1) == labels)

    half, full = (float(Devices().jit(functools.partial(robust, name))(state.weights)) for name in ("mixed", "float32"))
    yield f"PGD-10 in bfloat16 against float32, which leaves {full:.1f}%: gap in points", abs(half - full), 0.5


def train_as(folder, *kinds):
    shell.set_up_process()
    settings = {"model": "wrn-10-2", "epochs": 2, "train_size": 512, "test_size": 32, "epsilon": 0.1, "attack_steps": 2}
    for kind in kinds:
        out = Path(folder, "resumed" if kind == "stopped" else kind)
        stop = (lambda _: os.kill(os.getpid(), signal.SIGTERM)) if kind == "stopped" else None
        try:
            train(Config(**settings, deterministic=kind != "ordinary", out=out), on_epoch=stop)
        except KeyboardInterrupt:
            assert stop and not Run(out).is_finished()


def exact_resume(folder):
    """The unbroken run comes after an ordinary one, whose choice of algorithms it must not inherit."""
    for cache, kinds in (("a", ["ordinary", "unbroken"]), ("b", ["stopped"]), ("b", ["resumed"])):
        os.environ["EXGRAD_CACHE"] = str(folder / cache)
        processes.call(train_as, folder, *kinds, devices=1)
    runs = Run(folder / "unbroken"), Run(folder / "resumed")
    first, second = (run.checkpoint("last").arrays for run in runs)
    differing = sum(np.sum(first[name] != second[name]) for name in first)
    yield "--deterministic, stopped and resumed against unbroken: numbers that differ", differing, 0
    yield "the same: whether the test results differ", runs[0].results() != runs[1].results(), 0


def the_attacks(folder):
    """A convolution as large as the image is a linear model, whose robustness has a closed form."""
    random = np.random.default_rng(0)
    images = random.uniform(-0.3, 1.3, (40, 4, 4, 8)).clip(0, 1).astype(np.float32)
    kernel = random.normal(size=(4, 4, 8, 10)).astype(np.float32)
    weights = kernel.reshape(-1, 10).astype(float)
    labels = np.argmax(images.reshape(40, -1) @ weights, 1)

    def model(x):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))[:, 0, 0]

    for norm in ("linf", "l2"):
        distances = linear_distances(weights, images, labels, norm)
        epsilon, wrong, invalid = np.median(distances), 0, 0
        # Each must break the images within this share of epsilon. Only the targeted attacks find the nearest class.
        for attack, reach in {"apgd-ce": 0.8, "apgd-t": 0.98, "fab-t": 0.98, "square": 0.2}.items():
            result = autoattack(model, images, labels, epsilon=epsilon, norm=norm, attacks=[attack])
            is_right = np.argmax(result.adversarial.reshape(40, -1) @ weights, 1) == labels
            outside = size(result.adversarial - images, norm) > epsilon * (1 + 1e-4)
            invalid += np.sum(outside | (is_right != result.robust))
            wrong += np.sum(np.where(result.robust, distances < reach * epsilon, distances > 1.02 * epsilon))
        yield f"AutoAttack's four attacks in {norm} against the closed form: wrong verdicts", wrong, 0
        yield "the same: returned images that do not bear out their verdict", invalid, 0


CHECKS = (exact_resume, the_step_against_float64, training_in_sixteen_bits, the_attacks, the_step_against_numpy)
