import matplotlib
import numpy as np

from exgrad_jax.reporting import canvas, plots
from exgrad_jax.reporting.blocks import arrange
from exgrad_jax.reporting.epsilon import by_epsilon
from exgrad_jax.reporting.runs import read_runs
from tests.reporting.folders import write_curve, write_examples, write_run


def block(folder):
    (only,) = arrange(read_runs([folder])[0])
    return only


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_figure_2_smooths_the_mean_of_the_seeds_with_pgd_first(tmp_path):
    for seed, values in enumerate(([0, 0, 18, 0], [0, 6, 0, 12])):
        write_run(tmp_path / str(seed), seed=seed, test_curves=True, curve=lambda e, v=values: {"test_pgd": v[e - 1]})
    ((figure, _),) = plots.learning_curves(block(tmp_path))
    robust, clean = figure.axes
    np.testing.assert_allclose(robust.lines[0].get_xydata(), [[1, 0], [2, 4], [3, 6], [4, 6]])
    np.testing.assert_allclose(clean.lines[0].get_ydata(), 70)
    assert robust.get_ylabel().startswith("test PGD")
    # The seeds end at 0 and 12, whose sample deviation is 6 sqrt(2).
    band = robust.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 4, 1]), [6 - 72**0.5, 6 + 72**0.5])


def test_validation_curves_are_labelled_and_never_drawn_among_test_curves(tmp_path):
    write_run(tmp_path / "a", test_curves=True)
    write_run(tmp_path / "b", method="awp")
    shown = {
        figure.axes[0].get_ylabel().split()[0]: [line.get_ydata()[0] for line in figure.axes[0].lines]
        for figure, _ in plots.learning_curves(block(tmp_path))
    }
    assert shown == {"test": [40], "validation": [30, 30]}


def test_figure_3_has_a_row_for_each_radius_and_a_band_over_all_seeds(tmp_path):
    write_run(tmp_path / "awp", method="awp")
    write_run(tmp_path / "a", radius=1.2)
    write_run(tmp_path / "b", radius=0.8, curve=lambda _: {"p_clean": 0.5, "p_clean_max": 3.0})
    write_run(tmp_path / "c", radius=0.8, curve=lambda _: {"p_clean_min": -2.0}, seed=1)
    ((figure, _),) = plots.coefficient_curves(block(tmp_path))
    assert legend(figure) == ["ExGrad, R=0.8 (2 seeds)", "ExGrad, R=1.2 (1 seed)"]
    right = figure.axes[1]
    np.testing.assert_allclose(right.lines[0].get_ydata(), 0.25)
    assert set(right.collections[0].get_paths()[0].vertices[:, 1]) == {-2, 3}


def test_the_radius_figure_joins_radii_and_takes_both_axes_from_the_same_images(tmp_path):
    write_run(tmp_path / "a", {20: (70.0, 60.0, 55.0, 45.0), 100: (1.0, 1.0)}, radius=1.2)
    write_run(tmp_path / "b", {20: (90.0, 50.0, 45.0, 40.0), 100: (1.0, 1.0)}, radius=0.8, test_curves=True)
    ((figure, _),) = plots.by_radius(block(tmp_path))
    points = {panel.get_ylabel().split()[0]: panel.lines[0].get_xydata().tolist() for panel in figure.axes}
    assert points == {"PGD": [[90, 50], [70, 60]], "APGD-CE": [[90, 45], [70, 55]], "APGD-T": [[90, 40], [70, 45]]}


def test_examples_start_with_a_broken_image_and_measure_the_change(tmp_path):
    write_examples(write_run(tmp_path))
    ((figure, caption),) = plots.examples(block(tmp_path))
    assert [panel.get_title() for panel in figure.axes[:6:3]] == ["clean\nb", "APGD-CE\nc"]
    assert "4.0/255" in caption


def test_accuracy_against_epsilon_joins_only_points_with_the_same_seeds_and_images(tmp_path):
    first, second = write_run(tmp_path / "a"), write_run(tmp_path / "b", seed=1)
    write_curve(first, 100, {8: 50.0, 4: 60.0, 16: 10.0}, clean=80.0)
    write_curve(second, 100, {4: 64.0, 8: 40.0}, clean=84.0, warnings=["Masked gradients."])
    write_curve(second, 20, {2: 95.0}, clean=100.0)
    ((figure, caption),) = by_epsilon(block(tmp_path))
    (panel,) = figure.axes
    assert dict(zip(legend(figure), (line.get_xydata().round(9).tolist() for line in panel.lines), strict=True)) == {
        "ExGrad, R=1 (2 seeds, 100 images)": [[0, 82], [4, 62], [8, 45]],
        "ExGrad, R=1 (1 seed, 100 images)": [[0, 80], [4, 60], [8, 50], [16, 10]],
        "ExGrad, R=1 (1 seed, 20 images)": [[0, 100], [2, 95]],
    }
    assert "255" in panel.get_xlabel() and "Masked gradients." in caption


def test_every_plot_fits_the_column_and_leaves_its_title_to_the_caption(tmp_path):
    run = write_run(tmp_path, select="test-pgd", name="W" * 150)
    write_examples(run)
    write_curve(run, 100, {4: 60.0, 8: 50.0})
    for draw in (plots.learning_curves, plots.coefficient_curves, plots.by_radius, plots.examples, by_epsilon):
        with matplotlib.rc_context(canvas.STYLE):
            ((figure, caption),) = draw(block(tmp_path))
            figure.draw_without_rendering()
            drawn = figure.get_tightbbox()
        assert figure.get_figwidth() == 5.5 and 0 <= drawn.x0 < drawn.x1 <= 5.5
        assert not figure.get_suptitle() and "ON THE TEST SET" in caption
