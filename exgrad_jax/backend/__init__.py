"""All that is about hardware: devices and hosts, compiler options, and the CPU's convolutions."""

import importlib
from typing import TYPE_CHECKING, Any

# Each name loads on first use, since the command line imports `allocator` before JAX.
_MODULES = {
    "attack_batches": "batches",
    "attack_chunk": "batches",
    "tuned_jit": "compiler",
    "by_chunks": "convolutions.chunks",
    "Window": "convolutions.cpu",
    "convolve": "convolutions.layer",
    "with_fast_convolutions": "convolutions.rewrite",
    "hoisted": "loops",
    "repeat": "loops",
    "with_products_in": "precision",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from exgrad_jax.backend.batches import attack_batches as attack_batches
    from exgrad_jax.backend.batches import attack_chunk as attack_chunk
    from exgrad_jax.backend.compiler import tuned_jit as tuned_jit
    from exgrad_jax.backend.convolutions.chunks import by_chunks as by_chunks
    from exgrad_jax.backend.convolutions.cpu import Window as Window
    from exgrad_jax.backend.convolutions.layer import convolve as convolve
    from exgrad_jax.backend.convolutions.rewrite import with_fast_convolutions as with_fast_convolutions
    from exgrad_jax.backend.loops import hoisted as hoisted
    from exgrad_jax.backend.loops import repeat as repeat
    from exgrad_jax.backend.precision import with_products_in as with_products_in


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
