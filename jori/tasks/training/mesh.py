"""The mesh of data × sequence ranks, and the slice of a pack that each rank holds."""

import os
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from jori.infra.errors import UserError
from jori.infra.plurals import count_of
from jori.schemas.train import ParallelSettings, TrainSettings
from jori.tasks.training.packs import Pack, SampleImage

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
        raise UserError(
            f"parallel.data × parallel.sequence is {data} × {sequence}, but jori finds {count_of(gpus, 'GPUs')}."
        )
    mesh_shape(settings.parallel, data * sequence, settings.packs_a_step)
    return data * sequence


def count_gpus() -> int:
    """On this machine. torch counts cards through NVML, which also sees those whose driver is too old for it."""
    if (count := torch.cuda.device_count()) and not torch.cuda.is_available():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            raise UserError(
                f"This machine has {count_of(count, 'GPUs')}, which torch {torch.__version__} cannot use: "
                f"{str(error).partition('. ')[0].strip().rstrip('.')}. Update the driver, or install a torch that is "
                "built for its CUDA version. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
            ) from None
    return count


def describe_devices(ranks: int, on_gpus: bool) -> str:
    if on_gpus:
        return f"Training on {count_of(ranks, 'GPUs')}"
    why = "no GPU is visible" if torch.backends.cuda.is_built() else f"torch {torch.__version__} has no CUDA"
    return f"Training on the CPU, in {count_of(ranks, 'processes')}: {why}"


def join_mesh(parallel: ParallelSettings, packs_a_step: int) -> Mesh:
    """Under torchrun, Ray or neither. Neighbouring ranks share a pack, since they talk the most."""
    device = torch.device("cpu")
    if count_gpus():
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


_MAX_IMBALANCE = 1.4  # of the busiest rank's image tokens to the mean
_POWERS = {"square": -0.5, "token": 0.0, "sample": -1.0}


class Slice(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    labels: np.ndarray  # the token that follows each
    weights: np.ndarray  # of each label; 0 where it is not learned
    samples: np.ndarray  # which each token belongs to
    learned: np.ndarray  # the places whose labels are learned
    first_learned: int  # how many of the pack's learned tokens lie before them
    lengths: list[int]  # of the whole pack's samples, and of its padding
    images: list[tuple[int, SampleImage]]  # those that this rank encodes, each with its sample, in the pack's order
    sent: list[int]  # how many of their features belong in each rank's slice
    received: list[int]  # how many features each rank has for this slice
    slots: np.ndarray  # its image tokens, in the order in which their features arrive
    most_image_tokens: int  # that any rank encodes for this pack
    most_learned: int  # tokens in any rank's slice
    # Where whole images cannot be shared out evenly, every rank takes all, and the tower's layers split their patches.
    splits_images: bool


def _share_out(images: list[SampleImage], ranks: int) -> tuple[dict[SampleImage, int], int]:
    """The rank that encodes each image, and the most tokens that any gets. The largest go first, to the least busy."""
    encoders, loads = {}, [0] * ranks
    for image in sorted(dict.fromkeys(images), key=lambda image: -image.tokens):
        encoders[image] = rank = loads.index(min(loads))
        loads[rank] += image.tokens
    return encoders, max(loads)


def cut(pack: Pack, rank: int, ranks: int, image_token: int, average: str) -> Slice:
    lengths = [len(sample.tokens) for sample in pack]
    # Padding is a sample of its own, which nothing attends to and nothing is learned from.
    padding = -sum(lengths) % ranks
    size = (sum(lengths) + padding) // ranks
    start, end = rank * size, (rank + 1) * size

    def joined(rows: list[np.ndarray], more: int = 0) -> np.ndarray:
        whole = np.concatenate(rows, axis=-1)
        return np.pad(whole, [(0, 0)] * (whole.ndim - 1) + [(0, padding + more)])

    learned = [np.concatenate([[False], sample.learned[1:]]) for sample in pack]
    weights = joined(
        [
            (mask if sample.weights is None else mask * sample.weights) * max(int(mask.sum()), 1) ** _POWERS[average]
            for mask, sample in zip(learned, pack, strict=True)
        ],
        1,
    )
    tokens = joined([sample.tokens for sample in pack], 1).astype(np.int64)

    slots = np.flatnonzero(joined([sample.tokens == image_token for sample in pack]))
    images = [(number, image) for number, sample in enumerate(pack) for image in sample.images]
    encoders, most_image_tokens = _share_out([image for _, image in images], ranks)
    senders = np.array([encoders[image] for _, image in images], int).repeat([image.tokens for _, image in images])
    if len(senders) != len(slots):
        raise ValueError(f"Image tokens and images differ in the pack of {[sample.id for sample in pack]}")
    is_here = slots // size == rank
    splits_images = most_image_tokens * ranks > _MAX_IMBALANCE * sum(image.tokens for image in encoders)
    if splits_images:
        senders[:] = rank
    return Slice(
        tokens=tokens[start:end],
        positions=joined([sample.positions for sample in pack])[:, start:end].astype(np.int64),
        labels=tokens[start + 1 : end + 1],
        weights=weights[start + 1 : end + 1],
        samples=joined([np.full(length, number) for number, length in enumerate(lengths)])[start:end],
        learned=np.flatnonzero(weights[start + 1 : end + 1]),
        first_learned=int(np.count_nonzero(weights[: start + 1])),
        lengths=lengths + [padding] * (padding > 0),
        images=[(number, image) for number, image in images if splits_images or encoders[image] == rank],
        sent=np.bincount(slots[senders == rank] // size, minlength=ranks).tolist(),
        received=np.bincount(senders[is_here], minlength=ranks).tolist(),
        slots=slots[is_here][senders[is_here].argsort(kind="stable")] - start,
        most_image_tokens=most_image_tokens,
        most_learned=int(np.count_nonzero(weights[1 : ranks * size + 1].reshape(ranks, size), axis=1).max()),
        splits_images=splits_images,
    )


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        context.reverse = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Exchange.apply(gradient, *context.reverse), None, None, None


def features_for_slots(mesh: Mesh, part: Slice, encoded: list[torch.Tensor]) -> list[torch.Tensor]:
    """From the features of this rank's images, each [tokens, width], to those of its slice. A blank's are dropped."""
    if part.splits_images:
        return [features.split(part.sent)[mesh.sequence_rank] for features in encoded]
    encoded = [features[: sum(part.sent)] for features in encoded]
    if mesh.sequence_group is None or not part.most_image_tokens:
        return encoded
    return list(_Exchange.apply(torch.stack(encoded, 1), part.sent, part.received, mesh.sequence_group).unbind(1))
