"""Keeps PyTorch apart from JAX. Each brings its own cuDNN, and in one folder or process the two would clash."""

import concurrent.futures
import contextlib
import importlib
import importlib.util
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from exgrad_jax.backend import allocator


def find() -> None:
    """Lets this process import what `make peers` has installed."""
    if (folder := str(Path(sys.prefix, "peers"))) not in sys.path:
        sys.path.append(folder)
    if not importlib.util.find_spec("torch"):
        raise ValueError("This comparison needs PyTorch. `make peers` installs it apart from JAX's libraries.")


@contextlib.contextmanager
def process(module: str) -> Iterator[Callable[..., Any]]:
    """Gives `call(name, *arguments)`, which runs a function of that module in PyTorch's own process."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), allocator.tune) as worker:
        yield lambda *call: worker.submit(_call, f"{__package__}.{module}", *call).result()


def _call(module: str, name: str, *arguments: Any) -> Any:
    find()
    return getattr(importlib.import_module(module), name)(*arguments)
