"""The processes that train one cohort together. With one process, every call here does nothing."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import batch_norm

T = TypeVar("T")
# A rank may wait this long while another builds a feature cache. A dead rank is noticed at once, by its supervisor.
_TIMEOUT = timedelta(hours=2)


class Ranks:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, rendezvous: str = "env://") -> None:
        self.device, self.rank, self.size = device, rank, size
        self._control: Any = None
        if size > 1:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if not dist.is_initialized():
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, rendezvous, _TIMEOUT, world_size=size, rank=rank)
            # Flags and objects go over the CPU, so that reading them never waits for a GPU.
            self._control = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self._control)
        return box[0]

    def from_all(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def first(self, problem: T | None) -> T | None:
        """The first rank's problem, on every rank, so that all drop a cell together."""
        if self.size == 1:
            return problem
        flag = torch.tensor([int(problem is not None)])
        dist.all_reduce(flag, group=self._control)
        return next(item for item in self.from_all(problem) if item is not None) if flag.item() else None

    def share_of(self, rows: np.ndarray) -> np.ndarray:
        """This rank's part of a batch. All parts have one length: the last is padded with the batch's first rows."""
        length = -(-len(rows) // self.size)
        return np.resize(rows, (self.size, length))[self.rank]

    def rows_of(self, whole: Tensor) -> Tensor:
        """`share_of`, for a tensor on the device."""
        length = -(-len(whole) // self.size)
        return whole[torch.arange(self.rank * length, (self.rank + 1) * length, device=whole.device) % len(whole)]

    def average(self, tensors: Iterable[Tensor]) -> None:
        """In place, over the ranks."""
        for tensor in tensors if self.size > 1 else ():
            dist.all_reduce(tensor)
            tensor.div_(self.size)

    def gather(self, part: Tensor, rows: int) -> Tensor:
        """The whole batch [views, rows, ...] from each rank's part, without the padding and with no gradient."""
        if self.size == 1:
            return part.detach()
        parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, part.detach().contiguous())
        return torch.cat(parts, dim=1)[:, :rows].contiguous()

    def gradient_share(self, whole: Tensor) -> Tensor:
        """The backward pass of `gather`. The factor undoes the average that DDP takes over ranks."""
        if self.size == 1:
            return whole
        padded = nn.functional.pad(whole, (0, 0) * (whole.ndim - 2) + (0, -whole.shape[1] % self.size))
        return padded.chunk(self.size, dim=1)[self.rank] * self.size

    def synchronise_batch_norm(self, network: nn.Module) -> None:
        if self.size > 1 and self.device.type == "cuda":
            batch_norm.synchronise(network)

    def wrap(self, network: nn.Module) -> nn.Module:
        if self.size == 1:
            return network
        from mmengine.model import MMDistributedDataParallel

        # Buffers are averaged after each epoch instead. torch 2.14 renamed this argument.
        arguments = inspect.signature(nn.parallel.DistributedDataParallel).parameters
        sync_buffers = "forward_sync_buffers" if "forward_sync_buffers" in arguments else "broadcast_buffers"
        device_ids = [self.device.index] if self.device.type == "cuda" else None
        return MMDistributedDataParallel(module=network, device_ids=device_ids, **{sync_buffers: False})

    @contextmanager
    def averaged_buffers(self, networks: Iterable[nn.Module]) -> Iterator[None]:
        """For a checkpoint within an epoch. Afterwards each rank has its own again, so saving changes no result."""
        networks = list(networks) if self.size > 1 else []
        originals = [(buffer, buffer.clone()) for network in networks for buffer in network.buffers()]
        for network in networks:
            self.average_buffers(network)
        yield
        for buffer, original in originals:
            buffer.copy_(original)

    def average_buffers(self, network: nn.Module) -> None:
        """BatchNorm statistics differ by rank on CPUs. Once equal, the leader's checkpoint stands for all."""
        self.average(buffer for buffer in network.buffers() if buffer.is_floating_point())
