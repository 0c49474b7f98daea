"""Whole networks, translated, against PyTorch itself; and the modules that must be refused."""

import re

import jax
import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from exgrad_jax import Config
from exgrad_jax.backend import with_fast_convolutions
from exgrad_jax.models.building import make_network
from exgrad_jax.training.components import assemble
from exgrad_jax.training.step import TrainStep
from tests.peers.modules import Function, disturbed, gaps, has_batch_norm, wide_resnet


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=10, **options)


NETWORKS = {
    "ResNet-18": from_timm("resnet18", channels=(16, 32, 48, 64)),
    "bottleneck ResNet": lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 2, 1, 1], 10),
    "ConvNeXt": from_timm("convnextv2_atto", depths=(1, 1, 2, 1)),
    "ViT": from_timm("vit_tiny_patch16_224", img_size=64, depth=3),
    "Swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2, 2, 2), window_size=4),
    "EfficientNet": from_timm("test_efficientnet", pad_type="same"),
    "DenseNet": lambda: torchvision.models.DenseNet(16, (2, 3, 3, 2), num_classes=10),
    "VGG": lambda: timm.models.VGG([16, "M", 32, 32, "M", 48, "M"], 10, mlp_ratio=2, norm_layer=nn.BatchNorm2d),
    "WideResNet with SiLU": wide_resnet,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_pytorchs_logits_and_gradients(name):
    torch.manual_seed(0)
    module, images = disturbed(NETWORKS[name]()), np.random.default_rng(0).random((3, 64, 64, 3))
    # In float32, rounding flips a ReLU here and there, and moves PyTorch's own gradients by far more than this.
    with jax.enable_x64():
        for training in (False, True) if has_batch_norm(module) else (False,):
            found = gaps(module, images, training)
            assert all(gap < 1e-6 for gap in found.values()), found


def test_the_cpus_own_convolutions_keep_float32s_accuracy():
    torch.manual_seed(0)
    images = np.random.default_rng(0).random((3, 64, 64, 3), np.float32)
    found = gaps(disturbed(wide_resnet()), images, True, wrap=with_fast_convolutions)
    assert all(gap < 1e-4 for gap in found.values()), found


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_step_lowers_for_an_accelerator_with_channels_last_and_its_attack_in_bfloat16(platform, monkeypatch):
    network = make_network(wide_resnet(), 10, (64, 64, 3), ((0,) * 3, (1,) * 3), seed=0, checked=False)
    step = TrainStep(assemble(Config(recipe="finetune", precision="mixed")), network, 100)
    state = jax.eval_shape(lambda: step.init(network.init()))
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    traced = jax.jit(step.step).trace(state, np.zeros((8, 64, 64, 3), np.uint8), np.zeros(8, np.int32))
    text = traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text()
    assert re.search(r"stablehlo\.convolution.*xbf16>", text) and "callback" not in text
    assert not re.search(r"tensor<8x(16|32)x64x64x", text)  # no activation is ever channels-first


def load(module):
    network = make_network(module, 4, (2, 2, 1), ((0,), (1,)), seed=0)
    return network, network.init()


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.sign())
    backward = staticmethod(lambda _, gradient: gradient)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.ReLU(), Function(torch.lgamma)), r"aten.lgamma.default in the layer 1 \(Function\) has no"),
        (Function(lambda x: F.max_pool2d(x, 1, return_indices=True)[1] * x), "max_pool2d_with_indices"),
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            "A value that changes is read from a tensor in the forward method",
        ),
        (
            Function(lambda x: x + torch.tensor(x.detach().numpy())),
            r"cannot record Function at .*test_networks.py, line",
        ),
        (Function(lambda x: x[x > 0.5].sum() + x), "The operation aten.index.Tensor"),
        (Function(lambda x: F.dropout(x)), "random in evaluation mode"),
        (Function(lambda x: x + Sign.apply(x - 0.5)), "other gradients than in PyTorch.*autograd.Function"),
        (Function(torch.no_grad()(lambda x: 2 * x)), "has no gradient"),
        (Function(lambda x: torch.stack([2 * image for image in x])), "only one size of batch"),
        (nn.Conv2d(3, 4, 2), r"fails in PyTorch on images of shape \(4, 1, 2, 2\)"),
        (nn.MaxPool2d(1, return_indices=True), "returns a tuple"),
        (Function(lambda x: x / 0), "not finite"),
        (Function(lambda x: x[:, :, 0]), r"gives \(2, 2\), but the data needs logits of shape \(2, 4\)"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(module, message):
    with pytest.raises(ValueError, match=message):
        load(module)


def test_a_branch_on_the_size_of_the_batch_is_not_followed_past_its_limit():
    network, weights = load(Function(lambda x: x if x.shape[0] < 10 else -x))
    with pytest.raises(ValueError, match="must not branch on the size of the batch"):
        network.apply(weights, np.ones((10, 2, 2, 1), np.float32))


def test_a_wrong_translation_is_caught_when_the_module_loads(monkeypatch):
    from exgrad_jax.models.pytorch import graph

    monkeypatch.setitem(graph.OPERATIONS, "tanh", graph.OPERATIONS["sin"])
    with pytest.raises(ValueError, match="other logits than in PyTorch"):
        load(Function(torch.tanh))


def test_a_custom_gradient_for_the_weights_is_refused_when_training_begins():
    module = Function(lambda x, layer: F.linear(x.flatten(1), Sign.apply(layer.weight)), nn.Linear(4, 4))
    network, weights = load(module)
    with pytest.raises(ValueError, match="other gradients"):
        network.apply(weights, np.ones((2, 2, 2, 1), np.float32), jax.random.key(0))


def test_a_parameter_that_is_changed_in_place_is_refused_when_training_begins():
    def clip(x, layer):
        with torch.no_grad():
            layer.weight.clamp_(-1, 1)  # The initial weights are smaller, so the check at loading sees no difference.
        return layer(x.flatten(1))

    network, weights = load(Function(clip, nn.Linear(4, 4)))
    with pytest.raises(ValueError, match=r"changes its parameter layers\.0\.weight"):
        network.apply(weights, np.ones((2, 2, 2, 1), np.float32), jax.random.key(0))


def test_batch_norm_without_a_momentum_is_named_when_training_begins():
    network, weights = load(nn.Sequential(nn.BatchNorm2d(1, momentum=None), nn.Flatten()))
    with pytest.raises(ValueError, match=r"The layer 0 \(BatchNorm2d\) has momentum=None"):
        network.apply(weights, np.ones((2, 2, 2, 1), np.float32), jax.random.key(0))


def test_a_branch_on_a_buffer_holds_until_training_would_change_it():
    module = Function(lambda x, norm: norm(x) if norm.running_mean.sum() == 0 else x, nn.BatchNorm2d(1))
    network, weights = load(module)
    with pytest.raises(ValueError, match=r"Training changes layers\.0\.running_mean"):
        network.apply(weights, np.ones((2, 2, 2, 1), np.float32), jax.random.key(0))


def test_shared_and_frozen_weights_stay_so():
    module = nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 4))
    module[2].weight = module[1].weight
    module[2].bias.requires_grad_(False)
    network, weights = load(module)
    assert (set(weights.params), set(weights.statistics)) == ({"1.weight", "1.bias"}, {"2.bias"})
    assert network.state_dict(*weights).keys() == module.state_dict().keys()
    found = gaps(module, np.random.default_rng(0).random((3, 2, 2, 1), np.float32))
    assert found["weight gradients"] < 1e-6


def test_the_users_module_is_left_as_it_was():
    module = nn.DataParallel(nn.Sequential(nn.BatchNorm2d(1), nn.Flatten())).half()
    state, before = torch.random.get_rng_state(), {name: one.clone() for name, one in module.state_dict().items()}
    network, weights = load(module)
    network.apply(weights, np.ones((2, 2, 2, 1), np.float32), jax.random.key(0))
    torch.testing.assert_close(module.state_dict(), before)
    assert module.training and torch.equal(state, torch.random.get_rng_state())


def test_the_seed_decides_a_factorys_weights():
    def factory(classes, image_shape, key):
        return nn.Sequential(nn.Flatten(), nn.Linear(4, classes))

    first, again, other = (
        make_network(factory, 4, (2, 2, 1), ((0,), (1,)), seed).init().params["1.weight"] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
