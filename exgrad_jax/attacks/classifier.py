"""The model under attack, as three programs of one batch shape that all the attacks share.

They are the forward pass, the forward pass with an input gradient, and the forward pass at the highest precision. None
is ever put in a compiled loop, where a convolution's gradient is many times slower on CPU.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend.convolutions.rewrite import with_fast_convolutions

LogitsFn = Callable[[jax.Array], jax.Array]

DLR_CLASSES = 4  # The DLR loss reads the four largest logits.
STEEPEST = 1e15  # Stands in for an infinite gradient; sums of its square still fit in float32.


class Loss(enum.IntEnum):
    """What an attack climbs, for logits z, label y and target t."""

    CROSS_ENTROPY = 0
    DIFFERENCE = 1  # z_t - z_y
    DLR = 2  # The difference over z_(1) - (z_(3) + z_(4)) / 2; with under four classes, the difference itself.


class Slope(NamedTuple):
    """Each image's loss and its gradient."""

    loss: jax.Array
    gradient: jax.Array  # always finite
    repaired: jax.Array  # whether it was not


class Reading(NamedTuple):
    """What one pass says of each image. Non-finite logits are `wrong`, with a margin of minus infinity."""

    wrong: jax.Array
    margin: jax.Array  # the label's logit minus the largest other
    slope: Slope | None = None


class Classifier:
    """`logits_fn` on batches like `batch`, traced once for the attacks and once at the highest precision."""

    def __init__(self, logits_fn: LogitsFn, batch: jax.ShapeDtypeStruct) -> None:
        self.batch_size = batch.shape[0]
        # Left to itself, a TPU would multiply in 16 bits.
        precision = jax.default_matmul_precision.value or "tensorfloat32"
        exact, exact_weights, self.classes = _trace(logits_fn, batch, "highest")
        fast, weights, _ = _trace(logits_fn, batch, precision)
        self._exact = functools.partial(jax.jit(functools.partial(_forward, exact)), exact_weights)
        self._forward = functools.partial(jax.jit(functools.partial(_forward, fast)), weights)
        self._backward = functools.partial(jax.jit(functools.partial(_backward, fast, precision)), weights)

    def logits(self, images: np.ndarray, *, exact: bool = True) -> np.ndarray:
        """The logits of any number of images, at the highest precision or at that of the attacks."""
        forward, unused_labels = self._exact if exact else self._forward, np.zeros(self.batch_size, np.int32)
        batches = np.split(images, range(self.batch_size, len(images), self.batch_size))
        full = (np.resize(batch, (self.batch_size, *images.shape[1:])) for batch in batches)
        return np.concatenate([np.asarray(forward(batch, unused_labels)[0]) for batch in full])[: len(images)]

    def evaluate(self, images: jax.Array, labels: jax.Array, targets: jax.Array, loss: Loss | None) -> Reading:
        """One pass of an attack on a full batch, with a slope if there is a `loss`."""
        if loss is None:
            return self._forward(images, labels)[1]
        return self._backward(images, labels, targets, int(loss))


def margins(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The label's logit less the largest other one, for `[..., batch, classes]` logits."""
    is_label = jnp.broadcast_to(jax.nn.one_hot(labels, logits.shape[-1], dtype=bool), logits.shape)
    return jnp.sum(jnp.where(is_label, logits, 0), -1) - jnp.max(jnp.where(is_label, -jnp.inf, logits), -1)


def _read(logits: jax.Array, labels: jax.Array, slope: Slope | None = None) -> Reading:
    margin = margins(logits, labels)
    finite = jnp.isfinite(logits).all(axis=1)
    return Reading(~finite | (logits.argmax(axis=1) != labels), jnp.where(finite, margin, -jnp.inf), slope)


def _trace(logits_fn: LogitsFn, batch: jax.ShapeDtypeStruct, precision: str) -> tuple[Callable, list[Any], int]:
    """`logits_fn` as a function of (weights, images), so that no weight is compiled in; those weights; the classes."""
    with jax.default_matmul_precision(precision):
        # The lambda defeats JAX's cache, which would give the weights that `logits_fn` had at an earlier call.
        program, output = jax.make_jaxpr(lambda images: logits_fn(images), return_shape=True)(batch)
    shape: tuple[int, ...] = getattr(output, "shape", ())
    if len(shape) != 2 or shape[0] != batch.shape[0] or shape[1] < 2:
        raise ValueError(
            f"logits_fn returned {jax.tree.map(lambda leaf: leaf.shape, output)} for images of shape {batch.shape}. It "
            "must return one array [batch, classes], with two classes or more. For a single logit z, stack 0 and z."
        )
    # A function that is already jitted keeps its weights one level down.
    while len(program.eqns) == 1 and (call := program.eqns[0]).primitive.name == "jit":
        if (list(call.invars), list(call.outvars)) != (list(program.jaxpr.invars), list(program.jaxpr.outvars)):
            break
        program = call.params["jaxpr"]

    def apply(weights: list[Any], images: jax.Array) -> jax.Array:
        evaluate = with_fast_convolutions(functools.partial(jax.core.eval_jaxpr, program.jaxpr))
        return evaluate(weights, images)[0].astype(images.dtype)

    # Going through the host unties the weights from their devices, which would cost every program a second compilation.
    return apply, jax.device_put(jax.device_get(list(program.consts))), shape[1]


def _forward(apply: Callable, weights: list[Any], images: jax.Array, labels: jax.Array) -> tuple[jax.Array, Reading]:
    logits = apply(weights, images)
    return logits, _read(logits, labels)


def _backward(
    apply: Callable,
    precision: str,
    weights: list[Any],
    images: jax.Array,
    labels: jax.Array,
    targets: jax.Array,
    loss: jax.Array,
) -> Reading:
    def loss_and_cotangent(kind: Loss) -> tuple[jax.Array, jax.Array]:
        values, pull = jax.vjp(lambda z: _loss(kind, z, labels, targets), logits)
        return values, pull(jnp.ones_like(values))[0]

    with jax.default_matmul_precision(precision):  # Custom gradients are traced only now.
        logits, pull_back = jax.vjp(functools.partial(apply, weights), images)
        # Losses are cheap beside the model, so take all and choose at run time: the model then compiles once.
        values, cotangent = (jnp.stack(each)[loss] for each in zip(*map(loss_and_cotangent, Loss), strict=True))
        (gradient,) = pull_back(cotangent)
    repaired = ~jnp.isfinite(gradient.reshape(len(images), -1)).all(axis=1)
    gradient = jnp.where(jnp.isnan(gradient), 0, gradient.clip(-STEEPEST, STEEPEST))
    return _read(logits, labels, Slope(values, gradient, repaired))


def _loss(kind: Loss, logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    # Besides keeping the loss finite, this stops XLA from fusing the model's last product into a subtraction below.
    # The largest logit minus itself would then not be zero, and a confident model would get a gradient of noise.
    logits = jnp.where(jnp.isfinite(logits), logits, 0)
    if kind == Loss.CROSS_ENTROPY:
        return -_pick(jax.nn.log_softmax(logits), labels)
    difference = _pick(logits, targets) - _pick(logits, labels)
    if kind == Loss.DIFFERENCE or logits.shape[1] < DLR_CLASSES:
        return difference
    first, _, third, fourth = jax.lax.top_k(logits, DLR_CLASSES)[0].T
    return difference / (first - (third + fourth) / 2 + 1e-12)


def _pick(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.where(jax.nn.one_hot(classes, logits.shape[1], dtype=bool), logits, 0).sum(axis=1)
