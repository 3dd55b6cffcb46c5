"""What the data path hands the trainer."""

from typing import NamedTuple

import numpy as np

from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.rewards import Problem

# Why a row gave no sample. A table for SFT also has rows that GRPO cannot check, and those are no loss.
COUNTED_SKIPS = ("too_long", "unfit")
SKIPS = (*COUNTED_SKIPS, "unreadable_image", "not_checkable")
SHORTENED = "shortened"  # it gave a sample without its last exchanges


class SampleImage(NamedTuple):
    """An image whose pixels have not been loaded yet."""

    path: str
    tokens: int  # the image tokens that stand for it
    grid: tuple[int, int]  # rows and columns: of patches for Qwen, and of tiles for SmolVLM
    hash: str | None = None  # of the bytes that the file must still have


class RowKeys(NamedTuple):
    """64-bit hashes by which a row is recognised in other data."""

    dataset: str  # the name of the one that it was read from
    row: int  # of its text and images
    group: int  # which decides its side of the split
    related: tuple[int, ...]  # of its first image or question, its PDF, its long text and its text without PII tokens
    label: int | None  # of a value such as `document`, which unrelated data may use for something else
    prefixes: tuple[int, ...]  # `row` of the conversation up to each earlier reply
    shingles: tuple[int, ...]  # a bottom-k MinHash sketch of a long text
    is_document: bool
    image_contexts: tuple[int, ...]  # of its wording and its document's name, to pair with perceptual hashes


class Sample(NamedTuple):
    id: str
    tokens: np.ndarray
    learned: np.ndarray  # whether each token is to be predicted from those before it
    positions: np.ndarray  # from 0; one row, or three for M-RoPE
    images: tuple[SampleImage, ...]  # in the order of their tokens
    problem: Problem | None = None  # for a prompt that is to be answered
    weights: np.ndarray | None = None  # per token, if the row gives its replies other weights than 0 and 1
    keys: RowKeys | None = None


Pack = list[Sample]  # in DPO, each chosen reply is followed by its rejected one


def image_tokens(samples: list[Sample]) -> int:
    return sum(image.tokens for sample in samples for image in sample.images)


class UnreadableImage(Exception):
    """Its sample is skipped, and the run goes on."""


class Unfit(BadRow):
    """A row that there is nothing to learn from."""

    def __init__(self, detail: str) -> None:
        super().__init__("unfit", detail)


class NotCheckable(Unfit):
    """A sound row of jori's own, whose answer GRPO has no way to check."""
