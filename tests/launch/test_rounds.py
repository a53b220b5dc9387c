"""The rounds of a search have one progress bar and one set of workers."""

import pytest

from plbench.base.console import progress_bar
from plbench.launch import launcher, local, pool
from tests.helpers import PROBE, tiny_grid


def test_tuning_shows_one_bar_that_ends_nearly_full(tmp_path, monkeypatch):
    bars = []

    def kept(title, total):
        bars.append((title, total, progress_bar(title, total)))
        return bars[-1][2]

    for module in (launcher, local):
        monkeypatch.setattr(module, "progress_bar", kept)
    tiny_grid(tmp_path, ["an", "apl"], tune=8, searches=2, seeds=[0, 1], **PROBE)
    assert [title for title, *_ in bars] == ["Tuning", "Training"]
    _, first_total, bar = bars[0]
    assert 0.8 * first_total < bar.n <= bar.total < 1.1 * first_total


def test_searches_that_have_ended_are_not_announced_again(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(launcher, "say", said.append)
    for _ in range(2):
        tiny_grid(tmp_path, ["an"], tune=2, **PROBE)
        assert sum(line.startswith("Tuning: about") for line in said) == 1


@pytest.mark.slow
def test_the_same_workers_train_every_round_and_the_winners(tmp_path, monkeypatch):
    started, worker = [], pool._Worker
    monkeypatch.setattr(pool, "_Worker", lambda *arguments: started.append(worker(*arguments)) or started[-1])
    results = tiny_grid(tmp_path, ["an", "apl"], tune=8, devices="cpu,cpu", **PROBE)
    assert list(results["status"]) == ["done"] * 2 and len(started) == 2
    assert all(process.poll() is not None for worker in started for process in worker.processes.values())
