"""What every command shares: flags from a dataclass, errors in a line, and a cache of compiled programs."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import tyro

from exgrad_jax.backend import cores

_CACHE_BYTES = 2 * 2**30


def parse[T](
    kind: type[T], arguments: list[str] | None, prog: str | None, default: T | Any = tyro.MISSING_NONPROP
) -> T:
    """Reads flags into a dataclass. Any float may be a fraction, such as 8/255."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def fractions(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
        if info.type is not float:
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar="FLOAT",
            instance_from_str=lambda words: number(words[0]),
            is_instance=lambda value: isinstance(value, float),
            str_from_instance=lambda value: [str(value)],
        )

    return tyro.cli(kind, args=arguments, prog=prog, default=default, registry=registry)


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError(f"{text!r} is not a number such as 0.5, 5e-4 or 8/255") from None


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the process with the error's message alone. EXGRAD_TRACEBACK=1 shows where it came from."""
    try:
        yield
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        sys.exit(getattr(stop, "exit_status", 130))
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        if os.environ.get("EXGRAD_TRACEBACK"):
            raise
        sys.exit(f"error: {str(error) or type(error).__name__}")


def set_up_process() -> None:
    """For a command that computes. A second start skips compiling, unless the user has set JAX's cache up otherwise."""
    with contextlib.suppress(RuntimeError):  # a program that calls a command may have started JAX already
        cores.use_all_cores()
    gc.set_threshold(100_000)  # importing and tracing make many objects and little garbage
    sys.path.append(str(Path.cwd()))  # for what the user's modules import later, as under `python -m`
    import jax

    from exgrad_jax.data.cache import cache_folder

    # XLA's own cache of tuned GPU algorithms ignores --deterministic, and fails a compilation on a full disk.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
