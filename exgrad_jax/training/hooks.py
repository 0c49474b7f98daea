"""Tries the user's own loss, optimizer, attack and model on fixed inputs, before any training.

A hook that breaks its contract is refused. What each one computed becomes its fingerprint in the run's record.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from exgrad_jax import __version__
from exgrad_jax.backend.programs import constants, product_flops
from exgrad_jax.evaluation.trained import fixed_images, rounding
from exgrad_jax.method.transform import Attack
from exgrad_jax.method.trees import Tree, inner, is_float
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.fingerprint import Fingerprint, Results, jitter, noise
from exgrad_jax.training.adversary import make_pgd
from exgrad_jax.training.components import Components

# Gradients of every size, so that clipping and weight decay both leave their mark.
_GRADIENT_SIZES = (0, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100, 1e-3, 1e-2, 0.1, 1, 1e-2, 0.1, 1e-2)


@jax.default_matmul_precision("highest")
def method_fingerprint(components: Components, batch_size: int, classes: int) -> Fingerprint:
    method, config = components.method, components.config
    # From unsure to very confident, and mostly right, so that every branch of a loss is likely to be taken.
    clean = np.geomspace(0.1, 20, batch_size, dtype=np.float32)[:, None] * noise((batch_size, classes), seed=1)
    adversarial = clean + np.abs(clean).mean(1, keepdims=True) * noise(clean.shape, seed=2)
    labels = jnp.where(np.arange(batch_size) % 3, clean.argmax(1), clean.argmin(1))
    losses = {"loss": method.loss, "attack_loss": method.attack_loss}

    def value_and_gradients(role: str, amount: float, labels: jax.Array) -> list[Any]:
        logits = jnp.asarray(jitter(adversarial, amount)), jnp.asarray(jitter(clean, -amount))
        with _blaming(f"The method's {role} cannot be called as {role}(adversarial_logits, clean_logits, labels)"):
            value = jax.eval_shape(losses[role], *logits, labels)
        if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(f"The method's {role} must return a scalar, the batch's mean, but returned {value}.")
        value, gradients = jax.value_and_grad(losses[role], (0, 1))(*logits, labels)
        if not any(np.any(gradient) for gradient in (gradients if role == "loss" else gradients[:1])):
            raise ValueError(f"The method's {role} has no gradient: it must depend smoothly on the logits.")
        return [[value], gradients]

    def compute(amount: float) -> Results:
        start = np.frombuffer(method.attack_start.encode(), np.uint8)
        return [[start], *(result for role in losses for result in value_and_gradients(role, amount, labels))]

    fingerprint = Fingerprint.measure(compute)
    program = jax.make_jaxpr(lambda *batch: [loss(*batch) for loss in losses.values()])(adversarial, clean, labels)
    versions = f"jax {jax.__version__}, optax {optax.__version__}, exgrad_jax {__version__}"
    fingerprint = fingerprint.with_constants(versions, constants(program))
    for role in losses if config.cutmix else ["loss"] if config.label_smoothing else []:
        advice = (
            f"Under --cutmix and --label-smoothing, labels are rows of probabilities, which the method's {role} does "
            "not take as it takes class numbers (exgrad_jax.cross_entropy takes both)"
        )
        with _blaming(advice):
            on_rows = losses[role](jnp.asarray(adversarial), jnp.asarray(clean), jax.nn.one_hot(labels, classes))
        if not np.allclose(on_rows, value_and_gradients(role, 0, labels)[0], rtol=1e-3, equal_nan=True):
            raise ValueError(f"{advice}.")
    return fingerprint


@jax.default_matmul_precision("highest")
def optimizer_fingerprint(components: Components, like: Tree) -> Fingerprint:
    """From a few steps on weights that are shaped as `like`."""
    contract = "optimizer must be a function from the schedule to an optax optimizer, as in lambda s: optax.lion(s)"
    params, direction = _noise_like(like, seed=0), _noise_like(like, seed=500)
    with _blaming(contract):
        optimizer = components.optimizer(lambda step: 0.01 / jnp.sqrt(1.0 + step))
        first_state = optimizer.init(params)

    @jax.jit
    def step(state: Any, gradient: Tree, size: float) -> tuple[Any, Tree]:
        updates, state = optimizer.update(optax.tree.scale(size, gradient), state, params)
        # Doubling its step counters takes the optimizer through a long run's schedules in a few steps.
        doubled = jax.tree.map_with_path(lambda p, x: 2 * x if jax.tree_util.keystr(p).endswith("count") else x, state)
        return doubled, updates

    def compute(amount: float) -> Iterator[list[Any]]:
        state, gradient, climbed = first_state, jax.tree.map(lambda leaf: jitter(leaf, amount), direction), 0.0
        for size in _GRADIENT_SIZES:
            with _blaming("The optimizer cannot take a step as update(gradient, state, params)"):
                state, updates = step(state, gradient, float(size))
            climbed += size * float(inner(updates, gradient))
            yield jax.tree.leaves(updates)
        if climbed > 0:
            raise ValueError(
                "The optimizer's updates point up the gradient, so training would raise the loss. End its chain with "
                "optax.scale_by_learning_rate(schedule)."
            )

    return Fingerprint.measure(compute)


@jax.default_matmul_precision("highest")
def attack_fingerprint(components: Components, examples: np.ndarray) -> Fingerprint:
    """`examples` are a batch of training images, on which the attack must keep to its ball."""
    threat, shape = make_pgd(components).threat, examples.shape[1:]
    slopes = noise((int(np.prod(shape)), 2), seed=3) / np.sqrt(np.prod(shape), dtype=np.float32)

    def loss(images: jax.Array) -> jax.Array:
        return jnp.mean(jnp.tanh((images.reshape(len(images), -1) - 0.5) @ slopes)) + jnp.mean(jnp.sin(20 * images))

    with _blaming("attack must be a function (loss_of_inputs, inputs, key) that JAX can trace"):
        traced = jax.jit(lambda x: components.attack(loss, x, jax.random.key(0))).trace(examples)  # type: ignore[misc]
    attack = traced.lower().compile()
    found = attack(examples)
    if (getattr(found, "shape", None), getattr(found, "dtype", None)) != (examples.shape, examples.dtype):
        raise ValueError(f"The attack must return float32 images of its inputs' shape, {examples.shape}.")
    if not threat.contains(jnp.asarray(examples), found).all():
        raise ValueError(
            f"The attack leaves the ball: it moved an image by {threat.distance(examples, np.asarray(found)).max():g} "
            f"in {threat.norm} where --epsilon is {threat.epsilon:g}, with pixels from {found.min():g} to "
            f"{found.max():g}. Project its result on the ball, and clip it to [0, 1]."
        )
    images = np.resize(fixed_images(shape), examples.shape)

    def compute(amount: float) -> Results:
        # Attacks of different lengths may end at the same point of so simple a loss, so their work counts too.
        return [[attack(jitter(images, amount)) - images], [np.float64(product_flops(traced.jaxpr.jaxpr))]]

    return Fingerprint.measure(compute)


def attack_doubts(components: Components, attack: Attack, image_shape: tuple[int, ...]) -> list[str]:
    """Warnings from a linear loss on grey images, where an attack should go uphill to the edge of the ball."""
    threat, slopes = make_pgd(components).threat, noise(image_shape)
    grey = np.full((components.config.batch_size, *image_shape), 0.5, np.float32)
    found = np.asarray(jax.jit(lambda x: attack(lambda x: jnp.sum(x * slopes), x, jax.random.key(0)))(grey))
    moved, gains = threat.distance(grey, found).max(), (found - grey) * slopes
    if gains.sum() < -0.5 * np.abs(gains).sum():
        return ["Your attack lowers the loss that it is given, but should raise it. Check the sign of its step."]
    if moved < 0.9 * min(threat.epsilon, 0.5):
        return [f"Your attack moves an image by only {moved:g}, while --epsilon is {threat.epsilon:g}."]
    return []


def ignores_schedule(components: Components, like: Tree) -> bool:
    """Whether the optimizer's step never asks for the learning rate."""
    asked = []

    def schedule(step: Any) -> jax.Array:
        asked.append(step)
        return jnp.float32(0.01)

    optimizer = components.optimizer(schedule)
    jax.eval_shape(lambda params: optimizer.update(params, optimizer.init(params), params), like)
    return not asked


@jax.default_matmul_precision("highest")
def model_fingerprints(
    network: Network, twin: Network, image_shape: tuple[int, ...], is_object: bool
) -> tuple[dict[str, Fingerprint], bool]:
    """Those of a model's code and of its initial weights, and whether it is an object with untrained weights.

    `network` and `twin` are built alike, and not from the run's seed, so that the seeds of one model can be pooled.
    """
    first, second = network.fresh_weights(), twin.fresh_weights()
    # Weights that the factory draws anew at each call say nothing about the model.
    weights = jax.tree.map(lambda a, b: a if np.array_equal(a, b) else np.zeros_like(a), first, second)
    vectors = [leaf for leaf in jax.tree.leaves(first) if np.ndim(leaf) == 1 and is_float(leaf)]
    untrained = is_object and bool(vectors) and all(np.ptp(vector) == 0 for vector in vectors)
    # An object's random weights come from its own seed, so the code is run on others.
    params = jax.tree.map(np.zeros_like, weights.params) if untrained else weights.params
    probe, images = Weights(shaken(params, 1.0 if untrained else 0.1), first.statistics), fixed_images(image_shape)

    def in_training(params: Tree, images: jax.Array) -> tuple[jax.Array, Any]:
        logits, statistics = network.apply(probe._replace(params=params), images, jax.random.key(0))
        return jnp.sum(logits * noise(logits.shape)), (logits, statistics)

    gradients_in_training = jax.jit(jax.grad(in_training, (0, 1), has_aux=True))

    def code(amount: float) -> Results:
        params, inputs = jax.tree.map(lambda leaf: jitter(leaf, amount), (probe.params, images))
        gradients, (logits, statistics) = gradients_in_training(params, inputs)
        # Rounding can flip a ReLU and so move a gradient. Its norm's 50th root still shows a stop_gradient.
        norms = [[np.float64(jax.jit(optax.tree.norm)(gradient)) ** 0.02] for gradient in gradients]
        in_evaluation = network.logits(probe._replace(params=params), inputs)
        return [[in_evaluation], [logits], jax.tree.leaves(statistics), *norms]

    initial = Fingerprint.measure(lambda _: [jax.tree.leaves(part) for part in weights])
    return {"model": Fingerprint.measure(code, rounding(network, probe, images)), "initial weights": initial}, untrained


def shaken(params: Tree, amount: float = 0.1) -> Tree:
    """With noise on every weight, so that a layer that starts at zero cannot hide the layers before it."""

    def shake(weight: np.ndarray, draw: np.ndarray) -> np.ndarray:
        fan_in = weight.size / weight.shape[-1] if weight.ndim > 1 else 4
        return np.asarray(weight + amount * draw / np.sqrt(fan_in), np.float32)

    return jax.tree.map(shake, params, _noise_like(params, seed=0))


def _noise_like(tree: Tree, seed: int) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [noise(leaf.shape, seed + number) for number, leaf in enumerate(leaves)])


@contextlib.contextmanager
def _blaming(contract: str) -> Iterator[None]:
    """States the contract before whatever error the user's code raises."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{contract}. It raised {type(error).__name__}: {cause}") from error
