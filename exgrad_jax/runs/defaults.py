"""The defaults that depend on other settings: those of a recipe, a method and an optimizer."""

import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exgrad_jax.method.definition import Method

Settings = Mapping[str, Any]

BETAS = ("beta_clean", "beta_adv", "beta_awp")
DEFAULT_MODEL = "small-cnn"
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {"method": "pgd-at", "attack": "n-fgsm", "epsilon_warmup": (0.0, 0.5)}
    | {"optimizer": "muon", "schedule": "cosine", "warmup": 0.03},
    "finetune": {"method": "pgd-at", "attack": "apgd", "epsilon_warmup": (0.1, 0.4), "ema": 0.995}
    | {"optimizer": "scaled-adamw", "schedule": "cosine", "warmup": 0.1},
}
# The defaults of both short recipes for PGD, APGD and ExGrad. They wait until the run's attack and method are known.
_OF_SHORT_RECIPES = {"attack_steps": 2, "radius": 0.8, "response": "adjoint"}
LEFT_OPEN = (*_OF_SHORT_RECIPES, "step_size")  # a recipe resets these too, since they were for another attack or method
OPTIMIZERS = {
    "sgd": {"learning_rate": 0.1, "weight_decay": 5e-4, "momentum": 0.9},
    "adamw": {"learning_rate": 1e-3, "weight_decay": 0.05},
    "scaled-adamw": {"learning_rate": 1e-3, "weight_decay": 0.05},
    "muon": {"learning_rate": 0.02, "weight_decay": 0.1, "momentum": 0.9},
}
# The settings that only some runs use, each with what it needs.
CONDITIONAL = {
    **dict.fromkeys((*BETAS, "match_norm"), "a method without fixed coefficients, such as exgrad"),
    **dict.fromkeys(("radius", "response"), "a coefficient to solve for, as in --method=exgrad"),
    "kappa": "ExGrad's probes, as with --response=probe. The adjoint and bfloat16 have none",
    "gamma": "a method that perturbs the weights, such as awp or exgrad",
    "trades_lambda": "a method with a KL term, such as trades or mart",
    "attack_steps": "--attack=pgd or apgd",
    "step_size": "--attack=pgd or n-fgsm",
    "momentum": "--optimizer=sgd or muon",
    "weight_decay": "a built-in optimizer. Put the decay inside your own",
}
# The settings whose values suit only one choice of another setting.
DEPENDENT = {
    "norm": ("epsilon", "step_size"),
    "attack": ("step_size",),
    "optimizer": tuple(OPTIMIZERS["sgd"]),
    "schedule": ("drops", "drop_factor"),
}
_N_FGSM_EPSILON = 0.032  # 8/255, however it is rounded
_EXGRAD = {"radius": 1.0, "response": "auto", "kappa": 0.1, "gamma": 0.01}
_IMPLY_EXGRAD = {*BETAS, "match_norm", "radius", "response", "kappa"}


def with_recipe(given: Settings, beneath: Settings | None = None) -> dict[str, Any]:
    """The given settings on top of those of their `recipe`. Both override `beneath`, a preset or a file."""
    given = dict(given)
    if (name := given.pop("recipe", "paper")) not in RECIPES:
        raise ValueError(f"--recipe={name} must be one of {', '.join(RECIPES)}.")
    if name == "paper":
        return given
    recipe = RECIPES[name] | dict.fromkeys(LEFT_OPEN) | {"applied_recipe": name}
    if any(given.get(option) is not None for option in _IMPLY_EXGRAD):
        recipe["method"] = "exgrad"
    if (recipe | given)["optimizer"] != (beneath or {}).get("optimizer"):
        recipe |= dict.fromkeys(DEPENDENT["optimizer"])  # the values beneath were meant for another optimizer
    takes_one_step = given.get("attack_steps") is None and suits_n_fgsm({**(beneath or {}), **given})
    if recipe["attack"] == "n-fgsm" and not takes_one_step:
        recipe["attack"] = "pgd"
    return recipe | given


def suits_n_fgsm(settings: Settings) -> bool:
    """N-FGSM moves a pixel by up to three times epsilon, which wipes out the image if epsilon is large."""
    epsilon = settings.get("epsilon")
    is_large = isinstance(epsilon, numbers.Real) and float(epsilon) > _N_FGSM_EPSILON
    return settings.get("norm", "linf") == "linf" and not is_large


def usual(settings: Settings) -> dict[str, Any]:
    """What the settings that are `None` in a new `Config` become, where they are used."""
    optimizer = OPTIMIZERS.get(settings["optimizer"], {"learning_rate": OPTIMIZERS["sgd"]["learning_rate"]})
    of_recipe = {} if settings["applied_recipe"] == "paper" else _OF_SHORT_RECIPES
    return {"model": DEFAULT_MODEL, "activation": "relu", "attack_steps": 10} | _EXGRAD | optimizer | of_recipe


def coefficients(settings: Settings, method: "Method") -> tuple[float | None, ...]:
    """The method's coefficients, with --beta-* in the places that it leaves open."""
    return tuple(settings[name] if own is None else own for name, own in zip(BETAS, method.coefficients, strict=True))


def ignored(settings: Settings, method: "Method") -> list[str]:
    """Those of the conditional settings that cannot affect this run."""
    used = {*method.options, *OPTIMIZERS.get(settings["optimizer"], ())}
    used |= {name for name, own in zip(BETAS, method.coefficients, strict=True) if own is None}
    if None in method.coefficients:
        used.add("match_norm")
    if None in (betas := coefficients(settings, method)):
        used |= {"radius", "response"}
        if (settings["response"] or usual(settings)["response"]) != "adjoint" and settings["precision"] != "bfloat16":
            used.add("kappa")
    if betas[2] != 0 or (settings["match_norm"] and "match_norm" in used):
        used.add("gamma")
    if settings["attack"] in ("pgd", "apgd"):
        used.add("attack_steps")
    if settings["attack"] in ("pgd", "n-fgsm"):
        used.add("step_size")
    return [name for name in CONDITIONAL if name not in used]


def is_set(name: str, value: Any) -> bool:
    """No momentum and no weight decay are true of a run that ignores them, so those do not count."""
    return bool(value) if name in ("match_norm", "momentum", "weight_decay") else value is not None
