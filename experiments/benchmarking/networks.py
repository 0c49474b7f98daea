"""The networks of `layers` from Flax's own layers, as a user would write them."""

import jax
from flax import linen as nn

from experiments.benchmarking.layers import HEADS, NETWORKS


class UsersNetwork(nn.Module):
    kind: str
    classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for kind, width, size, stride in NETWORKS[self.kind]:
            channels = x.shape[-1]
            match kind:
                case "conv" | "depthwise":
                    groups = channels if kind == "depthwise" else 1
                    options = {"feature_group_count": groups, "use_bias": False}
                    x = nn.Conv(width or channels, (size, size), stride, size // 2, **options)(x)  # type: ignore
                    x = nn.relu(nn.BatchNorm(not train)(x))
                case "max-pool" | "mean-pool":
                    x = (nn.max_pool if kind == "max-pool" else nn.avg_pool)(x, (2, 2), (2, 2))
                case "mean":
                    x = x.mean((1, 2))
                case "dense":
                    x = nn.relu(nn.Dense(width)(x.reshape(len(x), -1)))
                case "patches":
                    x = nn.Conv(width, (size, size), size, "VALID")(x)
                case "attention":
                    tokens = x.reshape(len(x), -1, channels)
                    tokens += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(tokens))
                    hidden = nn.gelu(nn.Dense(4 * channels)(nn.LayerNorm()(tokens)))
                    x = (tokens + nn.Dense(channels)(hidden)).reshape(x.shape)
        return nn.Dense(self.classes)(x.reshape(len(x), -1))
