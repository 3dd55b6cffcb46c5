"""Where a process stands among the data × sequence ranks."""

import os
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from jori.infra.errors import UserError
from jori.schemas.train import ParallelSettings, TrainSettings

Value = TypeVar("Value")


class Mesh(NamedTuple):
    data: int
    sequence: int
    rank: int
    device: torch.device
    sequence_group: Any  # None for a sequence of one

    @property
    def size(self) -> int:
        return self.data * self.sequence

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence

    @property
    def sequence_rank(self) -> int:
        return self.rank % self.sequence

    def total(self, *values: float | torch.Tensor) -> list[float]:
        """Each summed over all ranks."""
        summed = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        if self.size > 1:
            dist.all_reduce(summed)
        return summed.tolist()

    def total_of_groups(self, *values: float) -> list[float]:
        """For what all ranks of a sequence group know alike."""
        return self.total(*(value * (self.sequence_rank == 0) for value in values))

    def most(self, count: int) -> int:
        return max(self.gathered(count))

    def gathered(self, value: Value, group: Any = None) -> list[Value]:
        """From every rank, or those of a group."""
        values = [value] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values


def mesh_shape(parallel: ParallelSettings, processes: int, packs_a_step: int) -> tuple[int, int]:
    data, sequence = parallel.data or max(processes // parallel.sequence, 1), parallel.sequence
    if data * sequence != processes:
        raise UserError(
            f"parallel.data × parallel.sequence is {data} × {sequence}, but there are {processes} processes."
        )
    if packs_a_step % data:
        raise UserError(f"packs_a_step ({packs_a_step}) must be a multiple of parallel.data ({data}).")
    return data, sequence


def count_ranks(settings: TrainSettings, gpus: int) -> int:
    """How many processes to start. Without GPUs, any number will run."""
    sequence = settings.parallel.sequence
    data = settings.parallel.data or max(gpus // sequence, 1)
    if 0 < gpus < data * sequence:
        raise UserError(f"parallel.data × parallel.sequence is {data} × {sequence}, but there are {gpus} GPU(s).")
    mesh_shape(settings.parallel, data * sequence, settings.packs_a_step)
    return data * sequence


def join_mesh(parallel: ParallelSettings, packs_a_step: int) -> Mesh:
    """Under torchrun, Ray or neither. Neighbouring ranks share a pack, since they talk the most."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # packs of ever new lengths would fragment the memory
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        if not dist.is_initialized():  # the launcher on Ray has chosen the device already
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        device = torch.device("cuda", torch.cuda.current_device())
    if not dist.is_initialized():
        alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **alone)
    data, sequence = mesh_shape(parallel, dist.get_world_size(), packs_a_step)
    group = None
    if sequence > 1:
        group = init_device_mesh(device.type, (data, sequence), mesh_dim_names=("data", "sequence")).get_group(
            "sequence"
        )
    return Mesh(data, sequence, dist.get_rank(), device, group)
