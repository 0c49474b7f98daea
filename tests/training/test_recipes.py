"""What goes beyond the paper's recipe."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax import PGD, Config, load_model, train
from exgrad_jax.backend.devices import Devices
from exgrad_jax.commands import grid, shell
from exgrad_jax.commands import train as train_command
from exgrad_jax.console import Console
from exgrad_jax.models.network import Weights
from exgrad_jax.training.components import assemble
from exgrad_jax.training.feed import feed
from exgrad_jax.training.introduction import introduce
from exgrad_jax.training.setup import prepare
from tests import hooks, processes, reference, toys
from tests.training import runs
from tests.training.test_devices import assert_matches, two_hosts
from tests.training.test_resume import stop_after
from tests.training.test_step import (
    ADVERSARIAL,
    CLEAN,
    LABELS,
    METHODS,
    PIXELS,
    fixed_attack,
    in_float64,
    make_schedule,
    tiny,
    trainer,
)

pytestmark = pytest.mark.slow

EVERYTHING = {"ema": 0.9, "schedule": "cosine", "warmup": 0.2, "label_smoothing": 0.1, "cutmix": True}


@pytest.fixture(scope="module")
def extra(tmp_path_factory):
    path, arrays = tmp_path_factory.mktemp("extra") / "extra.npz", toys.stripes(seed=5)
    np.savez(path, image=arrays["x_train"], label=arrays["y_train"])
    return path


def test_the_cosine_schedule_rises_and_then_falls_to_zero():
    schedule = make_schedule(100, schedule="cosine", warmup=0.1)
    wanted = [0.1 / 11, 0.1 * 10 / 11, 0.1, 0.05, 0.05 * (1 + math.cos(math.pi * 89 / 90))]
    assert [schedule(step) for step in (0, 9, 10, 55, 99)] == pytest.approx(wanted, rel=1e-3)
    assert make_schedule(100, warmup=0.1)(60) == pytest.approx(0.01)


@pytest.mark.parametrize("method", ["awp", "trades"])
def test_label_smoothing_changes_the_loss_but_not_the_attack(method):
    (network, weights), attacked = tiny(norm=False), []

    def attack(loss, inputs, key):
        attacked.append(float(loss(ADVERSARIAL)))
        return fixed_attack(loss, inputs, key)

    steps = (trainer(Config(method=method, label_smoothing=share), network, attack=attack) for share in (0, 0.2))
    plain, smooth = (step.step(step.init(weights), PIXELS, LABELS)[1][0] for step in steps)
    logits = reference.forward(in_float64(weights.params), CLEAN if method == "trades" else ADVERSARIAL)
    assert smooth - plain == pytest.approx(0.2 * np.mean(logits[np.arange(16), LABELS] - logits.mean(1)), abs=1e-6)
    assert attacked[0] == attacked[1]


@pytest.mark.parametrize(("steps_taken", "decay"), [(0, 0.1), (1000, 0.6)])
def test_the_average_follows_the_weights_and_has_its_own_statistics(steps_taken, decay):
    network, weights = tiny()
    step = trainer(Config(method="pgd-at", ema=0.6), network, 10**4, attack=fixed_attack)
    old = Weights(jax.tree.map(lambda w: 3 * w, weights.params), weights.statistics)
    state, _ = jax.jit(step.step)(step.init(weights)._replace(step=jnp.int32(steps_taken), average=old), PIXELS, LABELS)
    wanted = jax.tree.map(lambda before, new: decay * before + (1 - decay) * new, old.params, state.weights.params)
    toys.assert_close(state.evaluated.params, wanted, 1e-6)
    mean = reference.features(in_float64(wanted), ADVERSARIAL).mean((0, 1, 2))
    np.testing.assert_allclose(state.evaluated.statistics["batch_stats"]["norm"]["mean"], 0.1 * mean, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_every_ingredient(method):
    network, weights = tiny()
    components = {
        "attack": "apgd",
        "optimizer": "adamw",
        "learning_rate": 0.03,
        "freeze": "norm",
        "epsilon_warmup": (0, 0.1),
    }
    whole = trainer(Config(method=method, attack_steps=1, **EVERYTHING, **components), network)
    state, step, losses = whole.init(weights), jax.jit(whole.step), []
    for _ in range(100):
        state, metrics = step(state, PIXELS, LABELS)
        losses.append(metrics[0])
    assert np.mean(losses[-20:]) < np.mean(losses[:20]) - 0.05


@pytest.mark.parametrize(("ratio", "count"), [(None, 11), (0.25, 4), (0.001, 1), (1, 16)])
def test_a_batch_has_its_share_of_extra_images(data, tmp_path, ratio, count):
    np.savez(tmp_path / "white.npz", image=np.full((3, 6, 6), 255, np.uint8), label=[2, 2, 2])
    setup = prepare(runs.config(data, tmp_path / "run", extra_data=tmp_path / "white.npz", extra_ratio=ratio))
    with feed(setup.config, setup.dataset.train, setup.extra, 16, 0, Devices()) as batches:
        pixels, labels = map(np.asarray, next(batches))
    white = (pixels == 255).all((1, 2, 3))
    assert white.sum() == count and (labels[white] == 2).all()
    assert np.array_equal(pixels[~white].mean((2, 3)).argmax(1), labels[~white])  # the brightest row is the label


def test_everything_resumes_exactly_and_matches_on_several_devices(data, extra, tmp_path, monkeypatch):
    settings = EVERYTHING | {"extra_data": extra, "epochs": 3}
    whole = train(runs.config(data, tmp_path / "whole", **settings))
    stop_after(monkeypatch, runs.config(data, tmp_path / "broken", **settings), 6)
    runs.assert_identical(train(runs.config(data, tmp_path / "broken", **settings)), whole)

    arrays, images = whole.checkpoint("last").arrays, toys.stripes()["x_test"] / 255
    assert not np.allclose(arrays["params.head.kernel"], arrays["raw.params.head.kernel"])
    right = load_model(whole, model=runs.MODEL)(images).argmax(1) == toys.stripes()["y_test"]
    assert 100 * right.mean() == pytest.approx(whole.results()["clean"])

    processes.finish(processes.start("-m", "exgrad_jax", *runs.flags(data, tmp_path / "split", **settings), devices=4))
    assert_matches(tmp_path / "split", whole)
    hosts = two_hosts(tmp_path, runs.flags(data, tmp_path / "hosts", **settings))
    assert "on 2 hosts" in "".join(map(processes.finish, hosts))
    assert_matches(tmp_path / "hosts", whole)

    np.savez(other := tmp_path / "other.npz", image=np.zeros((2, 6, 6), np.uint8), label=[0, 1])
    with pytest.raises(ValueError, match=r"the extra images differ \(.*extra.npz there, .*other.npz here"):
        train(runs.config(data, whole.path, **settings | {"extra_data": other}))


def test_muon_resumes_exactly_and_matches_on_several_devices(data, tmp_path, monkeypatch):
    settings = {"recipe": "fast", "model": "tests.toys:Dropping", "epochs": 2}  # its hidden layer is 36 x 16
    whole = train(runs.config(data, tmp_path / "whole", **settings))
    stop_after(monkeypatch, runs.config(data, tmp_path / "broken", **settings), 3)
    runs.assert_identical(train(runs.config(data, tmp_path / "broken", **settings)), whole)
    processes.finish(processes.start("-m", "exgrad_jax", *runs.flags(data, tmp_path / "split", **settings), devices=4))
    assert_matches(tmp_path / "split", whole)


def test_flags_override_the_recipe_even_with_the_papers_value(monkeypatch):
    given = []
    monkeypatch.setattr("exgrad_jax.training.train.train", given.append)
    monkeypatch.setattr(shell, "set_up_process", lambda: None)
    train_command.main(["--attack-steps=10", "--recipe", "fast"], preset=Config(epochs=200))
    axes, _ = grid.read_axes(["--attack-steps=10", "--recipe", "paper", "fast"])
    paper, fast = grid.combinations(Config(epochs=200), axes)
    wanted = Config(
        method="pgd-at", optimizer="muon", schedule="cosine", warmup=0.03, epsilon_warmup=(0, 0.5), epochs=200
    )
    assert given[0] == fast == Config(recipe="fast", attack_steps=10, epochs=200)
    assert assemble(fast).config == assemble(wanted).config
    assert paper == Config(epochs=200, attack_steps=10) != wanted


@pytest.mark.parametrize(
    ("word", "setting"),
    [
        ("--radius=1.2", {"radius": 1.2}),
        ("--beta-clean=0", {"beta_clean": 0}),
        ("--no-match-norm", {"match_norm": False}),
    ],
)
def test_a_flag_of_exgrad_is_not_lost_to_the_recipes_method(monkeypatch, word, setting):
    given = []
    monkeypatch.setattr("exgrad_jax.training.train.train", given.append)
    monkeypatch.setattr(shell, "set_up_process", lambda: None)
    train_command.main(["--recipe=fast", word])
    given += grid.combinations(Config(), grid.read_axes(["--recipe=fast", word])[0])
    assert given == [Config(recipe="fast", **setting)] * 2
    assert (given[0].method, given[0].attack, Config(recipe="fast").method) == ("exgrad", "n-fgsm", "pgd-at")


@pytest.mark.parametrize(
    ("words", "attack", "steps"),
    [
        ([], "n-fgsm", None),
        (["--attack-steps=3"], "pgd", 3),
        (["--attack=pgd"], "pgd", 2),
        (["--attack=apgd"], "apgd", 2),
    ],
)
def test_the_fast_recipes_attack_follows_the_users_flags_and_not_the_presets(words, attack, steps):
    (config,) = grid.combinations(Config(attack_steps=7), grid.read_axes(["--recipe=fast", *words])[0])
    assert (config.attack, assemble(config).config.attack_steps) == (attack, steps)


@pytest.mark.parametrize(
    ("threat", "attack"),
    [
        ({"epsilon": 4 / 255}, "n-fgsm"),
        ({"epsilon": 0.0314}, "n-fgsm"),
        ({"epsilon": 0.3}, "pgd"),
        ({"norm": "l2"}, "pgd"),
    ],
)
def test_the_fast_recipe_takes_one_step_only_against_a_small_linf_threat_wherever_that_is_set(threat, attack):
    axes, _ = grid.read_axes(["--recipe=fast"])
    configs = [
        Config(recipe="fast", **threat),
        *grid.combinations(Config(**threat), axes),
        *grid.combinations(Config(), axes, threat),
        *grid.combinations(Config(**threat), {}, {"recipe": "fast"}),
    ]
    assert [(config.attack, config.gradient_steps) for config in configs] == [(attack, 2 if attack == "pgd" else 1)] * 4


def test_n_fgsm_is_one_run_whatever_the_steps():
    axes, _ = grid.read_axes(["--attack", "pgd", "n-fgsm", "--attack-steps", "3", "5"])
    assert [config.attack for config in grid.distinct(grid.combinations(Config(), axes))] == ["pgd", "pgd", "n-fgsm"]


@pytest.mark.parametrize("steps", [1, 10])
def test_steps_are_refused_however_the_attack_that_ignores_them_arrives(tmp_path, steps):
    with pytest.raises(ValueError, match=f"--attack-steps={steps} would be ignored"):
        dataclasses.replace(Config(recipe="fast"), attack_steps=steps)
    with pytest.raises(ValueError, match=f"--attack-steps={steps} would be ignored"):
        prepare(Config(attack_steps=steps, out=tmp_path), attack=PGD(8 / 255))


@pytest.mark.parametrize("recipe", ["fast", "finetune"])
@pytest.mark.parametrize(
    ("choice", "wanted"),
    [
        ({"method": "exgrad"}, {"radius": 0.8, "response": "adjoint"}),
        ({"method": "tests.hooks:MART_EXGRAD"}, {"radius": 0.8, "response": "adjoint"}),
        ({"method": "tests.hooks:MART"}, {"radius": None, "response": None}),
        ({"attack": "pgd"}, {"attack_steps": 2}),
        ({"attack": "n-fgsm"}, {"attack_steps": None}),
        ({"attack": "tests.hooks:small_pgd"}, {"attack_steps": None}),
    ],
)
def test_a_recipes_defaults_reach_a_method_or_attack_whenever_it_is_chosen(data, tmp_path, recipe, choice, wanted):
    usual = {"recipe": recipe, "model": runs.MODEL, "data": str(data), "out": tmp_path}
    objects = {hook: vars(hooks).get(name.partition(":")[2], name) for hook, name in choice.items()}
    setups = (
        prepare(Config(**usual, **choice)),
        prepare(dataclasses.replace(Config(**usual), **choice)),
        prepare(Config(**usual), **objects),
    )
    assert [{name: setup.record.to_json()[name] for name in wanted} for setup in setups] == [wanted] * 3


@pytest.mark.parametrize(("method", "setting"), [("awp", "gamma"), ("trades", "trades_lambda")])
def test_a_setting_waits_for_a_method_that_comes_later(tmp_path, method, setting):
    config = Config(recipe="fast", out=tmp_path, **{setting: 0.02})
    assert prepare(config, method=method).record.to_json()[setting] == 0.02
    with pytest.raises(ValueError, match="=0.02 would be ignored"):
        prepare(config)


def test_the_probes_step_is_refused_under_a_recipes_adjoint():
    with pytest.raises(ValueError, match="--kappa=0.2 would be ignored"):
        Config(recipe="fast", kappa=0.2)
    assert assemble(Config(recipe="fast", kappa=0.2, response="probe")).config.kappa == 0.2


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"step_size": 10 / 255}, "n-fgsm at Linf 8/255, 1 step of 10/255"),
        ({"norm": "l2"}, "pgd at L2 0.5, 2 steps"),
        ({"attack_steps": 3, "step_size": 0.01}, "pgd at Linf 8/255, 3 steps of 0.01"),
    ],
)
def test_the_trainer_says_which_attack_the_recipe_chose(tmp_path, capsys, settings, line):
    introduce(prepare(Config(recipe="fast", out=tmp_path, **settings)), Console())
    assert f"attack  {line}" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(("epsilon", "warned"), [(8 / 255, False), (0.3, True)])
def test_n_fgsm_warns_of_a_threat_that_came_after_the_recipe(tmp_path, capsys, epsilon, warned):
    introduce(prepare(dataclasses.replace(Config(recipe="fast", out=tmp_path), epsilon=epsilon)), Console())
    assert ("N-FGSM is known" in "".join(capsys.readouterr())) == warned


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["--recipe=fast"], ("muon", 0.02, 0.1, 0.9)),
        (["--recipe=fast", "--optimizer=muon"], ("muon", 0.02, 0.1, 0.9)),
        (["--recipe=finetune"], ("scaled-adamw", 1e-3, 0.05, None)),
        (["--recipe=fast", "--learning-rate=0.005"], ("muon", 0.005, 0.1, 0.9)),
        (["--recipe=fast", "--optimizer=sgd"], ("sgd", 0.3, 1e-3, 0.8)),
    ],
)
def test_a_recipes_optimizer_does_not_inherit_the_settings_of_a_files_sgd(words, wanted):
    file = {"learning_rate": 0.3, "weight_decay": 1e-3, "momentum": 0.8}
    (config,) = grid.combinations(Config(), grid.read_axes(words)[0], file)
    config = assemble(config).config
    assert (config.optimizer, config.learning_rate, config.weight_decay, config.momentum) == wanted


def test_a_recipe_keeps_a_files_rate_for_the_same_optimizer():
    file = {"optimizer": "muon", "learning_rate": 0.005}
    assert grid.combinations(Config(), grid.read_axes(["--recipe=fast"])[0], file)[0].learning_rate == 0.005


@pytest.mark.parametrize("recipe", ["paper", "fast", "finetune"])
@pytest.mark.parametrize("method", [{}, {"method": "exgrad"}])
def test_none_for_a_setting_with_a_default_is_the_same_as_leaving_it_out(recipe, method):
    unset = dict.fromkeys(("radius", "response", "kappa", "beta_clean", "gamma", "step_size", "weight_decay"))
    assert Config(recipe=recipe, **method, **unset) == Config(recipe=recipe, **method)


@pytest.mark.parametrize(
    ("words", "name", "values"),
    [
        ("--radius None 1.0", "method", ["pgd-at", "exgrad"]),
        ("--method exgrad --radius None 1.0", "radius", [0.8, 1.0]),
        ("--epsilon-warmup None 0,0.2", "epsilon_warmup", [None, (0, 0.2)]),
    ],
)
def test_a_sweep_over_none_loses_no_run_to_the_recipe(words, name, values):
    axes, _ = grid.read_axes(["--recipe=fast", *words.split()])
    configs = grid.distinct(grid.combinations(Config(), axes))
    assert [getattr(assemble(config).config, name) for config in configs] == values


def test_a_recipe_that_could_change_nothing_is_refused():
    assert dataclasses.replace(Config(recipe="fast"), seed=1) == Config(recipe="fast", seed=1)
    for old, new in (("paper", "fast"), ("fast", "paper"), ("fast", "finetune")):
        with pytest.raises(ValueError, match="no setting left"):
            dataclasses.replace(Config(recipe=old), recipe=new)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "quick"}, "paper, fast"),
        ({"recipe": "fast", "drops": (0.3,)}, "need --schedule=drops"),
        ({"attack": "n-fgsm", "attack_steps": 10}, "--attack-steps=10 would be ignored"),
        ({"attack": "own:attack", "attack_steps": 1}, "--attack-steps=1 would be ignored"),
        ({"cutmix": "no"}, "True or False"),
        ({"ema": 1}, "--ema=1 must be a share"),
        ({"warmup": 5}, "--warmup=5 must be a share"),
        ({"extra_ratio": 0.5}, "needs --extra-data"),
        ({"extra_data": "x.npz", "extra_ratio": 70}, "up to 1"),
        ({"extra_data": "x.npz", "class_count": 5}, "renumber"),
        ({"model": "nets:Net", "activation": "silu"}, "built-in models"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Config(**settings)
