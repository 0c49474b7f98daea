"""What Flax and PyTorch models have in common if they are random in evaluation mode."""

import jax

IF_MEANT = (
    "A model that is meant to be random can be evaluated, with exgrad evaluate --attacks=rand or with "
    'autoattack(..., version="rand").'
)


def fixed_key() -> jax.Array:
    """The key of the one draw that such a model makes when it is given none, so that its fingerprints repeat."""
    return jax.random.key(0)
