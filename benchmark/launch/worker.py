"""A worker process. It runs the jobs that arrive on a socket, and dies when the other end closes."""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    inbox: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    search_path, device, rank, size, rendezvous, with_progress = pickle.loads(inbox.get())
    sys.path += [folder for folder in search_path if folder not in sys.path]

    gc.disable()  # the imports make only objects that last, so collecting among them is time lost
    import torch

    from ..base.console import relay_messages
    from ..training import runner  # noqa: F401
    from ..training.contract import Failure
    from ..training.ranks import Ranks
    from .execution import run_job

    gc.freeze()
    gc.enable()
    relay_messages(connection.send, with_progress)
    try:
        ranks = Ranks(torch.device(device), rank, size, rendezvous)
        while True:
            job, threads = pickle.loads(inbox.get())
            run_job(job, ranks, threads, connection.send)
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
