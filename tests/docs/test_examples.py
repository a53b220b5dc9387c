"""The examples of README.md and docs/, taken from the pages and followed in their order in an empty folder."""

import importlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest

import plbench
from plbench import grid
from plbench.data.mask_files import read_blocks
from plbench.datasets.standard import standard_classes
from plbench.models import clip
from plbench.plugins.registry import ENTRY_POINT_GROUP
from plbench.suites.suite_files import with_suite
from plbench.tools import cli
from tests import layouts
from tests.helpers import PROJECT, program
from tests.pages import PAGES, block, examples, words
from tests.tables import shapes_table

# What replaces a part of a command that cannot run here, and why. A dry run still checks and plans every cell.
STAND_INS = {
    r"--devices 0,1,2,3": ("--devices cpu,cpu,cpu,cpu --dry-run", "needs four GPUs"),
    r"--launcher slurm": ("--launcher slurm --dry-run", "needs a cluster; test_slurm.py starts one"),
    r"^torchrun .*": (r"\g<0> --dry-run", "needs two machines; test_distributed.py stands in for them"),
    r"^plbench merge .*": (r"\g<0> --accept-all", "needs a person's answers; test_guide.py gives some"),
    r"--wandb [\w/-]+": ("", "needs the W&B service; test_wandb.py has a mock of it"),
}
NOT_RUN = {
    r"make (test|test-slow|lint)": "runs these very tests",
    r"make gpu-report|python -m scripts\.gpu_report.*": "needs a GPU; test_gpu_report.py rehearses it",
    r"source \.venv/bin/activate|pip install \.": "the tests are in that environment; test_package.py installs",
    r"python -m scripts\.speed\..*": "a benchmark, which takes minutes",
    r"python -m scripts\.studies\.subsets .*": "needs the full datasets; test_subsets.py has small ones",
}
EXTRAS = {"onnx": "onnxruntime", "slurm": "submitit"}


def table(folder):
    shapes_table(folder)
    shutil.copy(folder / "photos/0000.png", folder / "photos/cat.jpg")


def tables_to_join(folder):
    for name, tag in (("birds", "owl"), ("mammals", "fox")):
        layouts.write_lines(folder / f"{name}.csv", [f"image,{tag}", "photos/0000.png,1", "photos/0001.png,0"])


def standard_datasets(folder):
    def truth(family):
        return (layouts.random_truth(images, len(standard_classes(family)), images) for images in (30, 12))

    root = folder / "data"
    layouts.write_coco(root, "2014", standard_classes("coco"), *truth("coco"))
    layouts.write_nuswide(root, *truth("nuswide"))
    for edition in ("VOC2007", "VOC2012"):
        layouts.write_voc(root, edition, *(2 * labels - 1 for labels in truth("voc")))
    (folder / "DIR").symlink_to(root)


def results(folder):
    table(folder)
    plbench.run_grid("an,apl", datasets="labels.csv")


def published_results(folder):
    (folder / "leaderboards").symlink_to(PROJECT / "leaderboards")


def word_vectors(folder):
    names = [name.replace(" ", "_") for name in standard_classes("coco")]
    vectors = np.random.default_rng(0).normal(size=(len(names), 4))
    lines = [" ".join([name, *map(str, vector)]) for name, vector in zip(names, vectors, strict=True)]
    shutil.make_archive("glove.6B", "zip", layouts.write_lines(folder / "glove/glove.6B.300d.txt", lines).parent)


def birds(folder):
    for number, split in enumerate(("train", "test")):
        names = [f"{split}/{row}.jpg" for row in range(12)]
        layouts.write_photos(folder / "data", names, first=100 * number)
        layouts.write_lines(folder / "data" / f"{split}.txt", names)
        np.save(folder / "data" / f"{split}.npy", 2 * layouts.random_truth(12, 3) - 1)


def new_photos(folder):
    layouts.write_photos(folder / "new-photos", ["first.jpg", "second.jpg"])


def feature_files(folder):
    features, present = layouts.vectors(100)
    np.savez(folder / "embeddings.npz", features=features, labels=present)
    np.save(folder / "new.npy", features)


def pictures_folder(folder):
    (folder / "docs/pictures").mkdir(parents=True)


# What a page says that its reader has. Its own steps must make every other file.
READER_HAS = {
    "README.md": [standard_datasets, published_results, table, new_photos],
    "CONTRIBUTING.md": [pictures_folder],
    "docs/clip.md": [standard_datasets, table],
    "docs/comparisons.md": [standard_datasets],
    "docs/datasets.md": [standard_datasets],
    "docs/export.md": [standard_datasets, results],
    "docs/guide.md": [table, new_photos],
    "docs/leaderboards.md": [standard_datasets],
    "docs/methods.md": [standard_datasets, word_vectors],
    "docs/own-data.md": [table, tables_to_join, feature_files],
    "docs/plugins.md": [birds],
    "docs/scale.md": [standard_datasets],
    "docs/settings.md": [standard_datasets],
    "docs/submitting.md": [standard_datasets],
    "docs/suggestions.md": [standard_datasets, results],
    "CHANGELOG.md": [table],
}


def shrunk(given):
    """A grid with one epoch, few images, and a tiny network in place of one that would be downloaded."""
    small, backbone, network = {"epochs": 1, "image_size": 32}, given.backbone, "small-cnn"
    is_papers_suite = given.suite and not Path(given.suite).is_file()
    datasets = with_suite(given)[0].datasets
    has_written_masks = Path("masks/dataset.json").exists()  # for the whole dataset
    if (datasets == ["shapes"] or not (datasets or is_papers_suite)) and not has_written_masks:
        small |= {"shapes.train_images": 43, "shapes.test_images": 21}
    if any(name.endswith(".npz") for name in datasets):
        network = None
    if "vlpl" in given.methods:
        small["vlpl.clip_model"] = "clip-vit-tiny"
    if backbone and clip.is_clip(backbone):
        from plbench.models.clip_catalogue import find_entry

        find_entry(backbone.lower())
        network = "clip-rn-tiny"
    elif backbone:
        import timm

        assert backbone in [*timm.list_pretrained(), "dinov2-small", network]
    fewer = ({"tune": 2} if given.tune else {}) | ({"seeds": given.seeds[:3]} if given.seeds else {})
    return given.replace(backbone=network, overrides=small | given.overrides, **fewer)


class Reader:
    """Does what a page says, in this process. Its methods are named after the languages of the blocks."""

    def __init__(self, command, monkeypatch):
        self.command, self.monkeypatch, self.execute = command, monkeypatch, grid.execute
        monkeypatch.setattr(grid, "execute", lambda given: self.execute(shrunk(given)))

    def plbench(self, name, *arguments):
        with self.monkeypatch.context() as patch:
            if name == "check":  # it has its own sizes, at which a method must learn
                patch.setattr(grid, "execute", self.execute)
            status, output, errors = self.command(name, *arguments)
        assert status == 0, f"plbench {name} {' '.join(arguments)}\n{errors}\n{output}"
        assert not re.search(r"\| +declined +\|", output), output

    def sh(self, line):
        if any(re.fullmatch(pattern, line) for pattern in NOT_RUN):
            return
        for pattern, (stand_in, _) in STAND_INS.items():
            line = re.sub(pattern, stand_in, line)
        match words(line):
            case ["plbench", *arguments]:
                self.plbench(*arguments)
            case [script, *arguments] if script.startswith("tools/"):
                assert os.access(PROJECT / script, os.X_OK)
                self.plbench({file: name for name, file in cli.COMMANDS.items()}[Path(script).stem], *arguments)
            case ["python", "-m", module, *arguments]:
                importlib.import_module(module).main(arguments)
            case ["torchrun", *arguments]:
                from torch.distributed.run import parse_args

                options = parse_args(arguments)
                self.sh(shlex.join([options.training_script, *options.training_script_args]))
            case ["pdflatex" | "bibtex" as name, *arguments]:
                done = subprocess.run([program(name), *arguments], stdin=subprocess.DEVNULL, capture_output=True)
                assert done.returncode == 0, done.stdout.decode(errors="replace")
            case ["cp", *_]:
                subprocess.run(line, shell=True, check=True)
            case ["make", "demo"]:
                self.sh(re.search(r"^demo:.*\n\t\$\(BIN\)/(.*)", (PROJECT / "Makefile").read_text(), re.M)[1])
            case ["pip", "install", "-e", wanted] if extra := re.fullmatch(r"\.\[(\w+)\]", wanted):
                assert f"\n{extra[1]} = [" in (PROJECT / "pyproject.toml").read_text()
                pytest.importorskip(EXTRAS[extra[1]], reason=f"the rest of the page needs the extra `{extra[1]}`")
            case _:
                pytest.fail(f"Nothing runs `{line}`. Add a case for it, or list it in NOT_RUN with the reason.")

    def python(self, code):
        """A plugin is saved as mine.py and trained. test_plugins.py puts the methods through `plbench check`."""
        registered = re.findall(r'@plbench\.register_(method|dataset|setting)\(\s*"(.+?)"', code)
        if "@plbench.register_" not in code:
            exec(code, {})
            return
        Path("mine.py").write_text(code)
        names = {kind: [name for its_kind, name in registered if its_kind == kind] for kind, _ in registered}
        flags = [f"--{kind}s={','.join(listed)}" for kind, listed in {"method": ["an"], **names}.items()]
        data = ["--data-root=data"] if "dataset" in names else []
        self.plbench("run", "--plugin=mine.py", "--proportions=0.5", "--out=plugin-runs", *flags, *data)

    def toml(self, text):
        content = tomllib.loads(text)
        if "project" in content:
            assert list(content["project"]["entry-points"]) == [ENTRY_POINT_GROUP]
        else:
            Path("suite.toml").write_text(text)
            self.plbench("run", "--suite=suite.toml", "--dry-run")

    def latex(self, text):
        Path("paper.tex").write_text(text)

    def text(self, text):
        """A diagram or a sample. The functions below compare samples with the product."""

    csv = json = text


@pytest.fixture
def reader(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("An example needs the network."))
    monkeypatch.setattr("plbench.data.fetching.fetch", lambda *_: None)  # the data is there; see test_download.py
    monkeypatch.setattr("plbench.launch.devices.usable_cores", lambda: 1)  # so no worker has to start
    return Reader(command, monkeypatch)


def columns(text):
    return text.lstrip("\ufeff").splitlines()[0].split(",")


def guide_shows_what_is_written(page):
    assert columns(block(page, "image,class")) == columns(Path("review.csv").read_text(encoding="utf-8"))


def export_shows_what_is_written(page):
    shown, written = columns(block(page, "image,")), columns(Path("tags.csv").read_text(encoding="utf-8"))
    assert (shown[0], shown[-1]) == (written[0], written[-1])
    assert list(json.loads(block(page, "{"))) == list(json.loads(Path("tags.jsonl").read_text().splitlines()[0]))


def the_article_has_its_floats(_):
    labels = re.findall(r"newlabel\{(\w+:[a-z]+)", Path("paper.aux").read_text())
    assert sorted(labels) == ["fig:sensitivity", "tab:ablation", "tab:map", "tab:sensitivity"]
    assert not re.search("Overfull|undefined", Path("paper.log").read_text(errors="replace"))


SAMPLES = {
    "docs/guide.md": guide_shows_what_is_written,
    "docs/export.md": export_shows_what_is_written,
    "docs/paper.md": the_article_has_its_floats,
}
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page != "docs/python-api.md"  # its blocks are signatures
    and any(kind != "text" for kind, _ in examples(page))
]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_a_page_can_be_followed(page, reader, tmp_path):
    for make in READER_HAS.get(page, []):
        make(tmp_path)
    for language, text in examples(page):
        assert hasattr(reader, language), f"Nothing follows a block of {language}. Give Reader a method for it."
        getattr(reader, language)(text)
    if page in SAMPLES:
        SAMPLES[page](page)


def test_the_sample_tables_say_the_same(tmp_path):
    titles, *lines = block("docs/own-data.md", "wide").splitlines()
    starts = [titles.index(title) for title in ("wide", "long", "tag lists")]
    samples = [
        [line[start:end].strip() for line in lines] for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]
    samples.append(block("docs/guide.md", "image,cat").replace("photos/", "").splitlines())
    layouts.write_photos(tmp_path, ["a.jpg", "b.jpg"])
    for number, sample in enumerate(samples):
        dataset = layouts.read(str(layouts.write_lines(tmp_path / f"table{number}.csv", sample)))
        labels = {
            Path(image).name: dict(zip(dataset.classes, row.tolist(), strict=True))
            for split in (dataset.train, dataset.test)
            for image, row in zip(split.images, split.labels, strict=True)
        }
        assert labels == {"a.jpg": {"cat": 1, "dog": -1, "car": 0}, "b.jpg": {"cat": 0, "dog": 1, "car": 1}}


def test_the_sample_of_groups_can_be_read(tmp_path):
    (tmp_path / "groups.csv").write_text(block("docs/settings.md", "class,block"))
    groups = read_blocks(tmp_path / "groups.csv", ["gull", "tern", "crow"])
    assert groups == {"seabird": ["gull", "tern"], "songbird": ["crow"]}
