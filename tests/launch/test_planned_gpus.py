"""`--dry-run --plan-for`: estimates for GPUs and datasets that are not here."""

import re

import pytest

from plbench.data.dataset import DATASETS
from plbench.datasets.standard import standard_classes
from plbench.models.backbone import describe_backbone
from plbench.recipes import build_recipe
from plbench.suites.suite_files import built_in_suites, open_suite
from tests import layouts

SMALL = "--backbone", "small-cnn", "--set", "image_size=32"
SECONDS = {"s": 1, "min": 60, "h": 3600}


@pytest.fixture
def plan(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(gpus, *flags):
        status, output, message = command("run", "--dry-run", "--plan-for", gpus, *flags)
        assert status == 0, message
        assert not (tmp_path / "runs").exists()
        return output

    return plan


def seconds_in(output):
    return [float(number) * SECONDS[unit] for number, unit in re.findall(r"([\d.]+) (s|min|h) (?:to|on)", output)]


def test_the_time_is_the_operations_over_the_stated_rates(plan):
    """A training step counts as three forward passes, and each epoch scores the raw and the EMA weights."""
    values = {"backbone": "small-cnn", "image_size": 256, "batch_size": 512, "epochs": 100}
    forward = describe_backbone(build_recipe("bdl-paper", changes=values), None).trained_flops
    flags = "--methods", "an", "--datasets", "coco2014", "--settings", "bdl", "--recipe", "bdl-paper", "--workers", 256
    flags += tuple(f"--set={name}={value}" for name, value in values.items())
    output = plan("2x80GB", *flags, "--seeds", "0-3")
    slow, fast = map(float, re.search(r"sustains (\d+) to (\d+) TFLOP/s", output).groups())
    on_each_gpu = 2 * 100 * (3 * 82_081 + 2 * 40_137) * forward
    assert seconds_in(output) == pytest.approx([on_each_gpu / (rate * 1e12) for rate in (fast, slow)], rel=0.1)
    assert "4 cells, 4 to run" in output and "on 2 × 80 GB" in output and "Does not fit" not in output


def test_the_disk_is_that_of_a_dry_run_with_the_data(plan, command, tmp_path):
    truth = (2 * layouts.random_truth(images, 20, images) - 1 for images in (30, 12))
    layouts.write_voc(tmp_path / "data", "VOC2007", *truth)
    flags = "--methods", "an", "--datasets", "voc2007", "--settings", "bdl", "--tune", 4, "--seeds", "0-2", *SMALL

    def features_in(output):
        number, unit = re.search(r"([\d.]+) (.)B of cached features", output).groups()
        return float(number) * {"k": 1e3, "M": 1e6}[unit]

    here = features_in(command("run", "--dry-run", *flags, "--data-root", "data")[1])
    assert features_in(plan("1x24GB", *flags, "--data-root", "data")) == here
    assert features_in(plan("1x24GB", *flags)) == pytest.approx(here * (5_011 + 4_952) / (30 + 12), rel=0.03)


@pytest.mark.slow
def test_what_does_not_fit_is_named_with_a_fix_that_works(plan):
    flags = "--methods", "an", "--datasets", "voc2007", "--settings", "bdl", "--recipe", "bdl-paper"
    flags += "--backbone", "resnet50.tv_in1k"
    (enough,) = re.findall(
        r"Does not fit: an on resnet50.tv_in1k. It fits with --devices-per-cell (\d+)", plan("8x8GB", *flags)
    )
    assert "Does not fit" not in plan("8x8GB", *flags, "--devices-per-cell", enough)
    assert "needs more devices" in plan("1x8GB", *flags)


def test_cells_that_will_be_declined_are_not_to_run(plan):
    output = plan("4x24GB", "--methods", "an,sr", "--datasets", "cole-voc", "--tune", 4)
    assert "2 cells, 1 to run" in output and "in 1 search" in output
    assert re.search(r"\| sr .*\| declined +\|", output) and "will be declined: sr (it needs feature maps" in output


def test_a_suite_is_planned_without_its_data_or_its_mask_file(plan):
    assert "5 cells, 5 to run" in plan("4x24GB", "--suite", "hill-40", "--devices", "0,1,2,3", *SMALL)


def test_every_dataset_of_the_papers_suites_declares_its_size():
    for name in {name for suite in built_in_suites() for name in open_suite(suite).table.datasets}:
        assert DATASETS.get(name).size.has_blocks or "bdl" not in DATASETS.get(name).default_settings
    assert DATASETS.get("coco2014").size.classes == standard_classes("coco")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dry-run", "--plan-for", "4xA100"], "such as 4x24GB"),
        (["--dry-run", "--plan-for", "0x24GB"], "such as 4x24GB"),
        (["--plan-for", "4x24GB"], "Add --dry-run"),
        (["--dry-run", "--plan-for", "4x24GB", "--devices-per-cell", "3"], "does not divide the 4 GPUs"),
        (["--dry-run", "--plan-for", "4x24GB", "--datasets", "cub", "--settings", "bdl", *SMALL], "needs class blocks"),
    ],
)
def test_a_bad_plan_is_refused(command, tmp_path, flags, message):
    status, _, error = command("run", "--methods", "an", "--out", tmp_path, *flags)
    assert status == 2 and message in error
