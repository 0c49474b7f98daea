"""Whether a function treats each image of a batch on its own, so that the batch can be cut anywhere."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from exgrad_jax.backend import processor
from exgrad_jax.backend.programs import equations

_BATCH = 8191  # a prime that no layer's size is a multiple of, so the batch's axis can be told by its length
_MAKE_ROWS = ("broadcast_in_dim",)
_ALONG_AN_AXIS = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "rev")


def floats_per_image(function: Callable[[jax.Array], Any], image_shape: tuple[int, ...]) -> int | None:
    """The size of its largest intermediate value for one image; `None` if the images may affect each other."""
    try:
        with processor.as_written(True):
            program = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((_BATCH, *image_shape), "float32"))
    except (TypeError, ValueError, AssertionError):  # it takes only some sizes of batch
        return None
    operations = list(equations(program.jaxpr))
    if any(map(_mixes, operations)):
        return None
    return max(value.aval.size for equation in operations for value in equation.outvars if _axes(value)) // _BATCH  # type: ignore


def _axes(value: Any) -> list[int]:
    return [axis for axis, size in enumerate(getattr(value.aval, "shape", ())) if size and size % _BATCH == 0]


def _mixes(equation: core.JaxprEqn) -> bool:
    name, params, first = equation.primitive.name, equation.params, _axes(equation.invars[0]) if equation.invars else []
    results = {len(_axes(value)) for value in equation.outvars}
    if name == "scan" and params["length"] % _BATCH == 0:
        return True
    if any(core.jaxprs_in_params(params)):  # its own operations are looked at one by one
        return False
    if not any(map(_axes, equation.invars)):  # such as noise, or the images' numbers
        return results != {0} and name not in _MAKE_ROWS
    if name in _ALONG_AN_AXIS:
        return bool({params.get("axis"), params.get("dimension"), *params.get("dimensions", ())} & {*first})
    if name == "gather":
        return any(params["slice_sizes"][axis] % _BATCH for axis in first)
    return results != {1}
