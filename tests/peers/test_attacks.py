"""The attacks against pyautoattack, the authors' code, as a black box on a tiny network with the same weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pyautoattack
import pytest
import torch

from exgrad_jax import autoattack
from exgrad_jax.attacks.apgd import APGD, TargetedAPGD, first_point, initial_state, maximise
from exgrad_jax.attacks.base import Batch
from exgrad_jax.attacks.catalog import AUTOATTACK
from exgrad_jax.attacks.classifier import CompiledModel
from exgrad_jax.attacks.fab import FAB
from exgrad_jax.attacks.threat import Threat

pytestmark = pytest.mark.parametrize("norm", ["linf", "l2"])

EPSILON = {"linf": 0.012, "l2": 0.17}
RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.normal(size=(300, 32)) / 5, RNG.normal(size=(32, 10)) / 2
IMAGES = RNG.uniform(-0.1, 1.1, (32, 10, 10, 3)).clip(0, 1)


def network(images):
    first, second = (weights.astype(images.dtype) for weights in (FIRST, SECOND))
    return jnp.tanh((images.reshape(len(images), -1) - 0.5) @ first) @ second


class TorchNetwork(torch.nn.Module):
    def forward(self, images):
        first, second = (torch.tensor(weights, dtype=images.dtype) for weights in (FIRST, SECOND))
        return torch.tanh((images.permute(0, 2, 3, 1).flatten(1) - 0.5) @ first) @ second


LABELS, TARGETS = np.argsort(-np.tanh((IMAGES.reshape(32, -1) - 0.5) @ FIRST) @ SECOND).T[[0, 2]]


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, PyTorch's threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    with jax.enable_x64():
        yield
    torch.set_default_dtype(torch.float32)


def oracle(norm, epsilon):
    return pyautoattack.AutoAttack(TorchNetwork().eval(), norm=norm.capitalize(), eps=epsilon, seed=0, device="cpu")


def to_torch(images):
    return torch.tensor(images.transpose(0, 3, 1, 2).copy())


def from_torch(images):
    return images.detach().numpy().transpose(0, 2, 3, 1)


def follow(attack, state):
    """Yields, for every pass of a run, the point, its output and the next state."""
    model = CompiledModel(network, jax.ShapeDtypeStruct(IMAGES.shape, state.point.dtype))
    batch, update = Batch(IMAGES, LABELS, TARGETS, None), jax.jit(attack.update)
    for count in range(attack.passes):
        point, loss = state.point, attack.losses[count % len(attack.losses)]
        output = model.evaluate(point, np.int32(LABELS), np.int32(TARGETS), loss)
        state = update(batch, state, output, np.full(len(IMAGES), count))
        yield np.asarray(point), output, state


@pytest.mark.parametrize("kind", [APGD, TargetedAPGD])
def test_apgd_takes_the_same_steps(norm, kind, float64):
    threat = Threat(8 * EPSILON[norm], norm)  # large, so that the loss is far from linear and steps are halved unevenly
    start = np.asarray(threat.project(IMAGES + np.random.default_rng(1).normal(0, 0.05, IMAGES.shape), IMAGES))
    *_, (_, _, state) = follow(kind(threat), initial_state(threat, jnp.asarray(start)))

    peer = oracle(norm, threat.epsilon)
    apgd = peer.apgd if kind is APGD else peer.apgd_targeted
    apgd.init_hyperparam(to_torch(IMAGES))
    apgd.y_target = torch.tensor(TARGETS)
    best, _, best_loss, _ = apgd.attack_single_run(to_torch(IMAGES), torch.tensor(LABELS), x_init=to_torch(start))

    assert len(np.unique(state.step_size)) > 1
    # Once a loss has converged, rounding decides whether it rose.
    assert np.sum(abs(from_torch(best) - state.best.point).max(axis=(1, 2, 3)) > 1e-7) <= 2
    np.testing.assert_allclose(state.best.loss, best_loss.detach(), rtol=1e-4)


@pytest.mark.parametrize("steps", [1, 2, 5, 10, 37])
def test_training_apgd_finds_the_same_points(norm, steps, float64):
    threat, images = Threat(8 * EPSILON[norm], norm), jnp.asarray(IMAGES)
    start = first_point(images, jax.random.key(0), threat)
    found = maximise(
        lambda x: -jax.nn.log_softmax(network(x))[np.arange(32), LABELS], images, None, threat, steps, start=start
    )

    # The peer computes its checkpoints when it is built.
    apgd = type(oracle(norm, 1).apgd)(
        TorchNetwork(), n_iter=steps, norm=norm.capitalize(), eps=threat.epsilon, device="cpu"
    )
    apgd.init_hyperparam(to_torch(IMAGES))
    best, *_ = apgd.attack_single_run(to_torch(IMAGES), torch.tensor(LABELS), x_init=to_torch(np.asarray(start)))
    np.testing.assert_allclose(found, from_torch(best), atol=1e-7)


def test_fab_finds_the_same_distances(norm):
    fab = FAB(Threat(EPSILON[norm], norm))
    distances = [
        np.where(output.misclassified, fab.threat.size(point - IMAGES), np.inf)
        for point, output, _ in follow(fab, fab.start(Batch(jnp.asarray(IMAGES), None, None, None)))
        if output.gradient is None
    ]
    peer = oracle(norm, EPSILON[norm]).fab
    peer.target_class = 3
    closest = from_torch(peer.attack_single_run(to_torch(IMAGES).float(), torch.tensor(LABELS), is_targeted=True))
    np.testing.assert_allclose(np.min(distances, axis=0), fab.threat.size(closest - IMAGES), rtol=1e-3)


@pytest.mark.parametrize(
    ("attacks", "allowed"),
    [(["apgd-ce"], 1), (["apgd-t"], 0), (["fab-t"], 0), (["square"], 3), (AUTOATTACK, 0)],
    ids=[*AUTOATTACK, "cascade"],
)
def test_verdicts_agree(norm, attacks, allowed):
    """The random numbers differ, so the untargeted attacks may differ on the few images at the edge of their reach."""
    images, peer = IMAGES.astype(np.float32), oracle(norm, EPSILON[norm])
    peer.attacks_to_run = list(attacks)
    if len(attacks) > 1:  # Square has its own case, and would add nothing here but time.
        peer.square.n_queries = 100
    _, predicted = peer.run_standard_evaluation(to_torch(images), torch.tensor(LABELS), batch_size=len(images))
    robust = autoattack(network, images, LABELS, epsilon=EPSILON[norm], norm=norm, attacks=attacks).robust
    assert 6 <= robust.sum() <= 26
    assert np.sum(robust != (predicted.numpy() == LABELS)) <= allowed
