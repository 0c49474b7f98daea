"""Several devices and hosts, each in processes of their own."""

import re
import shutil
import signal
import socket

import jax
import numpy as np
import pytest

from exgrad_jax import PGD, evaluate, train
from exgrad_jax.backend.devices import Devices
from exgrad_jax.backend.interrupts import Stopped
from exgrad_jax.data.dataset import Split
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.folder import Run
from exgrad_jax.training.setup import prepare
from exgrad_jax.training.step import TrainStep
from tests import processes, toys
from tests.training import runs


def assert_matches(run, unbroken):
    toys.assert_close(Run(run).checkpoint("last").arrays, unbroken.checkpoint("last").arrays, 1e-3)
    for found, expected in zip(runs.untimed(run), runs.untimed(unbroken), strict=True):
        assert found == pytest.approx(expected, abs=5e-3)
    for name in ("clean", "pgd", "quick"):
        assert Run(run).results()[name] == unbroken.results()[name]


def count_once():
    """Ten images in batches of four, of which only the last two are right."""
    network = Network(None, lambda weights, images: (images[:, 0, 0], None))
    split = Split(np.tile(np.uint8([200, 0]), (10, 1, 1, 1)), np.int32([1] * 8 + [0] * 2))
    scorer = Scorer(network, PGD(steps=1), Devices(), batch_size=4)
    for loss in (None, "pgd", "margin"):
        verdicts = np.concatenate(list(scorer.verdicts(Weights({}, {}), split, np.arange(10), loss)))
        assert verdicts.tolist() == [False] * 8 + [True] * 2


def test_every_image_counts_once():
    count_once()


def attack_through_a_custom_derivative():
    """The logits are the logarithms of an image's two values, so PGD breaks it if they are within two epsilons."""

    def apply(weights, images):
        return jax.scipy.special.xlogy(weights.params, images[:, 0, 0]), None

    pixels = np.uint8([[level, 128] for level in range(125, 145)])
    split, devices = Split(pixels[:, None, None], np.zeros(20, np.int32)), Devices()
    scorer = Scorer(Network(None, apply), PGD(3.2 / 255), devices, batch_size=20)
    weights = devices.put_copies(Weights(np.ones(2, np.float32), {}))
    (verdicts,) = scorer.verdicts(weights, split, np.arange(20), "pgd")
    assert verdicts.tolist() == (pixels[:, 0] - 3.2 > 128 + 3.2).tolist()


def test_a_custom_derivative_may_take_a_weight_on_several_cores():
    processes.call(attack_through_a_custom_derivative, devices=2)


def check_communication(data, out):
    setup = prepare(runs.config(data, out, model="small-cnn", augment="crop,flip"))
    trainer, devices = TrainStep(setup.components, setup.network, 9, ("crop", "flip")), setup.devices
    step, state = trainer.step, jax.eval_shape(lambda: trainer.init(setup.network.init()))
    kinds = ((18, 6, 6, 1), np.uint8), ((18,), np.int32)
    batch = [jax.ShapeDtypeStruct(*kind, sharding=devices.split) for kind in kinds]
    text = devices.jit(step, out_shardings=devices.copied).lower(state, *batch).compile().as_text()
    exchanges = re.findall(r"= (.*) (all-reduce|all-gather|all-to-all|collective-permute)[-\w]*\(.*op_name=(\S*)", text)
    assert not [name for _, _, name in exchanges if "_maximise_on_disc" in name]
    assert len([kind for _, kind, _ in exchanges if kind != "all-reduce"]) <= 2  # the responses and the margins
    assert len([name for _, _, name in exchanges if "/probe/" in name and "/bn" in name]) == 4  # one for each layer
    assert not [shape for shape, _, _ in exchanges if "6,6,1]" in shape]
    assert "/pgd/" in text
    assert not [name for _, _, name in exchanges if "/pgd/" in name]


def start_on_three(data, out):
    count_once()
    check_communication(data, out)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        runs.signal_after(patch, 10)
        train(runs.config(data, out))


@pytest.mark.slow
def test_train_on_three_cores_which_do_not_divide_the_batch_resume_on_two_and_evaluate_on_one(data, unbroken, tmp_path):
    out = tmp_path / "run"
    processes.call(start_on_three, data, out, devices=3)
    elsewhere = shutil.copy(data, tmp_path / "elsewhere.npz")
    assert "2 x cpu" in processes.finish(processes.start("-m", "exgrad_jax", *runs.flags(elsewhere, out), devices=2))
    assert_matches(out, unbroken)
    assert evaluate(out, attacks=["pgd"], checkpoint="last", seed=1, data=data, model=runs.MODEL)["clean"] > 75


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


def two_hosts(homes, *commands):
    """Each host has its own home and working folder, so a relative run folder is on the first alone."""
    address, started = free_address(), []
    for host in (0, 1):
        (home := homes / f"host{host}").mkdir(exist_ok=True)
        own = {"HOME": str(home), "JAX_COMPILATION_CACHE_DIR": str(home / "cache")}
        arguments = *commands[host % len(commands)], f"--distributed={address},2,{host}"
        started.append(processes.start("-m", "exgrad_jax", *arguments, cwd=home, environment=own))
    return started


@pytest.mark.slow
def test_two_hosts_stop_resume_and_evaluate_as_one_device_does(data, unbroken, tmp_path):
    training, out = runs.flags(data, "run", checkpoint_minutes=0), tmp_path / "host0" / "run"
    first, second = two_hosts(tmp_path, training)
    with first, second:
        assert any(line.startswith("epoch 1/") for line in first.stdout)
        second.send_signal(signal.SIGUSR1)
        for host in (first, second):
            assert "Stopped by SIGUSR1" in processes.finish(host, 128 + signal.SIGUSR1)
    first, second = (processes.finish(host) for host in two_hosts(tmp_path, training))
    assert "on 2 hosts" in first and "Going on from step" in first and "epoch" not in second
    assert_matches(out, unbroken)

    alone, attacks = shutil.copytree(out, tmp_path / "alone"), ["pgd", "apgd-ce", "fab-t"]
    evaluation = ["evaluate", "run", f"--model={runs.MODEL}", "--epsilon=0.15", "--save-adversarial", "--attacks"]
    hosts = two_hosts(tmp_path, [*evaluation, *attacks])
    expected = evaluate(alone, attacks=attacks, epsilon=0.15, model=runs.MODEL)
    assert ["on 2 hosts" in processes.finish(host) for host in hosts] == [True, False]
    assert Run(out).results() == Run(alone).results() and 0 < expected["fab_t"] < expected["clean"]
    np.testing.assert_equal(*(dict(np.load(run / expected["verdicts"])) for run in (out, alone)))
    assert len(list(out.glob("evaluations/*adversarial*"))) == 1 and not (tmp_path / "host1" / "run").exists()


def test_a_host_whose_partner_never_comes_says_so():
    code = "from exgrad_jax.backend import hosts; hosts._SECONDS_TO_JOIN = 2; hosts._connect('%s,2,0')"
    assert "not all the hosts joined" in processes.finish(processes.start("-c", code % free_address()), 1)


def failing_on_the_first(*arguments):
    return 1 / jax.process_index() and toys.tiny(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{}, {"data": "absent.npz"}], "absent.npz does not exist"),
        ([{"model": f"{__name__}:failing_on_the_first"}], "division by zero"),
    ],
)
def test_an_error_on_one_host_ends_both_with_its_message(data, tmp_path, changes, message):
    hosts = two_hosts(tmp_path, *(runs.flags(**{"data": data, "out": "run"} | own) for own in changes))
    for host in hosts:
        assert message in processes.finish(host, 1)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_program_for_a_gpu_inherits_no_tuning(deterministic, monkeypatch):
    devices = Devices()
    devices.is_cpu = False
    monkeypatch.setattr(jax, "jit", lambda _, compiler_options: compiler_options)
    options = devices.jit(abs, deterministic)
    assert (options.get("xla_gpu_autotune_level") == 0) == ("xla_gpu_deterministic_ops" in options) == deterministic
