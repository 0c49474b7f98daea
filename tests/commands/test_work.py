import pytest

from experiments import work
from tests.reporting.folders import CIFAR, FIVE, write_run


def test_a_point_has_the_seeds_mean_and_the_work_of_five_passes_less_one_input_gradient(tmp_path, capsys):
    settings = {"model": "small-cnn", "method": "pgd-at", "attack": "n-fgsm", "epochs": 1000, "dataset": CIFAR}
    for seed, accuracy in enumerate((40.0, 44.0)):
        write_run(tmp_path / f"runs/{seed}", {100: (*FIVE[:4], accuracy)}, seed=seed, **settings)
    work.main([str(tmp_path / "runs"), f"--out={tmp_path / 'work.png'}"])

    # Output pixels, times channels in and out, for each 3 x 3 layer. Only the attack needs the first's input gradient.
    layers = [2 * 9 * size for size in (256 * 3 * 32, 64 * 32 * 64, 64 * 64 * 64, 16 * 64 * 128)]
    per_image = 5 * (sum(layers) + 2 * 2048 * 10) - layers[0]
    pflop, _, accuracy = capsys.readouterr().out.split()[:3]
    assert float(pflop) == pytest.approx(per_image * 1000 * (49_000 // 128 * 128) / 1e15, rel=1e-3)
    assert accuracy == "42.00%" and (tmp_path / "work.png").stat().st_size


def test_one_run_that_would_not_compare_leaves_the_others_plotted(tmp_path, capsys):
    write_run(tmp_path / "runs/good", dataset=CIFAR, augment="idbh", select="test-pgd")
    write_run(tmp_path / "runs/weak", dataset=CIFAR, epsilon=2 / 255)
    work.main([str(tmp_path / "runs"), f"--out={tmp_path / 'new/work.png'}"])
    left_out, point = capsys.readouterr().out.splitlines()
    assert left_out.startswith("Left out") and "weak" in left_out
    assert "46.00%" in point and "augment=idbh, select=test-pgd" in point
    assert (tmp_path / "new/work.png").stat().st_size


def test_the_plot_says_whose_each_point_is():
    figure = work.plot([work.Point("mine", 3.0, 44.0)])
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    places = [tuple(line.get_xydata()[0]) for line in figure.axes[0].lines]
    whose = {place: label.split(":")[0] for place, label in zip(places, labels, strict=True)}
    assert (whose[3.0, 44.0], whose[0.7204, 41.44], whose[8.3, 43.21]) == ("Yours", "Ours", "Published")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"epsilon": 4 / 255}, "not on CIFAR-10 at Linf 8/255"),
        ({"classes": ("cat", "dog")}, "ten classes"),
        ({"dataset": CIFAR | {"image_shape": (64, 64, 3)}}, "32 x 32"),
        ({"model": "timm:resnet18"}, "work is unknown"),
        ({"figures": {100: FIVE[:2]}}, "needs exgrad evaluate"),
    ],
)
def test_a_run_that_would_not_compare_is_refused(tmp_path, settings, said):
    write_run(tmp_path / "run", **{"dataset": CIFAR} | settings)
    with pytest.raises(SystemExit, match=said):
        work.main([str(tmp_path), f"--out={tmp_path / 'work.png'}"])
