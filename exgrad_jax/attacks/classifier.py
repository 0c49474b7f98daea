"""The model under attack, compiled for one batch shape into three programs that all the attacks share.

They are the forward pass, the forward pass with an input gradient, and the forward pass at the highest precision. None
is ever put in a compiled loop, where a convolution's gradient is many times slower on CPU.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from exgrad_jax import backend
from exgrad_jax.attacks.losses import Loss, cross_entropy, difference, targeted_dlr

LogitsFn = Callable[[jax.Array], jax.Array]

# Losses are cheap beside the model, so one program computes all of these and selects one. The model compiles once.
_STANDARD_LOSSES = (cross_entropy, difference, targeted_dlr)
_LARGEST_GRADIENT = 1e15  # Replaces an infinite gradient. Sums of its square still fit in float32.


class ModelOutput(NamedTuple):
    """The result of one pass, for each image. Non-finite logits are misclassified, with a margin of minus infinity."""

    misclassified: jax.Array
    margin: jax.Array  # the label's logit minus the largest other
    # A forward pass leaves the rest as None.
    loss: Any = None
    gradient: Any = None  # of the loss, made finite
    gradient_was_finite: Any = None


class CompiledModel:
    """`logits_fn` on batches like `batch`, traced once for the attacks and once at the highest precision.

    A random model takes one more array, like `draw`, which decides its noise. Its methods then need one too.
    """

    def __init__(self, logits_fn: Callable[..., jax.Array], batch: jax.ShapeDtypeStruct, *draw: np.ndarray) -> None:
        # By default a TPU would multiply in 16 bits.
        precision = jax.default_matmul_precision.value or "tensorfloat32"
        self.program, fast = trace(logits_fn, batch, "highest", *draw), trace(logits_fn, batch, precision, *draw)
        self.batch_size, self.classes = self.program.out_avals[0].shape  # type: ignore[attr-defined]
        # Copying through the host detaches the weights from their devices. Otherwise each program would compile twice.
        exact_weights, weights = jax.device_put(jax.device_get([self.program.consts, fast.consts]))
        exact = backend.lane_jit(functools.partial(_forward, self.program.jaxpr))
        self._exact = functools.partial(exact, exact_weights)
        self._fast, self._precision, self._weights = fast.jaxpr, precision, weights
        self._batch, self._draw, self._programs = batch, draw, dict[tuple[Loss, ...], Callable[..., Any]]()

    def logits(self, images: np.ndarray, *draw: np.ndarray, exact: bool = True) -> np.ndarray:
        """The logits of any number of images, at the highest precision or at that of the attacks."""
        forward, unused_labels = self._exact if exact else self._program(()), np.zeros(self.batch_size, np.int32)
        padded = (np.resize(batch, (self.batch_size, *images.shape[1:])) for batch in batches(images, self.batch_size))
        return np.concatenate([np.asarray(forward(batch, unused_labels, *draw)[0]) for batch in padded])[: len(images)]

    def evaluate(
        self, images: jax.Array, labels: jax.Array, targets: jax.Array, loss: Loss | None, *draw: np.ndarray
    ) -> ModelOutput:
        """One pass of an attack on a full batch, with a gradient if there is a `loss`."""
        if loss is None:
            return self._program(())(images, labels, *draw)[1]
        losses = _STANDARD_LOSSES if loss in _STANDARD_LOSSES else (loss,)
        return self._program(losses)(images, labels, targets, np.int32(losses.index(loss)), *draw)

    def _program(self, losses: tuple[Loss, ...]) -> Callable[..., Any]:
        """The pass with the gradient of any of `losses`, or without one. Each is compiled when it is first needed."""
        if losses not in self._programs:
            labels, selected = np.zeros(self.batch_size, np.int32), np.int32(0)
            forward = backend.without_custom_gradients(functools.partial(_forward, self._fast, self._weights))
            backward = functools.partial(_backward, self._fast, self._precision, self._weights, losses=losses)
            function, more = (backward, (labels, selected)) if losses else (forward, ())
            examples = self._batch, labels, *more, *self._draw
            self._programs[losses] = backend.hoisted_jit(function, backend.lane_jit, *examples)
        return self._programs[losses]


def margins(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The label's logit minus the largest other one, for `[..., batch, classes]` logits."""
    is_label = jnp.broadcast_to(jax.nn.one_hot(labels, logits.shape[-1], dtype=bool), logits.shape)
    return jnp.sum(jnp.where(is_label, logits, 0), -1) - jnp.max(jnp.where(is_label, -jnp.inf, logits), -1)


def make_finite(gradient: jax.Array) -> jax.Array:
    """The gradient with zero in place of NaN, and a large number in place of infinity."""
    return jnp.where(jnp.isnan(gradient), 0, gradient.clip(-_LARGEST_GRADIENT, _LARGEST_GRADIENT))


def batches(array: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive slices of `size` rows; the last may be shorter."""
    return [array[first : first + size] for first in range(0, len(array), size)]


def trace(
    logits_fn: Callable[..., jax.Array], batch: jax.ShapeDtypeStruct, precision: str, *draw: np.ndarray
) -> core.ClosedJaxpr:
    """The program of `logits_fn`. Its `consts` are the weights, which `apply` takes as arguments."""
    with jax.default_matmul_precision(precision):
        # The lambda bypasses JAX's cache, which would give the weights that `logits_fn` had at an earlier call.
        program, output = jax.make_jaxpr(lambda *inputs: logits_fn(*inputs), return_shape=True)(batch, *draw)
    shape: tuple[int, ...] = getattr(output, "shape", ())
    if len(shape) != 2 or shape[0] != batch.shape[0] or shape[1] < 2:
        raise ValueError(
            f"logits_fn returned {jax.tree.map(lambda leaf: leaf.shape, output)} for images of shape {batch.shape}. It "
            "must return one array [batch, classes], with two classes or more. For a single logit z, stack 0 and z."
        )
    # A function that is already jitted keeps its weights in the inner program.
    while len(program.eqns) == 1 and (call := program.eqns[0]).primitive.name == "jit":
        if (list(call.invars), list(call.outvars)) != (list(program.jaxpr.invars), list(program.jaxpr.outvars)):
            break
        program = call.params["jaxpr"]
    return program


def apply(jaxpr: core.Jaxpr, weights: list[Any], images: jax.Array, *draw: jax.Array) -> jax.Array:
    """The logits of a traced model, in the dtype of the images."""
    evaluate = backend.with_fast_convolutions(functools.partial(jax.core.eval_jaxpr, jaxpr))
    return evaluate(weights, images, *draw)[0].astype(images.dtype)


def _forward(
    jaxpr: core.Jaxpr, weights: list[Any], images: jax.Array, labels: jax.Array, *draw: jax.Array
) -> tuple[jax.Array, ModelOutput]:
    logits = apply(jaxpr, weights, images, *draw)
    return logits, _judge(logits, labels)


def _backward(
    jaxpr: core.Jaxpr,
    precision: str,
    weights: list[Any],
    images: jax.Array,
    labels: jax.Array,
    targets: jax.Array,
    selected: jax.Array,
    *draw: jax.Array,
    losses: tuple[Loss, ...],
) -> ModelOutput:
    def value_and_cotangent(loss: Loss) -> tuple[jax.Array, jax.Array]:
        # The `where` keeps the loss finite. It also stops XLA from fusing the model's last product into the loss: the
        # largest logit minus itself would then not be zero, and a confident model's gradient would be rounding noise.
        values, pull = jax.vjp(lambda z: loss(jnp.where(jnp.isfinite(z), z, 0), labels, targets), logits)
        return values, pull(jnp.ones_like(values))[0]

    with jax.default_matmul_precision(precision):  # Custom gradients are traced only now.
        logits, pull_back = jax.vjp(lambda images: apply(jaxpr, weights, images, *draw), images)
        values, cotangents = zip(*map(value_and_cotangent, losses), strict=True)
        loss = jnp.stack(values)[selected]
        (gradient,) = pull_back(jnp.stack(cotangents)[selected])
    finite = jnp.isfinite(gradient.reshape(len(images), -1)).all(axis=1)
    return _judge(logits, labels)._replace(loss=loss, gradient=make_finite(gradient), gradient_was_finite=finite)


def _judge(logits: jax.Array, labels: jax.Array) -> ModelOutput:
    finite = jnp.isfinite(logits).all(axis=1)
    misclassified = ~finite | (logits.argmax(axis=1) != labels)
    return ModelOutput(misclassified, jnp.where(finite, margins(logits, labels), -jnp.inf))
