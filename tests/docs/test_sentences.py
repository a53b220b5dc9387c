"""The commands, flags, values and links that the manual's sentences name all exist."""

import importlib
import importlib.util
import os
import re
from pathlib import Path

import pytest

from plbench.data.dataset import DATASETS
from plbench.data.settings import SETTINGS
from plbench.method.registry import METHODS
from plbench.recipes import RECIPE_OPTIONS
from plbench.tools import cli
from scripts.studies import suggestion_precision
from tests.helpers import PROJECT
from tests.pages import PAGES, anchors, code_in_sentences, links


def flags_in(text):
    return re.findall(r"(?<![\w-])--[a-z][\w-]*", text)


def test_commands_and_flags_in_sentences_exist(capsys):
    def flags_of(main, *arguments):
        with pytest.raises(SystemExit):
            main([*arguments, "--help"])
        return set(flags_in(capsys.readouterr().out))

    known = {name: flags_of(cli.main, name) for name in cli.COMMANDS}
    anywhere = flags_of(suggestion_precision.main).union(*known.values())
    for page in PAGES:
        for code in code_in_sentences(page):
            if named := re.match(r"plbench ([a-z]+)", code):
                assert named[1] in known and set(flags_in(code)) <= known[named[1]], f"{page}: {code}"
            elif module := re.match(r"python -m ([a-z_.]*[a-z])", code):
                assert importlib.util.find_spec(module[1]), f"{page}: {code}"
            elif code.startswith("--"):
                assert set(flags_in(code)) <= anywhere, f"{page}: {code}"


def test_values_in_sentences_exist():
    for page in PAGES:
        for key in re.findall(r"--(?:set|sweep) ([a-z][a-z\d_.+-]*)=", " ".join(code_in_sentences(page))):
            owner, _, option = key.rpartition(".")
            if not owner:
                assert option in RECIPE_OPTIONS, f"{page}: {key}"
            elif "labels" not in owner:  # a table's, which are named after its file
                registry = next((kind for kind in (DATASETS, SETTINGS) if owner in kind.all()), METHODS)
                shared = RECIPE_OPTIONS if registry is METHODS else ()  # a method may have its own rate
                for plugin in registry.expand([owner]):
                    assert option in (*plugin.options, *shared), f"{page}: {key}"


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, *(PROJECT / "leaderboards").rglob("*.md")]:
        for link in links(page):
            name, _, anchor = link.partition("#")
            target = (PROJECT / page).parent / name if name else PROJECT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert not broken


def test_the_index_lists_every_page():
    listed = {os.path.normpath(Path("docs", link)) for link in links("docs/README.md")}
    assert set(PAGES) - listed == {"docs/README.md"}


def test_the_readme_links_to_the_index():
    assert "docs/README.md" in links("README.md")
