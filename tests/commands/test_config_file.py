import json

import pytest

from exgrad_jax import Config
from exgrad_jax.commands import grid, shell
from exgrad_jax.commands.train import main
from experiments import imagenet100
from tests.reporting.folders import write_run

TOML = 'method = "trades"\ntrades-lambda = 3\nepsilon = "4/255"\nepsilon_warmup = [0, 0.5]\ncutmix = true\n'
SETTINGS = {"method": "trades", "trades_lambda": 3, "epsilon": 4 / 255, "epsilon_warmup": (0, 0.5), "cutmix": True}


@pytest.fixture
def read(monkeypatch):
    """From the flags of `exgrad train` to the config that it would train."""
    given = []
    monkeypatch.setattr("exgrad_jax.training.train.train", given.append)
    monkeypatch.setattr(shell, "set_up_process", lambda: None)
    return lambda *flags: main(list(flags)) or given[-1]


@pytest.mark.parametrize("text", [TOML, "\ufeff" + TOML.replace("\n", "\r\n")], ids=["plain", "from Windows"])
def test_a_file_gives_defaults_that_flags_override(read, tmp_path, text):
    (path := tmp_path / "run.toml").write_bytes(text.encode())
    assert read(f"--config={path}") == Config(**SETTINGS)
    overridden = SETTINGS | {"method": "awp", "trades_lambda": None, "cutmix": False}
    assert read("--no-cutmix", "--config", str(path), "--method=awp") == Config(**overridden)


def test_a_runs_config_repeats_its_settings_in_a_new_folder(read, tmp_path):
    run = write_run(tmp_path, out=tmp_path, name="first", **SETTINGS)
    expected = Config(**SETTINGS, model="small-cnn", epochs=4, precision="float32", seed=1)
    assert read(f"--config={run.path / 'config.json'}", "--seed=1") == expected


def test_another_attack_does_not_inherit_the_single_step_of_n_fgsm(read, tmp_path):
    write_run(tmp_path, attack="n-fgsm")
    assert read(f"--config={tmp_path}", "--attack=pgd").gradient_steps == 10


@pytest.mark.parametrize("steps", [3, 10])
def test_steps_that_a_runs_attack_would_ignore_are_refused(read, tmp_path, steps):
    write_run(tmp_path, attack="n-fgsm")
    with pytest.raises(SystemExit, match="needs --attack=pgd"):
        read(f"--config={tmp_path}", f"--attack-steps={steps}")


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ('norm = "linf"\nepsilon = 0.06\nstep_size = 0.02', "--norm=l2", {"norm": "l2"}),
        ('norm = "l2"\nepsilon = 1.0', "--norm=linf --recipe=fast", {"recipe": "fast"}),
        ('norm = "l2"\nepsilon = 1.0', "--norm=l2", {"norm": "l2", "epsilon": 1}),
        ("epsilon = 1.0", "--norm=l2", {"norm": "l2", "epsilon": 1}),
        ('optimizer = "sgd"\nlearning_rate = 0.3', "--optimizer=adamw", {"optimizer": "adamw"}),
        ("learning_rate = 0.003", "--optimizer=adamw", {"optimizer": "adamw", "learning_rate": 0.003}),
        ("drops = [0.5, 0.9]", "--recipe=fast", {"recipe": "fast"}),
        ("drops = [0.5, 0.9]", "--recipe=paper", {"drops": (0.5, 0.9)}),
        ('step_size = "2/255"', "--recipe=fast", {"recipe": "fast"}),
        ('attack = "n-fgsm"\nstep_size = "9/255"', "--attack=pgd", {}),
        ('recipe = "fast"\nradius = 1.2', "--recipe=fast", {"recipe": "fast", "radius": 1.2}),
        ("radius = 1.2", "--recipe=paper", {"radius": 1.2}),
        ('recipe = "finetune"', "--recipe=fast", {"recipe": "fast"}),
        ('recipe = "fast"\nseed = 3', "--recipe=paper", {"seed": 3}),
        ('method = "pgd-at"', "--recipe=fast --radius=1.2", {"recipe": "fast", "method": "exgrad", "radius": 1.2}),
    ],
)
def test_a_file_keeps_only_what_suits_the_flags_choices(read, tmp_path, text, flags, wanted):
    (tmp_path / "run.toml").write_text(text)
    assert read(f"--config={tmp_path / 'run.toml'}", *flags.split()) == Config(**wanted)


@pytest.mark.parametrize("own", ["python:ours", "absent_module:OURS"])
def test_a_runs_own_method_is_not_imported_when_a_flag_replaces_it(read, tmp_path, own):
    path = write_run(tmp_path, radius=1.2).path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"method": own}))
    assert read(f"--config={path}", "--method=awp").method == "awp"
    assert read(f"--config={path}", "--method=tests.hooks:MART_EXGRAD").radius == 1.2


def test_the_papers_recipe_undoes_a_runs_fast_one(read, tmp_path):
    write_run(tmp_path, recipe="fast", step_size=9 / 255)
    assert read(f"--config={tmp_path}", "--recipe=paper") == Config(model="small-cnn", epochs=4, precision="float32")


@pytest.mark.parametrize(
    ("flags", "epsilon"), [([], 4 / 255), (["--norm=l2"], None), (["--norm=l2", "--epsilon=3"], 3)]
)
def test_a_presets_epsilon_is_for_its_own_norm(flags, epsilon):
    (config,) = grid.combinations(imagenet100.PRESET, grid.read_axes(flags)[0])
    assert config.epsilon == epsilon


def test_a_runs_config_imports_no_code_by_itself(read, tmp_path):
    write_run(tmp_path, method="tests.hooks:MART")
    with pytest.raises(SystemExit, match="never imports code by itself. Give --method too"):
        read(f"--config={tmp_path}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning-rte = 0.1", "unknown key 'learning_rte'"),
        ("epochs: 3", "is not a TOML file"),
        ('epochs = "many"', "--epochs='many' must be a whole number"),
        ("epochs = true", "--epochs=True must be a whole number"),
        ("trades_lambda = 3", "--trades-lambda=3 would be ignored"),
        ("batch_size = 4\nbatch-size = 8", "gives a setting twice"),
    ],
)
def test_a_wrong_file_is_refused(read, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        read(f"--config={tmp_path / 'run.toml'}")
