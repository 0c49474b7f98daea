import numpy as np
import pytest

from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.budget import Budget
from exgrad_jax.attacks.classifier import CompiledModel
from exgrad_jax.attacks.threat import Threat
from tests.attacks import toys

BUDGET = Budget(apgd_steps=11, apgd_restarts=3, targets=2, fab_steps=10, square_queries=81)


@pytest.mark.parametrize(
    ("attack", "passes", "starts"), [("apgd-ce", 36, 3), ("apgd-t", 72, 6), ("fab-t", 40, 1), ("square", 82, 1)]
)
def test_an_attack_spends_its_budget_on_a_robust_image(attack, passes, starts, monkeypatch, quick_compilation):
    points, evaluate = [], CompiledModel.evaluate

    def recorded(self, images, *rest):
        points.append(np.array(images).tobytes())
        return evaluate(self, images, *rest)

    monkeypatch.setattr(CompiledModel, "evaluate", recorded)
    images, labels = (part[-1:] for part in toys.row_data())
    list(Attacker(toys.row_model(), images, labels, Threat(0.1), budget=BUDGET).run(attack, [0]))
    assert len(points) == passes
    assert len(set(points[: 6 * starts : 6])) == starts
