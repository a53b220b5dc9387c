"""A table's own split keeps groups, shares rare positives and stays put."""

import json

import numpy as np
import pytest

from plbench import InputError
from plbench.base.files import atomic_write
from tests.layouts import read
from tests.table.test_reader import held_out, write_matrix


@pytest.mark.parametrize("seed", range(10))
def test_the_split_shares_rare_positives_keeps_groups_and_stays_put(tmp_path, seed):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random((300, 12)) < 0.3, -1, 0)
    groups = [f"g{row // 3}" if seed % 2 else "" for row in range(300)]
    for column, rows in enumerate(3 * rng.permutation(100)[:24].reshape(12, 2)):
        labels[rows, column] = 1
    before = read(write_matrix(tmp_path / "labels.csv", labels, groups))
    assert all((split.labels == 1).sum(axis=0).tolist() == [1] * 12 for split in (before.train, before.test))
    assert 0.1 < len(before.test) / 300 < 0.4
    if seed % 2:
        assert all(len({f"{row + step}.jpg" in held_out(before) for step in range(3)}) == 1 for row in range(0, 300, 3))

    more = np.vstack([np.where(labels == 0, rng.choice([1, -1, 0], labels.shape), labels), np.ones((60, 12), int)])
    after = read(write_matrix(tmp_path / "labels.csv", more, groups + [""] * 60))
    assert {name for name in held_out(after) if int(name[:-4]) < 300} == held_out(before) < held_out(after)


def test_the_split_follows_its_options_and_a_new_group_column(tmp_path, capsys):
    labels = np.random.default_rng(0).choice([1, -1], (400, 2))
    path = write_matrix(tmp_path / "labels.csv", labels)
    usual = held_out(read(path))
    assert held_out(read(path, split_seed=1)) != usual == held_out(read(path))
    assert len(read(path, test_share=0.5).test) == pytest.approx(200, abs=30)
    assert set(json.loads((tmp_path / "labels.split.json").read_text())["test"]) == usual
    grouped = held_out(read(write_matrix(path, labels, [str(row // 2) for row in range(400)])))
    assert all((f"{row}.jpg" in grouped) == (f"{row + 1}.jpg" in grouped) for row in range(0, 400, 2))
    assert "The groups have changed" in capsys.readouterr().err
    (tmp_path / "labels.split.json").write_text("{")
    with pytest.raises(InputError, match="Restore it, or delete it"):
        read(path)


def test_the_split_of_a_read_only_folder_is_kept_in_the_cache(tmp_path, monkeypatch, capsys):
    def refuse(path):
        if path.parent == tmp_path:
            raise PermissionError(13, "Permission denied")
        return atomic_write(path)

    monkeypatch.setattr("plbench.base.files.atomic_write", refuse)
    path, labels = tmp_path / "labels.csv", -np.ones((20, 10), int)
    before = held_out(read(write_matrix(path, labels)))
    labels[np.arange(20), np.arange(20) // 2] = 1  # a new split would put one of each pair on each side
    assert held_out(read(write_matrix(path, labels))) == before and len(before) < 10
    assert "/splits/" in capsys.readouterr().err
