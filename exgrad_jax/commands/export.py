"""`exgrad export`."""

import dataclasses
from pathlib import Path
from typing import Literal

import tyro

from exgrad_jax.commands import shell
from exgrad_jax.training.run import Run, check_folder, write_whole


@dataclasses.dataclass(frozen=True)
class Flags:
    """Writes a run's model for PyTorch: model.safetensors with RobustBench's key names, and model.py to load it."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    out: Path | None = None
    """The folder to write. By default export/ in the run's."""
    checkpoint: Literal["best", "last"] = "best"
    """The weights to export."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags = shell.parse(Flags, arguments, "exgrad export")
    run = Run(flags.run)
    record = run.record()
    from exgrad_jax.models.export import pytorch_files
    from exgrad_jax.models.network import is_built_in
    from exgrad_jax.training.trained import input_form, open_trained

    if not is_built_in(record["model"]):
        raise ValueError(
            f"Only the built-in models can be exported, not {record['model']}. load_model opens it in JAX."
        )
    trained = open_trained(run, flags.checkpoint)
    image_shape, moments = input_form(record)
    files = pytorch_files(
        record["model"], trained.weights, moments, image_shape, record["classes"], run.config().activation
    )
    out = (flags.out or run.own_folder("export")).expanduser()
    check_folder(out)
    for name, content in files.items():
        if (out / name).exists() and (out / name).read_bytes() != content:
            raise FileExistsError(f"{out / name} exists with other content. Remove it, or choose another --out.")
    for name, content in files.items():
        write_whole(out / name, content)
    print(f"Wrote {trained.checkpoint} to {out}. In that folder: from model import load; logits = load()(images)")
