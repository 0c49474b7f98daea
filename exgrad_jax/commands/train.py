"""`exgrad train`, and the presets in `experiments`."""

from exgrad_jax.commands import shell
from exgrad_jax.training.config import Config


@shell.plain_errors()
def main(arguments: list[str] | None = None, preset: Config | None = None) -> None:
    config = shell.parse(Config, arguments, None if preset else "exgrad train", preset or Config())
    shell.set_up_process()
    from exgrad_jax.training.loop import train

    train(config)
