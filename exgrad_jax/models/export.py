"""A network as files for PyTorch."""

import importlib.resources
import json
from collections.abc import Sequence

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from exgrad_jax.models.architectures import Moments, make_plan
from exgrad_jax.models.network import Weights

_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def pytorch_files(
    model: str,
    weights: Weights,
    moments: Moments,
    image_shape: tuple[int, ...],
    classes: Sequence[str],
    activation: str = "relu",
) -> dict[str, bytes]:
    """For a built-in network: model.safetensors under RobustBench's names, and a model.py that loads it."""
    arrays = flatten_dict(weights.params) | flatten_dict(weights.statistics["batch_stats"])
    tensors = {
        ".".join([*map(_dotted, path), _NAMES[kind]]): np.ascontiguousarray(np.transpose(array, _AXES[array.ndim]))
        for (*path, kind), array in arrays.items()
    }
    for name, moment in zip(("mu", "sigma"), moments, strict=True):
        tensors[name] = np.array(moment, np.float32).reshape(1, -1, 1, 1)
    plan = make_plan(model, image_shape)
    layers = [layer._replace(name=_dotted(layer.name)) for layer in plan.layers]
    architecture = plan._asdict() | {
        "layers": layers,
        "image_shape": image_shape,
        "classes": classes,
        "activation": activation,
    }
    return {
        "model.safetensors": safetensors.numpy.save(tensors, {"architecture": json.dumps(architecture)}),
        "model.py": importlib.resources.files("exgrad_jax.models").joinpath("exported/model.py").read_bytes(),
    }


def state_dict_file(state: dict[str, np.ndarray], classes: Sequence[str]) -> dict[str, bytes]:
    """For a translated PyTorch module."""
    tensors = {name: np.asarray(array, order="C") for name, array in state.items()}
    return {"model.safetensors": safetensors.numpy.save(tensors, {"classes": json.dumps(classes)})}


def _dotted(name: str) -> str:
    return name.replace("_", ".")
