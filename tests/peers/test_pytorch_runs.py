"""A PyTorch module through each door: autoattack, evaluate, train, export and report."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from exgrad_jax import Config, autoattack, evaluate, export, load_dataset, load_model, train
from exgrad_jax.commands.report import report
from exgrad_jax.evaluation.images import open_test_set
from exgrad_jax.runs.folder import Run
from tests.reporting.folders import read_csv
from tests.training import runs

EPSILON = 0.05


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 6 * 5, 4))


def labelled_by(module, count=60):
    """Bytes that lie well inside their range, their labels, and which of them are robust, in closed form."""
    pixels = np.random.default_rng(0).integers(30, 225, (count, 6, 5, 3), np.uint8)
    with torch.no_grad():
        logits = module(nchw(pixels))
        labels, weight = logits.argmax(1), module[1].weight
        reach = EPSILON * (weight[labels, None] - weight).abs().sum(2)
        robust = (logits.amax(1, keepdim=True) - logits >= reach).all(1)
    assert 0.2 < robust.float().mean() < 0.8
    return pixels, labels.numpy(), robust.numpy()


def nchw(pixels):
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255


def test_autoattack_takes_a_module_and_its_layout():
    pixels, labels, robust = labelled_by(module := linear())
    result = autoattack(module, nchw(pixels), torch.tensor(labels), epsilon=EPSILON, attacks=["apgd-t"])
    np.testing.assert_array_equal(result.robust, robust)
    assert result.adversarial.flags.c_contiguous  # as x.view needs
    np.testing.assert_array_equal(module(torch.tensor(result.adversarial)).argmax(1).numpy() == labels, robust)


def test_models_without_a_run_get_rows_in_one_block(tmp_path):
    pixels, labels, robust = labelled_by(linear())
    np.savez(data := tmp_path / "test.npz", x_test=pixels, y_test=labels)
    options = {"data": data, "epsilon": EPSILON, "attacks": ["apgd-t"]}
    entry = evaluate(model=linear(), out=tmp_path / "a", name="theirs", **options)
    assert (entry["clean"], entry["apgd_t"]) == (100, pytest.approx(100 * robust.mean()))
    assert evaluate(tmp_path / "a", model=linear(), attacks=["apgd-t"]) == entry
    with pytest.raises(ValueError, match="this model has other weights"):
        evaluate(tmp_path / "a", model=linear(1))
    turned = linear()
    turned.load_state_dict({name: tensor.flip(0) for name, tensor in turned.state_dict().items()})
    same = evaluate(model=turned, out=tmp_path / "c", name="turned", model_classes=list("3210"), **options)
    assert (same["clean"], same["apgd_t"]) == (100, entry["apgd_t"])
    with pytest.raises(ValueError, match="holds another model"):
        evaluate(model=linear(1), out=tmp_path / "a", **options)
    assert "near that of guessing" in evaluate(model=linear(1), out=tmp_path / "b", **options)["warnings"][-1]

    report([tmp_path], tmp_path / "report")
    rows = read_csv(tmp_path / "report/accuracy.csv", "mean")
    assert {row["method"] for row in rows} == {"theirs", "turned", "Sequential"} and len(
        {row["block"] for row in rows}
    ) == 1
    assert float(next(row for row in rows if row["method"] == "theirs")["apgd_t"]) == entry["apgd_t"]


def stripes(side=8):
    random = np.random.default_rng(0)
    labels = np.arange(112) % 2
    pixels = random.integers(0, 100, (112, side, side, 3), np.uint8)
    pixels[labels == 0, ::2] += 150
    pixels[labels == 1, :, ::2] += 150
    return {"x_train": pixels[:80], "y_train": labels[:80], "x_test": pixels[80:], "y_test": labels[80:]}


def small(classes=2, image_shape=None, key=None):
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(6, classes))


def test_a_module_trains_resumes_and_comes_back_as_a_state_dict(tmp_path, monkeypatch):
    data, module = stripes(), small()
    before = copy.deepcopy(module.state_dict())
    settings = {"epochs": 6, "batch_size": 16, "attack_steps": 2, "precision": "float32", "freeze": r"^1\.bias"}
    run = train(Config(out=tmp_path / "whole", **settings), model=module, data=data)
    assert run.results()["pgd"] > 90
    torch.testing.assert_close(module.state_dict(), before)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        runs.signal_after(patch, 6)
        train(Config(out=tmp_path / "stopped", **settings), model=module, data=data)
    runs.assert_identical(train(Config(out=tmp_path / "stopped", **settings), model=module, data=data), run)

    trained = small().eval()
    module[0].requires_grad_(False)  # it is still the same model
    trained.load_state_dict(safetensors.torch.load_file(export(run, model=small, checkpoint="last")), strict=True)
    assert trained[1].num_batches_tracked == 6 * 4
    assert torch.equal(trained[1].bias, before["1.bias"]) and not torch.equal(trained[1].weight, before["1.weight"])
    ours = load_model(run, checkpoint="last", model=module)(data["x_test"] / np.float32(255))
    np.testing.assert_allclose(trained(nchw(data["x_test"])).detach(), ours, atol=1e-5)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A folder as timm's hub has them, with settings that are not the usual ones."""
    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    network = timm.create_model("test_convnext", num_classes=3, ls_init_value=0.5, depths=(1, 1, 1, 1))
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.8, "interpolation": "bicubic", "num_classes": 3}
    settings |= {"mean": (0.2, 0.5, 0.7), "std": (0.3, 0.2, 0.1)}
    about = {"architecture": "test_convnext", "num_classes": 3, "label_names": ["owl", "ant", "eel"]}
    about |= {"model_args": {"ls_init_value": 0.5, "depths": (1, 1, 1, 1)}}
    (folder / "config.json").write_text(json.dumps(about | {"pretrained_cfg": network.pretrained_cfg | settings}))
    return f"local-dir:{folder}"


def photos(root, classes, count):
    random = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(count):
            coarse = Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8))
            coarse.resize(tuple(random.integers(45, 700, 2).tolist())).save(root / name / f"{name}{number}.jpg")
    return sorted(root.glob("*/*.jpg"))


def test_a_timm_model_is_evaluated_on_timms_own_pixels_and_classes(tmp_path, backbone):
    files = photos(tmp_path / "val", ["ant", "owl"], 6)[::2]
    (tmp_path / "list.txt").write_text("".join(f"{path.parent.name}/{path.name}\n" for path in files))
    options = {"data": tmp_path / "val", "test_list": tmp_path / "list.txt", "attacks": ["clean"]}
    entry = evaluate(model=f"timm:{backbone}", out=tmp_path / "run", **options)

    network = timm.create_model(backbone, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    theirs = network(torch.stack([transform(Image.open(path)) for path in files])).detach().numpy()
    test = open_test_set(Run(tmp_path / "run").record())
    ours = np.array(load_model(tmp_path / "run", model=f"timm:{backbone}")(test[np.arange(6)]))
    np.testing.assert_allclose(ours[ours[:, 0].argsort()], theirs[theirs[:, 0].argsort()], atol=1e-4)
    labels = [["owl", "ant"].index(path.parent.name) for path in files]
    assert (entry["images"], entry["clean"]) == (6, pytest.approx(100 * np.mean(theirs.argmax(1) == labels)))


def test_a_module_gets_torchvisions_pixels_by_default(tmp_path):
    files, module = photos(tmp_path / "val", ["ant", "owl"], 4), small().eval()
    for size, resize in ((16, 16), (None, 256)):
        evaluate(model=module, data=tmp_path / "val", image_size=size, attacks=["clean"], out=tmp_path / str(size))
        crop = transforms.Compose([transforms.Resize(resize), transforms.CenterCrop(size or 224)])
        ours = open_test_set(Run(tmp_path / str(size)).record()).split.images(np.arange(8))
        assert {image.tobytes() for image in ours} == {np.array(crop(Image.open(path))).tobytes() for path in files}
    for path in files:
        Image.open(path).reduce(8).save(path)
    with pytest.raises(ValueError, match="far below the default of 224"):
        evaluate(model=module, data=tmp_path / "val", out=tmp_path / "small")


def test_a_timm_model_is_not_evaluated_with_a_random_last_layer(tmp_path, backbone):
    with pytest.raises(ValueError, match="has 3 classes, which are not those"):
        evaluate(model=f"timm:{backbone}", data=stripes(32), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_timm_model_is_fine_tuned_from_its_weights_and_loads_in_timm(tmp_path, backbone):
    photos(tmp_path / "photos", ["cat", "dog"], 12)
    settings = {
        "epochs": 2,
        "batch_size": 8,
        "precision": "float32",
        "data": tmp_path / "photos",
        "eval_attack_steps": 1,
    }
    run = train(Config(recipe="finetune", model=f"timm:{backbone}", out=tmp_path / "run", **settings))
    assert (run.config().image_size, run.config().resize, run.config().interpolation) == (32, (40,), "bicubic")

    path = export(run, model=f"timm:{backbone}")
    network = timm.create_model(backbone, num_classes=2, checkpoint_path=path).eval()
    moved = (network.stem[0].weight - timm.create_model(backbone, pretrained=True).stem[0].weight).abs().max()
    assert 0 < moved < 4 * 1e-3  # Adam moves a weight by at most its rate in each of the four steps
    images = torch.rand(3, 3, 32, 32)
    theirs = network(transforms.Normalize((0.2, 0.5, 0.7), (0.3, 0.2, 0.1))(images)).detach()
    ours = load_model(run, model=f"timm:{backbone}")(images.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(("resize", "interpolation"), [(256, "bilinear"), (235, "bicubic"), ((230, 251), "bicubic")])
def test_files_are_resized_and_cropped_exactly_as_by_torchvision(tmp_path, resize, interpolation):
    files = photos(tmp_path, ["a", "b"], 10)
    dataset = load_dataset(tmp_path, image_size=224, resize=resize, interpolation=interpolation)
    resized = transforms.Resize(resize, transforms.InterpolationMode(interpolation))
    theirs = {np.array(transforms.CenterCrop(224)(resized(Image.open(path)))).tobytes() for path in files}
    assert {image.tobytes() for part in dataset.splits for image in part.images(np.arange(len(part)))} == theirs
