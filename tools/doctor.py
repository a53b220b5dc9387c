"""Report on this machine, and try training on each device. Put the output in a bug report."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from plbench.base.console import count, format_bytes, show
from plbench.base.files import user_path

from .arguments import flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "--data-root DIR", "where to look for datasets (default: the current folder)")
    flag(parser, "--out DIR", "the results folder whose free disk space is reported", default="runs")
    flag(parser, "--workers N", "how many image loader processes to measure, as in `plbench run`")
    flag(parser, "--json", "print the report as JSON")


def run(options: argparse.Namespace) -> int:
    from plbench.doctor import examine
    from plbench.suites.description import Grid

    grid = Grid.read({"data_root": options.data_root, "out": options.out, "workers": options.workers})
    report = examine(grid.root, user_path(grid.out), grid.workers)
    show(json.dumps(report) if options.json else "\n".join(_lines(report)))
    return int(any(check["problem"] for check in report["checks"]))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    machine, disk = report["machine"], report["free_disk_bytes"]
    shared = machine["free_shared_memory_bytes"]
    yield "Versions: " + ", ".join(f"{name} {version or 'absent'}" for name, version in report["versions"].items())
    yield f"System: {machine['system']}, {machine['usable_cores']} of {machine['cores']} cores usable"
    in_shared = "" if shared is None else f", {format_bytes(shared)} free in /dev/shm"
    yield f"Memory: {format_bytes(machine['usable_memory_bytes'])} usable{in_shared}"
    yield f"Disk: {format_bytes(disk['results'])} free for results, {format_bytes(disk['cache'])} for the cache"
    yield "Devices:"
    for device in report["devices"]:
        memory = format_bytes(device["memory_bytes"])
        yield f"  {device['device']}: {device['name']}, {memory}, trains in {device['precision']}"
    yield "Datasets:"
    yield from (f"  {name}: {state}" for name, state in report["datasets"].items())
    yield "Weights:"
    for name, is_cached in report["weights"].items():
        yield f"  {name}: {'cached' if is_cached else 'not downloaded'}"
    yield "Checks:"
    for check in report["checks"]:
        detail = check["problem"]
        if not detail and "images_per_second" in check:
            detail = f"{check['images_per_second']:,.0f} a second, with {count(check['workers'], 'loader')}"
        elif not detail:
            step = f"{1000 * check['step_seconds']:.0f} ms a step"
            detail = f"{step}, logits within {check['difference_from_cpu']:.1g} of the CPU's"
        yield f"  {'FAIL' if check['problem'] else 'ok':4}  {check['name']}: {detail}"
