"""Loading a scorer. fastText trusts its input and dies on a file that was cut short, so the layout is checked first."""

import functools
import mmap
import shutil
import struct
import tempfile
from pathlib import Path
from typing import Any

import fasttext

from jori.infra import storage
from jori.infra.errors import UserError, describe
from jori.tasks.recipes.pdf.scorer_labels import SCORES

SCORE_OF_LABEL = {f"__label__{score}": score for score in SCORES}
_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION = 12
_SUPERVISED = 3
_CENTROIDS = 256
_DOWNLOAD_BYTES = 32 << 20


def load_scorer(path: str) -> Any:
    try:
        file = storage.stat(path)
        if file is None:
            raise UserError(f"There is no scorer file at {path}.")
        return _load(file)
    except PermissionError as error:
        raise UserError(describe(error)) from None


@functools.lru_cache(maxsize=2)  # one a language; a stock model can take gigabytes
def _load(file: storage.File) -> Any:
    if not storage.is_remote(file.path):
        return _load_checked(Path(file.path), file.path)
    with tempfile.NamedTemporaryFile(prefix="jori") as copy, storage.open_file(file) as source:
        shutil.copyfileobj(source, copy, _DOWNLOAD_BYTES)
        copy.flush()
        return _load_checked(Path(copy.name), file.path)


def _load_checked(local: Path, name: str) -> Any:
    with local.open("rb") as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise UserError(f"{name} is not a fastText model (.bin or .ftz).")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                labels = _labels_of_whole_classifier(content, name)
            except (struct.error, ValueError, OverflowError):
                raise UserError(f"{name} is a fastText model that is cut short or damaged. Copy it again.") from None
    if not labels or not set(labels) <= SCORE_OF_LABEL.keys():
        raise UserError(
            f"{name} is not an educational scorer: its labels must be among __label__0 to __label__5, "
            f"and it has {', '.join([label for label in labels if label not in SCORE_OF_LABEL][:3]) or 'none'}."
        )
    return fasttext.load_model(str(local))


def _labels_of_whole_classifier(content: mmap.mmap, name: str) -> list[str]:
    """Walks to the end of the model. Reading or seeking past the end of the file raises."""
    _, version, *arguments = _fields(content, "14id")
    if version > _NEWEST_VERSION:
        raise UserError(f"{name} was saved by a newer fastText, in format {version}.")
    if arguments[7] != _SUPERVISED:
        raise UserError(f"{name} holds fastText word vectors, not a classifier.")
    entries, words, _, _, kept_buckets = _fields(content, "3i2q")
    labels = []
    for entry in range(entries):
        start, end = content.tell(), content.find(b"\0")
        if end < 0:
            raise ValueError("the dictionary has no end")
        if entry >= words:
            labels.append(content[start:end].decode(errors="replace"))
        content.seek(end + struct.calcsize("<xqb"))
    _skip(content, 8 * max(kept_buckets, 0))
    (quantised,) = _fields(content, "?")
    _skip_matrix(content, quantised)
    (output_quantised,) = _fields(content, "?")
    _skip_matrix(content, quantised and output_quantised)
    return labels


def _skip_matrix(content: mmap.mmap, quantised: bool) -> None:
    if not quantised:
        rows, columns = _fields(content, "2q")
        _skip(content, 4 * rows * columns)
        return
    has_norms, rows, _, code_bytes = _fields(content, "?2qi")
    for size in (code_bytes, rows) if has_norms else (code_bytes,):
        _skip(content, size)
        width, *_ = _fields(content, "4i")
        _skip(content, 4 * width * _CENTROIDS)


def _fields(content: mmap.mmap, layout: str) -> tuple:
    return struct.unpack("<" + layout, content.read(struct.calcsize("<" + layout)))


def _skip(content: mmap.mmap, size: int) -> None:
    content.seek(content.tell() + size)
