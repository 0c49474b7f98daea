"""What the page needs of a run, in a few kilobytes, so that no result depends on a run folder."""

import base64
import dataclasses
import json
from pathlib import Path

import numpy as np

from exgrad_jax.evaluation.store import image_scores
from exgrad_jax.runs.config import INCIDENTAL, Config
from exgrad_jax.runs.files import write_whole
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.metrics import EpochMetrics
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.runs.results import PAPER_COLUMNS, own_evaluations
from experiments.scaled import rows


@dataclasses.dataclass(frozen=True)
class Summary:
    label: str  # empty for a trial
    hardware: str
    record: RunRecord
    history: list[EpochMetrics]
    right: dict[str, np.ndarray]  # for each attack, which of the first so many test images withstood it

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def work(self) -> int:
        """Forward passes of one image."""
        images = self.config.epochs * self.record.steps_per_epoch * self.record.images_per_step
        return images * rows.passes_per_step(self.config.updated(seed=0))

    def write(self, path: Path) -> None:
        packed = {
            name: [len(right), base64.b64encode(np.packbits(right).tobytes()).decode()]
            for name, right in self.right.items()
        }
        record = {name: value for name, value in self.record.to_json().items() if name not in INCIDENTAL}
        write_whole(
            path, (json.dumps(vars(self) | {"record": record, "right": packed}, ensure_ascii=False) + "\n").encode()
        )


def summarise(run: Run, label: str, hardware: str) -> Summary:
    right = {}
    for name in PAPER_COLUMNS if label else ():
        if entry := next((entry for entry in own_evaluations(run) if entry.get(name) is not None), None):
            scores = image_scores(run, entry, name)[: entry["images"]]
            if np.isnan(scores).any():
                raise ValueError(f"{run.path} has no {name} verdicts on the first test images. Train it anew.")
            right[name] = scores == 1
    return Summary(label, hardware, run.record(), run.metrics(), right)


def read(path: Path) -> Summary:
    fields = json.loads(path.read_bytes())
    right = {
        name: np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=count).astype(bool)
        for name, (count, bits) in fields["right"].items()
    }
    return Summary(**fields | {"record": RunRecord.from_json(fields["record"]), "right": right})
