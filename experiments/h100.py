"""Compiles the paper's step for an H100, without one, and reads the program: python -m experiments.h100

It needs jax[cuda13]. Nothing is run or autotuned, so cuDNN's workspaces are not counted.
"""

import collections
import math
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from exgrad_jax.backend import processor
from exgrad_jax.models.building import make_network
from exgrad_jax.runs.config import Config
from exgrad_jax.training.components import assemble
from exgrad_jax.training.step import TrainStep
from experiments.benchmarking import timing

_H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84978434048 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.19.0"
}
"""


def traffic(program: str, name: str = "ENTRY") -> collections.Counter[str]:
    """A computation's kernels, the bytes that they read and write, and its all-reduces; loops count in full."""
    body = re.findall(rf"^{re.escape(name)} .*\{{\n((?:  .*\n)+)", program, re.MULTILINE)[0]
    sizes, counts = {}, collections.Counter[str]()
    for result, shapes, kind, operands, rest in re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", body):
        arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
        sizes[result] = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays
        )
        if kind in ("fusion", "custom-call", "copy"):
            moved = sizes[result] + sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
            counts.update(kernels=1, bytes=moved)
        elif kind in ("all-reduce", "all-reduce-start"):
            counts["all-reduces"] += 1
        elif kind in ("while", "async-start"):
            times = int(re.findall(r'"n":"(\d+)"', rest)[0]) if kind == "while" else 1
            inner = traffic(program, re.findall(r"(?:body|calls)=(%[\w.-]+)", rest)[0])
            counts.update({what: times * count for what, count in inner.items()})
    return counts


def measure(config: Config, devices: list[jax.Device]) -> list[str]:
    network = make_network("wrn-28-4", 10, (32, 32, 3), ((0.5,) * 3, (0.25,) * 3), seed=0)
    trainer = TrainStep(assemble(config), network, 100, ("crop", "flip"))
    copied, split = (NamedSharding(Mesh(np.array(devices), "batch"), spec) for spec in (P(), P("batch")))
    state = jax.eval_shape(jax.jit(lambda: trainer.init(network.init()), out_shardings=copied))
    kinds = ((128, 32, 32, 3), jnp.uint8), ((128,), jnp.int32)
    batch = [jax.ShapeDtypeStruct(*kind, sharding=split) for kind in kinds]
    step = jax.jit(trainer.step, out_shardings=copied, donate_argnums=0)
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(processor, "has_fast_tf32", lambda: True),
    ):
        compiled = step.lower(state, *batch).compile({"xla_gpu_autotune_level": 0})  # type: ignore[dict-item]
    memory, counts = compiled.memory_analysis(), traffic(compiled.as_text() or "")
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes  # type: ignore[union-attr]
    figures = f"{peak >> 20:,}", f"{counts['kernels']:,}", f"{counts['bytes'] / 2**30:.1f}", str(counts["all-reduces"])
    return [config.precision, str(len(devices)), *figures]


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    jax.config.update("jax_platforms", "cpu")
    try:
        devices = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x4").devices
    except NotImplementedError:
        raise SystemExit('error: this needs XLA\'s GPU compiler. Run: pip install "jax[cuda13]"') from None
    figures = ["peak MiB", "kernels a step", "GiB moved a step", "all-reduces a step"]
    print(*timing.table(["precision", "GPUs"], figures), sep="\n")
    for config, count in ((Config(precision="bfloat16"), 1), *((Config(precision="mixed"), n) for n in (1, 4))):
        print(timing.row(measure(config, devices[:count])), flush=True)


if __name__ == "__main__":
    main()
