"""PyTorch modules for the tests, and the comparison of one with its translation."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from exgrad_jax.models.pytorch.module import Translation


class Function(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers).flatten(1)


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
