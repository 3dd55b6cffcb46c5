"""Mixed precision and sharded training on one machine's CPU, in place of FSDP.

FSDP casts, gathers and reduces every weight for every pack, and gloo sends all that through sockets. On a CPU that
takes longer than the layers. Here the layers compute on one whole copy of the weights, in memory that all ranks share,
and only the master weights and the optimiser are sharded (ZeRO stage 1, https://arxiv.org/abs/1910.02054).
"""

import itertools
import math
import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from jori.infra.models.cpu import add_to
from jori.tasks.training.mesh import Mesh

_ALIGNMENT = 64  # bytes in a cache line


class _Weight(NamedTuple):
    master: nn.Parameter
    shard: Tensor  # this rank's rows of it
    working: nn.Parameter
    gradients: list[Tensor]  # each rank's sum over its packs, whole and in float32


def shared_memory(mesh: Mesh, size: int) -> mmap.mmap | None:
    """None unless all ranks are on one Linux machine. It is not in /dev/shm, which containers keep small."""
    if mesh.size == 1:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with ExitStack() as stack:
        name, path, memory = f"jori-{secrets.token_hex(16)}", "", None
        if mesh.rank == 0 and hasattr(os, "memfd_create"):
            stack.callback(os.close, descriptor := os.memfd_create(name))
            os.ftruncate(descriptor, size)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        name, path = mesh.gathered((name, path))[0]
        with suppress(OSError):
            if name in Path(path).readlink().name:  # on another machine, that path is some other file
                with Path(path).open("r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        return memory if all(mesh.gathered(memory is not None)) else None


def _aligned_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


class WorkingCopies:
    """As under FSDP, the model holds its master weights but from `gather` to `release`, which every rank calls."""

    @classmethod
    def of(cls, model: nn.Module, mesh: Mesh, dtype: torch.dtype, master: torch.dtype) -> "WorkingCopies | None":
        """None if the ranks cannot share memory."""
        layout = [
            (weight, kind)
            for weight in model.parameters()
            for kind in (dtype, *[torch.float32] * (mesh.size if weight.requires_grad else 0))
        ]
        offsets = [0, *itertools.accumulate(_aligned_bytes(weight.shape, kind) for weight, kind in layout)]
        if (memory := shared_memory(mesh, offsets.pop())) is None:
            return None
        tensors: dict[nn.Parameter, list[Tensor]] = {}
        for (weight, kind), offset in zip(layout, offsets, strict=True):
            tensor = torch.frombuffer(memory, dtype=kind, count=weight.numel(), offset=offset).view(weight.shape)
            if weight.requires_grad:
                tensors.setdefault(weight, []).append(tensor)
            else:
                weight.data = tensor.copy_(weight.data)
        return cls(model, mesh, master, tensors)

    def __init__(
        self, model: nn.Module, mesh: Mesh, master: torch.dtype, tensors: dict[nn.Parameter, list[Tensor]]
    ) -> None:
        """`tensors` has, for each trained weight, the place of its working copy and of each rank's gradient."""
        self._mesh, self._is_gathered = mesh, False
        self._device_mesh = init_device_mesh("cpu", (mesh.size,))
        self._with_gradient: set[int] = set()  # the numbers of the weights that this rank has one for
        self._weights: list[_Weight] = []
        for number, (original, (working, *gradients)) in enumerate(tensors.items()):
            shard = self._own_rows(original.data).to(master, copy=True)
            sharded = nn.Parameter(self._sharded(shard, original))
            self._weights.append(weight := _Weight(sharded, shard, nn.Parameter(working), gradients))
            weight.working.register_post_accumulate_grad_hook(partial(self._accumulate, number))
        by_original = dict(zip(tensors, self._weights, strict=True))
        self._places = [
            (module, name, by_original[original])
            for module in model.modules()
            for name, original in module.named_parameters(recurse=False, remove_duplicate=False)
            if original in by_original
        ]
        self._swap("master")

    @property
    def extra_bytes(self) -> int:
        """A rank's share of what this holds, beyond the gradients of its master weights."""
        shares = (weight.working.nbytes // self._mesh.size - weight.shard.nbytes for weight in self._weights)
        return sum(shares) + sum(weight.gradients[0].nbytes for weight in self._weights)

    def _own_rows(self, whole: Tensor) -> Tensor:
        if self._mesh.size == 1:
            return whole
        rows = math.ceil(len(whole) / self._mesh.size)
        return whole[self._mesh.rank * rows : (self._mesh.rank + 1) * rows]

    def _sharded(self, rows: Tensor, whole: Tensor) -> Tensor:
        if self._mesh.size == 1:
            return rows
        return DTensor.from_local(rows, self._device_mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def _swap(self, kind: str) -> None:
        for module, name, weight in self._places:
            module._parameters[name] = getattr(weight, kind)

    def _accumulate(self, number: int, working: Tensor) -> None:
        total = self._weights[number].gradients[self._mesh.rank]
        assert working.grad is not None
        if number in self._with_gradient:
            add_to(total, working.grad)
        else:
            total.copy_(working.grad)
        working.grad = None
        self._with_gradient.add(number)

    @torch.no_grad()
    def gather(self) -> None:
        if not self._is_gathered:
            for weight in self._weights:
                self._own_rows(weight.working).copy_(weight.shard)
            dist.barrier()  # which also keeps a rank from overwriting gradients that another is still reading
            self._swap("working")
            self._is_gathered = True

    @torch.no_grad()
    def release(self) -> None:
        """After backward passes, sets the master weights' gradients to the ranks' mean."""
        if not self._is_gathered:
            return
        self._swap("master")
        by_rank = self._mesh.gathered(self._with_gradient)
        self._is_gathered, self._with_gradient, own = False, set(), self._mesh.rank
        for number, weight in enumerate(self._weights if any(by_rank) else ()):
            total = self._own_rows(weight.gradients[own])
            if number not in by_rank[own]:
                total.zero_()
            ranks = [rank for rank, numbers in enumerate(by_rank) if number in numbers]
            for rank in ranks:
                if rank != own:
                    total += self._own_rows(weight.gradients[rank])
            if ranks and self._mesh.size > 1:
                total /= self._mesh.size
            weight.master.grad = self._sharded(total.to(weight.shard.dtype), weight.working)
