"""All that one step hands to the next, and its form in a checkpoint."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from exgrad_jax.evaluation.trained import named_weights
from exgrad_jax.method.trees import Tree
from exgrad_jax.models.network import Weights
from exgrad_jax.runs.checkpoints import Checkpoint, named


class TrainState(NamedTuple):
    weights: Weights
    opt_state: Any
    average: Weights | None  # with --ema
    step: jax.Array  # the number of steps taken

    @property
    def evaluated(self) -> Weights:
        """The weights that are validated and tested."""
        return self.average or self.weights


def to_arrays(state: TrainState) -> dict[str, np.ndarray]:
    arrays = named_weights(state.evaluated) | named("optimizer", without_keys(state.opt_state))
    arrays |= named("raw", state.weights) if state.average else {}
    return {name: np.array(array) for name, array in arrays.items()}  # copies, since the next step reuses the buffers


def from_checkpoint(checkpoint: Checkpoint, like: TrainState, step: int) -> TrainState:
    """The state in NumPy arrays. `like` gives its structure, without keys."""
    evaluated = Weights(*(checkpoint.restore(group, tree) for group, tree in like.weights._asdict().items()))
    if any(name.startswith("momentum.") for name in checkpoint.arrays):  # formats 1 and 2, which had only SGD
        momentum = checkpoint.restore("momentum", like.weights.params)
        opt_state = optax.tree.set(like.opt_state, trace=momentum, count=np.int32(step))
    else:
        opt_state = checkpoint.restore("optimizer", like.opt_state)
    weights, average = (checkpoint.restore("raw", like.weights), evaluated) if like.average else (evaluated, None)
    return TrainState(weights, opt_state, average, np.int32(step))  # type: ignore[arg-type]


def without_keys(tree: Tree) -> Tree:
    """With plain integers for an optimizer's random keys, which NumPy cannot hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def with_keys(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, old: jax.random.wrap_key_data(leaf) if _is_key(old) else leaf, tree, like)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
