"""AWP (Wu, Xia and Wang, 2020): PGD-AT's gradient, taken after the weights have moved up the loss."""

from exgrad_jax.method.definition import Method

METHOD = Method("AWP", coefficients=(0, 0, 1))
