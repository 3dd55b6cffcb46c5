"""One optimiser step over several packs, with one denominator over all of them and all ranks."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from jori.tasks.training.learner import Learner, local
from jori.tasks.training.mesh import Mesh, Slice, cut
from jori.tasks.training.packs import Pack, Sample, SampleImage, UnreadableImage
from jori.tasks.training.plain import Batch, PlainLearner

IMAGE_THREADS = 8


class LoadedPack(NamedTuple):
    pack: Pack
    part: Slice
    pixels: list[Tensor] | list[Batch]
    unreadable: np.ndarray  # for each sample, as far as this rank has seen


class StepTotals(NamedTuple):
    """A step's sums over all ranks."""

    loss_sum: float
    weight: float
    tokens: int
    unreadable: int


def load(learner: Learner, pixels_of: Callable[[SampleImage], Tensor], threads: Executor, pack: Pack) -> LoadedPack:
    """Only the images that this rank encodes."""
    mesh = learner.mesh
    part = cut(pack, mesh.sequence_rank, mesh.sequence, learner.model.config.image_token_id, learner.settings.average)
    if isinstance(learner, PlainLearner):
        return LoadedPack(pack, part, *learner.batches(pack, pixels_of, threads))
    broken = set()

    def load_image(image: SampleImage) -> Tensor:
        try:
            pixels = pixels_of(image)
        except UnreadableImage:
            pixels = learner.family.blank(image)
            broken.add(image)
        pixels = pixels.to(learner.dtype)
        return pixels.pin_memory() if mesh.device.type == "cuda" else pixels

    distinct = list(dict.fromkeys(image for _, image in part.images))
    pixels = dict(zip(distinct, threads.map(load_image, distinct), strict=True))
    unreadable = np.zeros(len(pack), np.int32)
    unreadable[[sample for sample, image in part.images if image in broken]] = 1
    return LoadedPack(pack, part, [pixels[image] for _, image in part.images], unreadable)


def unreadable_samples(mesh: Mesh, batch: Sequence[LoadedPack]) -> list[np.ndarray]:
    """Per pack, which samples have an image that failed to load on any rank."""
    unreadable = torch.from_numpy(np.concatenate([loaded.unreadable for loaded in batch]))
    if mesh.sequence_group is not None:
        dist.all_reduce(unreadable := unreadable.to(mesh.device), dist.ReduceOp.MAX, mesh.sequence_group)
    return [mask.numpy() > 0 for mask in unreadable.cpu().split([len(loaded.pack) for loaded in batch])]


def tally(mesh: Mesh, samples: Sequence[Sample], unreadable: int) -> tuple[int, int]:
    """The last two fields of StepTotals, from what every rank of a sequence group knows alike."""
    tokens, lost = map(int, mesh.total_of_groups(sum(len(sample.tokens) for sample in samples), unreadable))
    return tokens, lost


def add_gradients(learner: Learner, losses: Iterable[Tensor]) -> Tensor:
    """Returns this rank's sum. Gradients are averaged over the ranks, so a loss must be that many times its share."""
    total = torch.zeros((), dtype=torch.float64, device=learner.mesh.device)
    for loss in losses:
        if loss.requires_grad:
            loss.backward()
        total += loss.detach()
    learner.release()
    return total


def measure(learner: Learner, batch: Sequence[LoadedPack], counted: Sequence[bool] = ()) -> StepTotals:
    """Leaves the mean loss's gradients, if enabled. A pack that is not `counted` only keeps the ranks in step."""
    mesh = learner.mesh
    skipped = unreadable_samples(mesh, batch)
    weights = [
        loaded.part.weights * ~mask[loaded.part.samples] * counts
        for loaded, mask, counts in zip(batch, skipped, counted or [True] * len(batch), strict=True)
    ]
    (weight,) = mesh.total(sum(token_weights.sum() for token_weights in weights))
    scale = mesh.size / (weight or 1)
    losses = (
        learner(loaded.part, loaded.pixels, token_weights * scale)
        for loaded, token_weights in zip(batch, weights, strict=True)
    )
    (total,) = mesh.total(add_gradients(learner, losses))
    read = [sample for loaded, mask in zip(batch, skipped, strict=True) for sample in compress(loaded.pack, ~mask)]
    counts = tally(mesh, read, sum(mask.sum() for mask in skipped))
    return StepTotals(total / scale, weight, *counts)


def sample_log_probs(learner: Learner, loaded: LoadedPack) -> Tensor:
    """Of each sample's learned tokens, over all slices. Gradients flow into this rank's alone."""
    mesh, token_log_probs = learner.mesh, learner(loaded.part, loaded.pixels).double()
    owners = torch.from_numpy(loaded.part.samples[loaded.part.learned]).to(mesh.device)
    sums = token_log_probs.new_zeros(len(loaded.pack)).index_add(0, owners, token_log_probs)
    if mesh.sequence_group is None:
        return sums
    dist.all_reduce(whole := sums.detach().clone(), group=mesh.sequence_group)
    return whole + (sums - sums.detach())


def clip_gradients(learner: Learner) -> float:
    """Returns the gradient norm before clipping."""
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
