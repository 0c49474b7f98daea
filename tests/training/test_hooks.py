"""A method, an optimizer and an attack of the user's own, and the flags for fine-tuning."""

import dataclasses
import inspect
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from exgrad_jax import PGD, Method, cross_entropy, load_model, train
from exgrad_jax.cli import main
from exgrad_jax.console import Console
from exgrad_jax.runs.folder import Run
from exgrad_jax.training import cost
from exgrad_jax.training.components import assemble
from exgrad_jax.training.introduction import introduce
from exgrad_jax.training.setup import prepare
from tests import hooks, processes, toys
from tests.reporting.folders import read_csv
from tests.training import runs
from tests.training.test_devices import assert_matches, two_hosts
from tests.training.test_resume import stop_after

pytestmark = pytest.mark.slow

OWN = {"method": "tests.hooks:MART_EXGRAD", "optimizer": "tests.hooks:lion", "attack": "tests.hooks:fgsm"}
OWN |= {"learning_rate": 0.01, "attack_steps": None, "freeze": "norm", "epsilon_warmup": (0.1, 0.5), "epochs": 3}


def test_an_outside_mart_is_killed_resumes_bit_for_bit_and_has_its_own_row(data, unbroken, tmp_path):
    assert len(inspect.getsourcelines(hooks.mart_loss)[0]) < 15
    lines = []
    whole = train(runs.config(data, tmp_path / "whole"), method=hooks.MART, on_epoch=lines.append)
    assert lines == whole.metrics() and whole.results()["clean"] > 75

    flags = runs.flags(data, tmp_path / "killed", method="tests.hooks:MART", checkpoint_minutes=0)
    with processes.start("-m", "exgrad_jax", *flags) as process:
        assert any(line.startswith("epoch 2/") for line in process.stdout)
        process.kill()
    assert not Run(tmp_path / "killed").is_finished()
    runs.assert_identical(train(runs.config(data, tmp_path / "killed"), method=hooks.MART), whole)

    main(["report", str(whole.path), str(unbroken.path), f"--out={tmp_path / 'report'}"])
    rows = {line["method"]: line for line in read_csv(tmp_path / "report/accuracy.csv", "mean")}
    assert rows.keys() == {"my MART", "ExGrad, R=1"}
    assert float(rows["my MART"]["pgd"]) == whole.results()["pgd"]


def test_every_hook_at_once_resumes_exactly_and_matches_on_several_devices(data, unbroken, tmp_path, monkeypatch):
    settings = OWN | {"init": str(unbroken.path), "response": "adjoint"}  # at this rate, probes magnify rounding
    whole = train(runs.config(data, tmp_path / "whole", **settings))
    stop_after(monkeypatch, runs.config(data, tmp_path / "broken", **settings), 6)
    runs.assert_identical(train(runs.config(data, tmp_path / "broken", **settings)), whole)
    before, after = unbroken.checkpoint("best").arrays, whole.checkpoint("last").arrays
    assert {name for name in before if np.array_equal(before[name], after.get(name))} == {
        "params.norm.scale",
        "params.norm.bias",
    }
    hosts = two_hosts(tmp_path, runs.flags(data, tmp_path / "hosts", **settings))
    assert "on 2 hosts" in "".join(map(processes.finish, hosts))
    assert_matches(tmp_path / "hosts", whole)


def scaled_cross_entropy(factor):
    return Method("ours", lambda adversarial, clean, labels: factor * cross_entropy(adversarial, labels))


def weighing_one_class(weight):
    """No label has that class, so no input can show the change."""
    weights = jnp.ones(100).at[57].set(weight)
    return Method("weighted", lambda z, _, y: weights[y].mean() * cross_entropy(z, y))


@pytest.mark.parametrize(
    ("hook", "make"),
    [
        ("method", scaled_cross_entropy),
        ("method", lambda number: Method("flooding", lambda z, _, y: abs(cross_entropy(z, y) - 0.1 * number))),
        ("method", weighing_one_class),
        ("optimizer", lambda number: lambda schedule: optax.adamw(schedule, weight_decay=0.01 * number)),
        ("optimizer", lambda number: lambda schedule: optax.sgd(schedule, 0.9, nesterov=number == 1)),
        ("attack", lambda number: PGD(0.1, steps=4 + number)),
    ],
    ids=["loss", "threshold", "class weight", "decay", "nesterov", "attack"],
)
def test_a_changed_hook_is_another_run(data, tmp_path, hook, make):
    def set_up(number, out=None):
        return prepare(runs.config(data, out, attack_steps=None), tmp_path, **{hook: make(number)})

    first = set_up(1)
    first.run.write_record(first.record)
    assert set_up(1).run.path == first.run.path != set_up(2).run.path
    with pytest.raises(ValueError, match=f"holds another run: the {hook} computes something else"):
        set_up(2, first.run.path)


@pytest.mark.parametrize(
    ("objects", "settings", "message"),
    [
        ({"method": Method("x", lambda z, _, y: z.sum(1))}, {}, "loss must return a scalar"),
        ({"method": Method("x", attack_loss=lambda z, _, y: z)}, {}, "attack_loss must return a scalar"),
        ({"method": Method("x", cross_entropy)}, {}, r"called as loss\(adversarial_logits, clean"),
        ({"method": Method("x", lambda z, _, y: jnp.mean(z.argmax(1) != y))}, {}, "has no gradient"),
        ({"method": hooks.MART}, {"label_smoothing": 0.1}, "labels are rows of probabilities"),
        ({"method": hooks.MART}, {"radius": 0.8}, "--radius=0.8 would be ignored"),
        ({"method": hooks.mart_loss}, {}, "must be a Method"),
        ({"optimizer": optax.adam(0.1)}, {}, "a function from the schedule"),
        ({"optimizer": lambda _: optax.scale_by_adam()}, {}, "point up the gradient"),
        ({"optimizer": hooks.lion}, {"weight_decay": 0.1}, "--weight-decay=0.1 would be ignored"),
        ({"attack": hooks.fgsm}, {"epsilon": 0.01}, "leaves the ball: it moved an image by 0.05"),
        ({"attack": lambda loss, x, key: x[:1]}, {}, "its inputs' shape"),
        ({"attack": lambda loss, x: x}, {}, r"\(loss_of_inputs, inputs, key\)"),
        ({"on_epoch": "wandb"}, {}, "must be a function"),
        ({}, {"freeze": "backbone"}, "matches no weight. The weights are conv/kernel"),
        ({}, {"freeze": "."}, "nothing would be trained"),
        ({}, {"freeze": "("}, "not a regular expression"),
        ({}, {"init": "absent"}, "absent is not a run folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_hook_is_refused_before_anything_is_written(data, tmp_path, objects, settings, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(runs.config(data, tmp_path / "run", attack_steps=None, **settings), **objects)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("objects", "warning"),
    [
        ({"attack": lambda loss, x, key: hooks.fgsm(lambda x: -loss(x), x, key)}, "lowers the loss"),
        ({"attack": hooks.fgsm}, "by only 0.05, while --epsilon is 0.1"),
        ({"optimizer": lambda schedule: optax.adam(1e-3)}, "ignores the schedule"),
        ({"attack": PGD(0.1), "optimizer": optax.adam}, None),
    ],
)
def test_a_doubtful_hook_gets_a_warning(data, tmp_path, capsys, objects, warning):
    introduce(prepare(runs.config(data, tmp_path, learning_rate=0.01, attack_steps=None), **objects), Console())
    said = " ".join("".join(capsys.readouterr()).split())
    assert warning in said if warning else "Your" not in said


def test_init_counts_the_test_images_that_its_run_trained_on_and_refuses_a_frozen_new_head(unbroken, tmp_path):
    seen, other = toys.stripes(), toys.stripes(seed=5)
    data = other | {"x_test": seen["x_train"][:24], "y_test": seen["y_train"][:24]}
    setup = prepare(runs.config("digits", tmp_path, init=unbroken.path), data=data)
    assert np.isin(setup.dataset.test.digests(), setup.training_hashes).all()
    with pytest.raises(ValueError, match="matches the last layer, which is new"):
        prepare(runs.config("digits", tmp_path, init=unbroken.path, freeze="head"), data=data | {"classes": [*"abcd"]})


def test_an_attack_that_leaves_the_ball_only_at_some_steps_stops_the_run(data, tmp_path):
    def attack(loss, inputs, key):
        is_first_trial = jnp.all(jax.random.key_data(key) == 0)
        return jnp.where(is_first_trial, inputs, 1 - inputs)

    with pytest.raises(ValueError, match="left the ball.*at step 1,"):
        train(runs.config(data, tmp_path, method="pgd-at", attack_steps=None), attack=attack)


def test_a_loss_costs_a_clean_pass_only_if_it_reads_the_clean_logits():
    config = runs.config("digits", None, attack_steps=10)
    costs = [cost.passes_per_step(assemble(config, method)) for method in (scaled_cross_entropy(2), hooks.MART)]
    assert costs == [2 * 10 + 3, 2 * 10 + 3 + 3]


def test_init_keeps_the_weights_and_normalisation_and_exports_with_a_new_head(tmp_path):
    source = shutil.copytree(runs.FIXTURES / "format-2", tmp_path / "source")
    images = np.random.RandomState(0).randint(256, size=(40, 8, 8, 1), dtype=np.uint8)
    labels = np.arange(40) % 3
    data = {"x_train": images[:30], "y_train": labels[:30], "x_test": images[30:], "y_test": labels[30:]}
    settings = {
        "model": None,
        "method": "pgd-at",
        "epochs": 1,
        "attack_steps": 0,
        "freeze": "^(conv|b)",
        "init": source,
    }
    run = train(runs.config("digits", tmp_path / "tuned", **settings), data=data)

    assert (run.config().model, run.config().activation) == ("wrn-10-1", "silu")
    assert run.record().dataset.moments == Run(source).record().dataset.moments
    before, after = Run(source).checkpoint("best").arrays, run.checkpoint("best").arrays
    changed = {name for name in after if name.startswith("params.") and not np.array_equal(before[name], after[name])}
    assert changed == {"params.fc.kernel", "params.fc.bias"}
    shutil.rmtree(source)
    assert load_model(run)(images / 255).shape == (40, 3)
    main(["export", str(run.path)])
    assert (run.path / "export/model.safetensors").exists()


@pytest.mark.parametrize("classes", ["0123", "3210", "abcd"])
def test_the_head_of_init_is_kept_for_the_same_classes_in_any_order(unbroken, tmp_path, classes):
    data = toys.stripes() | {"classes": list(classes)}
    setup = prepare(runs.config("digits", tmp_path, init=unbroken.path), data=data)
    head, stored = setup.initial_weights.params["head"]["kernel"], unbroken.checkpoint("best").arrays
    assert np.array_equal(head, stored["params.head.kernel"]) == classes.isdigit()
    assert setup.record.classes == tuple(sorted(classes))
    np.testing.assert_array_equal(setup.initial_weights.params["conv"]["kernel"], stored["params.conv.kernel"])


def test_a_name_labels_the_row_and_can_be_changed_without_training(data, copy, tmp_path):
    train(dataclasses.replace(runs.config(data, copy), name="Ours"))
    main(["report", str(copy), f"--out={tmp_path / 'report'}"])
    assert {line["method"] for line in read_csv(tmp_path / "report/accuracy.csv", "mean")} == {"Ours"}


class Masked(nnx.Module):
    def __init__(self):
        self.head = nnx.Linear(36, 4, rngs=nnx.Rngs(0))
        self.keep, self.order = nnx.Variable(jnp.arange(36) % 3 > 0), nnx.Variable(jnp.arange(36)[::-1])

    def __call__(self, images):
        return self.head(jnp.where(self.keep[...], images.reshape(len(images), -1)[:, self.order[...]], 0))


def test_boolean_and_integer_variables_come_through_training_unchanged(data, tmp_path):
    run = train(runs.config(data, tmp_path, model=None, epochs=1, ema=0.9), model=Masked())
    arrays, images = run.checkpoint("last").arrays, np.float32(toys.stripes()["x_test"] / 255)
    pixels = images.reshape(-1, 36)[:, ::-1] * (np.arange(36) % 3 > 0)
    expected = pixels @ arrays["params.head.kernel"] + arrays["params.head.bias"]
    np.testing.assert_allclose(load_model(run, model=Masked())(images), expected, atol=1e-5)
