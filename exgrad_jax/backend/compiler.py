"""How XLA is to compile for a CPU.

Its default library, YNNPACK, runs most convolutions and batched products on one core before jax 0.11. Eigen uses them
all. Its default schedule runs independent passes side by side, which more than doubles their memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

YNN_USES_ONE_CORE = jax.__version_info__ < (0, 11)
for_eigen = jax.make_user_context(False)  # true while tracing for Eigen, so that each layer can choose its form

_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
if YNN_USES_ONE_CORE:
    _CPU_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"


def tuned_jit(function: Callable[..., Any], deterministic: bool = False, **options: Any) -> Any:
    """`jax.jit` with the compiler options that are fastest here. It cannot be called inside another `jit`.

    With `deterministic`, a GPU repeats its results bit for bit, as a CPU always does.
    """
    if jax.default_backend() != "cpu":
        compiler_options = {"xla_gpu_deterministic_ops": True} if deterministic else {}
        return jax.jit(function, compiler_options=compiler_options, **options)

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with for_eigen(YNN_USES_ONE_CORE):
            return function(*arguments)

    return jax.jit(traced, compiler_options=_CPU_OPTIONS, **options)
