"""What an ExGrad step costs, in forward passes of the same network in plain Flax: python -m experiments.passes

Its arithmetic is 33 forward passes. Many more mean that XLA has taken a slow path; fewer come from Winograd's form.
"""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from exgrad_jax import NO_GRADS, Config, cross_entropy, exgrad_transform, use_all_cores
from exgrad_jax.commands import shell
from experiments.benchmarking import steps, timing
from experiments.benchmarking.layers import NETWORKS
from experiments.benchmarking.networks import UsersNetwork

Jobs = dict[str, Callable[[], Any]]


@dataclasses.dataclass(frozen=True)
class Flags:
    """Times a step beside a forward pass, for the trainer's WRN-28-4 and for users' networks under their own jit."""

    batch_size: int = 128
    rounds: int = 3
    networks: tuple[str, ...] = ("wrn-28-4", *NETWORKS)


class PlainWideResNet(nn.Module):
    """WRN-28-4 from Flax's own layers."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv(x: jax.Array, width: int, stride: int = 1, size: int = 3) -> jax.Array:
            return nn.Conv(width, (size, size), stride, size // 2, use_bias=False)(x)

        def activate(x: jax.Array) -> jax.Array:
            return nn.relu(nn.BatchNorm(use_running_average=True)(x))

        x = conv(x, 16)
        for width in (64, 128, 256):
            for block in range(4):
                stride, active = 2 if width > 64 and not block else 1, activate(x)
                x = x if block else conv(active, width, stride, size=1)
                x += conv(activate(conv(active, width, stride)), width)
        return nn.Dense(10)(activate(x).mean((1, 2)))


def trainer_jobs(pixels: jax.Array) -> Jobs:
    step = steps.BareStep(Config(model="wrn-28-4", batch_size=len(pixels), precision="float32"), 10, 32)
    plain, images = PlainWideResNet(), pixels / 255
    variables, forward = jax.jit(plain.init)(jax.random.key(0), images), jax.jit(plain.apply)
    return {"step": lambda: step.run(1), "forward": lambda: forward(variables, images)}


def user_jobs(model: nn.Module, pixels: jax.Array, labels: jax.Array) -> Jobs:
    images = pixels / 255
    variables = jax.jit(model.init)(jax.random.key(0), images)
    tx = optax.chain(exgrad_transform(0.1, model_state=variables.get("batch_stats", {})), optax.sgd(0.1, 0.9))

    def loss_in_mode(train: bool) -> Callable[..., Any]:
        def loss_fn(params: Any, batch_stats: Any, inputs: jax.Array, labels: jax.Array) -> Any:
            logits, new = model.apply({"params": params, "batch_stats": batch_stats}, inputs, train, mutable=True)
            return cross_entropy(logits, labels), (logits, new.get("batch_stats", {}))

        return loss_fn

    @jax.jit
    def step(params: Any, state: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        losses = {"loss_fn": loss_in_mode(True), "attack_loss_fn": loss_in_mode(False)}
        updates, state = tx.update(NO_GRADS, state, params, inputs=inputs, labels=labels, **losses)
        return optax.apply_updates(params, updates), state

    params, state, forward = variables["params"], tx.init(variables["params"]), jax.jit(model.apply)
    return {"step": lambda: step(params, state, images, labels), "forward": lambda: forward(variables, images)}


@shell.plain_errors()
def main() -> None:
    flags = shell.parse(Flags, None, None)
    if unknown := set(flags.networks) - set(Flags.networks):
        raise ValueError(f"--networks has {min(unknown)}, but takes some of {', '.join(Flags.networks)}.")
    use_all_cores()
    pixels = jax.random.randint(jax.random.key(0), (flags.batch_size, 32, 32, 3), 0, 256).astype(jnp.uint8)
    print(f"{timing.hardware()}, batch {flags.batch_size}; median (least to most) of {flags.rounds} rounds")
    for name in flags.networks:
        batch = pixels, jnp.arange(flags.batch_size) % 10
        jobs = user_jobs(UsersNetwork(name), *batch) if name in NETWORKS else trainer_jobs(pixels)
        # Forward passes in a row, as within a step; the fastest of them is the yardstick.
        seconds = timing.interleaved({"step": jobs["step"]} | dict.fromkeys("abc", jobs["forward"]), flags.rounds)
        forward = [min(times) for times in zip(*(seconds[turn] for turn in "abc"), strict=True)]
        passes = statistics.median(seconds["step"]) / statistics.median(forward)
        print(
            f"{name}: step {timing.spread(seconds['step'])} s, forward {timing.spread(forward)} s: {passes:.1f} passes"
        )


if __name__ == "__main__":
    main()
