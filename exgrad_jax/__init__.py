"""ExGrad adversarial training as an optax transformation, with AutoAttack to measure it."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

# Each name loads on first use: the library needs no Flax or Orbax, and `exgrad --help` need not wait for them.
_HOMES = {
    "PGD": "attacks.pgd",
    "autoattack": "evaluation.autoattack",
    "awp_perturbation": "method.awp",
    "solve_coefficients": "method.coefficients",
    "cross_entropy": "method.losses",
    "kl_divergence": "method.losses",
    "Diagnostics": "method.state",
    "diagnostics": "method.state",
    "model_state": "method.state",
    "exgrad_transform": "method.transform",
    "nnx_step": "method.nnx",
    "NO_GRADS": "method.no_grads",
    "use_all_cores": "backend.cores",
    "Dataset": "data.dataset",
    "load_dataset": "data.sources",
    "Method": "method.definition",
    "Config": "runs.config",
    "train": "training.train",
    "load_model": "evaluation.trained",
    "evaluate": "evaluation.evaluate",
    "export": "evaluation.export",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from exgrad_jax.attacks.pgd import PGD as PGD
    from exgrad_jax.backend.cores import use_all_cores as use_all_cores
    from exgrad_jax.data.dataset import Dataset as Dataset
    from exgrad_jax.data.sources import load_dataset as load_dataset
    from exgrad_jax.evaluation.autoattack import autoattack as autoattack
    from exgrad_jax.evaluation.evaluate import evaluate as evaluate
    from exgrad_jax.evaluation.export import export as export
    from exgrad_jax.evaluation.trained import load_model as load_model
    from exgrad_jax.method.awp import awp_perturbation as awp_perturbation
    from exgrad_jax.method.coefficients import solve_coefficients as solve_coefficients
    from exgrad_jax.method.definition import Method as Method
    from exgrad_jax.method.losses import cross_entropy as cross_entropy
    from exgrad_jax.method.losses import kl_divergence as kl_divergence
    from exgrad_jax.method.nnx import nnx_step as nnx_step
    from exgrad_jax.method.no_grads import NO_GRADS as NO_GRADS
    from exgrad_jax.method.state import Diagnostics as Diagnostics
    from exgrad_jax.method.state import diagnostics as diagnostics
    from exgrad_jax.method.state import model_state as model_state
    from exgrad_jax.method.transform import exgrad_transform as exgrad_transform
    from exgrad_jax.runs.config import Config as Config
    from exgrad_jax.training.train import train as train


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
