"""`--plot`: what is drawn, and the text in the files."""

import io
import math
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import fleetd
from fleetd.shared.errors import UserError
from tests.conftest import lacking


def bars(axes, series=0):
    """Each error bar's two ends, as x, y, x, y."""
    segments = axes.containers[series].lines[2][0].get_segments()
    return [pytest.approx(segment.flatten().tolist()) for segment in segments if len(segment)]


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_means_are_lines_over_a_numeric_axis_with_their_marks(folder):
    folder.add_seeds()
    figure = fleetd.Results(folder.path).plot(mean_over="seed")
    (axes,) = figure.axes
    assert (axes.get_xlabel(), axes.get_ylabel(), texts(figure.legends[0].texts)) == (
        "context",
        "acc",
        ["small", "big"],
    )
    assert bars(axes) == [[512, 0.5, 512, 0.7], [1024, 0.4, 1024, 0.6]]
    assert math.isnan(axes.containers[1].lines[0].get_ydata()[1])
    assert {(text.get_text(), text.xy[0]) for text in axes.texts} == {("(a)", 1024), ("(b)", 512), ("failed", 1024)}
    assert figure.get_supxlabel().splitlines()[:3] == [
        "Error bars: ± standard deviation over seed (n = 3).",
        "(a) kept: from an earlier version of the grid or its files",
        "(b) partial: mean of 2 of 3 cells; the rest have no result",
    ]


def test_text_values_are_listed_in_order_with_the_standard_error_that_each_cell_has(folder):
    folder.done({"model": "a"}, {"acc_stderr": 0.05, "acc": 0.25})
    lines = [{"id": question, "acc": question} for question in (0, 0, 1, 1)]
    folder.done({"model": "b"}, {"acc": 0.5}, samples=lines)
    folder.failed({"model": "c"})
    folder.done({"model": "d"}, {"acc": 0.1})
    figure = fleetd.Results(folder.path).plot(metric="acc", sort="-acc")
    (axes,) = figure.axes
    assert texts(axes.get_yticklabels()) == ["b", "a", "d", "c"] and texts(axes.texts) == ["failed"]
    # The four lines are two questions.
    assert bars(axes) == [[0, 0, 1, 0], [0.2, 1, 0.3, 1]]
    caption = " ".join(figure.get_supxlabel().split())
    assert all(part in caption for part in ("over the cell's samples", "as the cell reports", "with no bar"))


def test_other_axes_and_metrics_become_panels_up_to_a_limit(folder):
    for number in range(12 * 11 * 2):
        params = {
            "model": f"m{number % 12}",
            "task": f"t{number // 12 % 11}",
            "context": 2 ** (9 + 4 * (number // 132)),
        }
        folder.done(params, {"acc": 0.5, "f1": 0.25, "em": 0.1})
    results = fleetd.Results(folder.path)
    with pytest.warns(UserWarning, match="shows acc.*f1, em"):
        figure = results.plot(where={"model": ["m0", "m1", "m2"], "task": ["t0", "t1"]})
    assert [(axes.get_title(), axes.get_xscale()) for axes in figure.axes] == [("task=t0", "log"), ("task=t1", "log")]
    assert figure.get_supxlabel().startswith("No error bars")
    assert results.plot(where="task=t0", metric="f1", pivot="model").axes[0].get_ylabel() == "model"
    with pytest.raises(fleetd.Error, match=r"33 panels.*--where"):
        results.plot(metric=["acc", "f1", "em"])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("position", ["$1 or $2", "7"])
def test_text_stays_text_in_each_kind_of_file(folder, tmp_path, position):
    lacking(not shutil.which("pdftotext") and "needs pdftotext")
    names = [r"$\frac{a$", "_hidden", "<b>&amp; é β"]
    for name in names:
        for other in (position, "8", "9", "10"):
            folder.done({"model": name, "x": other}, {"cost in $ per $": 0.5})
    for name in ("p.svg", "p.pdf", "new/p.PNG"):
        assert "Saved the plot" in folder.results("--plot", tmp_path / name).stderr
    expected = [*names, position, "cost in $ per $"]
    assert set(expected) <= set(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    in_pdf = subprocess.check_output(["pdftotext", tmp_path / "p.pdf", "-"], encoding="utf-8")
    assert all(text in in_pdf for text in expected) and b"/Type3" not in (tmp_path / "p.pdf").read_bytes()
    assert (tmp_path / "new/p.PNG").read_bytes().startswith(b"\x89PNG")
    # A notebook draws the figure later, with its own settings.
    (figure := fleetd.Results(folder.path).plot()).savefig(io.BytesIO())
    assert not any(label.get_parse_math() for label in figure.axes[0].get_yticklabels() if "$" in label.get_text())


def test_a_plot_that_cannot_be_made_says_why_and_leaves_the_old_file(folder, tmp_path, monkeypatch):
    folder.done({"model": "模型"}, {"acc": 0.5})
    folder.failed({"model": "b"})
    path = tmp_path / "p.png"
    assert 'boxes for "模型"' in folder.results("--plot", path).stderr
    before = path.read_bytes()
    for flag, why in {
        "--where=model=b": "no finished cell",
        "--where=model=c": "No cell",
        "--samples": "can't",
    }.items():
        with pytest.raises(UserError, match=why):
            folder.results("--plot", path, flag)
    with pytest.raises(UserError, match=r"must end in \.pdf"):
        folder.results("--plot", tmp_path / "p.jpg")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=r"needs matplotlib.*'\.\[plot\]'"):
        folder.results("--plot", path)
    assert path.read_bytes() == before
