"""Rewrite the generated part of the methods page: python -m plbench.tools.maintenance.method_sheets docs/methods.md"""

import sys
from pathlib import Path

from plbench.method.registry import METHODS
from plbench.method.sheets import facts_of, kind_of, verification_of

GENERATED = "<!-- The rest is generated: python -m plbench.tools.maintenance.method_sheets docs/methods.md -->"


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


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text(encoding="utf-8").partition(GENERATED)[0] + as_markdown(), encoding="utf-8")
