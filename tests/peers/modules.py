"""PyTorch modules for the tests, and the comparison of one with its translation."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from exgrad_jax.models.pytorch.module import Translation


class Function(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers).flatten(1)


class WideBlock(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), nn.Conv2d(before, width, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(before, width, 1, stride, bias=False) if before != width else None

    def forward(self, x):
        active = F.silu(self.bn1(x))
        x = self.shortcut(active) if self.shortcut else x
        return x + self.conv2(F.silu(self.bn2(self.conv1(active)), inplace=True))


def wide_resnet():
    shapes = [(16, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]
    head = nn.BatchNorm2d(128), nn.SiLU(), nn.AvgPool2d(16), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), *(WideBlock(*shape) for shape in shapes), *head)


def has_batch_norm(module):
    return any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())


def disturbed(module):
    """Fresh weights hide faults: scales are one, biases and means are zero, and some branches are switched off."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1:
                is_scale = name.endswith(("weight", "running_var", "gamma"))
                tensor.uniform_(0.5, 1.0) if is_scale else tensor.normal_(0, 0.1)
    return module


def relative(found, expected):
    a, b = (np.concatenate([[0], *map(np.ravel, jax.tree.leaves(tree))]) for tree in (found, expected))
    return np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30)


def in_pytorch(module, images, training):
    """The logits, the gradients of a fixed score, and the state afterwards."""
    x = torch.tensor(images, requires_grad=True)
    module = copy.deepcopy(module).to(x.dtype).train(training)
    logits = module(x.permute(0, 3, 1, 2).contiguous())
    logits.backward(torch.tensor(_direction(logits.shape)).to(x.dtype))
    weights = {name: one for name, one in module.named_parameters() if one.requires_grad}
    return {
        "logits": logits.detach().numpy(),
        "input gradient": x.grad.numpy(),
        "weight gradients": {n: (0 * w if w.grad is None else w.grad).detach().numpy() for n, w in weights.items()},
        "statistics": {name: one.numpy() for name, one in module.named_buffers() if "running" in name},
    }


def in_jax(module, images, training, wrap=lambda function: function):
    translation = Translation(module, images.shape[1:], checked=False)
    key = jax.random.key(0) if training else None

    def score(params, images, buffers):
        logits, new = wrap(translation)((params, buffers), images, key)
        return jnp.sum(logits * _direction(logits.shape)), (logits, new)

    params, buffers = jax.tree.map(
        lambda one: one.astype(images.dtype) if one.dtype.kind == "f" else one,
        (translation.params, translation.buffers),
    )
    (to_params, to_images), (logits, new) = jax.jit(jax.grad(score, (0, 1), has_aux=True))(params, images, buffers)
    statistics = {name: one for name, one in new.items() if "running" in name}
    return {"logits": logits, "input gradient": to_images, "weight gradients": to_params, "statistics": statistics}


def gaps(module, images, training=False, **options):
    ours, theirs = in_jax(module, images, training, **options), in_pytorch(module, images, training)
    assert ours["logits"].shape == theirs["logits"].shape
    return {name: relative(ours[name], theirs[name]) for name in theirs}


def _direction(shape):
    return np.random.default_rng(5).standard_normal(shape, np.float32)
