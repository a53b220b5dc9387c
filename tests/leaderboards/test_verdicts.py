"""`plbench compare`, and its agreement with the leaderboard."""

import csv
import io

import numpy as np
import pytest
from scipy import stats

import plbench
from plbench.leaderboards.formats.markdown import render_markdown
from plbench.leaderboards.report import build_report, read_report_options
from plbench.results.metrics import mean_average_precision
from plbench.results.reading import read_results
from plbench.results.score_files import write_labels
from tests.boards import cells_of, pretend
from tests.helpers import PROBE, PROJECT, tiny_grid

TUNED_ONCE = PROJECT / "tests/release/4323f4e/packs/voc.records.xz"
PROVISO = "only for the hyperparameters that a single search chose"


def made_up(out, gains, seeds):
    def score(cell):
        gain, noise = gains[cell.method.name]
        return 50 + 3 * cell.seed + gain + noise * (-1) ** cell.seed

    return pretend(out, score, methods=list(gains), settings="bdl", seeds=seeds)


def test_each_verdict_and_the_seeds_that_an_undecided_one_needs(tmp_path, command):
    made_up(tmp_path, {"an": (0, 0), "apl": (2, 0.1), "ai": (-9, 0.1), "asl": (0.05, 0.1), "em": (0.2, 1)}, range(6))
    frame = plbench.compare(tmp_path, baseline="an").set_index("method")
    assert list(frame.columns[:9]) == [
        *("dataset", "setting", "proportion", "against", "difference", "low", "high", "p_value", "distinct")
    ]
    assert frame["verdict"].to_dict() == {
        "apl": "better",
        "em": "undecided",
        "asl": "equivalent",
        "an": "equivalent",
        "ai": "worse",
    }
    needed, deviation = frame["seeds_needed"]["em"], np.std([1, -1] * 3, ddof=1)
    margins = [stats.t.ppf((1 + 0.95**0.25) / 2, size - 1) * deviation / size**0.5 for size in (needed - 1, needed)]
    assert margins[0] > 0.5 >= margins[1]

    output = command("compare", tmp_path, "--baseline", "an")[1]
    assert "APL is better; AI is worse; ASL is equivalent to it" in output and f"About {needed:.0f} seeds" in output
    assert PROVISO not in output and "tied" not in output
    assert "APL has the best mean mAP (59.50); " in command("compare", tmp_path)[1]


def test_a_named_family_does_not_depend_on_the_rest_of_the_folder(tmp_path, command):
    gains = {"an": (0, 0), "apl": (1, 0.4)}
    alone = plbench.compare(made_up(tmp_path, gains, range(5)))
    table = command("leaderboard", tmp_path)[1]
    made_up(tmp_path, {"ai": (5, 1), "em": (0, 2)}, range(9))
    assert plbench.compare(tmp_path, methods="an,apl").equals(alone)
    assert command("leaderboard", tmp_path, "--methods", "an,apl")[1] == table


@pytest.mark.parametrize("baseline", [None, "an"])
def test_compare_and_leaderboard_agree_when_a_method_has_two_of_ten_seeds(tmp_path, command, baseline):
    made_up(tmp_path, {"an": (0, 0), "apl": (1, 0.5), "em": (0.9, 0.1)}, range(10))
    made_up(tmp_path, {"asl": (5, 0)}, range(2))
    frame, flags = plbench.compare(tmp_path, baseline).set_index("method"), ["--baseline", baseline] * bool(baseline)
    assert frame["seeds"].to_dict() == {"an": 10, "apl": 10, "em": 10, "asl": 2}
    assert np.isnan(frame["difference"]["asl"]) and frame["against"]["an"] == (baseline or "apl")

    output = command("leaderboard", tmp_path, "--format", "csv", "--weights", "raw", "--metrics", "mAP", *flags)[1]
    lines = {line["row"]: line for line in csv.DictReader(io.StringIO(output))}  # those of differences come last
    assert not lines["asl"]["verdict"]
    for method in {"an", "apl", "em"} - {frame["against"]["an"]}:
        assert lines[method]["verdict"] == frame["verdict"][method]
        assert float(lines[method]["p_value"]) == pytest.approx(frame["p_value"][method], abs=1e-6)
    output = command("compare", tmp_path, *flags)[1]
    assert "(2 of 10 seeds)" in output and "(10 seeds; simultaneous" in output and "2 comparisons" in output


def test_the_caption_counts_the_seeds_that_two_methods_share(tmp_path, command):
    made_up(made_up(tmp_path, {"an": (0, 0)}, range(10)), {"asl": (5, 0.1)}, range(2))
    for name in ("compare", "leaderboard"):
        output = command(name, tmp_path)[1]
        assert "over 2 seeds" in output and "Left out: seeds 2, 3" in output and "51.50" in output


def test_methods_that_tie_for_the_best_mean_share_the_first_rank_and_the_sentence(tmp_path, command):
    made_up(tmp_path, {"an": (1, 0.1), "asl": (1, -0.1), "ai": (0, 0)}, range(4))
    assert "AN and ASL share the best mean mAP (55.50)" in command("compare", tmp_path)[1]
    table = build_report(read_results([tmp_path]), read_report_options())[0]
    marks = {row.label: (row.entries[0].rank, row.entries[0].mark) for row in table.rows}
    assert marks == {"an": (1, ""), "asl": (1, ""), "ai": (3, "")}


def test_after_a_single_search_each_verdict_says_what_it_holds_for(command):
    flags = TUNED_ONCE, "--methods", "an,apl", "--baseline", "an"
    sentences = [line for line in command("compare", *flags)[1].splitlines() if line.startswith("> ")]
    assert len(sentences) == 6 and all(f"{PROVISO}: " in sentence for sentence in sentences)
    leads = [part.split("\n\n")[2] for part in command("leaderboard", *flags)[1].split("### ")[1:]]
    assert len(leads) == 2 and all(PROVISO in lead for lead in leads)
    assert plbench.compare(TUNED_ONCE, "an", "apl")["lacks_searches"].all()


@pytest.mark.parametrize("searches", [2, 5, 10])
def test_an_interval_counts_searches_and_not_the_seeds_that_share_them(searches):
    records = [
        record.model_copy(update={"tuning": record.tuning.model_copy(update={"search": str(record.seed % searches)})})
        for record in read_results([TUNED_ONCE])
        if record.method.name in ("an", "apl") and record.setting.name == "bdl"
    ]
    scores = plbench.load_results(TUNED_ONCE).query("setting == 'bdl'").pivot(index="seed", columns="method")["mAP"]
    by_search = scores.groupby(scores.index % searches)[["apl", "an"]].mean().astype(float)
    tables = build_report(records, read_report_options(baseline="an"))
    gap, expected = tables[1].rows[0].entries[0].difference, stats.ttest_rel(by_search["apl"], by_search["an"])
    assert (gap.low, gap.high) == pytest.approx(tuple(expected.confidence_interval()))
    text = render_markdown(tables)
    assert "over seeds and searches" in text and f"{searches} searches of 8 trials" in text and PROVISO not in text


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    out = tmp_path_factory.mktemp("published")
    tiny_grid(out, "an,ai", seeds="0-1", tune=3, **PROBE)
    return out


def test_values_set_by_hand_are_compared_with_tuned_ones(published, tmp_path, command):
    tiny_grid(tmp_path, "asl", seeds="0-1", overrides={"lr": 0.02}, **PROBE)
    assert command("pack", published, "--out", pack := tmp_path / "elsewhere" / "all.records.xz")[0] == 0
    assert set(plbench.compare([tmp_path, pack], "an").dropna(subset="low")["method"]) == {"an", "ai", "asl"}
    assert "tuning is UNEQUAL (ai, an: " in (output := command("compare", tmp_path, pack)[1])
    assert "asl: not tuned, with lr=0.02" in output


def test_results_that_were_trained_otherwise_are_named_with_their_difference(published, tmp_path, command):
    tiny_grid(tmp_path, "asl", seeds="0-1", overrides={"batch_size": 7}, **PROBE)
    status, output, message = command("compare", tmp_path, published)
    assert status == 0 and "ASL" not in output and "has asl" in message and "batch_size=7" in message
    status, _, message = command("compare", tmp_path, published, "--methods", "an,asl")
    assert status == 2 and "batch_size=7" in message


def test_a_smaller_budget_and_a_larger_one_do_not_displace_each_other(published, tmp_path, command):
    tiny_grid(tmp_path, "an", seeds="0-1", tune=2, **PROBE)
    scores = plbench.compare([published, tmp_path], "an").set_index("method")["score"]
    assert set(scores.index) == {"an", "ai", "an (2 trials)"}
    for label, folder in (("an", published), ("an (2 trials)", tmp_path)):
        assert scores[label] == pytest.approx(plbench.load_results(folder).query("method == 'an'")["mAP"].mean())
    lines, caption = next(iter(cells_of(command("leaderboard", tmp_path, published)[1]).values()))
    assert {line[0] for line in lines[1:]} == {"AN", "AI", "AN (2 trials)"} and "UNEQUAL" in caption


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    tiny_grid(out, "an,ai", seeds="0-2", overrides={"lr": 0.05}, **PROBE)
    return out


def test_intervals_over_images_and_over_both_and_the_chance_level(trained, command):
    for metric in ("mAP", "OF1"):
        rows = [
            plbench.compare(trained, "an", "ai", metric, kind).query("method == 'ai'")
            for kind in ("seeds", "images", "both")
        ]
        widths = [(row["high"] - row["low"]).item() for row in rows]
        assert len({row["difference"].item() for row in rows}) == 1 and min(widths) > 0
        assert widths[2] == pytest.approx(np.hypot(widths[0], widths[1]))
    output = command("leaderboard", trained, "--interval", "both")[1]
    labels = plbench.datasets.shapes.shapes(train_images=43, test_images=21).test.labels
    chance = mean_average_precision(np.zeros(labels.shape), labels)
    assert "and other test images" in output and f"class frequencies alone score {chance:.2f} mAP" in output


def test_the_stored_groups_of_test_images_are_resampled(trained):
    def difference(groups):
        name, records = write_labels(trained, {"test/groups": groups}), read_results([trained])
        for record in records:
            record.label_files = [name, *record.label_files]
        tables = build_report(records, read_report_options(baseline="an", interval="images"))
        return tables[1].rows[0].entries[0].difference

    alone = plbench.compare(trained, "an", interval="images").set_index("method").loc["ai"]
    assert difference(100 + np.arange(21)).high == pytest.approx(alone["high"])
    assert [noise.freedom for noise in difference(np.arange(21) // 7).noises] == [2]
    with pytest.raises(plbench.InputError, match="all one group"):
        difference(np.zeros(21, int))


def test_near_copies_in_a_users_file_do_not_narrow_the_interval_over_images(tmp_path):
    def width(copies):
        rng, group = np.random.default_rng(0), np.arange(150).repeat(copies)
        features = rng.normal(size=(150, 8))
        labels = (features[:, :4] + rng.normal(size=(150, 4)) > 0).astype(int)[group]
        features, path = features[group] + 0.01 * rng.normal(size=(len(group), 8)), tmp_path / f"data{copies}.npz"
        np.savez(path, features=features, labels=labels, group=group, split=np.where(group < 90, "train", "test"))
        runs, overrides = path.with_suffix(""), {"epochs": 1, "lr": 1e-6, "validation": 0}
        plbench.run_grid("an,ridge", datasets=path, overrides=overrides, devices="cpu", out=runs)
        row = plbench.compare(runs, "an", interval="images").set_index("method").loc["ridge"]
        return row["high"] - row["low"]

    assert width(10) == pytest.approx(width(1), rel=0.4)  # drawn one by one, they would make it a third as wide


def test_one_seed_gives_no_verdict_unless_images_are_asked_for(trained, command):
    for name in ("compare", "leaderboard"):
        flags = trained, "--baseline", "an", "--seeds", 0
        assert "intervals cover" not in (output := command(name, *flags)[1]) and "--interval images" in output
        assert "for these trained models" in command(name, *flags, "--interval", "images")[1]


@pytest.mark.parametrize(("seeds", "interval"), [([0], "images"), ([0, 1, 2], "seeds")])
def test_two_copies_of_one_method_are_not_told_apart(tmp_path, command, seeds, interval):
    from plbench.methods.bce import all_negative

    plbench.register_method("copy")(lambda logits, labels: all_negative(logits, labels))
    tiny_grid(tmp_path, ["an", "copy"], "partial", proportions=[0.5, 0.9], seeds=seeds)
    flags = "--baseline", "AN", "--weights", "both", "--interval", interval
    _, main, differences = command("leaderboard", tmp_path, *flags)[1].split("###")
    assert differences.count("| +0.00 (+0.00 to +0.00) equivalent") == 6 and main.count("**") == 2 * 12
