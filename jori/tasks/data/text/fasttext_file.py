"""Reads the bundled, quantised fastText language model into plain arrays."""

import functools
import io
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jori.infra.errors import UserError

MODEL_PATH = Path(__file__).with_name("lid.176.ftz")


class Model(NamedTuple):
    words: list[str]
    languages: list[str]
    language_counts: list[int]
    row_of_bucket: np.ndarray  # 0 for the buckets that quantising pruned; row 0 is the end-of-text word
    inputs: np.ndarray
    outputs: np.ndarray


@functools.cache
def load_model() -> Model:
    content = MODEL_PATH.read_bytes()
    file = io.BytesIO(content)

    def fields(layout: str) -> tuple:
        return struct.unpack("<" + layout, file.read(struct.calcsize("<" + layout)))

    def array(dtype: type, *shape: int) -> np.ndarray:
        return np.frombuffer(file.read(np.dtype(dtype).itemsize * int(np.prod(shape))), dtype).reshape(shape)

    def decode(codes: np.ndarray) -> np.ndarray:
        width, parts, part_width, _ = fields("4i")
        centroids = array(np.float32, parts, 256, part_width)
        return centroids[np.arange(parts), codes].reshape(-1, width)

    buckets = fields("14id")[10]
    entries, word_count, _, _, kept_buckets = fields("3i2q")
    names, counts = [], []
    for _ in range(entries):
        name, count, _ = fields(f"{content.index(0, file.tell()) - file.tell()}sxqb")
        names.append(name.decode().removeprefix("__label__"))
        counts.append(count)
    bucket, position = array(np.int32, kept_buckets, 2).T
    row_of_bucket = np.zeros(buckets, np.uint16)
    row_of_bucket[bucket] = word_count + position

    _, _, rows, _, code_bytes = fields("2?2qi")
    directions = decode(array(np.uint8, rows, code_bytes // rows))
    inputs = directions * decode(array(np.uint8, rows, 1))
    outputs = array(np.float32, *fields("?2q")[1:])
    return Model(names[:word_count], names[word_count:], counts[word_count:], row_of_bucket, inputs, outputs)


def check_language(setting: str, code: str) -> None:
    if code not in ("ko", "en") and code not in load_model().languages:
        raise UserError(f"{setting} cannot be {code!r}. Choose from: {' '.join(sorted(load_model().languages))}.")
