"""The networks of `layers` in PyTorch, and timm's with random weights."""

import timm
import torch
from torch import nn

from exgrad_jax.imports import TIMM
from experiments.benchmarking.layers import HEADS, NETWORKS


class _Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0, "gelu", batch_first=True, norm_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.block(x.flatten(2).transpose(1, 2)).transpose(1, 2).unflatten(2, x.shape[2:])


def build(name: str, side: int, classes: int) -> nn.Module:
    if name.startswith(TIMM):
        name = name.removeprefix(TIMM)
        options: dict = {"img_size": side} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
        return timm.create_model(name, num_classes=classes, **options)
    network = nn.Sequential()

    def output() -> torch.Tensor:
        return network.eval()(torch.zeros(1, 3, side, side))[0]

    for kind, width, size, stride in NETWORKS[name]:
        channels = len(output())
        match kind:
            case "conv" | "depthwise":
                width, groups = width or channels, channels if kind == "depthwise" else 1
                conv = nn.Conv2d(channels, width, size, stride, size // 2, groups=groups, bias=False)
                network.append(nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)))
            case "max-pool" | "mean-pool":
                network.append((nn.MaxPool2d if kind == "max-pool" else nn.AvgPool2d)(2))
            case "mean":
                network.append(nn.AdaptiveAvgPool2d(1))
            case "dense":
                network.append(nn.Sequential(nn.Flatten(), nn.Linear(output().numel(), width), nn.ReLU(inplace=True)))
            case "patches":
                network.append(nn.Conv2d(channels, width, size, size))
            case "attention":
                network.append(_Transformer(channels))
    return network.append(nn.Sequential(nn.Flatten(), nn.Linear(output().numel(), classes)))
