"""`--freeze`: the weights that training leaves as they are."""

import re
from typing import Any

import jax

from exgrad_jax.method.trees import Tree


def trainable(params: Tree, pattern: str | None) -> Tree:
    """`params`, with `None` in place of the frozen weights."""
    return jax.tree.map_with_path(lambda path, weight: None if _matches(pattern, _name(path)) else weight, params)


def merged(trained: Tree, params: Tree) -> Tree:
    """`trained`, with its frozen weights put back from `params`."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def frozen_names(params: Tree, pattern: str | None) -> list[str]:
    """Refuses a pattern that matches no weight, or all of them."""
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(params)]
    frozen = [name for name in names if _matches(pattern, name)]
    if pattern and len(frozen) in (0, len(names)):
        cause = "every weight, so nothing would be trained" if frozen else "no weight"
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-6:]]
        raise ValueError(f"--freeze={pattern} matches {cause}. The weights are {', '.join(shown)}.")
    return frozen


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _matches(pattern: str | None, name: str) -> bool:
    # A bare * means any text, as in a shell. As a regular expression, block1* would match block2 as well.
    try:
        return bool(pattern and re.search(re.sub(r"(?<![.)\]\\])(?<!\\\w)\*+", ".*", pattern), name))
    except re.error as error:
        raise ValueError(f"--freeze={pattern} is not a regular expression: {error}.") from error
