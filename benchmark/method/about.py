"""What a method says of itself: where it comes from, and how far it can be trusted."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Literal

Verification = Literal["authors' code", "equations", "unverified"]
VERIFICATIONS: tuple[Verification, ...] = ("authors' code", "equations", "unverified")
"""What the tests compare a method with, from the strongest to none."""
WHOLE_RUNS = frozenset(
    {"pasl", "selective", "sr", "sr-st", "an-ls", "wan", "epr", "role", "ll-r", "ll-ct", "ll-cp", "boostlu"}
    | {"gpr", "aevlp", "positivecoop"}
)
"""The methods whose training the tests also compare with the authors' program, from the first step to the last."""


@dataclass(frozen=True, kw_only=True)
class About:
    """A method's paper, and how far the implementation is verified. Pass it to `register_method` as `about`."""

    citation: str = ""
    """The paper's authors, title and venue."""
    url: str = ""
    """The paper's address, which the HTML page links to. That of a built-in method fills in `citation` and `cite`."""
    cite: str = ""
    """The paper's BibTeX key, for `plbench leaderboard --cite`."""
    defaults: str = ""
    """Where the default hyperparameters come from."""
    verified: Verification | None = None
    """What the tests compare it with: "authors' code", "equations" or "unverified". Tables mark the last."""
    departures: tuple[str, ...] = ()
    """How it differs from the authors' method, a sentence for each difference."""
    outside_pretraining: bool = False
    """Whether it uses a model that was trained on more than ImageNet, such as CLIP."""
    check_with: Mapping[str, Any] = field(default_factory=dict)
    """Hyperparameters and recipe values with which a short run on tiny data reaches all of its branches."""

    def __post_init__(self) -> None:
        for name, value in _built_in_papers().get(self.url, {}).items():
            object.__setattr__(self, name, getattr(self, name) or value)


@functools.cache
def _built_in_papers() -> dict[str, dict[str, str]]:
    """The BibTeX key and the citation of each, by its address."""
    papers = {}
    for entry in (resources.files("plbench.methods") / "papers.bib").read_text(encoding="utf-8").split("\n\n"):
        fields = {name: re.sub("[{}]", "", value) for name, value in re.findall(r"(\w+) = \{(.*)\}", entry)}
        names = [author.partition(",")[0] for author in fields["author"].split(" and ")]
        authors = " and ".join(names) if len(names) <= 2 else f"{names[0]} et al."
        citation = f'{authors}, "{fields["title"]}", {fields.get("booktitle") or fields["journal"]}, {fields["year"]}.'
        papers[fields["url"]] = {"cite": re.split("[{,]", entry)[1], "citation": citation}
    return papers
