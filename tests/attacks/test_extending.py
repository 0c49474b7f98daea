"""A new norm and a new attack, added to a copy of the package as a contributor would add them."""

import shutil
import subprocess
import sys

from tests.processes import ROOT

# Twice the largest change of a pixel, so a radius of 0.2 has the answers that L-infinity has at 0.1.
NORM = """
import jax
import jax.numpy as jnp

DEFAULT_EPSILON = 0.2
diameter = lambda pixels: 2.0
size = lambda rows, xp: 2 * xp.abs(rows).max(axis=1)
direction = lambda gradient: jnp.sign(gradient) / 2
project = lambda point, origin, epsilon: jnp.clip(point, origin - epsilon / 2, origin + epsilon / 2)
sample_direction = lambda key, like: jax.random.uniform(key, like.shape, like.dtype, -1, 1)
sample_ball = lambda key, like, epsilon: epsilon / 2 * sample_direction(key, like)
"""
FAB_SPEEDS = "fab_speeds = lambda weight: (weight > 0, jnp.ones_like(weight))"

ATTACK = """
from typing import NamedTuple

import jax

from exgrad_jax.attacks.base import EvaluationAttack
from exgrad_jax.attacks.losses import difference


class State(NamedTuple):
    point: jax.Array


class OneStep(EvaluationAttack):
    losses = (lambda logits, labels, targets: 3 * difference(logits, labels, targets),)
    passes = check_every = 2
    targeted = True

    def start(self, batch):
        return State(batch.image)

    def update(self, batch, state, output, count):
        moved = batch.image + self.threat.epsilon * self.threat.direction(output.gradient)
        return State(self.threat.project(moved, batch.image))
"""

CHECK = """
import jax
import numpy as np
import pytest
from toys import row_data, row_model

from exgrad_jax import PGD, autoattack
from exgrad_jax.attacks.apgd import maximise

images, labels = row_data()
pgd, key = PGD(norm="twice"), jax.random.key(0)
np.testing.assert_allclose(pgd(lambda x: x.sum(), images, key), images + 0.1, atol=1e-6)
np.testing.assert_allclose(maximise(lambda x: x.sum((1, 2, 3)), images, key, pgd.threat, 2), images + 0.1, atol=1e-6)

for attack in ("apgd-t", "fab-t", "one-step"):
    result = autoattack(row_model(), images, labels, epsilon=0.2, norm="twice", attacks=attack)
    np.testing.assert_array_equal(result.robust, np.arange(40) >= 20)

for norm, attack in [("twice", "Square"), ("twice_without_fab", "FAB")]:
    with pytest.raises(ValueError, match=f"{attack} does not support norm='{norm}'. Use 'l2' or 'linf'"):
        autoattack(None, images, labels, epsilon=0.2, norm=norm)
"""


def test_a_norm_is_one_file_and_an_attack_is_one_file_and_one_line(tmp_path):
    attacks = shutil.copytree(ROOT / "exgrad_jax", tmp_path / "exgrad_jax") / "attacks"
    shutil.copy(ROOT / "tests/attacks/toys.py", tmp_path)
    (attacks / "norms/twice.py").write_text(NORM + FAB_SPEEDS)
    (attacks / "norms/twice_without_fab.py").write_text(NORM)
    (attacks / "one_step.py").write_text(ATTACK)
    with (attacks / "catalog.py").open("a") as catalog:
        catalog.write('ATTACKS["one-step"] = Entry("One step", 1, "one_step:OneStep")\n')
    subprocess.run([sys.executable, "-c", CHECK], cwd=tmp_path, check=True)
