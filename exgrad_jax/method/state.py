"""The transformation's state, and how to read it from inside any optimizer's."""

from typing import Any, NamedTuple

import jax

from exgrad_jax.method.trees import Tree
from exgrad_jax.method.value_checks import ErrorCode, message, raise_if_known


class Diagnostics(NamedTuple):
    """The last step's metrics, in float32. One is NaN if it needs a pass that the coefficients do not."""

    beta: jax.Array  # [3]: clean, adv, awp
    p_clean: jax.Array  # <update, g_clean> / |g_clean|^2
    norm_ratio: jax.Array  # |update| / |g_awp|
    adversarial_loss: jax.Array
    adversarial_accuracy: jax.Array  # a share, from 0 to 1
    error: ErrorCode  # the first check on values that any step has failed; printing the diagnostics shows it

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items() if name != "error")
        text = message(self.error)
        return f"Diagnostics({metrics})" + (f"\nA step failed, and its update was NaN: {text}" if text else "")


class ExGradState(NamedTuple):
    """The field names differ from optax's own, since `optax.tree.get` fails on a name that occurs twice."""

    steps_taken: jax.Array
    attack_key: jax.Array  # raw key data, which unlike a typed key can be put on several hosts
    last_step: Diagnostics
    statistics: Tree


def diagnostics(opt_state: Any) -> Diagnostics:
    """The last step's metrics, from an optax state or an `nnx.Optimizer`.

    Outside `jit` it raises a `ValueError` if any step has met bad values, such as normalised images.
    """
    last = _unboxed(find_state(opt_state).last_step)
    raise_if_known(last.error)
    return last


def model_state(opt_state: Any) -> Tree:
    """The running statistics, from an optax state or an `nnx.Optimizer`; `None` if there are none."""
    return _unboxed(find_state(opt_state).statistics)


def find_state(opt_state: Any) -> ExGradState:
    found = [node for node in jax.tree.leaves(opt_state, is_leaf=is_state) if is_state(node)]
    if len(found) != 1:
        raise ValueError(
            f"This {type(opt_state).__name__} holds the state of {len(found)} exgrad_transforms, not one. "
            "Pass the state of an optimizer that has exgrad_transform in its chain."
        )
    return found[0]


def is_state(node: Any) -> bool:
    return isinstance(node, ExGradState)


def _unboxed(tree: Tree) -> Tree:
    """Takes arrays out of the boxes that `nnx.Optimizer` keeps them in, without importing Flax."""

    def boxed(node: Any) -> bool:
        return type(node).__name__ in ("OptArray", "OptVariable")

    return jax.tree.map(lambda node: node.get_value() if boxed(node) else node, tree, is_leaf=boxed)
