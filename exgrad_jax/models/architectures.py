"""The built-in networks, with PyTorch's padding, initialisation and BatchNorm momentum.

They take NHWC images in [0, 1]. A layer's name, with "." for "_", is its name in RobustBench.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from exgrad_jax.backend import Window, convolve
from exgrad_jax.models.batch_norm import BatchNorm

Initializer = Callable[..., jax.Array]
Moments = tuple[tuple[float, ...], tuple[float, ...]]

_TORCH_DEFAULT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_WIDE_RESNET = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


class Layer(NamedTuple):
    name: str
    width: int
    stride: int


class Plan(NamedTuple):
    """An architecture as plain data, which both the Flax and the exported PyTorch network are built from."""

    family: str  # "wrn", "preact-resnet" or "small-cnn"
    stem: Layer
    layers: tuple[Layer, ...]  # residual blocks, or the small CNN's convolutions


def make_plan(name: str, image_shape: tuple[int, ...]) -> Plan:
    """The layers of `[strided-]wrn-DEPTH-WIDTH`, `preact-resnet-18` or `small-cnn` for images of this shape."""
    side = max(image_shape[:2])
    if name == "small-cnn":
        layers: list[Layer] = []
        shapes = [(32, 2), (64, 2), (64, 1), (128, 2)]
        while shapes or side > 4:
            width, stride = shapes.pop(0) if shapes else (128, 2)
            layers.append(Layer(f"conv{len(layers) + 1}", width, stride if side > 4 else 1))
            side = -(-side // layers[-1].stride)
        return Plan(name, layers[0], tuple(layers[1:]))

    # These networks were made for 32 pixels. On larger images the stem and the first block each halve the side.
    stem_stride, first_stride = (2 if side > 64 else 1), (2 if side > 128 else 1)
    if name == "preact-resnet-18":
        family, stem, blocks, widths, pattern = "preact-resnet", 64, 2, [64, 128, 256, 512], "layer{}_{}"
    elif match := re.fullmatch(r"(strided-)?wrn-(\d+)-([1-9]\d*)", name):
        depth, factor = int(match[2]), int(match[3])
        if depth < 10 or depth % 6 != 4:
            raise ValueError(f"model={name}: a WideResNet's depth is 6n + 4, such as 10, 16, 22, 28 or 34.")
        family, stem, blocks, pattern = "wrn", 16, depth // 6, "block{}_layer_{}"
        widths = [16 * factor, 32 * factor, 64 * factor]
        if match[1]:
            # A stem of stride 2 leaves every later layer a quarter of its pixels, and so of its work. The stem is
            # wider than usual, so that little of the image is lost.
            stem, stem_stride = widths[0], 2
    else:
        raise ValueError(
            f"model={name!r} is unknown. Use wrn-DEPTH-WIDTH (such as wrn-28-4), strided-wrn-DEPTH-WIDTH, "
            "preact-resnet-18, small-cnn, or module:factory for your own."
        )
    residual = [
        Layer(pattern.format(group + 1, block), width, 1 if block else 2 if group else first_stride)
        for group, width in enumerate(widths)
        for block in range(blocks)
    ]
    return Plan(family, Layer("conv1", stem, stem_stride), tuple(residual))


class ConvNet(nn.Module):
    """The network of a plan. It computes in the dtype of its images, on float32 weights, and gives float32 logits."""

    plan: Plan
    classes: int
    moments: Moments  # each channel's mean and deviation
    activation: str = "relu"

    @nn.compact
    def __call__(self, images: jax.Array, train: bool, dtype: Any = None) -> jax.Array:
        family, stem, layers = self.plan
        activate = _ACTIVATIONS[self.activation]
        init = _WIDE_RESNET if family == "wrn" else _TORCH_DEFAULT
        mean, deviation = (jnp.asarray(moment, images.dtype) for moment in self.moments)
        # Rounding to 16 bits comes after centring, where it disturbs the perturbation least.
        x = ((images - mean) / deviation).astype(dtype or images.dtype)
        if family == "small-cnn":
            for number, layer in enumerate((stem, *layers), 1):
                conv = Conv(layer.width, layer.stride, init, name=layer.name)
                x = activate(_convolve_and_normalise(conv, x, train, f"bn{number}"))
            # Scaled to the length of one pixel's features, or the head would be unstable at a learning rate of 0.1.
            x = x.reshape(len(x), -1).astype(images.dtype) / (x.shape[1] * x.shape[2]) ** 0.5
        else:
            x = Conv(stem.width, stem.stride, init, name=stem.name)(x)
            for layer in layers:
                shortcut = "convShortcut" if family == "wrn" else "shortcut_0"
                x = Block(layer.width, layer.stride, init, shortcut, activate, name=layer.name)(x, train)
            x = BatchNorm(x.shape[-1], name="bn1" if family == "wrn" else "bn")(x, train)
            x = jnp.mean(activate(x), (1, 2), images.dtype)

        bound = 0 if family == "wrn" else x.shape[-1] ** -0.5
        return nn.Dense(
            self.classes,
            kernel_init=_TORCH_DEFAULT,
            bias_init=lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound),
            name="linear" if family == "preact-resnet" else "fc",
        )(x)


class Block(nn.Module):
    """A pre-activation residual block. A shortcut that has weights takes the activated input."""

    width: int
    stride: int
    kernel_init: Initializer
    shortcut_name: str
    activate: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        active = self.activate(BatchNorm(x.shape[-1], name="bn1")(x, train))
        if self.stride != 1 or x.shape[-1] != self.width:
            x = Conv(self.width, self.stride, self.kernel_init, size=1, name=self.shortcut_name)(active)
        y = _convolve_and_normalise(Conv(self.width, self.stride, self.kernel_init, name="conv1"), active, train, "bn2")
        return x + Conv(self.width, 1, self.kernel_init, name="conv2")(self.activate(y))


class Conv(nn.Module):
    """A 3x3 or 1x1 convolution without bias."""

    width: int
    stride: int
    kernel_init: Initializer
    size: int = 3

    @nn.compact
    def __call__(self, x: jax.Array, factor: jax.Array | None = None) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.width)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        kernel = (kernel if factor is None else kernel * factor).astype(x.dtype)
        border = (self.size // 2, self.size // 2)
        return convolve(x, kernel, Window((self.stride, self.stride), (border, border)))


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


# The mask comes from the output, so that the input is never stored, and a GPU can fuse the ReLU into the convolution
# before it. XLA would turn `out > 0` back into a test of the input.
relu.defjvps(lambda tangent, out, _: jnp.where(out != 0, tangent, 0))
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"relu": relu, "silu": nn.silu}


def _convolve_and_normalise(conv: Conv, x: jax.Array, train: bool, name: str) -> jax.Array:
    norm = BatchNorm(conv.width, name=name)
    if train:
        return norm(conv(x), train)
    # With the running statistics folded into the kernel, a GPU fuses both layers and a ReLU into one operation.
    factor, offset = norm.affine()
    return conv(x, factor) + offset.astype(x.dtype)
