"""What the data path hands the trainer."""

from typing import NamedTuple

import numpy as np

from jori.tasks.training.rewards import Problem

SKIPS = ("too_long", "unreadable_image", "unfit")


class ImageUse(NamedTuple):
    """An image whose pixels have not been loaded yet."""

    path: str
    tokens: int  # the image tokens that stand for it
    grid: tuple[int, int]  # rows and columns: of patches for Qwen, and of tiles for SmolVLM


class Sample(NamedTuple):
    id: str
    tokens: np.ndarray
    learned: np.ndarray  # whether each token is to be predicted from those before it
    positions: np.ndarray  # from 0; one row, or three for M-RoPE
    images: tuple[ImageUse, ...]  # in the order of their tokens
    problem: Problem | None = None  # for a prompt that is to be answered


Pack = list[Sample]  # in DPO, each chosen reply is followed by its rejected one


class UnreadableImage(Exception):
    """Costs only its sample."""
