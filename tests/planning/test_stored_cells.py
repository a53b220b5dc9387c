"""From a record back to its cell."""

import shutil

import pytest
from PIL import Image

import plbench
from plbench.base.errors import InputError
from plbench.datasets.shapes import shapes
from plbench.method.registry import METHODS
from plbench.planning.building import CellBuilder
from plbench.planning.rebuilding import cell_of
from plbench.plugins.registry import _loaded_files
from plbench.results.reading import read_results
from tests.helpers import tiny_grid, write_plugin

LOSS = """
@plbench.register_method("mine")
def mine(logits, labels, *, weight: float = 1.0):
    return weight * F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="sum")
"""


def write_table(folder, images=40, classes=None):
    """A table of the built-in data's commonest classes, with its images beside it."""
    split = shapes(train_images=images, test_images=1).train
    columns = (split.labels == 1).sum(axis=0).argsort()[-3:]
    (folder / "photos").mkdir(parents=True)
    lines = [",".join(["image", *(classes or "abc")])]
    for row, pixels in enumerate(split.images):
        Image.fromarray(pixels).save(folder / f"photos/{row}.png")
        lines.append(",".join([f"photos/{row}.png", *(str(int(label == 1)) for label in split.labels[row, columns])]))
    (folder / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    return folder / "labels.csv"


def forget(method):
    """As in a new process."""
    METHODS.forget_module(METHODS.get(method).source.module)
    _loaded_files.clear()


def test_tuned_and_staged_cells_are_rebuilt(tmp_path):
    overrides = {"epochs": 1, "apl.tau_top": 0.75, "lr_drop_epochs": [1, 2]}
    tiny_grid(tmp_path, "apl,selective", "partial", overrides, proportions=[0.5], trials=2, seeds=[3])
    builder, records = CellBuilder(tmp_path, quiet=True), read_results([tmp_path])
    assert len(records) == 4
    for record in records:
        cell = cell_of(record, builder=builder)
        assert cell.folder(tmp_path) == record.folder and cell.tuned == record.tuned
    assert len({id(cell_of(record, builder=builder).data) for record in records}) == 1


def test_a_table_that_moved_or_changed_is_named(tmp_path):
    table = write_table(tmp_path / "old")
    plbench.run_grid("an", datasets=table, recipe="demo", overrides={"epochs": 1}, out=tmp_path, devices="cpu")
    (record,) = read_results([tmp_path])
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(InputError, match=r"labels\.csv has gone.*--datasets"):
        cell_of(record)
    assert cell_of(record, data_root=tmp_path / "new").id == record.id
    table = (tmp_path / "new/labels.csv").rename(tmp_path / "new/renamed.csv")
    assert cell_of(record, table=table).id == record.id
    shutil.copy(tmp_path / "new/photos/1.png", tmp_path / "new/photos/0.png")
    with pytest.raises(InputError, match=r"labels or images of .*renamed\.csv have changed"):
        cell_of(record, table=table)


def test_a_plugin_that_moved_or_changed_is_named(tmp_path):
    plugin = write_plugin(tmp_path, LOSS)
    tiny_grid(tmp_path, "mine", overrides={"epochs": 1, "mine.weight": 2}, plugins=plugin)
    (record,) = read_results([tmp_path])
    forget("mine")
    assert cell_of(record).options == {"weight": 2}
    moved = shutil.copy(plugin, tmp_path / "moved.py")
    write_plugin(tmp_path, LOSS.replace("weight *", "weight * 2 *"))
    with pytest.raises(InputError, match="method mine has been edited"):
        cell_of(record)
    forget("mine")
    plugin.unlink()
    with pytest.raises(InputError, match=r"plugin\.py, which has gone.*--plugin"):
        cell_of(record)
    assert cell_of(record, plugins=[moved]).id == record.id
