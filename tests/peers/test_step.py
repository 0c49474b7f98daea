"""The step that `experiments.speed` races against is ours."""

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

from exgrad_jax import PGD, Config
from exgrad_jax.models.building import make_network
from exgrad_jax.models.export import pytorch_files
from exgrad_jax.training.components import assemble
from exgrad_jax.training.step import TrainStep
from experiments import speed
from experiments.benchmarking import peer, peer_networks
from experiments.benchmarking.layers import NETWORKS
from experiments.benchmarking.networks import UsersNetwork

SHAPE, MOMENTS = (8, 8, 3), ((0.5,) * 3, (0.25,) * 3)


@pytest.mark.parametrize(
    ("model", "settings", "form"),
    [
        ("small-cnn", {"method": "pgd-at"}, peer.Form()),
        ("small-cnn", {"method": "awp", "gamma": 0.05}, peer.Form(channels_last=True)),
        ("wrn-10-1", {"radius": 1.2}, peer.Form(channels_last=True, attack_chunk=4)),
        ("small-cnn", {"response": "adjoint"}, peer.Form()),
    ],
    ids=str,
)
def test_two_steps_give_the_same_update(model, settings, form, tmp_path, monkeypatch):
    random = np.random.RandomState(0)
    pixels, labels = random.randint(256, size=(16, *SHAPE), dtype=np.uint8), np.arange(16) % 5
    noise = random.uniform(-1, 1, pixels.shape).astype(np.float32)
    monkeypatch.setattr(PGD, "first_point", lambda self, x, key: (x + self.epsilon * noise).clip(0, 1))
    config = Config(
        epsilon=8 / 255, attack_steps=3, precision="float32", learning_rate=0.02, weight_decay=0.1, **settings
    )
    network = make_network(model, 5, SHAPE, MOMENTS, seed=0)

    def exported(weights):
        return pytorch_files(model, weights, MOMENTS, SHAPE, "abcde")["model.safetensors"]

    weights = network.init()
    (tmp_path / "model").write_bytes(exported(weights))
    theirs = peer.Trainer(peer.Network(str(tmp_path / "model"), form, "cpu"), config)
    ours = TrainStep(assemble(config), network, 100)
    state, step = ours.init(weights), jax.jit(ours.step)
    for _ in range(2):
        state, _ = step(state, pixels, labels)
        theirs.step(torch.tensor(pixels), torch.tensor(labels), torch.tensor(noise).permute(0, 3, 1, 2))
        # PyTorch's running variance is unbiased, which is enough to turn the sign of some pixels' gradients.
        for name, value in safetensors.numpy.load(exported(state.weights)).items():
            if name.endswith("running_var"):
                theirs.statistics[name].copy_(torch.tensor(value))

    before, after = (safetensors.numpy.load(exported(w)) for w in (weights, state.weights))
    found = dict(zip(theirs.network.names, theirs.params, strict=True))
    wanted = np.concatenate([(after[name] - before[name]).ravel() for name in found])
    errors = np.concatenate([(found[name].numpy() - after[name]).ravel() for name in found])
    assert np.linalg.norm(errors) < 2e-3 * np.linalg.norm(wanted)
    np.testing.assert_allclose(theirs.statistics["bn1.running_mean"], after["bn1.running_mean"], atol=1e-3)


def test_the_benchmark_writes_its_table_and_profiles(tmp_path):
    speed.main(
        f"--model=small-cnn --batch-size=4 --image-size=4 --methods awp --peers plain eager --rounds=1 "
        f"--precisions float32 mixed --minutes=1e-9 --out={tmp_path}/speed.md --profile={tmp_path}/traces".split()
    )
    heading, _, measured, late = [line.split(" | ") for line in (tmp_path / "speed.md").read_text().splitlines()[3:7]]
    cells = dict(zip(heading, measured, strict=True))
    seconds = {name: float(cell.split()[0].replace(",", "")) for name, cell in cells.items() if " to " in cell}
    best = min(seconds["PyTorch plain"], seconds["PyTorch eager"])
    assert seconds["best PyTorch / ours"] == pytest.approx(best / seconds["ours"], rel=0.02)
    assert "left out" in late[1]
    assert len(list((tmp_path / "traces").iterdir())) == 3


@pytest.mark.parametrize("name", NETWORKS)
def test_each_users_network_has_as_many_weights_in_both_frameworks(name):
    ours = jax.eval_shape(UsersNetwork(name).init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))["params"]
    theirs = peer_networks.build(name, 32, 10).parameters()
    assert sum(leaf.size for leaf in jax.tree.leaves(ours)) == sum(weight.numel() for weight in theirs)
