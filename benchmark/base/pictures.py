"""Drawing a figure into a file that the user named."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .console import say
from .files import check_output, check_replaceable, output_file

_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 8, "pdf.fonttype": 42}


def check_picture(out: Path, command: str) -> None:
    check_output(out, (".png", ".pdf"))
    check_replaceable(out, f"a picture of `plbench {command}`", lambda data: f"plbench {command}".encode() in data)


@contextmanager
def drawing(out: Path, command: str, dpi: int) -> Iterator[Any]:
    """A figure in which users' names stay text. It is saved at the end, with the `command` that drew it."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure = Figure(layout="constrained")
        yield figure
        with output_file(out) as file:
            figure.savefig(file, format=out.suffix.lower()[1:], dpi=dpi, metadata={"Creator": f"plbench {command}"})
    say(f"Wrote {out}.")
