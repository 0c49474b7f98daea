"""A classifier trained with exgrad_jax, in PyTorch. It needs only torch and safetensors.

from model import load
logits = load()(images)  # float images, [batch, channels, height, width], in [0, 1]
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from torch.nn import functional as F

WEIGHTS = Path(__file__).with_name("model.safetensors")
ACTIVATIONS: dict[str, Any] = {"relu": F.relu, "silu": F.silu}


def load(path: str | Path = WEIGHTS) -> "Classifier":
    """The trained network, in evaluation mode. Its `classes` names the logits."""
    with safe_open(path, "pt") as file:
        network = Classifier(**json.loads(file.metadata()["architecture"]))
        network.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    return network.eval()


class Classifier(nn.Module):
    """`stem` and each of `layers` is (name, width, stride)."""

    def __init__(
        self, family: str, stem: Any, layers: Any, image_shape: list[int], classes: list[str], activation: str = "relu"
    ) -> None:
        super().__init__()
        self.family, self.classes, self.names = family, classes, [name for name, _, _ in layers]
        self.activate = ACTIVATIONS[activation]
        height, width, channels = image_shape
        self.register_buffer("mu", torch.zeros(1, channels, 1, 1))
        self.register_buffer("sigma", torch.ones(1, channels, 1, 1))
        for number, (name, features, stride) in enumerate([stem, *layers], 1):
            if number == 1 or family == "small-cnn":
                self._place(name, _conv(channels, features, stride))
            else:
                self._place(name, Block(channels, features, stride, family, activation))
            if family == "small-cnn":
                self._place(f"bn{number}", nn.BatchNorm2d(features))
            height, width, channels = -(-height // stride), -(-width // stride), features
        self.last_norm = {"wrn": "bn1", "preact-resnet": "bn"}.get(family, f"bn{len(layers) + 1}")
        self.head = "linear" if family == "preact-resnet" else "fc"
        if family == "small-cnn":
            channels *= height * width
        else:
            self._place(self.last_norm, nn.BatchNorm2d(channels))
        self._place(self.head, nn.Linear(channels, len(classes)))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        layer = self.get_submodule
        x = layer("conv1")((images - self.get_buffer("mu")) / self.get_buffer("sigma"))
        if self.family == "small-cnn":
            for number, name in enumerate(self.names, 1):
                x = layer(name)(self.activate(layer(f"bn{number}")(x)))
            x = self.activate(layer(self.last_norm)(x)) / (x.shape[2] * x.shape[3]) ** 0.5
            return layer(self.head)(x.permute(0, 2, 3, 1).flatten(1))
        for name in self.names:
            x = layer(name)(x)
        return layer(self.head)(self.activate(layer(self.last_norm)(x)).mean((2, 3)))

    def _place(self, name: str, module: nn.Module) -> None:
        """Adds a module under a dotted name."""
        parent: nn.Module = self
        *path, last = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(last, module)


class Block(nn.Module):
    """A pre-activation residual block. A shortcut that has weights takes the activated input."""

    def __init__(self, inputs: int, width: int, stride: int, family: str, activation: str) -> None:
        super().__init__()
        self.activate = ACTIVATIONS[activation]
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, width, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), _conv(width, width, 1)
        self.projection = None
        if stride != 1 or inputs != width:
            shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.projection = "convShortcut" if family == "wrn" else "shortcut"
            self.add_module(self.projection, shortcut if family == "wrn" else nn.Sequential(shortcut))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        active = self.activate(self.bn1(x))
        if self.projection:
            x = self.get_submodule(self.projection)(active)
        return x + self.conv2(self.activate(self.bn2(self.conv1(active))))


def _conv(inputs: int, width: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
