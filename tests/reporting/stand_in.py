"""A trainer and an evaluation that write run folders at once, for the tests of sweeps."""

import numpy as np

from exgrad_jax.commands import shell, tasks
from tests.reporting.folders import FIVE, evaluated, write_run


def write_toy(folder):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (40, 6, 6, 1), np.uint8), np.arange(40) % 4
    np.savez(folder / "toy.npz", x_train=pixels[:32], y_train=labels[:32], x_test=pixels[32:], y_test=labels[32:])
    return folder / "toy.npz"


class StandIn:
    def __init__(self, monkeypatch):
        self.trained, self.evaluated, self.faults = [], [], {}  # faults are by seed
        monkeypatch.setattr(tasks.train, "complete", self._train)
        monkeypatch.setattr(tasks, "evaluate", self._evaluate)
        monkeypatch.setattr(shell, "set_up_process", lambda: None)
        # Other tests' compiled programs would go, and a collection is slow in a process that has run them.
        monkeypatch.setattr(tasks, "_release", lambda: None)

    def _train(self, setup):
        self.trained.append(setup.config)
        write_run(setup.run.path, finished=False, epochs=setup.config.epochs, test_curves=setup.config.test_curves)
        setup.run.write_record(setup.record)
        if fault := self.faults.get(setup.config.seed):
            raise fault
        evaluated(setup.run, setup.test_images, FIVE[:2])

    def _evaluate(self, run, attacks, checkpoint, **_):
        self.evaluated.append(attacks)
        last = {"own": False, "checkpoint": f"epoch-{run.config().epochs:04d}", "weights": "last"}
        images = run.config().test_size or run.record().dataset.images["test"]
        evaluated(run, images, FIVE, **last if checkpoint == "last" else {})
