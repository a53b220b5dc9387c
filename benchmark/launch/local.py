"""Running jobs on this machine, with one progress bar over all of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from tqdm import tqdm

from ..base.console import progress_bar, say
from ..planning.cells import with_first_stages
from ..results.records import LOG
from ..tracking.cells import Project
from ..tracking.live import following
from ..training.hardware import breaks_device
from ..training.ranks import Ranks
from .costs import cell_work
from .devices import Devices
from .execution import run_job
from .jobs import Job, balance, within_memory
from .pool import Pool, check_portable
from .scorekeeper import Event, Listener

# Less work than this is done sooner than workers can start.
_WORK_WORTH_WORKERS = 5e11

Outcomes = dict[str, Event]


def run_locally(
    jobs: Sequence[Job],
    devices: Devices,
    project: Project | None = None,
    pool: Pool | None = None,
    bar: tqdm | None = None,
) -> Outcomes:
    """The rounds of a search have one `pool` and one `bar`, whose total is their work."""
    jobs, pool = [within_memory(job, devices) for job in jobs], pool or Pool()
    if any(job.recompute for job in jobs):
        say("The activations would not fit in memory, so they are recomputed. That takes longer, with the same result.")
    work = max(sum(job.work for job in jobs), 0 if bar is None else bar.total)
    small = work < _WORK_WORTH_WORKERS and not (devices.chosen_by_user or pool.has_workers)
    with watching(jobs, project, bar) as (tell, outcomes):
        in_process = devices.count == 1 or (small and len(devices.groups[0]) == 1)
        if not (in_process and _run_here(jobs, devices, tell)):
            check_portable([cell for job in jobs for cell in job.cells])
            pool.run(balance(jobs, len(devices.groups)), devices, tell)
    return outcomes


def _run_here(jobs: Sequence[Job], devices: Devices, tell: Listener) -> bool:
    """False if a cell has left this process unable to use its GPU. Workers, which can be replaced, then go on."""
    try:
        for job in jobs:
            run_job(job, Ranks(devices.first), devices.resources(job.cells[0].recipe, devices.first), tell)
    except RuntimeError as error:
        if not breaks_device(error):
            raise
        return False
    return True


@contextmanager
def watching(
    jobs: Sequence[Job], project: Project | None, of_search: tqdm | None = None
) -> Iterator[tuple[Listener, Outcomes]]:
    """A listener that shows progress, names failures and sends curves to W&B, and the outcomes that it has heard."""
    asked_for = {cell.id: cell for job in jobs for cell in job.cells}
    cells = with_first_stages(asked_for.values())
    work = {cell_id: cell_work(cell).total for cell_id, cell in cells.items()}
    progress = dict.fromkeys(cells, 0.0)
    outcomes: Outcomes = {}

    def tell(event: Event) -> None:
        if event.curve and follow and event.cell_id in asked_for:
            follow(cells[event.cell_id].description(), event.curve)
        if event.cell_id in outcomes:
            return
        if event.status:
            outcomes[event.cell_id] = event
            done = f"{len(outcomes)} of {len(cells)}"
            bar.set_postfix_str(f"{done} trials of this round" if is_tuning else f"{done} cells", refresh=False)
        if event.status == "failed" or (event.status == "declined" and cells[event.cell_id].sees_test):
            log = cells[event.cell_id].folder(jobs[0].out) / LOG
            where = f" (see {log})" if event.status == "failed" and log.exists() else ""
            say(f"{cells[event.cell_id].title} {event.status}: {event.reason}{where}")
        # The steps that a pruned trial leaves go to other trials.
        gained = 0.0 if event.status == "pruned" else max(0.0, event.progress - progress[event.cell_id])
        progress[event.cell_id] += gained
        bar.update(min(gained * work[event.cell_id], bar.total - bar.n))

    is_tuning = bool(jobs) and not jobs[0].cells[0].sees_test
    with (
        following(project) if project and jobs and not is_tuning else nullcontext() as follow,
        progress_bar("Training", 0) if of_search is None else nullcontext(of_search) as bar,
    ):
        bar.total = max(bar.total, bar.n + sum(work.values()))  # a search may go on beyond the edge of a range
        yield tell, outcomes
