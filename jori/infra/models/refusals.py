"""Samples of the requests that a server refused, by which a later run notices that the server has been mended.

A refusal is never stored as a reply, but the step cache and finished versions hold the rejections that it caused. Their
keys include the number of times that a server was found mended, so raising it has the refused requests sent again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from jori.infra import storage
from jori.infra.gates import in_store
from jori.infra.hashing import fingerprint
from jori.infra.models import provenance

FOLDER = "cache/refused"
_SAMPLES_PER_CAUSE = 3


class Refusal(BaseModel):
    role: str
    model: str  # the fingerprint of its identity
    vllm_args: list[str]
    topic: str
    key: str  # under which its reply would be stored
    max_tokens: int
    body: dict[str, Any]


class RefusalSampler:
    """Keeps the smallest requests of each cause, which are the first to pass a raised limit."""

    def __init__(self, output: str) -> None:
        self._output = output
        self._sizes: dict[str, list[int]] = defaultdict(list)

    async def add(self, purpose: str, reason: str, **fields: Any) -> None:
        """Takes the fields of a Refusal, whose body may hold JSON that is already encoded."""
        cause, content = fingerprint(fields["role"], purpose, reason), orjson.dumps(fields)
        sizes = self._sizes[cause]
        if len(sizes) < _SAMPLES_PER_CAUSE:
            sizes.append(len(content))
            slot = len(sizes) - 1
        elif len(content) < max(sizes):
            sizes[slot := sizes.index(max(sizes))] = len(content)
        else:
            return
        await in_store(self._output, storage.write, f"{self._output}/{FOLDER}/{cause}-{slot}.json", content)


def stored_refusals(output: str) -> Iterator[tuple[str, Refusal]]:
    """Each with its path."""
    for file in storage.list_files(f"{output}/{FOLDER}"):
        with suppress(FileNotFoundError, ValidationError):
            yield file.path, Refusal.model_validate_json(storage.read(file.path))


def forget_refusals(output: str, topics: Collection[str]) -> None:
    storage.delete([path for path, refusal in stored_refusals(output) if refusal.topic in topics])


def _counter(output: str) -> str:
    return f"{output}/{provenance.FOLDER}/times_mended"


def times_mended(output: str) -> int:
    return int(storage.read(_counter(output))) if storage.stat(_counter(output)) else 0


def note_mended(output: str) -> None:
    storage.write(_counter(output), b"%d" % (times_mended(output) + 1))
    storage.delete_folder(f"{output}/{FOLDER}")
