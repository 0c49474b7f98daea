import re
import shutil
import subprocess

import numpy as np
import pytest

from exgrad_jax.reporting import latex, latex_text
from exgrad_jax.reporting.page import write_report
from exgrad_jax.runs.results import HEADLINE
from tests.reporting import folders
from tests.reporting.shown import layout

NAMES = [
    "Ours",
    '[ours] β=0.5 & 5% of $x_1^2$ -- #1 {a} ~b\\c "d" é',
    "Wang2023Better_WRN-70-16_with_EDM_50M_generated_images_and_a_very_long_name",
    "W" * 60,
]


def write_crowded(root):
    """Every column, long names, notes, the paper's rows and several blocks."""
    random = np.random.default_rng(0)
    for number, name in enumerate(NAMES):
        for seed in range(2):
            run = folders.write_scored(root / f"{number}-{seed}", random.random(100) < 0.6, 40, name=name, seed=seed)
            folders.write_curve(run, 100, {4: 60.0 - number + seed, 8: 40.0 + number, 16: 10.0 + 3 * seed})
            folders.write_examples(run)
            wide = folders.write_run(
                root / f"wide{number}-{seed}", finished=False, name=name, seed=seed, epsilon=4 / 255, epochs=3
            )
            figures = dict.fromkeys(HEADLINE, 100.0 - 30 * seed * number)
            more = {"by_class": [{"class": "a", "images": 100} | figures], "warnings": ["Masked gradients."]}
            more["transfers"] = [{"from": NAMES[2], "weights": "w" * 16, "accuracy": 70.0, "error": 1.0}]
            folders.evaluated(wide, 10_000, (), **figures, **more)
    folders.write_run(root / "paper", {10_000: folders.FIVE}, dataset=folders.CIFAR, **folders.RECIPE)
    folders.write_run(root / ("a_long_folder" * 12), finished=False)


def test_text_that_latex_would_change_or_refuse_is_escaped():
    assert latex_text.escape("β --x\n[1]") == r"$\beta$ -{}-x {[}1{]}"
    assert latex_text.escape("long_name", room=25) == r"long\_\allowbreak{}name"


def test_the_best_is_bold_and_a_crowded_table_sets_the_deviation_below_it(tmp_path):
    for name, clean in (("a", 90.0), ("b", 70.0)):
        for seed in (0, 1):
            run = folders.write_run(tmp_path / f"{name}{seed}", {100: (clean, 50.0)}, name=name * 20, seed=seed)
    assert r"\textbf{90.00}{\scriptsize$\pm$0.00}" in latex.as_latex(layout(tmp_path))
    folders.evaluated(run, 100, (), **dict.fromkeys(HEADLINE, 50.0))
    folders.evaluated(type(run)(tmp_path / "b0"), 100, (), **dict.fromkeys(HEADLINE, 50.0))
    assert r"\textbf{90.00}\\{\scriptsize$\pm$0.00}" in latex.as_latex(layout(tmp_path))


def test_a_long_table_becomes_several_that_each_have_the_heading_and_the_caption(tmp_path):
    for number in range(30):
        folders.write_run(tmp_path / str(number), name=f"row{number:02} " + "and more " * 8)
    tabulars = latex.as_latex(layout(tmp_path)).split(r"\begin{tabular*}")[1:]
    assert len(tabulars) > 1 and all("Checkpoint chosen" in own and "sample deviation" in own for own in tabulars)
    assert re.findall(r"raggedright row(\d+)", "".join(tabulars)) == [f"{number:02}" for number in range(30)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_a_crowded_report_compiles_within_five_and_a_half_inches(tmp_path):
    write_crowded(tmp_path / "runs")
    write_report([tmp_path / "runs"], out := tmp_path / "out", str(tmp_path / "runs/0-0"))
    parts = "".join(rf"\input{{{path.name}}}\clearpage" for path in sorted(out.glob("*.tex")))
    assert parts.count("input") == 9
    for size in (12, 10):
        preamble = rf"\documentclass[{size}pt]{{article}}\usepackage{{booktabs,graphicx}}\textwidth=5.5in"
        (out / "paper.ltx").write_text(rf"{preamble}\begin{{document}}{parts}\end{{document}}")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.ltx"]
        log = subprocess.run(command, cwd=out, capture_output=True, text=True, errors="replace", check=True).stdout
        assert not re.findall("Overfull.*", log)
