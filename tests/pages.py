"""The examples and links of a markdown page."""

import functools
import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from .helpers import PROJECT

DOCS = sorted(f"docs/{path.name}" for path in (PROJECT / "docs").glob("*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", *DOCS]
_COMMAND = re.compile(r"(plbench |tools/\w+\.py |python -m plbench\.)")
_PLACEHOLDER = re.compile(r"\b(?!DIR\b)[A-Z]{3,}\b")  # examples may use DIR for the data


class Example(NamedTuple):
    language: str
    text: str
    """A block, or one command of a shell block."""


@functools.cache
def _tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse((PROJECT / page).read_text(encoding="utf-8"))
    return [token for parent in blocks for token in (parent, *(parent.children or ()))]


def words(line):
    return shlex.split(line, comments=True)


def examples(page):
    """In the page's order. Code within a sentence counts if it is a whole call or command, with no blank to fill."""
    for token in _tokens(page):
        text = token.content
        if token.type in ("fence", "code_block"):
            lines = text.replace("\\\n", "").splitlines()
            if token.info == "sh" or (token.info in ("", "text") and any(map(_COMMAND.match, lines))):
                yield from (Example("sh", line.split(" #")[0].strip()) for line in lines if words(line))
            else:
                yield Example(token.info or "text", text)
        elif token.type == "code_inline" and not _PLACEHOLDER.search(text):
            if re.fullmatch(r"plbench\.\w+\(.*\)", text):
                yield Example("python", f"import plbench\n{text}")
            elif _COMMAND.match(text) and len(words(text)) > 2 and not words(text)[-1].startswith("--"):
                yield Example("sh", text)


def block(page, start):
    """The one block that starts so."""
    (text,) = (example.text for example in examples(page) if example.text.startswith(start))
    return text


def code_in_sentences(page):
    return [token.content for token in _tokens(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _tokens(page))
    return [target for target in targets if target and not re.match(r"\w+:", target)]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = [tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ("".join(part.content for part in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}
