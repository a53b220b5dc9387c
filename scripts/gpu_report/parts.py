"""Running each part of the report in a process of its own, so that a crash or a hang costs only that part.

The processes are forked, which saves importing torch again. So this one must never start CUDA, nor import mmengine,
which asks whether CUDA is available.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tabulate import tabulate

T = TypeVar("T")
PAGE = "report.md"
_FORK = multiprocessing.get_context("fork")


class Part(NamedTuple):
    name: str
    section: str
    """The heading, and any text, that it goes under."""
    work: Callable[[], object]
    """It prints lines for the page, or calls `tell` for its row of a table."""
    share: float = 1.0
    """Of the time."""


class Outcome(NamedTuple):
    part: Part
    lines: list[str]
    problem: str | None


def tell(**columns: Any) -> None:
    """At once, so that a later failure does not lose them."""
    print(json.dumps({name.replace("_", " "): value for name, value in columns.items()}), flush=True)


def in_a_process(work: Callable[[], T]) -> T:
    with _FORK.Pool(1) as pool:
        return pool.apply(work)


def run_all(parts: Sequence[Part], seconds: float, out: Path, heading: str) -> bool:
    """Whether all passed. The page is written again after each. A part may take twice its share of the time left."""
    out.mkdir(parents=True, exist_ok=True)
    began, outcomes = time.monotonic(), []
    for number, part in enumerate(parts):
        started = time.monotonic()
        share = min(2 * part.share / sum(later.share for later in parts[number:]), 1 if part is parts[-1] else 0.8)
        outcomes.append(_run(part, share * (seconds - (started - began)), out))
        print(f"{part.name}: {outcomes[-1].problem or 'ok'} ({time.monotonic() - started:.0f} s)", flush=True)
        summary = f"{len(outcomes)} of {len(parts)} parts ran in {time.monotonic() - began:.0f} s."
        (out / PAGE).write_text(_page(f"{heading} {summary}", outcomes), encoding="utf-8")
    return not any(outcome.problem for outcome in outcomes)


def _run(part: Part, seconds: float, out: Path) -> Outcome:
    printed, log = out / f"{part.name}.out", out / f"{part.name}.log"
    with printed.open("w") as output, log.open("w") as errors:
        process = _FORK.Process(target=_work, args=(part, output.fileno(), errors.fileno()))
        process.start()
    try:
        process.join(max(seconds, 0))
        status = process.exitcode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)  # with its loaders
        process.kill()
        process.join()
    lines, logged = (file.read_text(errors="replace").strip().splitlines() for file in (printed, log))
    printed.unlink()
    if status is None:
        return Outcome(part, lines, f"stopped after {seconds:.0f} s")
    cause = f"ended by signal {-status}" if status < 0 else logged[-1][:200] if logged else f"exit status {status}"
    return Outcome(part, lines, cause if status else None)


def _work(part: Part, output: int, errors: int) -> None:
    os.setsid()
    os.dup2(output, 1)
    os.dup2(errors, 2)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    part.work()


def _page(heading: str, outcomes: Sequence[Outcome]) -> str:
    paragraphs = [heading]
    if failures := [f"- {part.name}: {problem}. See {part.name}.log." for part, _, problem in outcomes if problem]:
        paragraphs += ["## Failures", "\n".join(failures)]
    for section in dict.fromkeys(outcome.part.section for outcome in outcomes):
        rows, text = [], []
        for part, lines, _ in (outcome for outcome in outcomes if outcome.part.section == section):
            row = {name: value for line in lines if line.startswith('{"') for name, value in json.loads(line).items()}
            rows += [{"part": part.name, **row}] if row else []
            text += [f"- {line}" for line in lines if not line.startswith('{"')]
        paragraphs += [f"## {section}", tabulate(rows, "keys", "github", floatfmt="g", intfmt=","), "\n".join(text)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
