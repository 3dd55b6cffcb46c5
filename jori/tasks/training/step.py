"""One optimiser step over several packs, with one denominator over all of them and all ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from jori.tasks.training.learner import Learner, local
from jori.tasks.training.packs import ImageUse, Pack, UnreadableImage
from jori.tasks.training.slices import Slice, cut


class Loaded(NamedTuple):
    pack: Pack
    part: Slice
    pixels: list[Tensor]
    unreadable: np.ndarray  # for each sample, as far as this rank has seen


class Measured(NamedTuple):
    """Over all ranks."""

    loss_sum: float
    weight: float
    tokens: int
    samples_with_images: int
    unreadable: int


def load(learner: Learner, pixels_of: Callable[[ImageUse], Tensor], threads: Executor, pack: Pack) -> Loaded:
    """Only the images that this rank's slice touches."""
    mesh = learner.mesh
    part = cut(pack, mesh.sequence_rank, mesh.sequence, learner.model.config.image_token_id, learner.settings.average)
    unreadable = np.zeros(len(pack), np.int32)

    def one(use: tuple[int, ImageUse]) -> Tensor:
        try:
            pixels = pixels_of(use[1])
        except UnreadableImage:
            pixels, unreadable[use[0]] = learner.family.blank(use[1]), 1
        pixels = pixels.to(learner.dtype)
        return pixels.pin_memory() if mesh.device.type == "cuda" else pixels

    return Loaded(pack, part, list(threads.map(one, part.images)), unreadable)


def measure(learner: Learner, batch: Sequence[Loaded], counted: Sequence[bool] = ()) -> Measured:
    """Leaves the mean loss's gradients, if enabled. A pack that is not `counted` only keeps the ranks in step."""
    mesh = learner.mesh
    unreadable = torch.from_numpy(np.concatenate([one.unreadable for one in batch]))
    if mesh.sequence_group is not None:  # an image may have failed on another rank
        dist.all_reduce(unreadable := unreadable.to(mesh.device), dist.ReduceOp.MAX, mesh.sequence_group)
    skipped = [own.numpy() > 0 for own in unreadable.cpu().split([len(one.pack) for one in batch])]
    weights = [
        one.part.weights * ~own[one.part.samples] * counts
        for one, own, counts in zip(batch, skipped, counted or [True] * len(batch), strict=True)
    ]
    samples = [sample for one in batch for sample in one.pack] if mesh.sequence_rank == 0 else []
    weight, *counts = mesh.total(
        sum(own.sum() for own in weights),
        sum(len(sample.tokens) for sample in samples),
        sum(bool(sample.images) for sample in samples),
        int(unreadable.sum()) * (mesh.sequence_rank == 0),
    )
    # Gradients are averaged over the ranks, and what is wanted is their sum.
    scale = mesh.size / (weight or 1)
    total = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for one, own in zip(batch, weights, strict=True):
        loss = learner(one.part, one.pixels, own * scale)
        if loss.requires_grad:
            loss.backward()
        total += loss.detach()
    for module in learner.modules():  # without a backward pass, FSDP leaves the outermost weights gathered
        if isinstance(module, FSDPModule):
            module.reshard()
    tokens, with_images, lost = map(int, counts)
    return Measured(mesh.total(total)[0] / scale, weight, tokens, with_images, lost)


def clip_gradients(learner: Learner) -> float:
    """Returns their norm as it was."""
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    for weight in weights:
        if weight.grad is None:  # as for the tower in a step without images; several ranks would have zeros
            weight.grad = torch.zeros_like(weight)
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    norms = torch._foreach_norm(gradients, 2, torch.float32)
    norm = learner.mesh.total(torch.stack(norms).double().square().sum())[0] ** 0.5
    if (most := learner.settings.optimiser.max_grad_norm) and norm > most:
        torch._foreach_mul_(gradients, most / norm)
    return norm


def update(optimiser: torch.optim.Optimizer, rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate * group["factor"]
    optimiser.step()
    optimiser.zero_grad()
