"""What the page needs of a run, in a few kilobytes, so that no result depends on a run folder."""

import base64
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.training import cost
from exgrad_jax.training.config import INCIDENTAL, Config
from exgrad_jax.training.history import Line
from exgrad_jax.training.run import Run, write_whole
from exgrad_jax.training.verdicts import HEADLINE, STAGES, Verdicts, own_evaluations


@dataclasses.dataclass(frozen=True)
class Summary:
    label: str  # empty for a trial
    hardware: str
    record: dict[str, Any]
    history: list[Line]
    right: dict[str, np.ndarray]  # for each attack, which of the first so many test images withstood it

    @property
    def config(self) -> Config:
        return Config.from_settings(self.record)

    @property
    def work(self) -> int:
        """Forward passes of one image."""
        images = self.record["dataset"]["images"]["train"]
        return cost.training_passes(self.config, images - images % self.record["images_per_step"])

    def write(self, path: Path) -> None:
        packed = {
            name: [len(right), base64.b64encode(np.packbits(right).tobytes()).decode()]
            for name, right in self.right.items()
        }
        write_whole(path, (json.dumps(vars(self) | {"right": packed}, ensure_ascii=False) + "\n").encode())


def summarise(run: Run, label: str, hardware: str) -> Summary:
    results, verdicts, right = run.results(), Verdicts(np.zeros(0)), {}
    verdicts.read(run.path / own_evaluations(results)[0]["verdicts"])
    for name in HEADLINE if label else ():
        if count := results["images"][name]:
            right[name] = np.array(verdicts.survivors(STAGES if name == "autoattack" else (name,), count))
    record = {name: value for name, value in run.record().items() if name not in INCIDENTAL}
    return Summary(label, hardware, record, run.metrics(), right)


def read(path: Path) -> Summary:
    fields = json.loads(path.read_bytes())
    right = {
        name: np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=count).astype(bool)
        for name, (count, bits) in fields["right"].items()
    }
    return Summary(**fields | {"right": right})
