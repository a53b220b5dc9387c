"""A record that a release wrote under a default of its time names that value today."""

import json
import lzma

import pytest

from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from tests.helpers import PROJECT


@pytest.mark.parametrize(("recipe", "names_it"), [("finetune", True), ("sr-st-paper", False)])
def test_an_old_finetune_cell_says_that_it_froze_no_statistics(tmp_path, recipe, names_it):
    pack = PROJECT / "tests/release/4323f4e/packs/coco.records.xz"
    record = json.loads(lzma.decompress(pack.read_bytes()).splitlines()[0])
    record["recipe"] |= {"name": recipe, "changed": {}}
    record["recipe"]["values"] |= {"freeze": "stage2", "cache_features": False}
    (tmp_path / "old.records.xz").write_bytes(lzma.compress(json.dumps(record).encode()))
    (read,) = read_results([tmp_path / "old.records.xz"])
    assert ("--set freeze=stage2" in command_for(read)) == names_it
