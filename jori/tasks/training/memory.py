"""Chooses the precision, and how much each layer recomputes, from an estimate of the memory that each way takes."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import nn

from jori.schemas.train import TrainSettings
from jori.tasks.training.mesh import Mesh

_USABLE = {"cuda": 0.92, "cpu": 0.7}
_MOST_FOR_WEIGHTS = 0.5  # of the memory; activations need the rest


class Stack(NamedTuple):
    """Layers of one size, and the bytes that each keeps for the backward pass in each way."""

    layers: Sequence[nn.Module]
    full: int
    lean: int
    none: int


def stack(layers: Iterable[nn.Module], token_bytes: int, width: int, attention: int, inner: int, copied: bool) -> Stack:
    """`copied` is whether the attention's output is kept twice, as when it is joined from pieces."""
    lean = width + attention * (1 + copied)
    return Stack(
        list(layers),
        token_bytes * width,
        token_bytes * lean,
        token_bytes * (lean + 8 * width + 3 * attention + 4 * inner),
    )


def room(mesh: Mesh) -> int:
    """Bytes that a rank may use. The least of all ranks', since those of a group must recompute alike."""
    if mesh.device.type == "cuda":
        available = torch.cuda.mem_get_info(mesh.device)[0] + torch.cuda.memory_reserved(mesh.device)
    else:
        available = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    least = torch.tensor(int(available * _USABLE[mesh.device.type]), device=mesh.device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


def choose_precision(settings: TrainSettings, mesh: Mesh, trained: int) -> str:
    """By the card's size and not by what is free, so that a resumed run chooses the same."""
    if settings.precision != "auto":
        return settings.precision
    if mesh.device.type == "cpu" or not torch.cuda.is_bf16_supported(including_emulation=False):
        return "float32"
    size = torch.cuda.get_device_properties(mesh.device).total_memory
    return "mixed" if 16 * trained / mesh.size <= _MOST_FOR_WEIGHTS * size else "bfloat16"


def plan_recomputing(stacks: Sequence[Stack], budget: int, head_bytes: int, setting: str) -> None:
    """Keeping the attention's output saves the most time a byte, so every layer gets that before any keeps all."""
    for tower in stacks:
        for layer in tower.layers:
            layer.recompute = "full" if setting == "auto" else setting  # type: ignore[assignment]
    # One layer at a time is worked out again, with its gradients.
    budget -= max(head_bytes, *(2 * tower.none for tower in stacks)) + sum(
        tower.full * len(tower.layers) for tower in stacks
    )
    for way, lesser in (("lean", "full"), ("none", "lean")) if setting == "auto" else ():
        for tower in stacks:
            more = getattr(tower, way) - getattr(tower, lesser)
            for layer in reversed(tower.layers):
                if layer.recompute == lesser and more <= budget:
                    layer.recompute, budget = way, budget - more  # type: ignore[assignment]
