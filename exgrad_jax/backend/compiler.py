"""How XLA is to compile for a CPU.

Its default library, YNNPACK, runs most convolutions and batched products on one core before jax 0.11. Eigen uses them
all. Its default schedule runs independent passes side by side, which more than doubles their memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

YNN_USES_ONE_CORE = jax.__version_info__ < (0, 11)
for_eigen = jax.make_user_context(False)  # while tracing, so that each layer can take the form that suits

_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
if YNN_USES_ONE_CORE:
    _CPU_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"


def tuned_jit(function: Callable[..., Any], compiler_options: dict[str, Any] | None = None, **options: Any) -> Any:
    """`jax.jit` with the better choices. It cannot be called inside another `jit`."""
    if jax.default_backend() != "cpu":
        return jax.jit(function, compiler_options=compiler_options, **options)

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with for_eigen(YNN_USES_ONE_CORE):
            return function(*arguments)

    return jax.jit(traced, compiler_options=_CPU_OPTIONS | (compiler_options or {}), **options)
