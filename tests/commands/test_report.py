import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from exgrad_jax.commands.report import main
from exgrad_jax.reporting.placing import place
from tests.reporting.folders import read_csv, write_examples, write_run

NAME = "=1+1 <b>x a_b & 5% $\\bad{$ |*y*"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """A report written by a process of its own, which must not load JAX. The name would be a faulty formula."""
    root = tmp_path_factory.mktemp("report")
    for seed, clean in enumerate((80.0, 83.0)):
        settings = {"dataset": {"name": NAME}, "classes": [NAME] * 3, "select": "test-pgd", "seed": seed}
        write_examples(write_run(root / f"runs/deep/<i>{seed}", {100: (clean, 50.0)}, **settings))
    write_run(root / "runs/late", finished=False)
    (root / "runs/export").mkdir()
    (root / "runs/export/config.json").write_text("{}")
    program = "import sys; from exgrad_jax.cli import main; main(); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "report", root / "runs", f"--out={root / 'out'}"], check=True)
    return root / "out"


def test_the_page_needs_no_other_file_and_names_stay_text(out):
    page = Page((out / "index.html").read_text("utf-8"))
    assert sum(link.startswith("data:image/png") for link in page.links) == 4
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert not page.tags & {"b", "i", "script", "link"}
    assert NAME in page.text and "81.50 ± 2.12" in page.text and "deep/<i>1" in page.text


def test_names_stay_text_in_markdown(out):
    page = Page(MarkdownIt("commonmark").enable("table").render((out / "accuracy.md").read_text("utf-8")))
    assert NAME in page.text and "td" in page.tags and not page.tags & {"b", "i", "em"}


def test_names_stay_text_in_latex(out):
    source = (out / "accuracy.tex").read_text("utf-8")
    assert r"=1+1 \textless{}b\textgreater{}x a\_b \& 5\% \symbol{36}\textbackslash{}bad\{\symbol{36} " in source
    assert r"\textbar{}{*}y{*}" in source
    assert r"ExGrad, R=1 & 2 & 100 & 81.50{\scriptsize$\pm$2.12} & 50.00{\scriptsize$\pm$0.00} \\" in source


def test_the_csv_has_each_run_and_no_formula(out):
    (mean,) = read_csv(out / "accuracy.csv", "mean")
    assert mean["block"].startswith("'" + NAME)
    assert (float(mean["clean"]), float(mean["clean_std"])) == pytest.approx((81.5, 4.5**0.5))
    assert mean["autoattack"] == mean["autoattack_std"] == ""
    runs = read_csv(out / "accuracy.csv", "run")
    assert [(run["folder"][-4:], run["seed"], run["clean"]) for run in runs] == [
        ("<i>0", "0", "80.0"),
        ("<i>1", "1", "83.0"),
    ]


@pytest.mark.parametrize("name", ["index.html", "accuracy.md", "accuracy.tex", "accuracy.csv"])
def test_every_format_says_what_chose_the_checkpoint_and_what_is_left_out(out, name):
    text = (out / name).read_text("utf-8")
    assert "ON THE TEST SET" in text and "unfinished" in text


def test_each_pdf_is_as_wide_as_the_column_with_no_type_3_font_and_has_a_caption(out):
    pdfs = sorted(out.glob("*.pdf"))
    assert len(pdfs) == 4
    for path in pdfs:
        content = path.read_bytes()
        assert b"/MediaBox [ 0 0 396 " in content and b"/FontFile2" in content and b"/Type3" not in content
        assert f"{{{path.name}}}\n\\caption" in (out / "figures.tex").read_text("utf-8")


def test_an_earlier_reports_files_go_and_no_other_is_touched(out, tmp_path):
    again, new = shutil.copytree(out, tmp_path / "again"), tmp_path / "new"
    new.mkdir()
    (new / "index.html").write_text("new")
    for name in ("radius-7.png", "accuracy.csv"):  # one of the user's own, and one that they have edited
        (again / name).write_text("mine")
    place(new, again)
    assert {path.name: path.read_text() for path in again.glob("[!.]*")} == {
        "index.html": "new",
        "radius-7.png": "mine",
        "accuracy.csv": "mine",
    }
    (new / "accuracy.csv").write_text("new")
    with pytest.raises(FileExistsError, match="accuracy.csv is not as a report left it"):
        place(new, again)
    assert (again / "accuracy.csv").read_text() == "mine"


def test_nothing_to_report_is_a_short_error_that_writes_nothing(tmp_path):
    write_run(tmp_path / "late", finished=False)
    for paths, said in (([], "Name a run folder"), (["absent"], "not a run folder"), (["late"], "No run has finished")):
        with pytest.raises(SystemExit, match=said):
            main([*(str(tmp_path / path) for path in paths), f"--out={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()
