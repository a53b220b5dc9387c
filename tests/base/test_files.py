"""An output replaces a file only if nothing of the user's is lost by that."""

import os
import sys

import pytest

from plbench import InputError
from plbench.base.files import cache_folder, check_replaceable, output_file


def write(path, content):
    with output_file(path) as file:
        file.write(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def out(tmp_path, empty_cache):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/tags.csv"


def test_an_output_that_is_as_it_was_written_is_replaced_also_after_a_move(out):
    write(out, b"first")
    write(out, b"second")
    write(out.rename(out.with_name("moved.csv")), b"third")
    assert contents(out.parent) == {"moved.csv": b"third"}


def test_an_edited_output_is_refused_before_the_work_and_after_it(out):
    write(out, b"first")
    out.write_bytes(b"first, corrected")
    with pytest.raises(InputError, match=r"changed after plbench wrote it.*--out"):
        check_replaceable(out, "predictions", lambda data: True)
    with pytest.raises(InputError, match="changed after plbench wrote it"):
        write(out, b"second")
    assert contents(out.parent) == {"tags.csv": b"first, corrected"}
    out.unlink()
    write(out, b"second")
    assert contents(out.parent) == {"tags.csv": b"second"}


def test_a_file_of_which_nothing_is_known_is_kept_under_another_name_unless_it_is_the_same(out, capsys):
    out.write_bytes(b"of an earlier release")
    out.with_name("tags.kept-1.csv").write_bytes(b"taken")
    out.with_name("same.csv").write_bytes(b"same")
    write(out, b"new")
    write(out.with_name("same.csv"), b"same")
    kept = {"tags.kept-1.csv": b"taken", "tags.kept-2.csv": b"of an earlier release"}
    assert contents(out.parent) == {"tags.csv": b"new", "same.csv": b"same", **kept}
    assert "kept as tags.kept-2.csv" in capsys.readouterr().err


def test_an_output_needs_no_cache(out, monkeypatch):
    monkeypatch.setenv("PLBENCH_CACHE", f"{os.devnull}/cache")
    write(out, b"first")
    write(out, b"second")
    assert contents(out.parent) == {"tags.csv": b"second", "tags.kept-1.csv": b"first"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_the_cache_follows_the_xdg_convention(tmp_path, monkeypatch):
    monkeypatch.delenv("PLBENCH_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_folder("images") == tmp_path / ".cache/plbench/images"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache_folder("images") == tmp_path / "other/plbench/images"
