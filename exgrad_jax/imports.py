"""Code that the user names as `module:name`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

TIMM = "timm:"


def is_built_in(name: str) -> bool:
    return ":" not in name


def is_known(model: str) -> bool:
    """Whether it is built in or in timm's own catalogue. Only such a model is built on a run folder's word."""
    return is_built_in(model.removeprefix(TIMM)) and "/" not in model


def is_pytorch(model: Any) -> bool:
    """Whether it is a PyTorch module, or such a class. This imports nothing."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(model if isinstance(model, type) else type(model), torch.nn.Module)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations are not evaluated, since they may name types that only a type checker imports."""
    if sys.version_info < (3, 14):  # as in many GPU images; there they were evaluated with the definition
        return inspect.signature(function).parameters
    import annotationlib

    return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters


def import_object(flag: str, name: str) -> Any:
    """The object that `flag`, such as --model, names. Its module is on the Python path or in the working directory."""
    module, _, attribute = name.partition(":")
    # A console script, unlike `python -m`, does not look in the working directory.
    sys.path.append(here := str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ValueError(f"{flag}={name} cannot be imported: {error}. The form is package.module:name.") from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(here)]
