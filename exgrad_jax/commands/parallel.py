"""A sweep's runs side by side, each in a process of its own with its share of the machine."""

import collections
import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from exgrad_jax.backend.interrupts import Stopped, deferred_signals
from exgrad_jax.backend.shares import Share
from exgrad_jax.commands import shell, tasks
from exgrad_jax.console import Console

_SPAWN = multiprocessing.get_context("spawn")


class _Worker(NamedTuple):
    task: tasks.Task
    share: Share
    process: Any
    failure: multiprocessing.connection.Connection
    relay: threading.Thread


def in_process[T](share: Share, function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in another process, so that this one never holds a device."""
    with concurrent.futures.ProcessPoolExecutor(1, _SPAWN, _set_up, (share,)) as process:
        return process.submit(function, *arguments).result()


def complete(planned: list[tasks.Task], shares: list[Share]) -> list[str]:
    """As `tasks.complete`, with one run at a time on each share."""
    console, failures = Console(), []
    waiting, free = collections.deque(task for task in planned if task.has_work()), list(shares)
    workers: dict[int, _Worker] = {}
    console.say(f"{len(waiting)} of {len(planned)} runs have work left; {len(shares)} run at once.")
    with deferred_signals() as interrupts:
        while workers or (waiting and not interrupts.signal):
            while waiting and free and not interrupts.signal:
                worker = _start(waiting.popleft(), free.pop(0), console)
                workers[worker.process.sentinel] = worker
            for worker in workers.values() if interrupts.signal else ():
                worker.process.terminate()  # It saves first.
            for sentinel in multiprocessing.connection.wait(list(workers), None if interrupts.signal else 0.5):
                worker = workers.pop(sentinel)  # type: ignore[arg-type]
                free.append(worker.share)
                if (cause := _finish(worker)) and not interrupts.signal:
                    failures.append(f"{worker.task}: {cause}")
                    console.warn(failures[-1])
                elif not cause:
                    console.say(f"{worker.task}: done; {len(workers)} running, {len(waiting)} waiting")
        if interrupts.signal:
            failed = f" {len(failures)} had failed before, as shown above." if failures else ""
            raise Stopped(interrupts.signal, "The runs that were going are saved." + failed)
    return failures


def _start(task: tasks.Task, share: Share, console: Console) -> _Worker:
    console.say(f"{task}: {task.state()}, on {share}")
    (output, their_output), (failure, their_failure) = _SPAWN.Pipe(duplex=False), _SPAWN.Pipe(duplex=False)
    process = _SPAWN.Process(target=_work, args=(task, share, their_output, their_failure))
    # The process inherits this mask, so a Ctrl-C while it starts reaches only the sweep.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with their_output, their_failure, contextlib.ExitStack() as afterwards:
        afterwards.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        process.start()

    def relay() -> None:
        with output, open(output.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
            for line in lines:
                console.say(f"[{task.index}] {line.rstrip()}")

    (thread := threading.Thread(target=relay, daemon=True)).start()
    return _Worker(task, share, process, failure, thread)


def _finish(worker: _Worker) -> str | None:
    """Why a run failed, if it did."""
    worker.process.join()
    worker.relay.join(5)  # a process that the run started may keep the pipe open
    with worker.failure, contextlib.suppress(EOFError):
        if worker.failure.poll():
            return worker.failure.recv()
    if (status := worker.process.exitcode) < 0:
        return f"its process was ended by {signal.Signals(-status).name}. Run the same command to go on."
    return f"its process exited with status {status}." if status else None


def _work(task: tasks.Task, share: Share, output: Any, failure: Any) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    sys.stdout = open(sys.stdout.fileno(), "w", 1, "utf-8", closefd=False)  # noqa: SIM115
    _set_up(share)
    try:
        cause = tasks.attempt(task)
    except Stopped as stop:
        cause = str(stop)
    with contextlib.suppress(BrokenPipeError):
        failure.send(cause and cause[:4000])  # no more than the pipe holds, since it is read only afterwards


def _set_up(share: Share) -> None:
    share.take()
    shell.set_up_process()
    threading.Thread(target=_stop_with_parent, daemon=True).start()


def _stop_with_parent() -> None:
    """If the sweep is killed, its runs save and free their folders."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(nowhere, stream.fileno())
    os.kill(os.getpid(), signal.SIGTERM)
