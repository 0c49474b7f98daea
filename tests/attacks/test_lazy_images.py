import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax import autoattack
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.threat import Threat
from tests.attacks.toys import row_data, row_model

IMAGES, LABELS = row_data()
LINF = Threat(0.1)


class Lazy:
    """Counts how often each image is read."""

    def __init__(self, shape=IMAGES.shape, read=IMAGES.__getitem__):
        self.shape, self.read, self.reads = shape, read, np.zeros(shape[0], int)

    def __getitem__(self, indices):
        np.add.at(self.reads, indices, 1)
        return self.read(indices)


def test_only_the_first_batch_and_the_images_asked_for_are_classified_and_only_once():
    lazy, labels = Lazy(), np.where(np.arange(40) == 31, 0, LABELS)
    attacker = Attacker(row_model(), lazy, labels, LINF, count=4)
    # The label's row is brighter by 0.005 + 0.01 * index in each of its ten pixels.
    np.testing.assert_allclose(attacker.classify([30, 2, 31, 30]), [3.05, 0.25, -3.15, 3.05], atol=1e-5)
    assert attacker.is_correct([31, 30]).tolist() == [False, True]
    assert np.flatnonzero(lazy.reads).tolist() == [0, 1, 2, 3, 30, 31]
    assert attacker.correct.sum() == 39 and (lazy.reads == 1).all()


def test_a_tie_goes_to_the_lower_class():
    attacker = Attacker(row_model(), np.zeros((2, 10, 10, 1)), [0, 1], LINF)
    assert attacker.classify([0, 1]).tolist() == [0, 0] and attacker.correct.tolist() == [True, False]


def test_an_attack_reads_each_image_once_and_confirm_need_not_read_it():
    lazy, labels = Lazy(), np.where(np.arange(40) == 31, 0, LABELS)
    attacker = Attacker(row_model(), lazy, labels, LINF, batch_size=4)
    lazy.reads[:] = 0
    for indices, broken, found in attacker.run("apgd-t", np.arange(40)):
        np.testing.assert_array_equal(broken, (indices < 20) | (indices == 31))
        np.testing.assert_array_equal(attacker.confirm(indices, found, clean=IMAGES[indices]), broken)
    assert (lazy.reads == 1).all()


def test_autoattack_takes_lazy_images():
    lazy, array = (autoattack(row_model(), x, LABELS, epsilon=0.1, attacks="apgd-ce") for x in (Lazy(), IMAGES))
    np.testing.assert_array_equal(lazy.adversarial, array.adversarial)


@pytest.mark.parametrize(("spoil", "message"), [(lambda x: 255 * x, "must lie in"), (lambda x: x[..., 0], "shape")])
def test_what_is_read_is_checked(spoil, message):
    lazy = Lazy(read=lambda indices: spoil(IMAGES[indices]) if 30 in indices else IMAGES[indices])
    attacker = Attacker(row_model(), lazy, LABELS, LINF, batch_size=4)
    with pytest.raises(ValueError, match=message):
        list(attacker.run("apgd-ce", [30]))


@pytest.mark.slow
@pytest.mark.parametrize(("side", "classes"), [(64, 10), (4, 20_000)])
def test_memory_does_not_grow_with_the_test_set(side, classes):
    def model(x):  # Class 0 wins on a grey image, and loses as soon as a pixel moves.
        return abs(x - 0.5).max(axis=(1, 2, 3))[:, None] * jnp.arange(classes)[None]

    def peak(count):
        lazy = Lazy((count, side, side, 3), lambda indices: np.full((len(indices), side, side, 3), 0.5, np.float32))
        tracemalloc.start()
        attacker = Attacker(model, lazy, np.zeros(count, int), LINF, batch_size=8)
        assert attacker.correct.all()
        assert sum(broken.sum() for _, broken, _ in attacker.run("apgd-ce", np.arange(count))) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(8)  # compiles
    assert peak(400) < 1.5 * peak(40)
