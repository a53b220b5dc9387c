"""The commands of docs/guide.md, in their order, through a shell."""

import os
import re
import shlex
import shutil
import statistics

import pytest

import plbench
from tests.helpers import PLBENCH, PROJECT, run_process
from tests.tables import QUICK, printed_commands, rows_in, shapes_table

SMALL = shlex.join([*QUICK, "--trials", "2"])


@pytest.mark.slow
def test_the_guide_leads_from_a_table_to_tags_and_to_more_labels(tmp_path):
    table, truth = shapes_table(tmp_path, 300, blank=0.7)
    shutil.copytree(tmp_path / "photos", tmp_path / "new-photos")
    blocks = re.findall(r"```sh\n(.*?)```", (PROJECT / "docs" / "guide.md").read_text(), re.DOTALL)
    lines = printed_commands("".join(blocks))
    assert [line.split()[1] for line in lines] == ["inspect", "run", "export", "predict", "suggest", "merge", "run"]
    paths = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}

    def run(line):
        done = run_process("sh", "-c", line.replace("plbench", shlex.join(PLBENCH), 1), cwd=tmp_path, env=environment)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        return done.stdout

    inspect, compare, export, predict, suggest, merge, again = lines
    run(inspect)
    finetune, printed_export = printed_commands(run(f"{compare} {SMALL}"))
    assert printed_export == export
    run(finetune)
    results = plbench.load_results(tmp_path / "runs").groupby("recipe")["mAP"].max()
    chance = 100 * statistics.fmean(present for tags in truth.values() for present in tags.values())
    assert results["probe"] > chance + 15
    # One seed on 102 known test labels: trained, it lands 13 to 19 above chance, and untrained, 5 to 9.5.
    assert results["finetune"] > chance + 10
    run(export)
    run(predict)
    tagged = rows_in(tmp_path / "tags.csv")
    assert len(tagged) == 300 and set(tagged[0]) >= {"image", "tags", "red", "frame"}

    run(suggest)
    review, expected = rows_in(tmp_path / "review.csv"), {row["image"]: row for row in rows_in(table)}
    for row in review:
        is_right = truth[row["image"]][row["class"]] == (row["suggested"] == "present")
        row["accept"] = "yes" if is_right else "no"
        if is_right:
            expected[row["image"]][row["class"]] = "1"
    (tmp_path / "review.csv").write_text("\n".join(map(",".join, [review[0], *(row.values() for row in review)])))
    run(merge)
    assert rows_in(table) != rows_in(tmp_path / "labels-2.csv") == list(expected.values())
    assert "Recommendation" in run(f"{again} {SMALL}")
    assert (tmp_path / "labels-2.split.json").read_text() == (tmp_path / "labels.split.json").read_text()
