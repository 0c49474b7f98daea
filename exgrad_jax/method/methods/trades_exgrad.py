"""ExGrad on TRADES's loss."""

import dataclasses

from exgrad_jax.method.methods import trades

METHOD = dataclasses.replace(trades.METHOD, name="TRADES-ExGrad", coefficients=(None, None, None))
