"""Divides a machine's GPUs and cores among several processes. Nothing here starts JAX."""

import dataclasses
import importlib.util
import os
import pkgutil
import shutil
import subprocess


@dataclasses.dataclass(frozen=True)
class Share:
    gpus: list[str]
    cores: list[int]
    threads: int  # fewer than the cores, if a quota allows only fewer
    has_company: bool  # whether another process uses the same GPU

    def __str__(self) -> str:
        return f"GPU {','.join(self.gpus)}" if self.gpus else f"{self.threads} core{'s' * (self.threads > 1)}"

    def take(self) -> None:
        """Confines this process to the share. It must come before JAX starts."""
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.has_company:
            allow_company()
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cores)
        if not self.gpus:
            import jax

            jax.config.update("jax_num_cpu_devices", self.threads)


def allow_company() -> None:
    """Lets other processes use the same GPU. By default JAX takes three quarters of its memory at the start."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def divide(count: int, usable_cores: int, one_gpu_each: bool = False) -> list[Share]:
    """`count` shares. GPUs are divided equally, so that every run splits its batch alike."""
    if count > 1 and has_tpu_support():
        raise ValueError(f"--parallel={count} needs GPUs or a CPU: a TPU serves one process at a time.")
    gpus = usable_gpus()[: count if one_gpu_each else None]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(usable_cores))
    threads = max(usable_cores // count, 1)
    return [Share(_part(gpus, i, count), _part(cores, i, count), threads, 0 < len(gpus) < count) for i in range(count)]


def _part[T](items: list[T], index: int, count: int) -> list[T]:
    size = max(len(items) // count, 1)
    return items and items[index * size % len(items) :][:size]


def usable_gpus() -> list[str]:
    """The NVIDIA GPUs that JAX will use, as CUDA_VISIBLE_DEVICES names them."""
    if not has_gpu_support():
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    return [str(index) for index in range(len(nvidia_gpus()))]


def nvidia_gpus() -> list[str]:
    """The names of this machine's NVIDIA GPUs."""
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.splitlines() if query.returncode == 0 else []


def has_gpu_support() -> bool:
    plugins = importlib.util.find_spec("jax_plugins")
    found = pkgutil.iter_modules(plugins.submodule_search_locations) if plugins else ()
    return _may_use_accelerator() and any("cuda" in plugin.name for plugin in found)


def has_tpu_support() -> bool:
    return _may_use_accelerator() and importlib.util.find_spec("libtpu") is not None


def _may_use_accelerator() -> bool:
    import jax

    return not (jax.config.jax_platforms or "").startswith("cpu")  # type: ignore[attr-defined]
