"""All that is about hardware: devices and hosts, compiler options, and the CPU's convolutions."""

import importlib
from typing import TYPE_CHECKING, Any

# Each name loads on first use, since the command line imports `cores` before JAX.
_MODULES = {
    "attack_batches": "batches",
    "attack_by_chunks": "batches",
    "fitted_attack_batch": "batches",
    "lane_jit": "batches",
    "convolve": "convolutions.layer",
    "with_fast_convolutions": "convolutions.rewrite",
    "Window": "convolutions.window",
    "hoisted": "loops",
    "hoisted_jit": "loops",
    "repeat": "loops",
    "without_custom_gradients": "interpreter",
    "with_products_in": "precision",
    "as_written": "processor",
    "gathered": "sharding",
    "on_all_cores": "sharding",
    "over_cores": "sharding",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from exgrad_jax.backend.batches import attack_batches as attack_batches
    from exgrad_jax.backend.batches import attack_by_chunks as attack_by_chunks
    from exgrad_jax.backend.batches import fitted_attack_batch as fitted_attack_batch
    from exgrad_jax.backend.batches import lane_jit as lane_jit
    from exgrad_jax.backend.convolutions.layer import convolve as convolve
    from exgrad_jax.backend.convolutions.rewrite import with_fast_convolutions as with_fast_convolutions
    from exgrad_jax.backend.convolutions.window import Window as Window
    from exgrad_jax.backend.interpreter import without_custom_gradients as without_custom_gradients
    from exgrad_jax.backend.loops import hoisted as hoisted
    from exgrad_jax.backend.loops import hoisted_jit as hoisted_jit
    from exgrad_jax.backend.loops import repeat as repeat
    from exgrad_jax.backend.precision import with_products_in as with_products_in
    from exgrad_jax.backend.processor import as_written as as_written
    from exgrad_jax.backend.sharding import gathered as gathered
    from exgrad_jax.backend.sharding import on_all_cores as on_all_cores
    from exgrad_jax.backend.sharding import over_cores as over_cores


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
