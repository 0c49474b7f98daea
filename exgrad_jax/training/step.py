"""The one training step, for every method, on one device or many."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from exgrad_jax.attacks.pgd import PGD, LossOfInputs
from exgrad_jax.backend.convolutions.chunks import by_chunks, chunk_size
from exgrad_jax.data.augment import augment, cutmix
from exgrad_jax.method.losses import cross_entropy, kl_divergence
from exgrad_jax.method.state import diagnostics, find_state, model_state
from exgrad_jax.method.transform import Attack, exgrad_transform
from exgrad_jax.method.trees import Tree, combine
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.training.config import Config

# A step reports these, as one small array. "finite" is 1 while the new weights are.
FIGURES = ("loss", "train_pgd", "beta_clean", "beta_adv", "beta_awp", "p_clean", "norm_ratio", "finite")


class TrainState(NamedTuple):
    params: Tree
    opt_state: Any
    key: jax.Array  # raw key data; with the step's number it gives the augmentation and the dropout masks
    average: Weights | None  # with --ema

    @property
    def weights(self) -> Weights:
        return Weights(self.params, model_state(self.opt_state))

    @property
    def outcome(self) -> Weights:
        """The weights that are validated and tested."""
        return self.average or self.weights

    @property
    def momentum(self) -> Tree:
        return optax.tree.get(self.opt_state[-1], "trace")


Step = Callable[[TrainState, jax.Array, jax.Array], tuple[TrainState, jax.Array]]


def training_attack(config: Config) -> PGD:
    start = "gaussian" if config.is_trades else "uniform"
    return PGD(config.epsilon, config.step_size, config.attack_steps, config.norm, start)  # type: ignore[arg-type]


def make_schedule(config: Config, total_steps: int) -> optax.Schedule:
    # Counted, since two drops of a short run may fall on one step. The last step comes after them all.
    drops = [min(math.ceil(share * total_steps), max(total_steps - 1, 1)) for share in config.drops]
    rising = math.floor(config.warmup * total_steps)

    def schedule(step: Any) -> jax.Array:
        if config.schedule == "cosine":
            factor = jnp.cos(jnp.pi / 2 * jnp.maximum(step - rising, 0) / (total_steps - rising)) ** 2
        else:
            factor = config.drop_factor ** jnp.sum(step >= jnp.array(drops, jnp.int32))
        return config.learning_rate * factor * jnp.minimum((step + 1) / (rising + 1), 1)

    return schedule


def make_optimizer(
    config: Config, total_steps: int, statistics: Tree = None, attack: Attack | None = None
) -> optax.GradientTransformationExtraArgs:
    schedule = make_schedule(config, total_steps)
    exgrad = exgrad_transform(
        schedule,
        radius=config.radius,
        attack=attack or training_attack(config),
        gamma=config.gamma,
        kappa=config.kappa,
        coefficients=config.coefficients,
        match_norm=config.match_norm,
        response=config.response,
        model_state=statistics,
        seed=config.seed,
    )
    return optax.chain(exgrad, optax.add_decayed_weights(config.weight_decay), optax.sgd(schedule, config.momentum))


def make_state(
    config: Config,
    total_steps: int,
    weights: Weights,
    momentum: Tree,
    steps_taken: jax.Array,
    average: Weights | None = None,
) -> TrainState:
    """The state after `steps_taken` steps. These few things are all that a checkpoint needs to hold."""
    exgrad, decay, sgd = make_optimizer(config, total_steps, weights.statistics).init(weights.params)  # type: ignore
    sgd = optax.tree.set(sgd, trace=momentum, count=steps_taken)
    key = jax.random.fold_in(jax.random.key(config.seed), 2**32 - 1)  # no step has this number, so no attack this key
    average = jax.tree.map(jnp.copy, average or weights) if config.ema else None
    opt_state = exgrad._replace(steps_taken=steps_taken), decay, sgd
    return TrainState(weights.params, opt_state, jax.random.key_data(key), average)


def make_step(config: Config, network: Network, total_steps: int, augmentations: tuple[str, ...]) -> Step:
    """From the state and a batch of bytes with its labels, to the next state and the step's `FIGURES`."""

    # Left to itself, a TPU would round float32 products to bfloat16.
    @jax.default_matmul_precision("tensorfloat32")
    def step(state: TrainState, pixels: jax.Array, labels: jax.Array) -> tuple[TrainState, jax.Array]:
        steps_taken = find_state(state.opt_state).steps_taken
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), steps_taken)
        augment_key, model_key = jax.random.split(key)
        images = augment(augment_key, pixels, augmentations).astype(jnp.float32) / 255
        if config.cutmix:
            classes = jax.eval_shape(network.apply, state.weights, images)[0].shape[1]
            images, labels = cutmix(jax.random.fold_in(augment_key, 1), images, labels, classes)
        trained_on = images

        def attack(loss_of_inputs: LossOfInputs, inputs: jax.Array, key: jax.Array) -> jax.Array:
            nonlocal trained_on
            pgd, size = training_attack(config), _attack_chunk(config, network, state.params, len(inputs))

            def climb(inputs: jax.Array, labels: jax.Array, first_point: jax.Array) -> jax.Array:
                loss_fn = make_losses(config, network, state.weights, inputs, model_key)["attack_loss_fn"]
                return pgd.climb(lambda x: loss_fn(*state.weights, x, labels)[0], inputs, first_point)

            if size == len(inputs):
                trained_on = pgd(loss_of_inputs, inputs, key)
            else:
                trained_on = by_chunks(climb, size, inputs, labels, pgd.first_point(inputs, key))
            return trained_on

        losses = make_losses(config, network, state.weights, images, model_key)
        updates, opt_state = make_optimizer(config, total_steps, attack=attack).update(
            None, state.opt_state, state.params, inputs=images, labels=labels, **losses
        )  # type: ignore[arg-type]
        params = optax.apply_updates(state.params, updates)

        average = state.average and _follow(config, network, state.average, params, steps_taken, trained_on, model_key)

        last = diagnostics(opt_state)
        finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(params)]))
        figures = [last.adversarial_loss, 100 * last.adversarial_accuracy, *last.beta, last.p_clean, last.norm_ratio]
        return TrainState(params, opt_state, state.key, average), jnp.stack([*figures, finite])

    return step


def _follow(
    config: Config, network: Network, average: Weights, params: Tree, step: jax.Array, images: jax.Array, key: jax.Array
) -> Weights:
    """The moving average after one more step."""
    # Early on it forgets faster, or the initial weights would linger in a short run.
    decay = jnp.minimum(config.ema, (1 + step) / (10 + step))
    average = average._replace(params=combine([decay, 1 - decay], [average.params, params]))
    # Other weights have other statistics, so the average takes its own, on the same images.
    _, new = network.apply(average, images, key, _pass_dtype(config))
    return average._replace(statistics=optax.tree.cast_like(new, average.statistics))


def _attack_chunk(config: Config, network: Network, params: Tree, images: int) -> int:
    """On running statistics the images do not meet, so a CPU can attack as many at a time as its cache holds."""
    if jax.default_backend() != "cpu" or config.attack_statistics == "batch":
        return images
    return chunk_size(network.largest_activation, max(leaf.size for leaf in jax.tree.leaves(params)), images)


def _pass_dtype(config: Config) -> Any:
    return jnp.bfloat16 if config.precision == "bfloat16" else None


def make_losses(config: Config, network: Network, weights: Weights, clean: jax.Array, key: jax.Array) -> dict[str, Any]:
    """`loss_fn` and `attack_loss_fn` for one batch."""
    dtype, smoothing = _pass_dtype(config), config.label_smoothing
    attack_dtype = jnp.bfloat16 if config.precision in ("mixed", "bfloat16") else None
    attack_key = key if config.attack_statistics == "batch" else None
    # Outside the attack's loop, where it would be computed at every step.
    target = network.apply(weights, clean, attack_key, attack_dtype)[0] if config.is_trades else None

    def loss_fn(params: Tree, statistics: Tree, inputs: jax.Array, labels: jax.Array) -> Any:
        logits, new = network.apply(Weights(params, statistics), inputs, key, dtype)
        if target is None or inputs is clean:  # on the clean images themselves, TRADES's KL term is zero
            return cross_entropy(logits, labels, smoothing), (logits, new)
        clean_logits, _ = network.apply(Weights(params, statistics), clean, key, dtype)
        divergence = kl_divergence(clean_logits, logits)
        return cross_entropy(clean_logits, labels, smoothing) + config.trades_lambda * divergence, (logits, new)

    def attack_loss_fn(params: Tree, statistics: Tree, inputs: jax.Array, labels: jax.Array) -> Any:
        logits, _ = network.apply(Weights(params, statistics), inputs, attack_key, attack_dtype)
        return cross_entropy(logits, labels) if target is None else kl_divergence(target, logits), (logits, statistics)

    return {"loss_fn": loss_fn, "attack_loss_fn": attack_loss_fn}
