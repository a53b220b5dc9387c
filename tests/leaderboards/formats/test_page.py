"""The HTML page, in a browser."""

import base64
import re
import shlex

import pytest

import plbench
from tests.boards import HOSTILE, hostile_results, pretend
from tests.helpers import PROBE, PROJECT, tiny_grid
from tests.leaderboards.test_formats import mixed_results

pytestmark = pytest.mark.slow
PACKS = PROJECT / "tests/release/4323f4e/packs"


def section(page, title):
    return page.locator("section", has=page.locator("h2", has_text=re.compile(f"^{re.escape(title)}")))


def names(place):
    return place.locator("table").first.locator("tbody tr:visible th:last-of-type").all_inner_texts()


def row(place, name):
    return place.locator("tbody tr", has=place.page.get_by_role("rowheader", name=name, exact=True))


def dialog_of(entry):
    """Its text, the lines of its table of scores, and the commands in sight."""
    entry.get_by_role("button").first.click()
    dialog = entry.page.get_by_role("dialog")
    lines = [line.split("\t") for line in dialog.locator("tr").all_inner_texts()]
    shown = dialog.inner_text(), lines, dialog.locator("pre:visible").all_inner_texts()
    entry.page.keyboard.press("Escape")
    return shown


def by_name(scores):
    return lambda cell: scores[cell.method.name] + cell.seed


def test_a_rank_counts_those_ahead_and_all_who_tie_for_the_best_are_named(tmp_path, open_page):
    scores = {"wan": 70.001, "asl": 70.004, "splc": 65, "focal": 65, "an": 60}
    page = open_page(pretend(tmp_path, by_name(scores), methods=list(scores), settings="bdl", seeds=[0, 1]))
    overview = section(page, "Overview")
    ranks = dict(zip(names(overview), overview.locator(".rank").all_inner_texts(), strict=True))
    assert ranks == {"ASL": "1", "WAN": "1", "SPLC": "3", "Focal": "3", "AN": "5"}
    assert "ASL and WAN share the best mean (70.50). Worse: " in overview.locator("li").first.inner_text()
    assert overview.locator("tr:has(td.best) th").all_inner_texts() == ["ASL", "WAN"]
    assert section(page, "mAP, CF1").locator("tr:has(td:first-of-type b) th").all_inner_texts() == ["ASL", "WAN"]


def test_the_first_screen_has_the_metric_the_backbone_and_the_differences_from_the_baseline(open_page):
    study = PACKS / "coco.records.xz"
    page = open_page(study, "--baseline", "an")
    lines = page.locator("h2, h3, p, li").evaluate_all(
        "lines => lines.filter(line => line.checkVisibility() && line.getBoundingClientRect().bottom < 400)"
        ".map(line => line.innerText)"
    )
    opening = "\n".join(lines)
    means = plbench.load_results(study).query("setting == 'bdl'").groupby("method")["mAP"].mean()
    assert all(text in opening for text in ("Test mAP", "ResNet-18", "minus AN"))
    assert re.search(rf"{re.escape(f'{means.max() - means.an:+.2f}')} \([-+][\d.]+ to \+[\d.]+\)", opening)

    text, _, (again,) = dialog_of(row(section(page, "Overview"), "Ridge").locator("td").first)
    assert "Ridge regression on the known labels" in text and not re.search("epochs|AdamW", text)
    assert "--seeds 0,1,2,3,4,5,6,7,8,9" in again and len(text.splitlines()) < 30


def test_the_opening_agrees_with_a_suites_table_of_differences(tmp_path, open_page):
    suite = tmp_path / "suite.toml"
    rows = '[{ label = "Plain", method = "an" }, { label = "Ours", method = "splc" }]'
    suite.write_text(f'version = 2\ndatasets = "shapes"\nsettings = "bdl"\nseeds = [0, 1, 2]\nrows = {rows}')
    pretend(tmp_path, lambda cell: 60 + (cell.method.name == "splc") * (5 + cell.seed), suite=suite)
    page = open_page(tmp_path, "--baseline", "Plain")
    # The differences are 5, 6 and 7, and t is 4.303 for two degrees of freedom.
    assert "Better: Ours +6.00 (+3.52 to +8.48)." in page.locator("li").first.inner_text()
    entry = row(page.locator("section[data-title*=minus]"), "Ours").locator("td")
    assert entry.inner_text().split() == ["+6.00", "(+3.52", "to", "+8.48)", "better"]
    assert dialog_of(entry)[1] == [
        ["Seed", "0", "1", "2"],
        ["SPLC", "65.00", "66.00", "67.00"],
        ["AN", "60.00", "60.00", "60.00"],
        ["Difference", "+5.00", "+6.00", "+7.00"],
    ]


def test_a_number_shows_its_seeds_its_values_and_one_command_that_makes_it(tmp_path, open_page, command):
    runs = tmp_path / "runs"
    tiny_grid(runs, "asl,ridge", "partial", proportions=[0.5, 0.9], seeds=[0, 1], tune=2, **PROBE)
    table = section(open_page(runs), "mAP on Shapes")
    results = plbench.load_results(runs).query("method == 'ridge'")
    text, lines, (again,) = dialog_of(row(table, "Ridge").locator("td").last)  # the average of the proportions
    assert lines == [["Seed", "0", "1"], ["Ridge", *(f"{x:.2f}" for x in results.groupby("seed")["mAP"].mean())]]
    assert "takes no gradient step" in text and "Trained for" not in text
    assert all(f"penalty={options['ridge.penalty']:.4g}" in text for options in results["options"])
    assert command(*shlex.split(again)[1:], "--devices", "cpu", "--out", tmp_path / "again")[0] == 0
    assert sorted(plbench.load_results(tmp_path / "again")["id"]) == sorted(results["id"])
    text = dialog_of(row(table, "ASL").locator("td").first)[0]
    assert "Asymmetric loss" in text and "Trained for 3 epochs" in text and "lr=" in text


def test_seeds_that_chose_different_trials_show_one_command_and_fold_the_rest_away(tmp_path, open_page):
    def score(cell):
        return 60 + (cell.options["tau_top"] == [0.7, 0.9][cell.seed])

    pretend(tmp_path, score, methods="apl", settings="bdl", seeds=[0, 1], sweep={"apl.tau_top": [0.7, 0.9]})
    page = open_page(tmp_path, "--select", "oracle")
    text, _, (again,) = dialog_of(section(page, "mAP, CF1").locator("td").first)
    assert "Chosen for seed 0: tau_top=0.7" in text and "Chosen for seed 1: tau_top=0.9" in text
    assert "--seeds 0 " in again and "=0.7" in again and "=0.9" in page.locator("dialog details pre").text_content()


def test_failed_and_declined_cells_say_why_and_sort_last(tmp_path, open_page):
    page = open_page(mixed_results(tmp_path))
    partial = section(page, "mAP on Shapes")
    text, lines, (again,) = dialog_of(row(partial, "AI").locator("td", has_text="failed"))
    assert "Seeds 0, 1 failed: it <broke>" in text and not lines and "--proportions 0.9 --seeds 0,1" in again
    assert dialog_of(row(partial, "AN").locator("td", has_text="1 of 2 seeds"))[1] == [["Seed", "0"], ["AN", "69.00"]]
    assert names(partial) == ["SPLC", "AI", "AN"]
    for order in (["SPLC", "AN", "AI"], ["AN", "SPLC", "AI"], ["SPLC", "AI", "AN"]):
        partial.get_by_role("button", name="90%").click()
        assert names(partial) == order
    table5 = page.locator("section[data-title^=bdl-table5]")
    table5.get_by_role("button", name="COCO 2014").click()
    assert names(table5) == ["PASL", "HPL", "APL"] * 2  # within each setting


def test_a_page_of_nothing_but_failures_opens(tmp_path, open_page):
    page = open_page(pretend(tmp_path, lambda _: "failed", methods="an,apl", settings="bdl"), "--baseline", "an")
    assert "Fewer than two methods have a whole result" in section(page, "Overview").inner_text()


def test_no_page_holds_a_local_path(tmp_path, open_page, command):
    home = tmp_path / "O'Brien (private)"
    home.mkdir()
    (home / "mine.py").write_text("import plbench\nplbench.register_method('mine')(lambda z, y: z.sum())")
    grid = {"methods": "an,mine", "settings": "bdl", "plugins": home / "mine.py", "data_root": home}
    pretend(tmp_path / "runs", **grid)
    pretend(tmp_path / "conflicting", lambda _: 10, "2025", **grid)
    assert command("pack", tmp_path / "runs", "--out", tmp_path / "runs.records.xz")[0] == 0
    for sources in ([tmp_path / "runs.records.xz"], [tmp_path / "runs", tmp_path / "conflicting"]):
        page = open_page(*sources)
        assert "--plugin mine.py" in dialog_of(row(section(page, "Overview"), "mine").locator("td"))[2][0]
        assert tmp_path.name not in page.content() and tmp_path.parent.name not in page.content()
    assert "Conflict" in page.inner_text("main")


def test_filters_prefer_whole_names_and_live_in_the_address(tmp_path, open_page):
    pretend(tmp_path, methods="an,an-ls,wan,splc", datasets="coco2014,voc2012", settings="partial")
    page = open_page(tmp_path)
    overview = section(page, "Overview of COCO")
    for text, expected in {"an": ["AN"], "spl, AN-LS": ["AN-LS", "SPLC"], "a": ["AN-LS", "WAN", "AN"], "(": []}.items():
        page.get_by_label("Rows").fill(text)
        assert names(overview) == expected
    page.get_by_label("Rows").fill("an, wan")
    for text in ("coco2014", "coco"):
        page.get_by_label("Tables").fill(text)
        titles = page.locator("section:visible h2, figure:visible b").all_inner_texts()
        assert len(titles) == 3 and all("COCO" in title for title in titles) and overview.is_visible()
    overview.get_by_role("button", name="Method").click()

    address = page.url
    (tmp_path / "other.html").write_text("<p>A paper</p>")
    page.goto((tmp_path / "other.html").as_uri())
    for come_back in (page.go_back, page.reload):
        come_back()
        assert page.get_by_label("Rows").input_value() == "an, wan" and names(overview) == ["AN", "WAN"]
        assert page.get_by_role("status").inner_text() == "2 of 4 tables" and page.url == address


def overflowing(page):
    return page.locator("main .scroll").evaluate_all(
        "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.parentElement.dataset.title)"
    )


def test_several_studies_fit_the_screen_and_their_ranks_sort(tmp_path, open_page):
    studies = [PACKS / "coco.records.xz", PACKS / "voc.records.xz", PROJECT / "leaderboards/results/coco-clip"]
    flags = ["--methods", "an,ai,asl,splc,apl,ridge", "--baseline", "an", "--show", "ranks,values"]
    page = open_page(*studies, *flags)
    assert section(page, "Overview").count() == 3 and not overflowing(page)
    ranks = section(page, "Average rank").first
    ranks.get_by_role("button", name="Average rank").click()
    values = list(map(float, ranks.locator("td").all_inner_texts()))
    assert values == sorted(values, reverse=True) and values[0] > values[-1]


def test_wide_suites_go_on_below_with_every_column(tmp_path, open_page):
    pretend(tmp_path, suite="sr-st-table5", seeds=[0, 1])
    page = open_page(pretend(tmp_path, suite="bdl-table1"), "--baseline", "an")
    table5 = page.locator("section[data-title^=sr-st-table5]").first
    assert not overflowing(page)
    assert table5.locator("th.score").all_inner_texts() == [*(f"{share}0%" for share in range(1, 10)), "Average"]
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360  # only the tables scroll sideways


@pytest.mark.parametrize("width", [1280, 700])
def test_the_focus_is_never_hidden(tmp_path, open_page, width):
    page = open_page(pretend(tmp_path, suite="sr-st-table5", datasets="coco2014"))
    page.set_viewport_size({"width": width, "height": 500})
    page.locator("td button").last.focus()
    is_in_sight = """() => {
        const focus = document.activeElement, box = focus.getClientRects()[0];
        return focus.matches(".scroll") || focus.contains(document.elementFromPoint(box.left + 2, box.top + 2));
    }"""
    for _ in range(130):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_in_sight), page.evaluate("document.activeElement.outerHTML")


def test_names_stay_text(tmp_path, open_page):
    page = open_page(hostile_results(pretend(tmp_path, methods="splc", settings="bdl", seeds=[0, 1])))
    suite = section(page, "=<b>_suite|")
    assert names(suite) == HOSTILE
    link = section(page, "Overview").get_by_role("link", name="SPLC")
    assert link.get_attribute("href") == "https://arxiv.org/abs/2112.07368"
    for name in HOSTILE:
        page.get_by_label("Rows").fill(name)
        assert names(suite) == [name]
        again = shlex.split(dialog_of(suite.locator("td:visible"))[2][0])
        assert name.lower().replace("_", "-") in (again[3], again[2].removeprefix("--methods="))


COLOURS_DRAWN = """selector => [...document.querySelectorAll(`${selector} path, ${selector} use`)]
    .filter(mark => !mark.closest("defs, [id^=patch], [id^=text], [id^=matplotlib]"))
    .filter(mark => mark.getBBox().width + mark.getBBox().height > 0)
    .map(mark => getComputedStyle(mark).stroke)"""


def test_every_kind_of_plot_shows_and_every_legend_entry_has_a_mark(tmp_path, open_page, browser):
    @plbench.register_method("reporting")
    def reporting(logits, labels, report):
        report(size=logits.detach().abs().mean())
        return logits.square().mean()

    sweep = {"apl.tau_top": [0.7, 0.9], "apl.tau_bottom": [0.1, 0.2]}
    grid = {"proportions": [0.2, 0.9], "seeds": [0, 1], "sweep": sweep, **PROBE}
    tiny_grid(tmp_path, "an,apl,ridge,reporting", "bdl,partial", {"evaluate_every": 1}, **grid)
    page, viewer, kinds = open_page(tmp_path), browser.new_page(), set()
    for picture in page.locator("figure img").all():
        title = picture.get_attribute("alt")
        kinds.add(title.split()[0])
        assert picture.evaluate("picture => picture.naturalWidth") > 0
        viewer.set_content(base64.b64decode(picture.get_attribute("src").partition(",")[2]).decode())
        in_legend, drawn = (set(viewer.evaluate(COLOURS_DRAWN, f"#{part}_1")) for part in ("legend", "axes"))
        assert drawn and in_legend <= drawn, title
        assert len(in_legend) == 4 or not title.startswith("Learning curves")
    assert kinds == {"Differences", "mAP", "Block-diagonal", "Learning", "Classes", "Losses", "Reported", "Sweep"}
