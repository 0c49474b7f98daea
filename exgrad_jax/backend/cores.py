"""Makes each of a CPU's cores a JAX device. A batch splits well between cores, where one operation does not."""

import importlib.util
import math
import os
from pathlib import Path
from typing import Any

from exgrad_jax.backend import allocator, shares

_MOST_DEVICES = 32  # Each holds a copy of the weights. Further cores still serve as threads.
COMPILER_OPTIONS: dict[str, Any] = {
    # The default schedule runs independent passes side by side, which more than doubles their memory.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it; depthwise layers gain a fifth
}
_XLA_FLAGS = COMPILER_OPTIONS | {
    # By default XLA ends the process when one core has waited 40 s for another, as after Ctrl-Z or on a busy machine.
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**7,
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 10**6,
}

requested = False


def use_all_cores() -> None:
    """Sets this process up for speed on a CPU. Call it before JAX computes anything; the commands do so themselves.

    It gives JAX one CPU device for each usable core, unless you have set their number, and it tunes XLA's schedule and
    glibc's allocator. `train`, `evaluate` and a jitted `exgrad_transform` then split each batch over those devices.
    Where JAX has a GPU or a TPU, it does nothing.
    """
    import jax

    global requested
    if requested or shares.usable_gpus() or shares.has_tpu_support():
        return
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.jax_num_cpu_devices < 0 and "xla_force_host_platform_device_count" not in flags:  # type: ignore
        try:
            jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MOST_DEVICES))
        except RuntimeError:
            raise RuntimeError("Call use_all_cores() before JAX computes anything, right after your imports.") from None
    ours = [f"--{name}={value}" for name, value in _XLA_FLAGS.items() if name not in flags]
    if not importlib.util.find_spec("libtpu"):  # It has its own XLA, which ends the process on a flag that it lacks.
        os.environ["XLA_FLAGS"] = " ".join([*ours, flags]).strip()
    allocator.tune()
    requested = True


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores in this process's affinity mask, or fewer if the quota of its container or job allows only fewer."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        # Version 1 has a folder for each controller and two files. A quota on any parent group binds too.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := Path(path.lstrip("/")), *own.parents):
            files = [cgroups / controllers / group / name for name in names]
            words = [word for file in files if file.exists() for word in file.read_text().split()]
            if words and words[0].isdigit():
                counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)
