"""Every setting of a run. The comments here are the command line's help."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import tyro

from exgrad_jax.attacks import norms
from exgrad_jax.data.crops import AUGMENTATIONS
from exgrad_jax.imports import is_built_in
from exgrad_jax.method import methods
from exgrad_jax.runs import defaults
from exgrad_jax.runs.defaults import CONDITIONAL, Settings

if TYPE_CHECKING:
    from exgrad_jax.method.definition import Method

PATHS = ("data", "class_list", "extra_data", "init")
# Settings that are recorded, but cannot change a result. What a path holds counts through its fingerprint.
INCIDENTAL = (*PATHS, "out", "name", "workers", "checkpoint_minutes", "deterministic", "distributed")
# The settings that may name the user's own code, as module:name.
HOOKS = ("model", "method", "optimizer", "attack")
OF_IMAGES = ("image_size", "resize", "interpolation", "bit_depth")  # how images are brought to the model

_BUILT_IN = {"method": methods.NAMES, "optimizer": tuple(defaults.OPTIMIZERS), "attack": ("pgd", "apgd", "n-fgsm")}
_LEAST = {"train_size": 2, "batch_size": 2, "workers": 0, "seed": 0, "attack_steps": 0}


class _FromGiven(type):
    """Applies the recipe, and refuses settings that would be ignored. Both need to know which ones the user gave."""

    def __call__(cls, **given: Any) -> Any:
        applied = given.get("applied_recipe")  # only a copy has one: `dataclasses.replace` passes every field
        if applied and given.pop("recipe", applied) != applied:
            raise ValueError("A recipe has no setting left to choose here. Use Config(recipe=...), not replace.")
        config = super().__call__(**defaults.with_recipe(given))
        # Until a method is named, `train` may yet be given one that uses these.
        given |= {} if "method" in given else dict.fromkeys(("gamma", "trades_lambda"))
        # Loading a method loads JAX, which `--help` and reports do without. The user's own is checked by `train`.
        if is_built_in(config.method) and any(defaults.is_set(name, given.get(name)) for name in CONDITIONAL):
            check_used(given, [config.without_ignored(methods.load(config.method))])
        return config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(metaclass=_FromGiven):
    """Trains a classifier adversarially. Run the same command again to go on where it stopped."""

    data: str = "digits"
    """digits, cifar10, cifar100, tfds:NAME, or a path: a CIFAR archive or folder, an .npz, or folders of images."""
    model: str | None = None
    """wrn-DEPTH-WIDTH, strided-wrn-DEPTH-WIDTH, preact-resnet-18, small-cnn, timm:NAME or module:factory. By default
    small-cnn, or --init's."""
    method: str = "exgrad"
    """exgrad, awp, pgd-at, trades, trades-awp, trades-exgrad, mart, or module:name for a Method of your own."""
    recipe: dataclasses.InitVar[Literal["paper", "fast", "finetune"]] = "paper"
    """Defaults for the other flags. fast gives most for little work, and finetune suits pretrained weights."""
    out: str | Path | None = None
    """The run folder. By default one under runs/, named for the settings."""
    name: str | None = None
    """The run's row in reports. By default it is named after the method."""
    init: str | None = None
    """A run folder whose best weights and normalisation to start from. Other classes get a new last layer."""
    freeze: str | None = None
    """A regular expression, such as 'conv1|block1'. Weights whose path contains a match are not trained."""

    radius: float | None = None
    """R, the bound on the norm of ExGrad's coefficients; at least 0.5774. By default 1."""
    beta_clean: float | None = None
    """Holds the clean gradient's coefficient fixed."""
    beta_adv: float | None = None
    """Holds the adversarial gradient's coefficient fixed."""
    beta_awp: float | None = None
    """Holds the weight-perturbed gradient's coefficient fixed."""
    match_norm: bool = False
    """Rescales ExGrad's gradient to the norm of AWP's."""
    response: Literal["auto", "probe", "adjoint"] | None = None
    """How ExGrad measures its three gradients. By default by the paper's probes, or the adjoint in bfloat16."""
    gamma: float | None = None
    """AWP's step, as a share of each tensor's norm. By default 0.01."""
    kappa: float | None = None
    """The probes' step, as a share of the learning rate. By default 0.1."""
    trades_lambda: float | None = None
    """The weight of the KL term of TRADES and MART. By default 6."""

    attack: str = "pgd"
    """The training attack: pgd, apgd, n-fgsm (one step from strong noise), or module:function for your own."""
    norm: str = "linf"
    """The attack's norm: linf or l2."""
    epsilon: float | None = None
    """The attack's radius for pixels in [0, 1], such as 4/255. By default 8/255 for linf and 0.5 for l2."""
    epsilon_warmup: tuple[float, float] | None = None
    """Two shares of the run. The training epsilon is 0 until the first, and rises linearly until the second."""
    attack_steps: int | None = None
    """Steps of PGD or APGD in training. By default 10."""
    step_size: float | None = None
    """The training attack's step. By default max(epsilon / 4, 1.25 epsilon / steps) for PGD, and epsilon for N-FGSM."""
    attack_statistics: Literal["running", "batch"] = "running"
    """The BatchNorm statistics that the training attack sees."""
    eval_attack_steps: int = 20
    """PGD steps in validation and testing."""

    epochs: int = 10
    """Passes over the training images."""
    batch_size: int = 128
    """Images in a step, over all devices."""
    optimizer: str = "sgd"
    """sgd, adamw, scaled-adamw, muon, or module:function for your own."""
    learning_rate: float | None = None
    """The highest learning rate. By default 0.001 for either adamw, 0.02 for muon, and otherwise 0.1."""
    schedule: Literal["drops", "cosine"] = "drops"
    """How the learning rate falls: at --drops, or along half a cosine to zero."""
    warmup: float = 0.0
    """The share of the run over which the learning rate first rises from zero."""
    drops: tuple[float, ...] = (0.5, 0.75)
    """The shares of the run after which the learning rate drops."""
    drop_factor: float = 0.1
    """What each drop multiplies the learning rate by."""
    momentum: float | None = None
    """The momentum of sgd and muon. By default 0.9."""
    weight_decay: float | None = None
    """By default 0.0005 for sgd, 0.05 for either adamw, and 0.1 for muon."""
    ema: float = 0.0
    """Validates and tests a moving average of the weights with this decay, such as 0.995."""
    label_smoothing: float = 0.0
    """The share of each label that is spread over all the classes, such as 0.1."""
    activation: Literal["relu", "silu"] | None = None
    """The activation of a built-in model. By default relu, or that of --init."""
    precision: Literal["auto", "float32", "mixed", "bfloat16"] = "auto"
    """mixed runs the attack in bfloat16, and bfloat16 every pass. auto is mixed where the accelerator has bfloat16."""
    seed: int = 0
    """Seeds the weights, the order, the augmentation and the attack; never the choice of images."""

    augment: str = "none"
    """none, or some of crop, flip, resized-crop and idbh, with commas. idbh is the strongest, and includes flip."""
    cutmix: bool = False
    """Pastes a box from another image into each, and mixes their labels by area."""
    extra_data: str | None = None
    """An .npz of extra or generated images, with the keys image and label. It may be larger than memory."""
    extra_ratio: float | None = None
    """The share of each batch that comes from --extra-data. By default 0.7."""
    train_size: int | None = None
    """Trains on a class-balanced sample of this many images."""
    val_size: int | None = None
    """Images held out to choose the checkpoint. By default 1,000, or a tenth of a small set."""
    test_size: int | None = None
    """Tests on this many images."""
    image_size: int | None = None
    """The side that image files are brought to."""
    resize: tuple[int, ...] | None = None
    """Image files are scaled to this shorter side, such as 256, and their centre is cut out. timm sets its own."""
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] | None = None
    """How image files are scaled. By default bilinear, or as timm's settings say."""
    bit_depth: int | None = None
    """The bits that 16-bit images really use, such as 12 for many scans."""
    class_list: str | None = None
    """A text file that names the classes to keep, one a line."""
    class_count: int | None = None
    """Keeps a fixed random draw of this many classes, unless --class-list names them."""

    select: Literal["val-pgd", "val-margin", "val-quick", "test-pgd"] = "val-pgd"
    """What chooses the best epoch: PGD, a margin-loss attack or the quick estimate of AutoAttack on the held-out
    images, or the paper's test-set PGD."""
    test_curves: bool = False
    """Measures clean and PGD accuracy on the test set after every epoch."""

    workers: int | None = None
    """Workers that decode streamed image files. By default one for each core."""
    checkpoint_minutes: float = 5.0
    """The longest time between checkpoints within an epoch."""
    deterministic: bool = False
    """Makes a GPU repeat its results bit for bit, at some cost in speed."""
    distributed: str | None = None
    """auto joins the hosts of a TPU pod or MPI job; HOST:PORT,COUNT,INDEX joins by hand. srun needs neither."""

    # Remembers the recipe, so that a method or attack passed later to `train` still gets its defaults. It is no flag.
    applied_recipe: tyro.conf.Suppress[str] = dataclasses.field(default="paper", repr=False)

    def __post_init__(self, recipe: str) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field.name, field.type, getattr(self, field.name)))
        self._check_names()
        self._check_ranges()
        self._check_combinations()

    def _check_names(self) -> None:
        for name, known in _BUILT_IN.items():
            if is_built_in(value := getattr(self, name)) and value not in known:
                raise ValueError(f"{flag(name)}={value!r} must be one of {', '.join(known)}, or module:name.")
        if self.norm not in norms.NAMES:
            raise ValueError(f"--norm={self.norm!r} must be one of {', '.join(norms.NAMES)}.")
        if unknown := set(self.augment.split(",")) - {"none", *AUGMENTATIONS}:
            raise ValueError(
                f"--augment: {min(unknown)!r} is unknown. Give none, or some of {','.join(AUGMENTATIONS)}."
            )

    def _check_ranges(self) -> None:
        if self.learning_rate == 0 or self.seed >= 2**32:
            raise ValueError("--learning-rate must be above 0, and --seed below 2**32.")
        for name in ("warmup", "ema", "label_smoothing", "momentum"):
            if (getattr(self, name) or 0) >= 1:
                raise ValueError(f"{flag(name)}={getattr(self, name):g} must be a share below 1.")
        if not all(0 < share < 1 for share in self.drops):
            raise ValueError(f"--drops={self.drops} must be shares of the run between 0 and 1, such as 0.5 0.75.")
        if (ramp := self.epsilon_warmup) is not None and not (len(ramp) == 2 and ramp[0] <= ramp[1] <= 1 > ramp[0]):
            raise ValueError(f"--epsilon-warmup={ramp} must be two shares of the run in order, such as 0.25 0.75.")

    def _check_combinations(self) -> None:
        if self.schedule == "cosine" and (self.drops, self.drop_factor) != (Config.drops, Config.drop_factor):
            raise ValueError("--drops and --drop-factor need --schedule=drops. --recipe sets cosine.")
        if self.extra_ratio is not None and not (self.extra_data and 0 < self.extra_ratio <= 1):
            raise ValueError(f"--extra-ratio={self.extra_ratio:g} needs --extra-data, and must be above 0 and up to 1.")
        if self.extra_data and (self.class_list or self.class_count):
            raise ValueError("--class-list and --class-count renumber the classes, so --extra-data's would be wrong.")
        if self.activation not in (None, "relu") and not is_built_in(self.model or ""):
            raise ValueError(f"--activation={self.activation} is for the built-in models. Set it in your own.")
        if self.precision == "bfloat16" and self.response == "probe":
            raise ValueError("--response=probe needs float32 passes. Use --precision=mixed, or --response=adjoint.")

    @property
    def augmentations(self) -> tuple[str, ...]:
        return tuple(kind for kind in AUGMENTATIONS if kind in self.augment.split(","))

    @property
    def gradient_steps(self) -> int:
        """How many steps the training attack takes. For the user's own attack, we assume PGD's default."""
        if self.attack == "n-fgsm":
            return 1
        return defaults.usual(vars(self))["attack_steps"] if self.attack_steps is None else self.attack_steps

    @classmethod
    def from_settings(cls, settings: Settings) -> "Config":
        """A config of settings that are already worked out, such as a stored run's. It loads no method."""
        names = (field.name for field in dataclasses.fields(cls))
        return type.__call__(cls, **{name: settings[name] for name in names if settings.get(name) is not None})

    def updated(self, **changes: Any) -> "Config":
        return self.from_settings(vars(self) | changes)

    def without_ignored(self, method: "Method") -> "Config":
        return self.updated(**dict.fromkeys(defaults.ignored(vars(self), method)))

    def resolved(self, method: "Method") -> "Config":
        """With the defaults filled in and the ignored settings left out, so that two configs of one run are equal."""
        from exgrad_jax.attacks.threat import default_epsilon

        usual = defaults.usual(vars(self)) | {"epsilon": default_epsilon(self.norm), **method.options}
        return self.updated(
            **{name: value for name, value in usual.items() if getattr(self, name) is None},
            drops=sorted(self.drops),
            augment=",".join(self.augmentations) or "none",
            test_curves=self.test_curves or self.select == "test-pgd",
            extra_ratio=self.extra_data and (self.extra_ratio or 0.7),
            applied_recipe=None,
        ).without_ignored(method)

    def settings(self) -> dict[str, Any]:
        """As config.json holds them, with `None` for those that are ignored."""
        unused = ["drops", "drop_factor"] if self.schedule == "cosine" else []
        return {name: getattr(self, name) for name in SETTINGS} | dict.fromkeys(unused)

    def changes(self) -> dict[str, Any]:
        """The settings that can change a result and do not have their default."""
        usual = vars(Config()) | defaults.usual(vars(self))
        settings = self.settings().items()
        return {name: value for name, value in settings if value not in (None, usual[name]) and name not in INCIDENTAL}


# `dataclasses.replace` reads this attribute. Inside the class, a property would become the default of `recipe=`.
Config.recipe = property(lambda config: config.applied_recipe)  # type: ignore[attr-defined]
SETTINGS = {field.name: field.type for field in dataclasses.fields(Config) if field.name != "applied_recipe"}


def check_used(given: Settings, configs: Iterable[Config]) -> None:
    """Refuses a setting that the user gave, and that each of the `configs` made from it has dropped as ignored."""
    configs = list(configs)
    for name, need in CONDITIONAL.items():
        kept = any(defaults.is_set(name, getattr(config, name)) for config in configs)
        if defaults.is_set(name, given.get(name)) and not kept:
            raise ValueError(f"{flag(name)}={given[name]} would be ignored by this run: it needs {need}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(name: str, kind: Any, value: Any) -> Any:
    """The value as a plain Python one of the field's type. No number here but a coefficient may be negative."""
    if type(None) in get_args(kind):
        return None if value is None else _checked(name, get_args(kind)[0], value)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"{flag(name)}={value!r} must be one of {', '.join(get_args(kind))}.")
        return value
    if get_origin(kind) is tuple:
        value = [value] if name == "resize" and isinstance(value, int) else value
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise ValueError(f"{flag(name)}={value!r} must be a list of numbers.")
        return tuple(_checked(name, get_args(kind)[0], item) for item in value)
    if kind is bool:
        if value not in (True, False):
            raise ValueError(f"{flag(name)}={value!r} must be True or False.")
        return bool(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind is int:
        if not (is_number and isinstance(value, numbers.Integral)) or int(value) < _LEAST.get(name, 1):
            raise ValueError(f"{flag(name)}={value!r} must be a whole number, {_LEAST.get(name, 1)} or more.")
        return int(value)
    if kind is float:
        signed = name in defaults.BETAS
        if not is_number or not math.isfinite(value) or (value < 0 and not signed):
            raise ValueError(f"{flag(name)}={value!r} must be a finite number{'' if signed else ', zero or more'}.")
        return float(value)
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        advice = f" Pass an object as train(config, {name}=...)." if name in (*HOOKS, "data") else ""
        raise ValueError(f"{flag(name)}={value!r} must be a name or a path.{advice}")
    return os.fspath(value)
