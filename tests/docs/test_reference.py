"""The generated reference pages are current and complete."""

import inspect
import re
from typing import get_args

import pytest
from pydantic import BaseModel

import plbench
from plbench import toolkit
from plbench.results import schema
from plbench.tools import cli, pack
from scripts.docs import reference
from tests.helpers import PROJECT


def committed(name):
    return (PROJECT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("columns", ["40", "200"])
def test_the_pages_are_current_in_any_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    stale = [name for name, text in reference.pages().items() if text != committed(name)]
    assert not stale, "Run `make docs`."


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_flag_in_the_help_is_described(name, capsys):
    with pytest.raises(SystemExit):
        cli.main([name, "--help"])
    in_help = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M))
    section = committed("commands.md").partition(f"\n## plbench {name}\n")[2].partition("\n## ")[0]
    assert in_help == set(re.findall(r"^\| `(--[\w-]+).*?` \| \S.+ \|$", section, re.M))


def test_every_public_name_is_described():
    sections = committed("python-api.md").split("\n## `plbench.toolkit`\n")
    for module, section in zip((plbench, toolkit), sections, strict=True):
        assert set(module.__all__) <= set(re.findall(r"^(?:###|\|) `(\w+)`", section, re.M))


def test_the_signatures_have_the_functions_arguments():
    page = committed("python-api.md")
    for module in (plbench, toolkit):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                shown = re.search(rf"```python\n{name}\((.*?)\n```", page, re.S)[1]
                assert re.findall(r"(\w+): ", shown) == list(inspect.signature(function).parameters), name


def test_every_stored_field_is_described():
    tables = [set(re.findall(r"^\| \[?`(\w+)`", table, re.M)) for table in committed("records.md").split("\n\n")]
    pending = [schema.Record, schema.Tuning]
    while pending:
        model = pending.pop()
        assert set(model.model_fields) in tables, model
        kinds = [
            kind for field in model.model_fields.values() for kind in (field.annotation, *get_args(field.annotation))
        ]
        pending += [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)]


def test_a_flag_or_a_field_with_no_description_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pack, "add_arguments", lambda parser: parser.add_argument("--level"))
        with pytest.raises(ValueError, match="pack level has no description"):
            reference.pages()
    monkeypatch.setattr(reference, "_as_docstring", lambda _: None)
    monkeypatch.setattr(reference, "_defined_in", reference._defined_in.__wrapped__)
    with pytest.raises(ValueError, match="citation has no description"):
        reference.pages()
