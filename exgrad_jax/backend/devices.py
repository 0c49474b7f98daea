"""The devices of a run, on one host or several: the batch is split over them all, and everything else is copied."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exgrad_jax.backend import cores, processor, sharding

Tree = Any

_OUT_OF_MEMORY = "Ran out of memory|RESOURCE_EXHAUSTED: (Out of memory|Error allocating device|Error loading program)"


class Devices:
    """A batch is fed in `count` equal parts: one for each accelerator, or for each host that has none.

    Such a host's cores share its part inside the programs that `jit` compiles, whatever the part's size.
    """

    def __init__(self) -> None:
        self.hosts, self.host = jax.process_count(), jax.process_index()
        self.is_primary = self.host == 0
        self.is_cpu = jax.default_backend() == "cpu"
        by_host = [jax.local_devices(host) for host in range(self.hosts)]
        fewest = min(map(len, by_host))
        grid = [own[:fewest] for own in by_host] if self.is_cpu else [[device] for own in by_host for device in own]
        self._mesh, self.count = Mesh(np.array(grid), ("batch", "core")), len(grid)
        self.split = NamedSharding(self._mesh, PartitionSpec("batch"))
        self.copied = NamedSharding(self._mesh, PartitionSpec())
        # Attacks that are steered from Python compile anew for each device, so on a CPU threads share a single one.
        self.for_attacks = jax.local_devices()[: 1 if self.is_cpu else None]

    def __str__(self) -> str:
        hosts = f" on {self.hosts} hosts" if self.hosts > 1 else ""
        return f"{self._mesh.size} x {jax.devices()[0].device_kind}{hosts}"

    def jit(self, function: Callable[..., Any], deterministic: bool = False, **options: Any) -> Any:
        """`jax.jit` for these devices, which cannot be called inside another.

        With `deterministic`, a GPU repeats its results bit for bit, as a CPU always does.
        """

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            with sharding.mesh(self._mesh if self.is_cpu and self._mesh.size > 1 else None):
                return function(*arguments)

        on_others = processor.DETERMINISTIC if deterministic else {}
        return jax.jit(traced, compiler_options=cores.COMPILER_OPTIONS if self.is_cpu else on_others, **options)

    @property
    def has_bfloat16(self) -> bool:
        capability = processor.compute_capability()
        if capability.replace(".", "").isdigit():  # NVIDIA's, which have it from Ampere on
            return float(capability) >= 8
        return not self.is_cpu or bool(-self.largest(np.int32(-processor.cpu_has_bfloat16())))  # on every host

    def own_rows(self, batch_size: int) -> slice:
        """This host's part of a batch."""
        return slice(self.host * batch_size // self.hosts, (self.host + 1) * batch_size // self.hosts)

    def put_rows(self, own_rows: Tree) -> Tree:
        """A batch, from each host's part of it."""
        return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(self.split, rows), own_rows)

    def put_copies(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(self.copied, np.asarray(leaf)), tree)

    def largest(self, tree: Tree) -> Tree:
        """The elementwise maximum of the hosts' NumPy arrays."""
        if self.hosts == 1:
            return tree
        return jax.tree.map(lambda stack: stack.max(0), multihost_utils.process_allgather(tree))

    def broadcast(self, tree: Tree) -> Tree:
        """The first host's NumPy arrays; the others pass any of the same shapes."""
        if self.hosts == 1:
            return tree
        return jax.tree.map(
            lambda own, first: np.array(first, own.dtype), tree, multihost_utils.broadcast_one_to_all(tree)
        )

    def from_primary[T](self, like: Tree, load: Callable[[], tuple[Tree, T]]) -> tuple[Tree, T]:
        """Runs `load` on the first host alone. All hosts get its arrays, shaped as `like`, and its JSON value."""
        arrays = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)

        def act() -> T:
            nonlocal arrays
            arrays, value = load()
            return value

        value = self.on_primary(act)
        return self.broadcast(arrays), value

    def from_each[T](self, value: T) -> list[T]:
        """Every host's JSON value."""
        if self.hosts == 1:
            return [value]
        text = json.dumps(value).encode()
        padded = np.frombuffer(text.ljust(int(self.largest(np.int32(len(text))))), np.uint8)
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]

    def on_primary[T](self, act: Callable[[], T]) -> T:
        """Runs `act` on the first host alone. All hosts get its JSON result, or all raise its refusal."""
        if self.hosts == 1:
            return act()
        outcome: dict[str, Any] = {}
        if self.is_primary:
            try:
                outcome["value"] = act()
            except (ValueError, OSError) as error:  # any other error reaches the hosts through `hosts.joined`
                outcome["error"] = str(error)
        outcome = self.from_each(outcome)[0]
        if "error" in outcome:
            raise ValueError(outcome["error"])
        return outcome["value"]


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turns XLA's pages about running out of memory into one line."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search(_OUT_OF_MEMORY, str(error)):
            raise
        raise MemoryError(f"The device ran out of memory. {advice}") from error


def run_once[T](function: Callable[[], T]) -> T:
    """`function()`, compiled with few optimisations. Those would take many seconds for drawing initial weights."""
    program, outputs = jax.make_jaxpr(function, return_shape=True)()
    options = {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else None
    run = jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr), compiler_options=options)
    return jax.tree.unflatten(jax.tree.structure(outputs), run(program.consts))


def rough_seconds(flops: float) -> float:
    """The time that this much work takes on one accelerator or on a CPU, judged by the speed of a matrix product."""
    # A CPU's convolutions do less arithmetic than the direct ones that work is counted in.
    return flops / (_usual_rate() * (4 / 3 if jax.default_backend() == "cpu" else 2 / 3))


def product_rate(dtype: Any = np.float32) -> float:
    """The FLOP/s of a large matrix product on one device: the most that a convolution could reach."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, times = jnp.asarray(np.ones((side, side), dtype)), []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


_usual_rate = functools.cache(product_rate)
