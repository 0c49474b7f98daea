"""Each layer of torch.nn for images, translated, against PyTorch itself."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import transforms
from torchvision.transforms import v2

from exgrad_jax.backend import with_fast_convolutions
from exgrad_jax.models.pytorch.module import Translation
from tests.peers.modules import Function, disturbed, gaps

torch.manual_seed(0)
SHAPE = (9, 12, 4)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def assigned(x):
    x = x.clone()
    x[:, 0] = 2 * x[:, 1]
    x[:, :, 1:5:2] += 1
    x[x < 0.3] = 0.5
    x[:, [2, 3], [0, 1]] = 3.0
    return x


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x.flip(2), x.square(), **options)


_ACTIVATIONS = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 SELU SiLU "
    "Sigmoid Softmax2d Softplus Softshrink Softsign Tanh Tanhshrink"
)
_MASK = torch.rand(9, 9) > 0.4
_INDEX = torch.randint(4, (1, 2, 9, 12))
LAYERS = {
    **{name: Function(lambda x, f: f(8 * x - 4), getattr(nn, name)()) for name in _ACTIVATIONS.split()},
    "far softplus": Function(lambda x: F.softplus(400 * x - 200, beta=2) + F.mish(400 * x - 200) + F.elu(200 * x)),
    "tanh GELU": Function(lambda x: F.gelu(4 * x - 2, approximate="tanh")),
    "PReLU by channel": Function(lambda x, f: f(x - 0.5), nn.PReLU(4)),
    "threshold": nn.Threshold(0.4, -1.0),
    "softmax": Function(lambda x: x.softmax(1) + x.log_softmax(-1) + F.softmin(x, 2) + x.logsumexp(1, True)),
    "kinks": Function(lambda x: x.clamp(0, 1) + 2 * x.relu() + 4 * x.abs() + F.hardtanh(x, 0, 1) + F.leaky_relu(x)),
    "convolution": nn.Conv2d(4, 6, 3, padding=1),
    "strided": nn.Conv2d(4, 6, (3, 2), (2, 3), (0, 1), bias=False),
    "grouped and dilated": nn.Conv2d(4, 6, 3, dilation=2, groups=2),
    "depthwise": nn.Conv2d(4, 4, 5, 2, 2, groups=4),
    "same, even": nn.Conv2d(4, 6, 4, padding="same"),
    **{mode: nn.Conv2d(4, 6, 3, padding=2, padding_mode=mode) for mode in ("reflect", "replicate", "circular")},
    "transposed": nn.ConvTranspose2d(4, 6, (3, 4), 2, 1, (1, 0), groups=2, dilation=(2, 1)),
    "1-d": Function(lambda x, f: F.avg_pool1d(F.max_pool1d(f(x.flatten(2)), 3, 2), 2), nn.Conv1d(4, 5, 3, 2)),
    "3-d": Function(lambda x, f: F.avg_pool3d(F.max_pool3d(f(x[:, None]), 2, 1), 2), nn.Conv3d(1, 2, 2)),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)),
    "spectral norm": nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 6, 3)),
    "max pool": nn.MaxPool2d(3, 2, 1),
    "max pool, ceil": nn.MaxPool2d((2, 3), 2, (1, 0), ceil_mode=True),
    "max pool, dilated": nn.MaxPool2d(2, 2, 1, dilation=3),
    "pool without channels": Function(lambda x: F.max_pool2d(x[:, 0], 2)),
    "average pool": nn.AvgPool2d(3, 2, 1),
    "average pool, ceil": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "average pool, inside": nn.AvgPool2d((2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
    "average pool, divisor": nn.AvgPool2d(2, divisor_override=3),
    "power pool": nn.LPPool2d(2, 3),
    "adaptive average": Function(lambda x: F.adaptive_avg_pool2d(x, (4, 3)) + F.adaptive_avg_pool2d(x, 1)),
    "adaptive, larger": nn.AdaptiveAvgPool2d((11, None)),
    "adaptive max": Function(lambda x: F.adaptive_max_pool2d(x, (4, 5)) + F.adaptive_max_pool2d(x, 1)),
    "adaptive 1-d": Function(lambda x: F.adaptive_avg_pool1d(x.flatten(2), 5) + F.adaptive_max_pool1d(x[:, :, 0], 5)),
    **{mode: nn.Upsample((14, 7), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")},
    "corners": nn.Upsample(scale_factor=1.7, mode="bilinear", align_corners=True),
    "scaled": nn.Upsample(scale_factor=(1.7, 0.6), mode="bicubic"),
    "antialiased": Function(lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True)),
    "grid sample": Function(lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1) * 1.9 - 0.93, align_corners=False)),
    "affine grid": Function(lambda x: F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False)),
    "padding": Function(lambda x: F.pad(x, (1, -2, 0, 3, 1, 1), value=0.5)),
    "shuffles": nn.Sequential(nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.PixelUnshuffle(3)),
    "unfold and fold": nn.Sequential(nn.Unfold(3, padding=1, stride=2), nn.Fold((9, 12), 3, padding=1, stride=2)),
    "windows": Function(lambda x: x.unfold(2, 3, 2).unfold(3, 4, 4)),
    "BatchNorm": nn.BatchNorm2d(4, eps=0.01, momentum=0.3),
    "BatchNorm, plain": nn.BatchNorm2d(4, affine=False),
    "BatchNorm, no statistics": nn.BatchNorm2d(4, track_running_stats=False),
    "BatchNorm 1-d": nn.Sequential(nn.Flatten(), nn.Linear(432, 7), nn.BatchNorm1d(7)),
    "SyncBatchNorm": nn.SyncBatchNorm(4),
    "InstanceNorm": nn.InstanceNorm2d(4, affine=True),
    "InstanceNorm, tracked": nn.InstanceNorm2d(4, track_running_stats=True),
    "GroupNorm": nn.GroupNorm(2, 4),
    "LayerNorm": nn.LayerNorm((9, 12)),
    "RMSNorm": nn.RMSNorm(12),
    "local response": nn.LocalResponseNorm(3, alpha=1.0),
    "normalise": Function(lambda x: F.normalize(x) + x.norm(1, (2, 3), True) + F.cosine_similarity(x, x + 1)[:, None]),
    "moments": Function(lambda x: x.std((2, 3)) + x.var((2, 3), unbiased=False) + x.prod(2).sum(2) + x.mean()),
    "extremes": Function(lambda x: x.max(1)[0] + x.amin(1) + x.min(1).indices + x.argmax(1) + x.max()),
    "sorting": Function(
        lambda x: (x + torch.arange(12) / 99).topk(3).values + x.sort(descending=True)[0][..., :3].detach()
    ),
    "torchvision": nn.Sequential(
        transforms.Resize(7), transforms.CenterCrop(5), transforms.Normalize([0.2, 0.3, 0.4, 0.5], [0.1, 0.2, 0.3, 0.4])
    ),
    "torchvision v2": nn.Sequential(v2.Resize(11), v2.Normalize([0.2, 0.3, 0.4, 0.5], [0.1, 0.2, 0.3, 0.4])),
    "linear": nn.Linear(12, 5),
    "bilinear form": Function(lambda x, f: f(x[:, 0, 0], x[:, 1, 1]), nn.Bilinear(12, 12, 3)),
    "einsum": Function(lambda x: torch.einsum("bchw,bdhw->bcd", x, x) + (x @ x.mT)[:, :, 0, :4]),
    "embedding": Function(lambda x, f: x * f(torch.arange(9)), nn.Embedding(9, 12)),
    "attention": Function(lambda x: attend(x) + attend(x, is_causal=True, scale=0.3)),
    "masked attention": Function(lambda x: attend(x, attn_mask=_MASK) + attend(x, attn_mask=_MASK.float().log())),
    "multi-head": Function(lambda x, f: f(*[tokens(x)] * 3)[0], nn.MultiheadAttention(4, 2, batch_first=True)),
    "encoder": Function(lambda x, f: f(tokens(x)), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
    "normalised encoder": Function(
        lambda x, norm, f: f(tokens(norm(x))),
        transforms.Normalize([0.1] * 4, [0.2] * 4),
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
    ),
    "joining": Function(lambda x: torch.cat([*x.chunk(3, 2)[::-1], torch.stack(x.unbind(1)[::-1], 1)], 2)),
    "moving": Function(lambda x: x.roll((2, -1), (2, 3)).flip(1).repeat(1, 2, 1, 1).permute(0, 3, 1, 2)[:, 1::2]),
    "repeating": Function(lambda x: x.repeat_interleave(2, 1).tril().cumsum(2)),
    "gathering": Function(lambda x: x.gather(1, _INDEX.expand(x.shape[0], -1, -1, -1)) + x[:, [3, 0]]),
    "assigning": Function(assigned),
    "choosing": Function(lambda x: torch.where(x > 0.5, x, -x).masked_fill(x < 0.1, 2) + torch.maximum(x, 1 - x)),
    "integers": Function(lambda x: x * ((x * 9.5).long() // 2 % 3) + torch.arange(12) / 5),
    "straight through": Function(lambda x: x + ((x * 7).round() / 7 - x).detach()),
    "dropout at rest": Function(lambda x: F.dropout(x, 0.5, False) + F.dropout2d(x, 0.0)),
}


def images(count=5):
    pixels = np.random.default_rng(0).uniform(-0.1, 1.1, (count, *SHAPE))
    return pixels.clip(0, 1).astype(np.float32)  # some lie exactly at 0 or 1, as real ones do


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_pytorchs_values_and_gradients(name):
    module = disturbed(LAYERS[name])
    for training in (False, True) if list(module.buffers()) else (False,):
        found = gaps(module, images(), training, wrap=with_fast_convolutions)
        assert all(gap < 2e-5 for gap in found.values()), found


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.3), nn.Dropout2d(0.3), nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.3)], ids=str
)
def test_dropout_draws_as_pytorch_does(layer):
    module, ones = Function(lambda x, f: f(x), layer), np.ones((2000, *SHAPE), np.float32)
    translation = Translation(module, SHAPE)
    first, again, other = (np.asarray(translation(({}, {}), ones, jax.random.key(seed))[0]) for seed in (0, 0, 1))
    theirs = module(torch.ones(2000, 4, 9, 12)).numpy()
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    np.testing.assert_allclose(np.unique(first), np.unique(theirs), atol=1e-6)
    # The deviation within a channel tells whether whole channels are dropped.
    for summary in (np.mean, lambda values: values.reshape(2000, 4, -1).std(2).mean()):
        assert summary(first) == pytest.approx(summary(theirs), abs=0.05)
    np.testing.assert_array_equal(translation(({}, {}), ones, None)[0], 1)


def test_attention_drops_its_shares_in_training():
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training).flatten(1)

    ours = Translation(Attention(), SHAPE)(({}, {}), np.ones((500, *SHAPE), np.float32), jax.random.key(0))[0]
    # Nine equal shares, each doubled or dropped.
    assert (ours.mean(), ours.std()) == pytest.approx((1, 1 / 3), abs=0.01)
