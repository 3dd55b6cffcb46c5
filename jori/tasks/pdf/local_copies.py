"""Documents as files on this machine, which a reader can seek in at no cost."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from jori.infra import storage

MAX_DOCUMENT_BYTES = 2 << 30
_MOST_COPIES = 8
_REQUEST_BYTES = 16 << 20

# The copies have no names, so they go with this process however it ends. The one used last comes last.
_copies: dict[storage.File, IO[bytes]] = {}


@contextmanager
def opened(file: storage.File) -> Iterator[IO[bytes]]:
    """Not thread-safe. A local file that changed meanwhile raises that, in place of whatever came of reading it."""
    if storage.is_remote(file.path):
        _copies[file] = _copies.pop(file) if file in _copies else _download(file)
        yield _copies[file]
        return
    with storage.open_file(file) as stream:
        try:
            yield cast(IO[bytes], stream)
        finally:
            stream.read(0)


def _download(file: storage.File) -> IO[bytes]:
    while _copies and (
        len(_copies) >= _MOST_COPIES or file.size + sum(kept.size for kept in _copies) > MAX_DOCUMENT_BYTES
    ):
        _copies.pop(next(iter(_copies))).close()
    with ExitStack() as on_failure, storage.open_file(file) as stream:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(stream, copy, _REQUEST_BYTES)
        copy.flush()
        on_failure.pop_all()
    return copy
