"""A rank's slice of a pack: mask each sample's first label, shift over the whole pack, then cut."""

from typing import NamedTuple

import numpy as np

from jori.tasks.training.packs import ImageUse, Pack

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
    images: list[tuple[int, ImageUse]]  # those that it touches, each with its sample
    slots: np.ndarray  # its image tokens
    first_feature: int  # of those images' features, the one for its first slot
    most_image_tokens: int  # that any rank may have to encode for this pack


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

    is_slot = joined([sample.tokens == image_token for sample in pack])
    before, slots = int(is_slot[:start].sum()), np.flatnonzero(is_slot[start:end])
    images = [(number, image) for number, sample in enumerate(pack) for image in sample.images]
    bounds = np.cumsum([0, *(image.tokens for _, image in images)])
    if bounds[-1] != is_slot.sum():
        raise ValueError(f"Image tokens and images differ in the pack of {[sample.id for sample in pack]}")
    first, last = np.searchsorted(bounds, before, "right") - 1, np.searchsorted(bounds, before + len(slots))
    return Slice(
        tokens=tokens[start:end],
        positions=joined([sample.positions for sample in pack])[:, start:end].astype(np.int64),
        labels=tokens[start + 1 : end + 1],
        weights=weights[start + 1 : end + 1],
        samples=joined([np.full(length, number) for number, length in enumerate(lengths)])[start:end],
        learned=np.flatnonzero(weights[start + 1 : end + 1]),
        first_learned=int(np.count_nonzero(weights[: start + 1])),
        lengths=lengths + [padding] * (padding > 0),
        images=images[first:last] if len(slots) else [],
        slots=slots,
        first_feature=int(before - bounds[first]) if len(slots) else 0,
        most_image_tokens=min(int(bounds[-1]), size + 2 * max((image.tokens for _, image in images), default=0)),
    )
