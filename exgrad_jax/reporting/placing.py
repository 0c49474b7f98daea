"""Putting a new report in place of an earlier one, without touching a file that no report wrote."""

import hashlib
from pathlib import Path

from exgrad_jax.runs.files import write_whole

_MANIFEST = ".report-files"


def place(new: Path, out: Path) -> None:
    """Copies the files of `new` to `out`, and removes an earlier report's, which would pass for this one's."""
    known = (out / _MANIFEST).read_text().splitlines() if (out / _MANIFEST).exists() else []
    listed = {out / Path(line.partition(" ")[2]).name for line in known}
    earlier = {path for path in listed if path.is_file() and _entry(path) in known}
    files = sorted(new.iterdir())
    for target in (out / path.name for path in files):
        if target.exists() and target not in earlier:
            raise FileExistsError(
                f"{target} is not as a report left it, and is kept. Move it, or choose another --out."
            )
    for path in earlier:
        path.unlink()
    write_whole(out / _MANIFEST, "\n".join(map(_entry, files)).encode())
    for path in files:
        write_whole(out / path.name, path.read_bytes())


def _entry(path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()} {path.name}"
