"""Files on local disk, in an object store or on the Hugging Face Hub. Writes are atomic, and failures are OSErrors."""

import importlib
import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jori.infra.errors import UserError
from jori.infra.storage import hub_address, local
from jori.infra.storage.base import REQUESTS_AT_ONCE, File
from jori.infra.storage.hub_address import unpinned
from jori.schemas.serve import PASSWORD_IN_ADDRESS

__all__ = ["REQUESTS_AT_ONCE", "File", "unpinned"]

Item = TypeVar("Item")
Result = TypeVar("Result")
_MODULES = {"s3://": "s3", "gs://": "gcs_azure", "az://": "gcs_azure", "hf://": "hub"}
SCHEMES = tuple(_MODULES)


def is_remote(path: str) -> bool:
    return path.startswith(SCHEMES)


def is_on_hub(path: str) -> bool:
    return path.startswith(hub_address.SCHEME)


def _store(path: str) -> Any:
    # A client takes longer to import than a small local run takes to work.
    return importlib.import_module(f"{__name__}.{_MODULES[path[:5]]}") if is_remote(path) else local


def absolute(path: str) -> str:
    """A path as a user gave it, in the form that means the same in every worker. On the Hub, that names a commit."""
    path = normal(path)
    return str(_store(path).pinned(path)) if is_on_hub(path) else path


def output_folder(path: str) -> str:
    if is_on_hub(path):
        raise UserError(
            f"{path} cannot be an output, since a run writes many small files. Name a folder or a bucket, and then "
            f"publish its rows with: jori export OUTPUT --format huggingface --to {path}"
        )
    return normal(path)


def commits_of(texts: Iterable[str]) -> dict[str, str]:
    """The commit of each Hub address among them."""
    return {text: _store(text).pinned(text).revision for text in texts if is_on_hub(text)}


def normal(path: str) -> str:
    """Like `absolute`, but it asks no store, and so leaves a branch on the Hub unpinned."""
    if re.search(PASSWORD_IN_ADDRESS, path):
        raise UserError("An address is stored with the run, so it cannot hold a key. Use variables, such as AWS_*.")
    if is_on_hub(path):
        hub_address.parse_address(path)
    if is_remote(path):
        if not path.split("/")[2]:
            raise UserError(f"{path} names no bucket.")
        return path.rstrip("/")
    if "://" in path or not path:
        raise UserError(f"{path!r} is neither a local path nor an address that starts with {', '.join(SCHEMES)}.")
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (Path.resolve would follow links)


def resolve(folder: str, location: str) -> str:
    """A stored location is absolute, or relative to `folder`."""
    return location if location.startswith("/") or is_remote(location) else f"{folder}/{location}"


def stat(path: str) -> File | None:
    """None for a folder, or where there is nothing."""
    return _store(path).stat(path)


def list_files(folder: str, wanted: Callable[[str], bool] = bool, depth: int | None = None) -> list[File]:
    """The files at most `depth` levels down whose path below `folder` is wanted, sorted. Hidden ones are left out."""
    return sorted(_store(folder).list_files(folder.rstrip("/"), wanted, depth))


def read(path: str, start: int = 0, length: int = -1) -> bytes:
    return _store(path).read(path, start, length)


def open_file(file: File) -> io.RawIOBase:
    """An unbuffered, seekable stream, which fails if the file is no longer the one that was listed."""
    return _store(file.path).open_file(file)


def preloaded(file: File) -> File:
    """A small file that can be opened and read without another request."""
    return file._replace(content=open_file(file).read()) if is_remote(file.path) else file


def write(path: str, content: bytes | memoryview, durable: bool = True) -> None:
    """A file that is not `durable` may be damaged by a power cut."""
    _store(path).write(path, content, durable)


def swap(path: str, content: bytes, expected: bytes | None) -> bool:
    """Write only if the file holds `expected` (None: if there is no file), and say whether it did."""
    return _store(path).swap(path, content, expected)


def check_writable(folder: str) -> None:
    """Leaves nothing behind."""
    try:
        _store(folder).check_writable(folder)
    except ConnectionError:
        raise
    except OSError as error:
        where = folder if is_remote(folder) else error.filename
        raise UserError(f"Cannot write the output to {where}: {error.strerror}") from None


def link(source: str, target: str) -> None:
    """Give an immutable file a second name, without moving its bytes through this machine where that can be done."""
    _store(target).link(source, target)


def link_all(links: Sequence[tuple[str, str]]) -> None:
    overlapped(links[0][0], lambda pair: link(*pair), links)


def delete(paths: Sequence[str]) -> None:
    if paths:
        _store(paths[0]).delete(paths)


def delete_folder(folder: str) -> None:
    _store(folder).delete_folder(folder)


def overlapped(where: str, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function that mostly waits on the store of `where`. On local disk, threads would only slow it."""
    if not is_remote(where):
        return [function(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))
