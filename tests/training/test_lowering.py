"""What the paper's step becomes on a GPU and a TPU, read from the lowered program."""

import collections
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from exgrad_jax import Config
from exgrad_jax.backend import processor
from exgrad_jax.models.building import make_network
from exgrad_jax.training.components import assemble
from exgrad_jax.training.cost import passes_per_step
from exgrad_jax.training.step import TrainStep

pytestmark = pytest.mark.slow
BATCH = 128
FORWARD = 1.69e9 * BATCH  # WRN-28-4


def lower(config, platform):
    network = make_network("wrn-28-4", 10, (32, 32, 3), ((0.5,) * 3, (0.25,) * 3), seed=0)
    step = TrainStep(assemble(config), network, 100, ("crop", "flip"))
    state = jax.eval_shape(lambda: step.init(network.init()))
    batch = jax.ShapeDtypeStruct((BATCH, 32, 32, 3), jnp.uint8), jax.ShapeDtypeStruct((BATCH,), jnp.int32)
    is_h100 = platform == "h100"
    platform = "cuda" if is_h100 else platform
    with (
        mock.patch.object(jax, "default_backend", lambda: platform),
        mock.patch.object(processor, "has_fast_tf32", lambda: is_h100),
    ):
        traced = jax.jit(step.step).trace(state, *batch)
    return traced.lower(lowering_platforms=(platform,)).compiler_ir()


def work(module):
    """Forward passes' worth of products by (dtype, precision), with calls followed and loops multiplied out."""
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations if op.regions}
    total = collections.Counter()

    def numbers(attribute, pattern):
        return [int(n) for n in re.findall(r"\d+", re.search(pattern, str(attribute))[1])]

    def visit(op, times):
        name = op.operation.name
        if name == "func.call":
            visit(functions[op.attributes["callee"].value], times)
        elif name == "stablehlo.while":
            (bound,) = (o for o in op.regions[0].blocks[0].operations if o.operation.name == "stablehlo.constant")
            times *= numbers(bound.attributes["value"], r"dense<(\d+)>")[0]
        elif name in ("stablehlo.convolution", "stablehlo.dot_general"):
            kernel, out = op.operands[1].type, op.results[0].type
            if name == "stablehlo.convolution":
                assert op.attributes["batch_group_count"].value == op.attributes["feature_group_count"].value == 1
                axes = re.search(r"\]x\[(.*?)\]", str(op.attributes["dimension_numbers"]))[1].split(", ")
                summed = math.prod(kernel.shape) / kernel.shape[axes.index("o")]
                summed /= math.prod(numbers(op.attributes["lhs_dilation"], r":(.*)>"))
            else:
                axes = numbers(op.attributes["dot_dimension_numbers"], r"rhs_contracting_dimensions = \[(.*?)\]")
                summed = math.prod(kernel.shape[axis] for axis in axes)
            precision = re.search("HIGHEST|HIGH|DEFAULT", str(op.attributes["precision_config"]))[0]
            total[str(kernel.element_type), precision] += times * 2 * math.prod(out.shape) * summed / FORWARD
        for region in op.regions:
            for block in region.blocks:
                for inner in block.operations:
                    visit(inner, times)

    visit(functions["main"], 1)
    return total


SINGLE, EXACT, HALF = ("f32", "HIGH"), ("f32", "HIGHEST"), ("bf16", "HIGH")


@pytest.mark.parametrize(
    ("platform", "settings", "passes"),
    [
        ("cuda", {"precision": "mixed"}, {HALF: 20, SINGLE: 9, EXACT: 4}),
        ("tpu", {"precision": "float32"}, {SINGLE: 29, EXACT: 4}),
        ("cuda", {"precision": "bfloat16"}, {HALF: 31}),
        ("tpu", {"precision": "mixed", "method": "awp"}, {HALF: 20, SINGLE: 6}),
        ("cuda", {"precision": "float32", "method": "pgd-at"}, {SINGLE: 23}),
        ("cuda", {"precision": "mixed", "beta_clean": 0}, {HALF: 20, SINGLE: 6, EXACT: 3}),
        ("tpu", {"precision": "bfloat16", "method": "trades-exgrad"}, {HALF: 38}),
        ("cuda", {"precision": "mixed", "method": "mart", "attack": "apgd"}, {HALF: 21, SINGLE: 6}),
    ],
    ids=str,
)
def test_the_step_does_the_least_work_at_the_right_precisions(platform, settings, passes):
    config = Config(**settings)
    module = lower(config, platform)
    found = {kind: amount for kind, amount in work(module).items() if amount > 0.01}  # the head is always float32
    assert found == pytest.approx(passes, rel=0.02)
    assert passes_per_step(assemble(config)) == sum(passes.values())
    assert "callback" not in str(module)


def test_on_an_h100_the_probes_are_one_pass_in_tf32_and_two_for_each_candidate():
    assert work(lower(Config(precision="mixed"), "h100")) == pytest.approx({HALF: 20, SINGLE: 9 + 1 + 2 * 3}, rel=0.02)
