"""Which library XLA takes its CPU products from.

Its default, YNNPACK, runs most convolutions and batched products on one core before jax 0.11. Eigen uses them all.
"""

from collections.abc import Callable
from typing import Any

import jax

YNN_USES_ONE_CORE = jax.__version_info__ < (0, 11)
for_eigen = jax.make_user_context(False)  # while tracing, so that each layer can take the form that suits


def tuned_jit(function: Callable[..., Any], compiler_options: dict[str, Any] | None = None, **options: Any) -> Any:
    """`jax.jit` with the faster library. It cannot be called inside another `jit`."""
    if not YNN_USES_ONE_CORE or jax.default_backend() != "cpu":
        return jax.jit(function, compiler_options=compiler_options, **options)

    def traced(*arguments: Any) -> Any:
        with for_eigen(True):
            return function(*arguments)

    only_sums = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return jax.jit(traced, compiler_options=only_sums | (compiler_options or {}), **options)
