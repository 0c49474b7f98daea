"""What Flax and PyTorch models have in common if they are random in evaluation mode."""

import jax

IF_MEANT = 'If the model is meant to be random, evaluate it with --attacks=rand, or autoattack(..., version="rand").'


def fixed_key() -> jax.Array:
    """The key of the one draw that such a model makes when it is given none, so that its fingerprints repeat."""
    return jax.random.key(0)
