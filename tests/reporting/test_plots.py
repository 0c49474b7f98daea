import numpy as np

from exgrad_jax.reporting import plots
from exgrad_jax.reporting.blocks import arrange
from exgrad_jax.reporting.runs import read_runs
from tests.reporting.folders import write_examples, write_run


def block(folder):
    (only,) = arrange(read_runs([folder])[0])
    return only


def test_figure_2_smooths_the_mean_of_the_seeds_with_pgd_above(tmp_path):
    for seed, values in enumerate(([0, 0, 18, 0], [0, 6, 0, 12])):
        write_run(tmp_path / str(seed), seed=seed, test_curves=True, curve=lambda e, v=values: {"test_pgd": v[e - 1]})
    (figure,) = plots.learning_curves(block(tmp_path))
    above, below = figure.axes
    np.testing.assert_allclose(above.lines[0].get_xydata(), [[1, 0], [2, 4], [3, 6], [4, 6]])
    np.testing.assert_allclose(below.lines[0].get_ydata(), 70)
    assert above.get_ylabel().startswith("test PGD")


def test_validation_curves_are_labelled_and_never_drawn_among_test_curves(tmp_path):
    write_run(tmp_path / "a", test_curves=True)
    write_run(tmp_path / "b", method="awp")
    shown = {
        figure.axes[0].get_ylabel().split()[0]: [line.get_ydata()[0] for line in figure.axes[0].lines]
        for figure in plots.learning_curves(block(tmp_path))
    }
    assert shown == {"test": [40], "validation": [30, 30]}


def test_figure_3_has_a_row_for_each_radius_and_a_band_over_all_seeds(tmp_path):
    write_run(tmp_path / "awp", method="awp")
    write_run(tmp_path / "a", radius=1.2)
    write_run(tmp_path / "b", radius=0.8, curve=lambda _: {"p_clean": 0.5, "p_clean_max": 3.0})
    write_run(tmp_path / "c", radius=0.8, curve=lambda _: {"p_clean_min": -2.0}, seed=1)
    (figure,) = plots.coefficient_curves(block(tmp_path))
    assert [panel.get_title() for panel in figure.axes[::2]] == ["ExGrad, R=0.8 (2 seeds)", "ExGrad, R=1.2 (1 seed)"]
    right = figure.axes[1]
    np.testing.assert_allclose(right.lines[0].get_ydata(), 0.25)
    assert set(right.collections[0].get_paths()[0].vertices[:, 1]) == {-2, 3}


def test_the_radius_figure_joins_radii_and_takes_both_axes_from_the_same_images(tmp_path):
    write_run(tmp_path / "a", {20: (70.0, 60.0, 55.0, 45.0), 100: (1.0, 1.0)}, radius=1.2)
    write_run(tmp_path / "b", {20: (90.0, 50.0, 45.0, 40.0), 100: (1.0, 1.0)}, radius=0.8, test_curves=True)
    (figure,) = plots.by_radius(block(tmp_path))
    points = {panel.get_ylabel().split()[0]: panel.lines[0].get_xydata().tolist() for panel in figure.axes}
    assert points == {"PGD": [[90, 50], [70, 60]], "APGD-CE": [[90, 45], [70, 55]], "APGD-T": [[90, 40], [70, 45]]}


def test_examples_start_with_a_broken_image_and_measure_the_change(tmp_path):
    write_examples(write_run(tmp_path))
    (figure,) = plots.examples(block(tmp_path))
    assert [panel.get_title() for panel in figure.axes[:6:3]] == ["clean\nb", "APGD-CE\nc"]
    assert "4.0/255" in figure.get_suptitle()


def test_every_figure_says_that_the_test_set_chose_the_checkpoint(tmp_path):
    write_examples(write_run(tmp_path, select="test-pgd"))
    for draw in (plots.learning_curves, plots.coefficient_curves, plots.by_radius, plots.examples):
        (figure,) = draw(block(tmp_path))
        assert "ON THE TEST SET" in " ".join(figure.get_suptitle().split())
