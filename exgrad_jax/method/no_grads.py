"""The placeholder for "no gradient", which makes a wrong order of an optax chain an error.

It is a pytree without leaves. A link that comes before `exgrad_transform` maps a function over it, and so has to
rebuild it, which raises. `jit` and its relatives also rebuild their arguments, but change nothing, so they are allowed.
"""

import traceback
from typing import Any

import jax

_ADVICE = (
    "exgrad_transform must come first in the chain, with clipping, weight decay, MultiSteps, apply_if_finite, "
    "partition and the optimizer after it."
)


class _TypeWithAdvice(type):
    """A link that maps over two trees, such as Adam, fails inside JAX, with a message that quotes only the type."""

    def __repr__(cls) -> str:
        return f"<NO_GRADS: {_ADVICE}>"


@jax.tree_util.register_pytree_node_class
class NoGrads(metaclass=_TypeWithAdvice):
    """The type of `NO_GRADS`."""

    def __repr__(self) -> str:
        return "NO_GRADS"

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> "NoGrads":
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        caller = next((name for name in modules if not name.startswith((__name__, "jax._src.tree"))), "")
        if caller.startswith(("jax.", "flax.")):
            return NO_GRADS
        raise ValueError(f"NO_GRADS reached {caller}, which took it for a gradient. {_ADVICE}")


NO_GRADS = NoGrads()
