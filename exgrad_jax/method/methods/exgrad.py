"""ExGrad (arXiv:2610.30018): the clean, adversarial and AWP gradients, in a mix that is solved for at each step."""

from exgrad_jax.method.definition import Method

METHOD = Method("ExGrad", coefficients=(None, None, None))
