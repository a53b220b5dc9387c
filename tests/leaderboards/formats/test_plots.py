"""Plots: what they draw, and how they look in a paper."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import plbench
from plbench.leaderboards.formats.drawing import GREY
from plbench.leaderboards.formats.plots import draw_plots
from plbench.leaderboards.report import read_report_options
from plbench.results.reading import read_results
from tests.boards import hostile_results, made_up_score, pretend
from tests.helpers import PROBE, program, run_process, stored_arrays, tiny_grid


def axes_by_title(folder, *kinds):
    return {
        plot.title: plot.figure.axes[0] for plot in draw_plots(read_results([folder]), read_report_options(), kinds)
    }


def legend_of(axes):
    """The colour of each name."""
    (legend,) = axes.figure.legends
    return {
        text.get_text().strip(): mark.get_color()
        for text, mark in zip(legend.texts, legend.legend_handles, strict=True)
    }


def line_of(axes, name):
    (line,) = (line for line in axes.lines if line.get_color() == legend_of(axes)[name])
    return line


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    options = {"proportions": [0.2, 0.9], "seeds": [0, 1], "sweep": {"apl.tau_top": [0.7, 0.9]}}
    tiny_grid(out, "an,apl", "bdl,partial", {"epochs": 2, "evaluate_every": 1}, **options)
    return out


def test_plots_draw_the_results(trained):
    figures = axes_by_title(trained, "differences", "proportions", "against_partial", "sweeps", "curves", "classes")
    results = plbench.load_results(trained)
    chosen = results.query("chosen").fillna({"proportion": 0})
    scores = chosen.groupby(["method", "proportion"])["mAP"]
    means, spreads = scores.mean(), scores.std()

    axes = figures["mAP by proportion on Shapes, partial labels"]
    np.testing.assert_allclose(line_of(axes, "APL").get_xydata(), [[20, means["apl", 0.2]], [90, means["apl", 0.9]]])
    band = axes.collections[list(axes.lines).index(line_of(axes, "APL"))].get_paths()[0].vertices
    assert band[band[:, 0] == 90, 1].max() == pytest.approx(means["apl", 0.9] + spreads["apl", 0.9])

    axes = figures["Block-diagonal against partial labels on Shapes"]
    methods = [label.get_text().lower() for label in axes.get_yticklabels()]
    for dots, share in zip(axes.containers, (0, 0.2), strict=True):
        assert list(dots[0].get_xdata()) == pytest.approx([means[method, share] for method in methods])

    row = plbench.compare(trained, "an").query("setting == 'bdl' and method == 'apl'").iloc[0]
    (dot,) = figures["Differences from AN on Shapes, block-diagonal labels"].containers
    assert list(dot[2][0].get_segments()[0][:, 0]) == pytest.approx([row["low"], row["high"]])

    trials = results.query("setting == 'bdl' and method == 'apl'")
    swept = trials["mAP"].groupby(trials["options"].map(lambda options: options["apl.tau_top"])).mean()
    np.testing.assert_allclose(
        figures["Sweep of tau_top for APL on Shapes, block-diagonal labels"].lines[0].get_xydata(), list(swept.items())
    )

    curve = line_of(figures["Learning curves on Shapes, block-diagonal labels"], "AN").get_xydata()
    assert curve[:, 0].tolist() == [0, 1] and curve[1, 1] == pytest.approx(means["an", 0])

    def precisions(method):
        stored = [stored_arrays(cell) for cell in chosen.query("setting == 'bdl' and method == @method")["folder"]]
        truth = stored[0]["test/labels"] == 1
        kept = truth.any(axis=0)
        return np.mean(
            [average_precision_score(truth[:, kept], cell["test/raw/1"][:, kept], average=None) for cell in stored], 0
        )

    dots = figures["Classes against AN on Shapes, block-diagonal labels"].lines[1].get_xdata()
    np.testing.assert_allclose(dots, np.sort(100 * (precisions("apl") - precisions("an")))[::-1], atol=1e-6)


@pytest.mark.slow
def test_plots_are_written_as_png_and_pdf_with_names_as_text(tmp_path, command):
    pdftotext = program("pdftotext")
    status, _, message = command("leaderboard", hostile_results(tmp_path), "--plots", tmp_path / "plots")
    assert status == 0 and "No plot of the classes" in message  # these records have no scores beside them
    png, pdf = (next((tmp_path / "plots").glob(f"differences-*.{kind}")) for kind in ("png", "pdf"))
    assert len(list((tmp_path / "plots").iterdir())) == 3 and np.asarray(Image.open(png)).std() > 10
    text = run_process(pdftotext, pdf, "-").stdout
    assert all(name in text for name in ("a|b", "<script>alert(1)</script>", "=cmd()", "$x^2$ & 5%"))
    assert "Shapes" not in text and "Shapes" in (tmp_path / "plots/plots.md").read_text(encoding="utf-8")
    assert "Page size:       234 x" in run_process(program("pdfinfo"), pdf).stdout  # a column of 3.25 inches


def test_many_methods_are_grey_but_for_the_best_the_baseline_and_ones_own(tmp_path):
    plbench.register_method("m", title="Mine")(lambda logits, labels: logits.sum())
    methods = "m,ai,an,asl,wan,splc,focal,ll-ct,gr-loss,partial-bce"  # a longer name scores more
    (axes,) = axes_by_title(pretend(tmp_path, methods=methods, settings="partial"), "proportions").values()
    assert list(legend_of(axes)) == ["Partial-BCE", "GR Loss", "Focal", "AN", "Mine", "5 more"]
    assert [line.get_color() for line in axes.lines].count(GREY) == 5


def test_a_solved_method_is_a_level_among_the_curves_and_has_no_loss(tmp_path):
    tiny_grid(tmp_path, "an,ridge", "bdl", {"evaluate_every": 1}, **PROBE)
    curves, losses = axes_by_title(tmp_path, "curves", "losses").values()
    score = plbench.load_results(tmp_path).set_index("method").loc["ridge", "mAP"]
    first, *_, last = line_of(curves, "AN").get_xdata()
    np.testing.assert_allclose(line_of(curves, "Ridge").get_xydata(), [[first, score], [last, score]])
    assert list(legend_of(losses)) == ["AN"]


def test_the_best_of_a_plot_is_in_colour_even_if_it_is_poor_elsewhere(tmp_path):
    def score(cell):
        return (90 if cell.data.name == "voc2012" else 0) if cell.method.name == "wan" else made_up_score(cell)

    pretend(tmp_path, score, methods="ai,an,asl,wan,splc,focal,ll-ct", datasets="coco2014,voc2012", settings="partial")
    on_coco, on_voc = map(legend_of, axes_by_title(tmp_path, "proportions").values())
    assert "WAN" not in on_coco and next(iter(on_voc)) == "WAN"


def test_long_names_that_differ_in_the_middle_stay_apart(tmp_path):
    sweep = {"apl.tau_bottom": [0.2, 0.3], "apl.tau_top": [0.8, 0.9]}
    records = read_results([pretend(tmp_path, methods="apl", settings="partial", sweep=sweep)])
    (plot,) = draw_plots(records, read_report_options(show=["trials"]), ["proportions"])
    assert len(legend_of(plot.figure.axes[0])) == 4


def test_a_learning_rate_has_a_logarithmic_axis(tmp_path):
    pretend(tmp_path, methods="apl", settings="bdl", sweep={"lr": [0.01, 0.02], "apl.tau_top": [0.8, 0.9]})
    scales = {axes.get_xlabel(): axes.get_xscale() for axes in axes_by_title(tmp_path, "sweeps").values()}
    assert scales == {"Learning rate": "log", "tau_top": "linear"}
