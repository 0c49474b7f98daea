"""The one training step, for every method, on one device or many: augment, attack, take the gradient, update."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from exgrad_jax import backend
from exgrad_jax.data.augment import augment, cutmix
from exgrad_jax.method.no_grads import NO_GRADS
from exgrad_jax.method.state import diagnostics, model_state
from exgrad_jax.method.transform import exgrad_transform
from exgrad_jax.method.trees import Tree
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.training import freezing, schedules
from exgrad_jax.training.adversary import Adversary, make_pgd
from exgrad_jax.training.components import Components
from exgrad_jax.training.state import TrainState


@dataclasses.dataclass(frozen=True)
class TrainStep:
    components: Components
    network: Network
    total_steps: int
    augmentations: tuple[str, ...] = ()

    @property
    def schedule(self) -> optax.Schedule:
        return schedules.learning_rate(self.components.config, self.total_steps)

    def init(self, weights: Weights) -> TrainState:
        config = self.components.config
        opt_state = self.components.optimizer(self.schedule).init(freezing.trainable(weights.params, config.freeze))
        average = jax.tree.map(jnp.copy, weights) if config.ema else None
        return TrainState(weights, opt_state, average, jnp.zeros((), jnp.int32))

    # Left to itself, a TPU would round float32 products to bfloat16.
    @jax.default_matmul_precision("tensorfloat32")
    def step(self, state: TrainState, pixels: jax.Array, labels: jax.Array) -> tuple[TrainState, jax.Array]:
        """From a batch of bytes, to the next state and one small array.

        It holds the `STEP_METRICS`, then whether the new weights are finite, and whether the attack kept to its ball.
        """
        config, weights = self.components.config, state.weights
        seed = jax.random.key(config.seed)
        # Attack keys are folded in from the step number, so numbers near 2**32 cannot collide with them.
        attack_key, other_keys = jax.random.fold_in(seed, state.step), jax.random.fold_in(seed, 2**32 - 1)
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(other_keys, state.step))

        images = augment(augment_key, pixels, self.augmentations).astype(jnp.float32) / 255
        classes = jax.eval_shape(self.network.apply, weights, images)[0].shape[1]
        if config.cutmix:
            images, labels = cutmix(augment_key, images, labels, classes)
        images = backend.over_cores(images)
        adversarial, share = images, schedules.epsilon_share(config, self.total_steps, state.step)
        if self.components.method.coefficients[1:] != (0, 0) or config.match_norm:
            adversary = Adversary(self.components, self.network, weights, dropout_key)
            adversarial = adversary(images, labels, attack_key, share)
        in_ball = not self.components.attack or make_pgd(self.components).threat.contains(images, adversarial).all()
        if config.label_smoothing:
            rows = labels if labels.ndim == 2 else jax.nn.one_hot(labels, classes)
            labels = optax.smooth_labels(rows, config.label_smoothing)

        params, transform = freezing.trainable(weights.params, config.freeze), self._transform(weights.statistics)
        gradient, method_state = transform.update(
            NO_GRADS,  # type: ignore[arg-type]
            transform.init(params)._replace(steps_taken=state.step),  # type: ignore[union-attr]
            params,
            loss_fn=self.loss_fn(weights.params, images, dropout_key),
            inputs=images,
            adversarial=adversarial,
            labels=labels,
        )
        updates, opt_state = self.components.optimizer(self.schedule).update(gradient, state.opt_state, params)
        written = optax.tree.cast_like(self.network.written_params(weights, adversarial, dropout_key), weights.params)
        params = optax.apply_updates(freezing.trainable(written, config.freeze), updates)
        weights = Weights(freezing.merged(params, weights.params), model_state(method_state))
        average = state.average and self._averaged(state.average, params, state.step, adversarial, dropout_key)

        last = diagnostics(method_state)
        finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(params)]))
        metrics = [last.adversarial_loss, 100 * last.adversarial_accuracy, *last.beta, last.p_clean, last.norm_ratio]
        return TrainState(weights, opt_state, average, state.step + 1), jnp.stack([*metrics, finite, in_ball])

    def loss_fn(self, all_params: Tree, clean: jax.Array, dropout_key: jax.Array) -> Callable[..., Any]:
        """The method's loss on one batch, in the form that `exgrad_transform` takes."""
        loss = self.components.method.loss

        def loss_fn(params: Tree, statistics: Tree, inputs: jax.Array, labels: jax.Array) -> Any:
            weights = Weights(freezing.merged(params, all_params), statistics)
            logits, new_statistics = self.network.apply(weights, inputs, dropout_key, self._dtype)
            clean_logits = logits
            if inputs is not clean and _reads_clean_logits(loss, logits, labels):
                clean_logits, _ = self.network.apply(weights, clean, dropout_key, self._dtype)
            return loss(logits, clean_logits, labels), (logits, new_statistics)

        return loss_fn

    @property
    def _dtype(self) -> Any:
        """That of the passes outside the attack."""
        return jnp.bfloat16 if self.components.config.precision == "bfloat16" else None

    def _transform(self, statistics: Tree) -> optax.GradientTransformationExtraArgs:
        config = self.components.config
        settings = {name: getattr(config, name) for name in ("radius", "gamma", "kappa", "response", "match_norm")}
        used = {name: value for name, value in settings.items() if value is not None}
        coefficients = self.components.method.coefficients
        return exgrad_transform(self.schedule, coefficients=coefficients, model_state=statistics, **used)

    def _averaged(self, average: Weights, params: Tree, step: jax.Array, images: jax.Array, key: jax.Array) -> Weights:
        """The moving average after one more step."""
        config = self.components.config
        # Early on it forgets faster, or the initial weights would linger in a short run.
        decay = jnp.minimum(config.ema, (1 + step) / (10 + step))
        moved = optax.incremental_update(params, freezing.trainable(average.params, config.freeze), 1 - decay)
        average = average._replace(params=freezing.merged(moved, average.params))
        # Other weights have other statistics, so the average takes its own, on the same images.
        _, statistics = backend.with_fast_convolutions(self.network.apply)(average, images, key, self._dtype)
        return average._replace(statistics=optax.tree.cast_like(statistics, average.statistics))


def _reads_clean_logits(loss: Callable[..., jax.Array], logits: jax.Array, labels: jax.Array) -> bool:
    program = jax.make_jaxpr(loss)(logits, logits, labels).jaxpr
    return any(value is program.invars[1] for equation in program.eqns for value in equation.invars)
