"""A worker process. It runs the jobs that arrive on a socket, and dies when the other end closes."""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

_CHECKPOINT_SIGNALS = [signal.SIGUSR2, signal.SIGTERM] if "SLURM_JOB_ID" in os.environ else [signal.SIGUSR2]
"""Slurm sends the first before a time limit, and the second before it pre-empts a job."""


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    for number in _CHECKPOINT_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # until there is something to save
    inbox: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    search_path, device, rank, size, rendezvous, with_progress = pickle.loads(inbox.get())
    sys.path += [folder for folder in search_path if folder not in sys.path]

    gc.disable()  # the imports make only objects that last, so collecting among them is time lost
    import torch

    from ..base.console import relay_messages
    from ..training import preemption, runner  # noqa: F401
    from ..training.allocator import reuse_freed_memory
    from ..training.contract import Failure
    from ..training.ranks import Ranks
    from .execution import run_job

    gc.freeze()
    gc.enable()
    reuse_freed_memory()
    for number in _CHECKPOINT_SIGNALS:
        signal.signal(number, lambda *_: preemption.request_checkpoint(then=lambda: connection.send(preemption.SAVED)))
    relay_messages(connection.send, with_progress)
    try:
        ranks = Ranks(torch.device(device), rank, size, rendezvous)
        while True:
            job, resources = pickle.loads(inbox.get())
            run_job(job, ranks, resources, connection.send)
            connection.send(None)
    except Exception as error:
        connection.send(Failure.of(error))
        inbox.get()  # until the pool, having read that, ends this process


def _listen(connection: Connection, inbox: queue.Queue[bytes]) -> None:
    try:
        while True:
            inbox.put(connection.recv_bytes())
    except (EOFError, OSError):
        # The grid is gone, perhaps killed outright. This process leads a group that holds its loaders too.
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
