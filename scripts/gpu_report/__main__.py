"""Measure plbench on this machine's GPUs, with no network and no data, and write one page."""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_SECONDS = 450
"""For all parts together, which leaves half a minute of the eight for starting."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the page and the logs")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the time limit")
    parser.add_argument("--only", help="run only the parts whose name holds one of these comma-separated words")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny networks and images")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="plbench-") as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", PLBENCH_CACHE=f"{scratch}/cache", OMP_WAIT_POLICY="PASSIVE")
        os.environ.update({"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {})
        from . import measurements, parts  # now, since their libraries read those variables on import

        gpus, problem = parts.in_a_process(measurements.find_gpus)
        if not (gpus or options.rehearse):
            sys.exit(f"There is no GPU to measure. {problem} To rehearse on the CPU, add --rehearse.")
        bench = measurements.Bench(Path(scratch), gpus)
        words = (options.only or "").split(",")
        chosen = [part for part in bench.parts() if any(word in part.name for word in words)]
        if not chosen:
            parser.error(f"--only names no part. They are: {', '.join(part.name for part in bench.parts())}.")
        bench.write_photos()
        has_passed = parts.run_all(chosen, options.seconds, options.out, bench.heading())
    print(f"Wrote {options.out / parts.PAGE}")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
