"""Which cell validation chooses. The records are made up, and their test scores run against the validation's."""

import pytest

from plbench.base.errors import InputError
from plbench.results.best_model import choose
from plbench.results.reading import read_results
from plbench.results.schema import Evaluation
from tests.boards import pretend

HELD_OUT = {"validation": 0.2}


def results(out, merit, methods="ai,an", settings="bdl", overrides=HELD_OUT, **arguments):
    pretend(out, lambda cell: -merit(cell), methods=methods, settings=settings, overrides=overrides, **arguments)
    return read_results([out])


def test_the_best_mean_over_seeds_wins_and_not_the_best_seed_or_test_score(tmp_path):
    merits = {("ai", 0): 90, ("ai", 1): 10, ("an", 0): 55, ("an", 1): 60}
    choice = choose(results(tmp_path, lambda cell: merits[cell.method.name, cell.seed], seeds=[0, 1]))
    assert (choice.record.method.name, choice.record.seed, choice.merit) == ("an", 1, 60)
    assert "57.5" in choice.notes[0] and "50.0" in choice.notes[0]


@pytest.mark.parametrize(("absent", "winner"), [(33, "an"), (37.5, "ai")])
def test_a_lead_on_the_known_labels_must_not_cost_much_with_blanks_as_absent(tmp_path, absent, winner):
    records = results(tmp_path, lambda cell: 1)
    for record in records:
        scores = (94, absent) if record.method.name == "ai" else (86, 38)
        validation = dict(zip(("known_mAP", "assumed_negative_mAP"), scores, strict=True))
        record.evaluations = [Evaluation(epoch=0, weights="raw", test={}, validation=validation)]
    choice = choose(records)
    assert choice.record.method.name == winner and ("ignoring the blanks" in choice.notes[0]) == (winner == "an")


def test_trial_weights_and_epoch_are_chosen_together(tmp_path):
    records = results(tmp_path, lambda cell: 1, "an", sweep={"lr": [0.1, 0.2]})
    for record in records:
        peak = 70 if record.recipe.values["lr"] == 0.2 else 60
        merits = {("raw", 0): 50, ("ema", 0): peak, ("raw", 1): 55 - peak / 10, ("ema", 1): 40}
        record.evaluations = [
            Evaluation(epoch=epoch, weights=kind, test={"mAP": -merit}, validation={"known_mAP": merit})
            for (kind, epoch), merit in merits.items()
        ]

    def picked(**arguments):
        choice = choose(records, **arguments)
        return choice.record.recipe.values["lr"], choice.evaluation.weights, choice.evaluation.epoch

    assert picked() == (0.2, "ema", 0)
    assert picked(select="last") == (0.1, "raw", 1)
    assert picked(weights=["raw"])[1:] == ("raw", 0)
    with pytest.raises(InputError, match="test split"):
        picked(select="oracle")


@pytest.mark.parametrize(("finetuned", "winner"), [(65, "finetune"), (45, "probe")])
def test_a_later_fine_tuned_run_meets_the_probes_winner_on_their_common_seed(tmp_path, finetuned, winner):
    merits = {("ai", 0): 70, ("ai", 1): 10, ("an", 0): 50, ("an", 1): 90}
    results(tmp_path, lambda cell: merits[cell.method.name, cell.seed], seeds=[0, 1], recipe="probe")
    records = results(tmp_path, lambda cell: finetuned, "an", recipe="finetune", written="2025")
    choice = choose(records)
    assert (choice.record.method.name, choice.record.recipe.name) == ("an", winner)
    assert any("latest run did not win" in note for note in choice.notes) == (winner == "probe")
    assert choose(records, recipe="FineTune").merit == finetuned


def test_other_validation_images_are_not_compared(tmp_path):
    results(tmp_path, lambda cell: 50, recipe="probe")
    with pytest.raises(InputError, match="different validation images"):
        choose(results(tmp_path, lambda cell: 60, "an", recipe="finetune", overrides={"validation": 0.1}))


def test_several_settings_are_refused_with_each_ones_winner(tmp_path):
    records = results(tmp_path, lambda cell: len(cell.method.name), "an,apl", "bdl,full")
    with pytest.raises(InputError, match="several datasets or settings") as refusal:
        choose(records)
    offered = [line.split()[1] for line in str(refusal.value).splitlines()[1:]]
    assert sorted(offered) == sorted(record.id for record in records if record.method.name == "apl")
    assert choose(records, cell=offered[0][:8]).record.id == offered[0]
    assert choose(records, cell=records[0].folder).record is records[0]
    with pytest.raises(InputError, match="matches no cell"):
        choose(records, cell="zzz")


def test_without_validation_only_a_named_method_is_taken(tmp_path):
    records = results(tmp_path, lambda cell: -cell.seed, overrides={}, seeds=[0, 1])
    with pytest.raises(InputError, match=r"validation=0\.2(.*\n.*--cell){2}"):
        choose(records)
    choice = choose(records, method="AN")
    assert (choice.record.seed, choice.evaluation.weights) == (0, "raw")
    with pytest.raises(InputError, match="Valid choices: ai, an"):
        choose(records, method="apl")


def test_failed_cells_and_older_data_are_left_out(tmp_path):
    records = results(tmp_path, lambda cell: len(cell.method.name), "an,apl,splc")
    by_method = {record.method.name: record for record in records}
    vars(by_method["splc"]).update(status="failed", reason="it broke", evaluations=[])
    by_method["apl"].dataset.hash, by_method["apl"].written = "older", "2023"
    choice = choose(records)
    assert choice.record is by_method["an"] and "another version of shapes" in choice.notes[0]
    with pytest.raises(InputError, match="it broke"):
        choose(records, method="splc")
