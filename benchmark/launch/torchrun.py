"""Running under torchrun: all of its processes, on every node, train each cohort together."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..base.errors import InputError, describe
from ..planning.cells import Cell
from ..suites.description import Grid
from ..training.hardware import device_memory, is_out_of_memory
from ..training.ranks import Ranks
from .costs import peak_bytes
from .devices import Devices, read_devices
from .execution import run_job
from .jobs import Job
from .local import Outcomes, watching


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def join_ranks(device_names: Any, per_cell: int) -> Ranks:
    rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    if per_cell not in (1, size):
        raise InputError(f"Under torchrun all {size} processes share each cell. Drop --devices-per-cell {per_cell}.")
    devices = [group[0] for group in read_devices(device_names, 1).groups]
    if all(device.type == "cpu" for device in devices):
        return Ranks(torch.device("cpu"), rank, size)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > len(devices):
        raise InputError(f"This node has {len(devices)} GPUs for its processes. Lower torchrun's --nproc-per-node.")
    return Ranks(devices[local_rank], rank, size)


def run_together(
    cells: Sequence[Cell], jobs: Sequence[Job], out: Path, ranks: Ranks, grid: Grid, bar: tqdm | None
) -> Outcomes:
    """Only the leader's folder counts: every rank takes its list of what is left, and it alone hears the outcomes."""
    by_id = {cell.id: cell for cell in cells}
    if any(ids != list(by_id) for ids in ranks.from_all(list(by_id))):
        raise InputError("torchrun's processes planned different grids. Give every node the same command and data.")
    planned = ranks.from_leader([[cell.id for cell in job.cells] for job in jobs])
    jobs = [Job([by_id[cell_id] for cell_id in ids], out, grid.keep_checkpoints) for ids in planned]
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    machine = Devices([[ranks.device]] * local, chosen_by_user=True, loaders=grid.workers)
    memory = device_memory(ranks.device) // (local if ranks.device.type == "cpu" else 1)
    with watching(jobs, grid.project if ranks.leads else None, bar) as (tell, outcomes):
        for job in jobs:
            is_tight = peak_bytes(job.cells, ranks.device, ranks.size, recomputed=False) > memory
            job = dataclasses.replace(job, recompute=any(ranks.from_all(is_tight)))
            try:
                run_job(job, ranks, machine.resources(job.cells[0].recipe, ranks.device), tell)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                # The other ranks may be waiting for this one inside a layer, so they cannot agree on what to do.
                raise OSError(
                    f"Rank {ranks.rank} ran out of memory ({describe(error)}), which ends a run under torchrun. "
                    "Start it with more processes, each of which then takes less of a batch. Finished work is kept."
                ) from error
    return outcomes
