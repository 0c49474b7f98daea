"""Every setting of a run. The comments here are the command line's help."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

Method = Literal["exgrad", "awp", "pgd-at", "trades", "trades-awp", "trades-exgrad"]

PATHS = ("data", "class_list", "extra_data")
# Settings that are recorded, but cannot change a result. The data counts through its fingerprint.
INCIDENTAL = (*PATHS, "out", "workers", "checkpoint_minutes", "deterministic", "distributed")
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {"method": "awp", "attack_steps": 2, "ema": 0.995}
    | {"learning_rate": 0.2, "schedule": "cosine", "warmup": 0.03}
    | {"radius": 0.8, "response": "adjoint"},  # for when the method is ExGrad after all
}
AUGMENTATIONS = ("resized-crop", "crop", "flip")

_FIXED = {"awp": (0.0, 0.0, 1.0), "pgd-at": (0.0, 1.0, 0.0), "trades": (0.0, 1.0, 0.0), "trades-awp": (0.0, 0.0, 1.0)}
_OF_EXGRAD = {"radius", "beta_clean", "beta_adv", "beta_awp", "match_norm", "response", "kappa"}
_LEAST = {"train_size": 2, "batch_size": 2, "workers": 0, "seed": 0, "attack_steps": 0}


class _FromRecipe(type):
    """Only the caller of the class knows which settings were given, and so which are left to the recipe."""

    def __call__(cls, *arguments: Any, recipe: str = "paper", **given: Any) -> Any:
        defaults = recipe_settings(recipe, given)
        if defaults and len(given) >= len(dataclasses.fields(Config)):
            raise ValueError(f"recipe={recipe!r} has no setting left to choose. Use Config(recipe=...), not replace.")
        return super().__call__(*arguments, **defaults | given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(metaclass=_FromRecipe):
    """Trains a classifier adversarially. Run the same command again to go on where it stopped."""

    data: str = "digits"
    """digits, cifar10, cifar100, tfds:NAME, or a path: a CIFAR archive or folder, an .npz, or folders of images."""
    model: str = "small-cnn"
    """wrn-DEPTH-WIDTH, preact-resnet-18, small-cnn, or module:factory for your own."""
    method: Method = "exgrad"
    """The training method."""
    recipe: dataclasses.InitVar[Literal["paper", "fast"]] = "paper"
    """Defaults for the other flags. fast is a cheap AWP, or ExGrad if given --radius: see --recipe=fast --help."""
    out: str | Path | None = None
    """The run folder. By default one under runs/, named for the settings."""

    radius: float = 1.0
    """R, the bound on the norm of ExGrad's coefficients; at least 0.5774."""
    beta_clean: float | None = None
    """Holds the clean gradient's coefficient fixed."""
    beta_adv: float | None = None
    """Holds the adversarial gradient's coefficient fixed."""
    beta_awp: float | None = None
    """Holds the weight-perturbed gradient's coefficient fixed."""
    match_norm: bool = False
    """Rescales ExGrad's gradient to the norm of AWP's."""
    response: Literal["auto", "probe", "adjoint"] = "auto"
    """How the candidates are measured. auto is the paper's probes, or the adjoint in bfloat16."""
    gamma: float = 0.01
    """AWP's step, as a share of each tensor's norm."""
    kappa: float = 0.1
    """The probes' step, as a share of the learning rate."""
    trades_lambda: float = 6.0
    """The weight of TRADES's KL term."""

    norm: Literal["linf", "l2"] = "linf"
    """The attack's norm."""
    epsilon: float | None = None
    """The attack's radius for pixels in [0, 1], such as 4/255. By default 8/255 for linf and 0.5 for l2."""
    attack_steps: int = 10
    """PGD steps in training."""
    step_size: float | None = None
    """PGD's step in training. By default max(epsilon / 4, 1.25 epsilon / steps)."""
    attack_statistics: Literal["running", "batch"] = "running"
    """The BatchNorm statistics that the training attack sees."""
    eval_attack_steps: int = 20
    """PGD steps in validation and testing."""

    epochs: int = 10
    """Passes over the training images."""
    batch_size: int = 128
    """Images in a step, over all devices."""
    learning_rate: float = 0.1
    """SGD's first learning rate."""
    schedule: Literal["drops", "cosine"] = "drops"
    """How the learning rate falls: at --drops, or along half a cosine to zero."""
    warmup: float = 0.0
    """The share of the run over which the learning rate first rises from zero."""
    drops: tuple[float, ...] = (0.5, 0.75)
    """The shares of the run after which the learning rate drops."""
    drop_factor: float = 0.1
    """What each drop multiplies the learning rate by."""
    momentum: float = 0.9
    """SGD's momentum."""
    weight_decay: float = 5e-4
    """Added to the gradient, times each weight."""
    ema: float = 0.0
    """Validates and tests a moving average of the weights with this decay, such as 0.995."""
    label_smoothing: float = 0.0
    """The share of each label that is spread over all the classes, such as 0.1."""
    activation: Literal["relu", "silu"] = "relu"
    """The activation of a built-in model."""
    precision: Literal["auto", "float32", "mixed", "bfloat16"] = "auto"
    """mixed runs the attack in bfloat16, and bfloat16 every pass. auto is mixed where the accelerator has bfloat16."""
    seed: int = 0
    """Seeds the weights, the order, the augmentation and the attack; never the choice of images."""

    augment: str = "none"
    """none, or some of crop, flip and resized-crop, with commas."""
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
    class_list: str | None = None
    """A text file that names the classes to keep, one a line."""
    class_count: int | None = None
    """Keeps a fixed random draw of this many classes, unless --class-list names them."""

    select: Literal["val-pgd", "val-margin", "test-pgd"] = "val-pgd"
    """What chooses the best epoch: PGD or a margin-loss attack on the held-out images, or the paper's test-set PGD."""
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

    def __post_init__(self, recipe: str) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field.name, field.type, getattr(self, field.name)))
        if not self.learning_rate > 0 or not self.momentum < 1 or self.seed >= 2**32:
            raise ValueError("--learning-rate must be above 0, --momentum below 1 and --seed below 2**32.")
        for name in ("warmup", "ema", "label_smoothing"):
            if getattr(self, name) >= 1:
                raise ValueError(f"{flag(name)}={getattr(self, name):g} must be a share below 1.")
        if self.schedule == "cosine" and (self.drops, self.drop_factor) != (Config.drops, Config.drop_factor):
            raise ValueError("--drops and --drop-factor need --schedule=drops. --recipe=fast sets cosine.")
        self._check_extra()
        if self.activation != "relu" and ":" in self.model:
            raise ValueError(f"--activation={self.activation} is for the built-in models. Set it in your own.")
        if not all(0 < share < 1 for share in self.drops):
            raise ValueError(f"--drops={self.drops} must be shares of the run between 0 and 1, such as 0.5 0.75.")
        if unknown := set(self.augment.split(",")) - {"none", *AUGMENTATIONS}:
            raise ValueError(
                f"--augment: {min(unknown)!r} is unknown. Give none, or some of {','.join(AUGMENTATIONS)}."
            )
        if self.method in _FIXED and (self._betas != (None, None, None) or self.match_norm):
            raise ValueError(
                f"--method={self.method} has fixed coefficients. --beta-* and --match-norm go with exgrad and "
                "trades-exgrad."
            )
        if self.precision == "bfloat16" and self.response == "probe":
            raise ValueError("--response=probe needs float32 passes. Use --precision=mixed, or --response=adjoint.")

    def _check_extra(self) -> None:
        if self.extra_ratio is not None and not (self.extra_data and 0 < self.extra_ratio <= 1):
            raise ValueError(f"--extra-ratio={self.extra_ratio:g} needs --extra-data, and must be above 0 and up to 1.")
        if self.extra_data and (self.class_list or self.class_count):
            raise ValueError("--class-list and --class-count renumber the classes, so --extra-data's would be wrong.")

    @property
    def _betas(self) -> tuple[float | None, float | None, float | None]:
        return self.beta_clean, self.beta_adv, self.beta_awp

    @property
    def coefficients(self) -> tuple[float | None, ...]:
        return _FIXED.get(self.method, self._betas)

    @property
    def is_trades(self) -> bool:
        return self.method.startswith("trades")

    @property
    def augmentations(self) -> tuple[str, ...]:
        return tuple(kind for kind in AUGMENTATIONS if kind in self.augment.split(","))

    def settings(self) -> dict[str, Any]:
        """As JSON values. Those that this method ignores are `None`, so that two configs of one run are equal."""
        values = dataclasses.asdict(self)
        ignored = [] if self.is_trades else ["trades_lambda"]
        if None not in self.coefficients:
            ignored += ["radius", "response", "kappa"]
        if self.coefficients[2] == 0 and not self.match_norm:
            ignored += ["gamma"]
        if self.schedule == "cosine":
            ignored += ["drops", "drop_factor"]
        values["drops"] = sorted(self.drops)
        values["augment"] = ",".join(self.augmentations) or "none"
        values["test_curves"] = self.test_curves or self.select == "test-pgd"
        values["extra_ratio"] = self.extra_data and (self.extra_ratio or 0.7)
        return values | dict.fromkeys(ignored)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Config":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in settings.items() if name in names and value is not None})


def recipe_settings(recipe: str, given: Iterable[str]) -> dict[str, Any]:
    """Who gives a setting that only ExGrad has means ExGrad, so the recipe then leaves the method alone."""
    if recipe not in RECIPES:
        raise ValueError(f"--recipe={recipe} must be one of {', '.join(RECIPES)}.")
    left = {"method"} if _OF_EXGRAD.intersection(given) else set()
    return {name: value for name, value in RECIPES[recipe].items() if name not in left}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(name: str, kind: Any, value: Any) -> Any:
    """The value as a plain Python one of the field's type. No number here but a coefficient may be negative."""
    kinds = (kind, *get_args(kind))
    if get_origin(kind) is Literal:
        if value not in kinds:
            raise ValueError(f"{flag(name)}={value!r} must be one of {', '.join(get_args(kind))}.")
    elif get_origin(kind) is tuple:
        return tuple(_checked(name, float, item) for item in value)
    elif value is None and type(None) in kinds:
        pass
    elif kind is bool:
        if value not in (True, False):
            raise ValueError(f"{flag(name)}={value!r} must be True or False.")
        return bool(value)
    elif int in kinds:
        if not isinstance(value, numbers.Integral) or int(value) < _LEAST.get(name, 1):
            raise ValueError(f"{flag(name)}={value!r} must be a whole number, {_LEAST.get(name, 1)} or more.")
        return int(value)
    elif float in kinds:
        signed = name.startswith("beta_")
        if not isinstance(value, numbers.Real) or not math.isfinite(value) or (value < 0 and not signed):
            raise ValueError(f"{flag(name)}={value!r} must be a finite number{'' if signed else ', zero or more'}.")
        return float(value)
    elif str in kinds:
        if not isinstance(value, str | Path) or not str(value):
            raise ValueError(f"{flag(name)}={value!r} must be a name or a path.")
        return str(value)
    return value
