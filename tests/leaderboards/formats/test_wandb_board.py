"""What a leaderboard hands to W&B. tests/tracking sends it with the real client."""

from plbench.leaderboards.formats.wandb_board import write_folder
from plbench.leaderboards.merging import read_folders
from plbench.results.reading import read_results
from tests.boards import cells_of
from tests.helpers import PROBE, tiny_grid


def test_the_artifact_keeps_both_roles_of_a_cell(tmp_path, command):
    runs = tmp_path / "runs"
    tiny_grid(runs, "an", tune=2, **PROBE)
    (winner,) = read_results([runs])
    tiny_grid(runs, "an", overrides=winner.tuned_values, **PROBE)
    records, _ = read_folders([runs])
    assert [record.id for record in records] == [winner.id] * 2
    output = command("leaderboard", write_folder(tmp_path / "download", records, []))[1]
    assert len(cells_of(output)) == 2 and output == command("leaderboard", runs)[1]
