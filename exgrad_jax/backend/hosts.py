"""Joins the processes of a job on several hosts, and ends them all when one fails."""

import contextlib
import ipaddress
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src.distributed import global_state  # JAX has no public name for the store that its hosts share

_SECONDS_TO_JOIN = 300
_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_TO_FAIL_ALONE = 5
_turns = itertools.count()


@contextlib.contextmanager
def joined(distributed: str | None) -> Iterator[None]:
    """Connects this process to the others of its job. It must come before any computation.

    If the block raises an error on one host, the others would wait for it inside XLA, where no exception can reach
    them. So each of them prints that error and exits.
    """
    _connect(distributed)
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        yield
        return
    store: Any = global_state.client
    folder, left = f"exgrad/errors/{next(_turns)}", threading.Event()
    watcher = threading.Thread(target=_watch, args=(store, folder, left), daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        host = jax.process_index()
        store.key_value_set(f"{folder}/{host}", f"host {host} failed: {str(error) or type(error).__name__}")
        raise
    finally:
        left.set()
        watcher.join()


def _watch(store: Any, folder: str, left: threading.Event) -> None:
    while not left.wait(_SECONDS_BETWEEN_LOOKS):
        # Most errors come on every host at once, and this one then raises its own.
        if (errors := store.key_value_dir_get(folder)) and not left.wait(_SECONDS_TO_FAIL_ALONE):
            print(f"error: {errors[0][1]}", file=sys.stderr, flush=True)
            jax.distributed.shutdown()  # the failed host waits for this before it exits
            os._exit(1)


def _connect(distributed: str | None) -> None:
    # Never for a lone SLURM task, which JAX would cut down to one of its GPUs.
    under_srun = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    if jax.distributed.is_initialized() or not (distributed or under_srun):
        return
    options = _by_hand(distributed) if distributed not in (None, "auto") else {}
    if under_srun and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = slurm_gpus(os.environ)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the trainer
    # Only the first host writes the cache. On a hit it would skip its share of a GPU's autotuning, which the others
    # wait for.
    jax.config.update("jax_enable_compilation_cache", False)
    print("Waiting for the other hosts...", file=sys.stderr, flush=True)
    # JAX's own time limit would end the process with a C++ stack trace.
    (timer := threading.Timer(_SECONDS_TO_JOIN, _give_up)).start()
    try:
        jax.distributed.initialize(initialization_timeout=2 * _SECONDS_TO_JOIN, shutdown_timeout_seconds=60, **options)
    finally:
        timer.cancel()


def _give_up() -> None:
    advice = "See whether one of them refused its flags, and that all were given the same address and count."
    print(f"error: not all the hosts joined within {_SECONDS_TO_JOIN} s. {advice}", file=sys.stderr, flush=True)
    os._exit(1)


def _by_hand(distributed: Any) -> dict[str, Any]:
    if not (parts := re.fullmatch(r"((.+):\d+),(\d+),(\d+)", distributed)):
        raise ValueError(f"--distributed={distributed} must be auto or HOST:PORT,COUNT,INDEX, such as node1:8476,2,0.")
    address, host, count, index = parts.groups()
    # On the host itself, its name often stands for 127.0.1.1, which no other host can reach.
    is_exact = host == "localhost" or _is_ip_address(host.strip("[]"))
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if is_exact else None,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
    }


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Which of the GPUs that this task sees are its own. JAX would take number SLURM_LOCALID, whatever was asked."""
    seen = len([name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    if not seen:
        return None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))][int(environment["SLURM_NODEID"])]
    is_bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    if is_bound or seen < tasks:
        return list(range(seen))
    first = seen // tasks * int(environment["SLURM_LOCALID"])
    return list(range(first, first + seen // tasks))
