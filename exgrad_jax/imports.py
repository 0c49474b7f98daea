"""Code that the user names as `module:name`."""

import importlib
import sys
from pathlib import Path
from typing import Any


def is_built_in(name: str) -> bool:
    return ":" not in name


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
