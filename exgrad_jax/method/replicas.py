"""The batch as a whole, when `pmap` or `shard_map` has cut it into equal parts."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.backend import gathered
from exgrad_jax.method.trees import Tree, is_float


@dataclasses.dataclass(frozen=True)
class Replicas:
    """Collectives over `axis_name`. Without one, each is the identity."""

    axis_name: Hashable | None

    @property
    def count(self) -> int:
        return 1 if self.axis_name is None else lax.axis_size(self.axis_name)

    def mean(self, tree: Tree) -> Tree:
        """Averages the floats of a tree; counters and keys stay as they are."""
        if self.axis_name is None:
            return tree
        return jax.tree.map(lambda leaf: lax.pmean(leaf, self.axis_name) if is_float(leaf) else leaf, tree)

    def max(self, value: jax.Array) -> jax.Array:
        return value if self.axis_name is None else lax.pmax(value, self.axis_name)

    def gather(self, rows: jax.Array) -> jax.Array:
        return gathered(rows) if self.axis_name is None else lax.all_gather(rows, self.axis_name, tiled=True)

    def own_key(self, key: jax.Array) -> jax.Array:
        return key if self.axis_name is None else jax.random.fold_in(key, lax.axis_index(self.axis_name))

    def whole_gradient(self, grads: Tree, params: Tree) -> Tree:
        """Completes the gradient of a value that went through `mean`."""
        if self.axis_name is None:
            return grads

        def complete(grad: jax.Array, weight: jax.Array) -> jax.Array:
            # What autodiff hands each replica depends on check_vma and on whether the weight is typed as
            # replicated. A derivative that is known to be 1 gives the factor in every case.
            factor = jax.grad(self.mean)(1 + 0 * jnp.ravel(weight)[0])
            return self.mean(grad / factor)

        return jax.tree.map(complete, grads, params)
