from typing import NamedTuple

from jori.infra.errors import RunError


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # changes with the content: an ETag, or the size and time of a local file
    modified: float
    content: bytes | None = None  # if it was preloaded


def changed_while_read(file: File) -> RunError:
    return RunError(f"{file.path} changed during the run. Start the run again once it is complete.")
