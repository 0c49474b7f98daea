"""Networks of the kinds that users bring, as plain data that both a Flax and a PyTorch network are built from."""

from typing import NamedTuple


class Layer(NamedTuple):
    """ "conv" and "depthwise" include BatchNorm and a ReLU, and "dense" a ReLU. A linear head ends each network."""

    kind: str  # or "max-pool", "mean-pool", "mean" (over the image), "patches" or "attention" (a transformer block)
    width: int = 0
    size: int = 3
    stride: int = 1


def _separable(width: int, size: int, stride: int) -> list[Layer]:
    return [Layer("depthwise", 0, size, stride), Layer("conv", width, 1)]


HEADS = 4
NETWORKS = {
    "pooling-cnn": [Layer("conv", 32), Layer("max-pool"), Layer("conv", 64), Layer("mean-pool"), Layer("dense", 256)],
    "wide-cnn": [layer for width in (64, 128) for layer in (*[Layer("conv", width)] * 2, Layer("mean-pool"))],
    "strided-cnn": [*(Layer("conv", w, 3, s) for w, s in ((32, 1), (64, 2), (64, 1), (128, 2))), Layer("mean")],
    "depthwise-cnn": [
        Layer("conv", 32),
        *_separable(64, 3, 2),
        *_separable(64, 3, 1),
        *_separable(128, 3, 2),
        *_separable(128, 7, 1),
        Layer("mean"),
    ],
    "7x7-cnn": [Layer("conv", 32, 7, 2), Layer("max-pool"), Layer("conv", 64, 7), Layer("mean")],
    "transformer": [Layer("patches", 64, 4), Layer("attention"), Layer("attention"), Layer("mean")],
}
