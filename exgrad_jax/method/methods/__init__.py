"""The built-in methods. Each file here defines one as `METHOD`, and `--method` takes the file's name."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from exgrad_jax.imports import import_object, is_built_in

if TYPE_CHECKING:
    from exgrad_jax.method.definition import Method

NAMES = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def load(name: str) -> "Method":
    """The built-in method of this name, or the user's own as `module:name`."""
    from exgrad_jax.method.definition import Method

    if is_built_in(name):
        return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").METHOD
    if not isinstance(method := import_object("--method", name), Method):
        raise ValueError(f"--method={name} is a {type(method).__name__}, but must be a Method('NAME', loss=...).")
    return method
