"""Stored verdicts are reused while an attack's version stays the same, so its behaviour is pinned to that version.

If a change to an attack fails this test, raise the attack's version in the catalog and add its new figures here. The
figures of version 1 were recorded from release 0.3.1, and the screen's from 0.4.0.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.catalog import ATTACKS, PGD_VERSION, find
from exgrad_jax.attacks.classifier import CompiledModel
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.attacks.threat import Threat

THREATS = {"linf": Threat(0.1), "l2": Threat(0.5, "l2")}
RECORDED = {
    ("apgd-ce", 1, "linf"): [102, 0.1864, -0.9485],
    ("apgd-ce", 1, "l2"): [102, 0.3255, -0.2020],
    ("apgd-t", 1, "linf"): [918, 0.2065, -0.0486],
    ("apgd-t", 1, "l2"): [918, 0.1094, 0.0070],
    ("fab-t", 1, "linf"): [1800, 1.2226, -2.1993],
    ("fab-t", 1, "l2"): [1800, 1.0885, -1.0434],
    ("square", 1, "linf"): [5002, 0.1013, -1.2758],
    ("square", 1, "l2"): [5002, -0.1189, 0.5775],
    ("screen", 1, "linf"): [54, 0.3657, -0.8097],
    ("screen", 1, "l2"): [54, 0.3053, -0.1540],
    ("pgd", 1, "linf"): [1, -0.1950, 1.0230],
    ("pgd", 1, "l2"): [1, 0.3690, 0.1771],
}

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(0, 1, (1, 8, 8, 2)).astype(np.float32)
FIRST, SECOND, PROBE = (RNG.normal(size=shape).astype(np.float32) for shape in [(128, 16), (16, 10), (128, 2)])


def model(images):
    """Class 0 wins throughout the ball, so every attack spends its whole budget. FAB reaches other classes outside."""
    rows = (images - IMAGE).reshape(len(images), -1)
    return (rows @ FIRST / 8 + jnp.sin(rows @ FIRST / 4) / 4) @ SECOND + 20 * jnp.eye(10)[:1]


def assert_recorded(case, points):
    """Compares the number of points, and two projections of their mean perturbation, which rounding hardly changes."""
    figures = [len(points), *((np.concatenate(points) - IMAGE).mean(axis=0, dtype=float).ravel() @ PROBE).tolist()]
    assert case in RECORDED, f"Add {case}: {figures} to RECORDED."
    # The cross-entropy is tiny here, and APGD compares its values. Summing the classes in another order, as a GPU does,
    # moves its figures by up to 0.007.
    is_reordered = case[0] == "apgd-ce" and jax.default_backend() != "cpu"
    assert figures == pytest.approx(RECORDED[case], abs=0.02 if is_reordered else 1e-3)


@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.parametrize("name", [*ATTACKS, "screen"])
def test_an_attack_tries_the_points_of_its_version(name, norm, monkeypatch):
    points, evaluate = [], CompiledModel.evaluate

    def recorded(self, images, *rest):
        points.append(np.array(images))
        return evaluate(self, images, *rest)

    monkeypatch.setattr(CompiledModel, "evaluate", recorded)
    list(Attacker(model, IMAGE, [0], THREATS[norm]).run(name, [0]))
    assert_recorded((name, find(name).version, norm), points)


@pytest.mark.parametrize("norm", THREATS)
def test_pgd_finds_the_point_of_its_version(norm):
    found = PGD(THREATS[norm].epsilon, norm=norm)(lambda x: model(x)[0, 1], IMAGE, jax.random.key(0))
    assert_recorded(("pgd", PGD_VERSION, norm), [found])
