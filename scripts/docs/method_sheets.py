"""Rewrite what is generated from the built-in plugins: the end of the methods page, and the list of their titles.

python -m scripts.docs.method_sheets docs/methods.md
"""

import json
import sys
from pathlib import Path

from plbench.data.dataset import DATASETS
from plbench.method.registry import METHODS
from plbench.method.sheets import facts_of, kind_of, verification_of
from plbench.results.titles import BUILT_IN

GENERATED = "<!-- The rest is generated: python -m scripts.docs.method_sheets docs/methods.md -->"


def as_markdown() -> str:
    methods = [method for method in METHODS.all().values() if method.built_in]
    rows = [
        (f"[`{method.name}`](#{method.name})", method.summary, kind_of(method), verification_of(method))
        for method in methods
    ]
    table = "\n".join(
        f"| {' | '.join(row)} |" for row in [("method", "what it does", "kind", "verified"), ["---"] * 4, *rows]
    )
    sheets = [
        f"### {method.name}\n\n" + "\n".join(f"- **{name}:** {text}" for name, text in facts_of(method))
        for method in methods
    ]
    return "\n\n".join([GENERATED, "## All methods", table, *sheets]) + "\n"


def titles() -> str:
    methods = {name: method.shown.model_dump() for name, method in METHODS.all().items() if method.built_in}
    datasets = {name: reader.title or name for name, reader in DATASETS.all().items() if reader.built_in}
    return json.dumps({"methods": methods, "datasets": datasets}, indent=1) + "\n"


if __name__ == "__main__":
    BUILT_IN.write_text(titles(), encoding="utf-8")
    page = Path(sys.argv[1])
    page.write_text(page.read_text(encoding="utf-8").partition(GENERATED)[0] + as_markdown(), encoding="utf-8")
