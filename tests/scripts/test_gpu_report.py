"""`make gpu-report`, rehearsed on the CPU."""

import os
import re
import signal
import sys
import time

import pytest

from scripts.gpu_report.parts import Part, run_all, tell
from tests.helpers import PROJECT, run_process


@pytest.mark.slow
def test_the_rehearsal_fills_every_part_of_the_page(tmp_path):
    command = [sys.executable, "-m", "scripts.gpu_report", "--rehearse", "--seconds", 3000, "--out", tmp_path]
    result = run_process(*command, cwd=PROJECT)
    assert result.returncode == 0, result.stdout + result.stderr
    page = (tmp_path / "report.md").read_text()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", page))
    assert {"images a second", "peak GB", "estimated GB", "step over bare"} <= set(header)
    assert {"bdl-paper", "sr-st-paper", "sst-paper", "cole-linear"} <= {row[0] for row in rows} and all(map(all, rows))
    assert "on 2 of the devices" in page and page.count("; ratio ") >= 6 and re.search(r"\d+ skipped", page)


@pytest.mark.slow
def test_a_forked_part_may_still_start_cuda(tmp_path):
    """With a CUDA build of torch, one question about CUDA in the parent forbids that, even on a machine with no GPU."""
    script = f"""
import sys, torch
from scripts.gpu_report import __main__, measurements, parts
probe = parts.Part("probe", "Forks", lambda: print("forbidden:", torch.cuda._is_in_bad_fork()))
every_part = measurements.Bench.parts
measurements.Bench.parts = lambda bench: every_part(bench) and [probe]
sys.argv = ["report", "--rehearse", "--out", {str(tmp_path)!r}]
__main__.main()
"""
    result = run_process(sys.executable, "-c", script, cwd=PROJECT)
    assert result.returncode == 0, result.stderr
    assert "forbidden: False" in (tmp_path / "report.md").read_text()


def test_the_report_goes_on_after_an_error_a_crash_and_a_hang(tmp_path):
    def fail():
        tell(first_figure=12)
        raise ValueError("no such kernel")

    parts = [
        Part("error", "Table", fail),
        Part("crash", "Table", lambda: os.kill(os.getpid(), signal.SIGKILL)),
        Part("hang", "Text", lambda: time.sleep(600), share=0.002),
        Part("last", "Text", lambda: print("all well")),
    ]
    assert not run_all(parts, 200, tmp_path, "# Report")
    page = (tmp_path / "report.md").read_text()
    for line in ("error: ValueError: no such kernel", "crash: ended by signal 9", "hang: stopped after", "all well"):
        assert f"- {line}" in page
    assert re.search(r"\| error +\| +12 \|", page) and "Traceback" in (tmp_path / "error.log").read_text()
