"""What the program that is being traced will run on."""

import functools
from pathlib import Path
from typing import Any

import jax

# Compiler options for a GPU. With the first, a program gives the same result each time it runs. But XLA reuses the
# algorithms that it tuned for the process's earlier programs, so only the second makes every process agree.
REPEATABLE: dict[str, Any] = {"xla_gpu_deterministic_ops": True}
DETERMINISTIC = REPEATABLE | {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
as_written = jax.make_user_context(False)  # if true, programs take their plain form, whatever the hardware


def is_cpu() -> bool:
    return jax.default_backend() == "cpu" and not as_written.value


def is_gpu() -> bool:
    return jax.default_backend() == "gpu" and not as_written.value


def compute_capability() -> str:
    """An NVIDIA GPU's generation, such as "9.0". Other devices give other text, or none."""
    return str(getattr(jax.local_devices()[0], "compute_capability", ""))


def has_fast_tf32() -> bool:
    """Whether TF32 products are several times as fast as float32's: on NVIDIA's A100, H100, B200 and their kin.

    It is false under `as_written`, so that the work counted from a program does not depend on the hardware.
    """
    return compute_capability() in ("8.0", "9.0", "10.0", "10.3") and not as_written.value


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16 products. Elsewhere they would take twice the time of float32's."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text().split()
