"""The trainer's step on random images, compiled as the trainer compiles it."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend import processor
from exgrad_jax.backend.devices import Devices, product_rate
from exgrad_jax.imports import TIMM
from exgrad_jax.models.building import make_network
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.config import Config
from exgrad_jax.training import cost
from exgrad_jax.training.components import assemble
from exgrad_jax.training.step import TrainStep
from experiments.benchmarking import pytorch, timing
from experiments.benchmarking.layers import NETWORKS
from experiments.benchmarking.networks import UsersNetwork

MOMENTS = ((0.5,) * 3, (0.25,) * 3)
_STEPS = 10**9
_PROBE_PASSES = 4
_peaks: dict[Any, float] = {}


def peak(dtype: Any, precision: str | None = None) -> float:
    """The most FLOP/s that a large matrix product has reached so far: a shared machine has slow moments."""
    name = jnp.dtype(dtype).name + (f" at the {precision} precision" if precision else "")
    with jax.default_matmul_precision(precision):
        _peaks[name] = max(_peaks.get(name, 0), product_rate(dtype))
    return _peaks[name]


def peaks() -> str:
    rates = (f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in _peaks.items())
    return f"The peak is a large matrix product's rate: {', '.join(rates)}."


@functools.lru_cache(1)
def fresh_network(model: str, classes: int, side: int) -> tuple[Network, Weights]:
    """`model` is a built-in one, timm's, or one of `layers.NETWORKS`."""
    if model.startswith(TIMM):
        pytorch.find()
    source = UsersNetwork(model, classes) if model in NETWORKS else model
    network = make_network(source, classes, (side, side, 3), MOMENTS, seed=0, pretrained=False)
    return network, network.fresh_weights()


class BareStep:
    def __init__(self, config: Config, classes: int, side: int) -> None:
        self.config, self._shape = config, (side, side, 3)
        components = assemble(config)
        self._network, weights = fresh_network(str(components.config.model), classes, side)
        trainer = TrainStep(components, self._network, _STEPS, ("crop", "flip"))
        devices, self._passes = Devices(), cost.passes_per_step(components)
        self._state = jax.jit(trainer.init, out_shardings=devices.copied)(weights)
        pixels = np.random.default_rng(0).integers(256, size=(config.batch_size, *self._shape), dtype=np.uint8)
        self._batch = devices.put_rows((pixels, np.arange(len(pixels), dtype=np.int32) % classes))
        jitted = devices.jit(trainer.step, donate_argnums=0, out_shardings=devices.copied)
        self._step = jitted.lower(self._state, *self._batch).compile()
        memory = self._step.memory_analysis()
        self.peak_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self._state, _ = self._step(self._state, *self._batch)
        jax.block_until_ready(self._state)

    def warm_up(self) -> int:
        """Gives the number of steps that take half a second or more."""
        self.least_seconds()  # one more look at the peak
        seconds = timing.seconds(lambda: self.run(1))
        if seconds < 2:  # the first run of a short step says little
            seconds = timing.seconds(lambda: self.run(1))
        return math.ceil(0.5 / seconds)

    def profile(self, path: Path) -> None:
        with jax.profiler.trace(path):
            self.run(1)

    def least_seconds(self) -> float:
        """For its convolutions in their direct form, at the rate of a large matrix product of the same precision."""
        config, passes = self.config, self._passes
        half = {"mixed": 2 * config.gradient_steps, "bfloat16": passes}.get(config.precision, 0)
        each = config.batch_size * cost.forward_flops(self._network, self._shape)
        # Probes that are not taken as differences in TF32 need true float32, which may have a fraction of the rate.
        has_probes = config.method == "exgrad" and not config.response and half < passes
        exact = _PROBE_PASSES if has_probes and not processor.has_fast_tf32() else 0
        kinds = (
            (passes - half - exact, jnp.float32, None),
            (half, jnp.bfloat16, None),
            (exact, jnp.float32, "highest"),
        )
        return each * sum(count / peak(*kind) for count, *kind in kinds if count)
