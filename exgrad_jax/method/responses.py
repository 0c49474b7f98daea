"""How a step along each candidate changes the scaled margins of the adversarial images.

With margin m_j = z_{j,y} - max_{k != y} z_{j,k} and the constant scale s_j = std_k(z_{j,k}) + 1e-6:
b_j = m_j(theta) / s_j, and a_{j,i} = (m_j(theta - step * g_i) - m_j(theta)) / s_j.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from exgrad_jax.attacks.classifier import margins
from exgrad_jax.backend import differences, processor, with_fast_convolutions
from exgrad_jax.backend.programs import coarse_product, short_float
from exgrad_jax.method.objective import Objective, class_numbers
from exgrad_jax.method.trees import Tree, combine, widen

Response = Literal["auto", "probe", "adjoint"]

SMALLEST_PROBE_STEP = 1e-4  # the paper's smallest; a rate near zero, as in a warm-up, would measure only rounding
_SCALE_FLOOR = 1e-6


def probe_program(objective: Objective, params: Tree, inputs: jax.Array, response: Response) -> ClosedJaxpr | None:
    """The logits as a program of the parameters; `None` if the adjoint is to be used.

    It is at the highest precision, unless it is faster to leave it as written and take `differences`.
    """

    def trace() -> ClosedJaxpr:
        return jax.make_jaxpr(lambda p: objective(p, inputs).logits)(params)

    if response == "adjoint":
        return None
    with jax.default_matmul_precision("highest"):
        program = trace()
    cause = short_float(program.jaxpr) or coarse_product(program.jaxpr)
    if cause and response == "probe":
        raise ValueError(
            f"response='probe' needs float32 throughout, but loss_fn has {cause}, whose rounding would swamp the "
            "probes' differences. Use response='adjoint', or keep 16 bits to attack_loss_fn."
        )
    if cause:
        return None
    if processor.has_fast_tf32() and differences.can_anchor(as_written := trace()):
        return as_written
    return program


@jax.named_scope("probe")  # for profiles
def probe(
    program: ClosedJaxpr, objective: Objective, params: Tree, candidates: Sequence[Tree | None], step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """(a, b) for the whole batch, from a virtual step along each candidate. One that is `None` gives zero."""
    used = [i for i, candidate in enumerate(candidates) if candidate is not None]
    # The first row is no step at all, so that the margin before a step is rounded exactly like those after.
    moves = -step * np.vstack([np.zeros(3), np.eye(3)[used]]).astype(np.float32)

    def logits_after(move: jax.Array) -> jax.Array:
        moved = combine([1, *move], [params, *candidates])
        return jax.core.eval_jaxpr(program.jaxpr, program.consts, *jax.tree.leaves(moved))[0]

    if coarse_product(program.jaxpr):
        logits = differences.anchored(logits_after, moves)
    else:
        # A loop, since vmap over the weights would make each convolution a grouped one, which is several times slower.
        logits = jax.lax.map(with_fast_convolutions(logits_after, exact=True), moves)
    scaled = margins(logits, class_numbers(objective.labels))
    scale = _scales(logits[0], objective)
    changes = iter((scaled[1:] - scaled[0]) / scale)
    responses = jnp.stack([next(changes) if i in used else jnp.zeros_like(scale) for i in range(3)], -1)
    return objective.replicas.gather(responses), objective.replicas.gather(scaled[0] / scale)


def adjoint(logits: jax.Array, backward: Callable[[jax.Array], Tree], objective: Objective) -> Tree:
    """h = grad sum_j sigmoid(-b_j) m_j / s_j. For a vanishing step, J's gradient is -<h, g_i> times a positive factor.

    It costs one backward pass and takes no differences, so it stays accurate in 16 bits.
    """
    logits, labels = widen(logits), class_numbers(objective.labels)
    scale = _scales(logits, objective)
    log_weights = jax.nn.log_sigmoid(-margins(logits, labels) / scale)
    weights = jnp.exp(log_weights - objective.replicas.max(jnp.max(log_weights))) / scale
    weights /= objective.replicas.mean(jnp.sum(weights))  # as small as a mean loss's, so float16 does not overflow
    return backward(jax.grad(lambda z: jnp.sum(weights * margins(z, labels)))(logits))


def _scales(logits: jax.Array, objective: Objective) -> jax.Array:
    scale = jnp.std(logits, -1, ddof=1) + _SCALE_FLOOR
    if logits.shape[-1] < 4:
        # With so few classes the scale vanishes at the boundary, and one image near it would decide beta.
        scale = jnp.maximum(scale, jnp.median(objective.replicas.gather(scale)))
    return scale
