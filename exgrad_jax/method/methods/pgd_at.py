"""PGD-AT (Madry et al., 2018): the cross-entropy's gradient on adversarial images."""

from exgrad_jax.method.definition import Method

METHOD = Method("PGD-AT")
