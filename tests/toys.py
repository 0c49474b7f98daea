"""Small models and data that compile in a moment. The factories follow the contract of --model=module:factory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx


class Tiny(nn.Module):
    """The network of `reference.forward`."""

    classes: int = 5
    norm: bool = True

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(3, (3, 3), padding=1, use_bias=False, name="conv")(images)
        if self.norm:
            x = nn.BatchNorm(not train, momentum=0.9, name="norm")(x)
        return nn.Dense(self.classes, name="head")(jnp.tanh(x).reshape(len(x), -1))


class Dropping(nnx.Module):
    def __init__(self, classes, image_shape, key):
        rngs = nnx.Rngs(key)
        self.hidden = nnx.Linear(int(np.prod(image_shape)), 16, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(16, classes, rngs=rngs)

    def __call__(self, images):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(images.reshape(len(images), -1))))))


class Clipping(nnx.Module):
    """It overwrites its kernel in each pass, as BinaryConnect does."""

    def __init__(self):
        self.head = nnx.Linear(16, 5, rngs=nnx.Rngs(0))

    def __call__(self, images):
        self.head.kernel[...] = jnp.clip(self.head.kernel[...], -0.1, 0.1)
        return self.head(images.reshape(len(images), -1))

    def plain_steps(self, images, labels, count):
        """NNX's own loop, with SGD at a rate of 0.1."""
        optimizer = nnx.Optimizer(self, optax.sgd(0.1), wrt=nnx.Param)
        gradient = nnx.grad(lambda model: optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean())
        for _ in range(count):
            optimizer.update(self, gradient(self))
        return self


def tiny(classes, image_shape, key):
    return Tiny(classes)


def batch(count=16, classes=5, side=4, seed=0):
    random = np.random.RandomState(seed)
    return random.uniform(0.1, 0.9, (count, side, side, 1)).astype(np.float32), random.randint(classes, size=count)


def mlp(classes=5, seed=0):
    random = np.random.RandomState(seed)
    shapes = {"hidden": (16, 8), "bias": (8,), "head": (8, classes)}
    return {name: jnp.asarray(random.normal(0, 0.5, shape), jnp.float32) for name, shape in shapes.items()}


def mlp_loss(params, inputs, labels):
    logits = jnp.tanh((inputs.reshape(len(inputs), -1) - 0.5) @ params["hidden"] + params["bias"]) @ params["head"]
    rows = labels if labels.ndim == 2 else jax.nn.one_hot(labels, logits.shape[1])
    return optax.softmax_cross_entropy(logits, rows).mean(), logits


def stripes(train=80, test=24, classes=4, seed=0):
    """Arrays for `data=`: noisy 6x6 images in which the row of the label is a little brighter."""
    random, arrays = np.random.RandomState(seed), {}
    for part, count in (("train", train), ("test", test)):
        labels = np.arange(count) % classes
        images = random.randint(40, 160, (count, 6, 6, 1))
        images[np.arange(count), labels] += 80
        arrays |= {f"x_{part}": images.astype(np.uint8), f"y_{part}": labels}
    return arrays


def assert_close(actual, expected, tolerance):
    """To within `tolerance` of the expected tree's norm."""
    actual, expected = (np.concatenate([np.ravel(a) for a in jax.tree.leaves(t)]) for t in (actual, expected))
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
