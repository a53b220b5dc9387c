"""A NaN gradient is traced to the operation and the line that gave it."""

import pytest

from tests.helpers import PROBE, tiny_grid, write_plugin

PLUGIN = """
@plbench.register_method("mine")
def mine(logits, labels, *, step):
    roots = (logits * labels + (100 if step < {} else 0)).sqrt()
    return torch.where(logits * labels > 0, -roots, 0).sum() + F.softplus(-logits * labels).sum()
"""


@pytest.mark.parametrize(("step", "arguments"), [(0, {}), (4, PROBE), (5, PROBE)], ids=["images", "stacked", "last"])
def test_the_failure_names_the_operation(tmp_path, step, arguments):
    plugin = write_plugin(tmp_path, PLUGIN.format(step))
    results = tiny_grid(tmp_path, ["mine", "an"], plugins=plugin, **arguments).set_index("method")
    assert results["reason"]["mine"].startswith(
        f"at step {step} (epoch {step // 3}), the gradient of sqrt at plugin.py:7 is NaN. If torch.where"
    )
    alone = tiny_grid(tmp_path / "alone", "an", **arguments)
    assert results["mAP"]["an"] == pytest.approx(alone["mAP"][0])


def test_a_checkpoint_never_holds_the_nan(tmp_path, monkeypatch):
    monkeypatch.setattr("plbench.training.cohort._CHECKPOINT_SHARE", 1e9)
    monkeypatch.setattr("plbench.training.cohort._LEAST_SECONDS_WITHIN_EPOCH", 0)
    (reason,) = tiny_grid(tmp_path, "mine", plugins=write_plugin(tmp_path, PLUGIN.format(4)))["reason"]
    assert reason.startswith("at step 4 (epoch 1), the gradient of sqrt")


def test_check_names_the_operation(tmp_path, command):
    status, output, _ = command("check", "mine", "--plugin", write_plugin(tmp_path, PLUGIN.format(0)))
    assert status == 1 and " ".join(output.split()).count("the gradient of sqrt at plugin.py:7 is NaN") == 3
