"""Build the static site from our studies and the submissions: a page for each leaderboard. `make site` runs this."""

import argparse
import html
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from plbench.base.errors import InputError
from plbench.leaderboards.formats.page import render_html
from plbench.leaderboards.merging import read_folders
from plbench.leaderboards.packing import published_rule
from plbench.leaderboards.report import build_report
from plbench.leaderboards.tables.model import ReportOptions
from plbench.results.findings import REFUSED, UNCHECKED, sentences
from plbench.results.packs import SUFFIX
from plbench.tools.verify import STUDIES, SUBMISSIONS, packs_of, verify

_INDEX = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>plbench leaderboards</title>
<style>body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em }}</style>
<h1>plbench leaderboards</h1>
<p>Every pack passed <code>plbench verify</code>. Open one to see what that could not check. Our own studies use small,
mostly frozen backbones on subsets of the data, so their scores cannot be compared with published ones.</p>
{}
</html>
"""
_PAGES = "leaderboards"


def build(leaderboards: Path, site: Path) -> None:
    names = {pack.parent.name for kind in (STUDIES, SUBMISSIONS) for pack in leaderboards.glob(f"{kind}/*/*{SUFFIX}")}
    pages, sections = {}, []
    for name in sorted(names):
        packs = packs_of(leaderboards / STUDIES / name)
        sections.append(f'<h2><a href="{_PAGES}/{quote(name)}.html">{html.escape(name)}</a></h2>')
        sections += [_limits(pack, packs) for pack in packs]
        records, runs = read_folders(packs)
        view = ReportOptions(published_rule(runs))
        pages[f"{name}.html"] = render_html(build_report(records, view, runs), records, view)
    (site / _PAGES).mkdir(parents=True, exist_ok=True)
    for name, text in pages.items():
        (site / _PAGES / name).write_text(text, encoding="utf-8")
    (site / "index.html").write_text(_INDEX.format("\n".join(sections)), encoding="utf-8")


def _limits(pack: Path, board: Sequence[Path]) -> str:
    findings = verify(pack, board)
    if refusals := sentences(findings, REFUSED):
        raise InputError(f"{pack} may not be published. {refusals[0]}")
    origin = "Submitted" if pack.parent.parent.name == SUBMISSIONS else "Ours"
    items = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in sentences(findings, UNCHECKED))
    return f"<details><summary>{origin}: {html.escape(pack.name)}</summary>Not checked:<ul>{items}</ul></details>"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("leaderboards", type=Path)
    parser.add_argument("site", type=Path, help="the folder to write. Nothing is uploaded")
    options = parser.parse_args(arguments)
    try:
        build(options.leaderboards, options.site)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
