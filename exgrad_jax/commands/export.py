"""`exgrad export`."""

import dataclasses
from typing import Literal

import tyro

from exgrad_jax.commands import shell
from exgrad_jax.console import Console
from exgrad_jax.imports import is_built_in
from exgrad_jax.runs.files import local_folder, write_whole
from exgrad_jax.runs.folder import Run


@dataclasses.dataclass(frozen=True)
class Flags:
    """Writes a run's model for PyTorch: model.safetensors with RobustBench's key names, and model.py to load it."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    out: str | None = None
    """The folder to write. By default export/ in the run's."""
    checkpoint: Literal["best", "last"] = "best"
    """The weights to export."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags = shell.parse(Flags, arguments, "exgrad export")
    run = Run(flags.run)
    record = run.record()
    from exgrad_jax.evaluation.trained import open_trained
    from exgrad_jax.models.export import pytorch_files

    if not is_built_in(record.model):
        raise ValueError(f"Only the built-in models can be exported, not {record.model}. load_model opens it in JAX.")
    trained = open_trained(run, flags.checkpoint)
    data, activation = record.dataset, str(record.config.activation)
    files = pytorch_files(record.model, trained.weights, data.moments, data.image_shape, record.classes, activation)
    out = local_folder(flags.out or run.own_folder("export"))
    for name, content in files.items():
        if (out / name).exists() and (out / name).read_bytes() != content:
            raise FileExistsError(f"{out / name} exists with other content. Remove it, or choose another --out.")
    for name, content in files.items():
        write_whole(out / name, content)
    Console().say(
        f"Wrote {trained.checkpoint} to {out}. In that folder: from model import load; logits = load()(images)"
    )
