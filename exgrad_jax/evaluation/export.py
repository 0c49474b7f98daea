"""`export`: a run's model as files for PyTorch."""

import os
from pathlib import Path
from typing import Any

from exgrad_jax.console import Console
from exgrad_jax.evaluation.trained import open_trained
from exgrad_jax.imports import TIMM, is_built_in
from exgrad_jax.models.building import open_timm
from exgrad_jax.models.export import pytorch_files, state_dict_file
from exgrad_jax.runs.files import local_folder, write_whole
from exgrad_jax.runs.folder import Run


def export(
    run_dir: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    checkpoint: str = "best",
    model: Any = None,
) -> Path:
    """Writes model.safetensors, and gives its path. A built-in model also gets a model.py that loads it.

    Args:
        out: The folder to write. By default export/ in the run's.
        checkpoint: "best" or "last".
        model: For a run of your own PyTorch module, that module again. The file is then a state dict for its class.
    """
    run = Run(run_dir)
    record, trained = run.record(), open_trained(run, checkpoint, model, ["logits"])
    data, classes = record.dataset, record.classes
    if is_built_in(record.model):
        activation = str(record.config.activation)
        files = pytorch_files(record.model, trained.weights, data.moments, data.image_shape, classes, activation)
        usage = "In that folder: from model import load; logits = load()(images)"
    elif trained.network.state_dict:
        files = state_dict_file(trained.network.state_dict(*trained.weights), classes)
        usage = 'In that folder: module.load_state_dict(safetensors.torch.load_file("model.safetensors"))'
        if record.model.startswith(TIMM):
            usage = open_timm(record.model).usage(len(classes), data.image_shape)
        if (config := record.config).resize:
            crop = (
                f"Resize({list(config.resize)}, {config.interpolation or 'bilinear'}), CenterCrop({config.image_size})"
            )
            usage += f" Its image files went through {crop}."
    else:
        raise ValueError(f"A Flax model of your own, {record.model}, cannot be exported. load_model opens it in JAX.")

    folder = local_folder(out or run.own_folder("export"))
    for name, content in files.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise FileExistsError(f"{folder / name} exists with other content. Remove it, or choose another --out.")
    for name, content in files.items():
        write_whole(folder / name, content)
    Console().say(f"Wrote {trained.checkpoint} to {folder}. {usage}")
    return folder / "model.safetensors"
