"""The folder exported to: which files in it are jori's, and how a new export replaces the earlier one.

The new export is first written in full to a hidden staging folder. The record then lists the staged files, which
commits it: from there on, the swap can be finished by this export or, if it is killed, by the next.
"""

import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import xxhash
from pydantic import BaseModel, Field, ValidationError

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.locks import Confirm, folder_lock
from jori.infra.runner import Runner, batches
from jori.infra.storage.base import StoreDown

DATA, CARD, INDEX = "data", "README.md", "dataset_info.json"
REWARD_MODULE = "choice_reward"
# Hidden names, which no loader takes for data.
_STAGING, RECORD = ".jori-unfinished", ".jori-export"
# Images are too many to list, so they are known by their names, which are shorter than those under an OUTPUT.
_IMAGE_NAME = re.compile(r"images/[0-9a-f]{2}/[0-9a-f]{30}\.(jpg|png|webp)")
# What a killed process leaves of a file that it was writing.
_PARTIAL_NAME = re.compile(rf"({DATA}/|images/[0-9a-f]{{2}}/)?_[0-9a-f]{{32}}\.partial")
_IMAGE_FOLDERS = list(batches((f"images/{prefix:02x}" for prefix in range(256)), lambda _: 1, 16))

# A record may have come with a downloaded folder, so it must not name a file outside.
_Name = Annotated[str, Field(pattern=rf"^({DATA}/)?\w[\w.-]*$")]
_StagedName = Annotated[str, Field(pattern=r"^[0-9a-f]{32}/\w[\w.-]*$")]


class _Record(BaseModel):
    files: list[_Name]  # those that jori wrote, apart from images
    staged: dict[_Name, _StagedName] = {}  # the files of a complete export that has yet to take their place, in order


class Staging(NamedTuple):
    """Where a new export is written."""

    to: str
    name: str
    image_root: str

    @property
    def folder(self) -> str:
        return f"{self.to}/{_STAGING}/{self.name}"


def image_name(content: bytes, extension: str) -> str:
    digest = xxhash.xxh3_128_hexdigest(content)
    return f"images/{digest[:2]}/{digest[2:]}.{extension}"


def is_within(path: str, folder: str) -> bool:
    path, folder = (name if storage.is_remote(name) else os.path.realpath(name) for name in (path, folder))
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def check_folder(output: str, source: str, to: str) -> None:
    for folder, role in ((output, "output"), (source, "source")):
        if is_within(folder, to):
            raise UserError(f"{to} is, or holds, the run's {role}. Export to another folder.")
    if any(is_within(to, f"{output}/{managed}") for managed in ("versions", "images", "cache")):
        raise UserError(f"{to} is among the files that jori manages in {output}. Export to another folder.")
    if not storage.is_remote(to):
        nearest = next(folder for folder in (Path(to), *Path(to).parents) if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"Cannot export to {to}: {nearest} is not a folder that you may write in.")
    refuse_foreign_files(to)


def refuse_foreign_files(to: str) -> None:
    record = _read_record(to)
    recorded = {*record.files, *record.staged} if record else set()

    def is_exported(name: str) -> bool:
        is_left_by_training = name.startswith(f"__pycache__/{REWARD_MODULE}.")
        return record is not None and bool(name in recorded or _IMAGE_NAME.fullmatch(name) or is_left_by_training)

    foreign = storage.list_files(to, lambda name: not (is_exported(name) or _PARTIAL_NAME.fullmatch(name)))
    if foreign:
        raise UserError(
            f"{to} holds files that no jori export wrote, such as {foreign[0].path}. "
            "Move them, or export to a new or empty folder."
        )


def _read_record(to: str) -> _Record | None:
    """None if the folder holds no export."""
    path = f"{to}/{RECORD}"
    try:
        return _Record.model_validate_json(storage.read(path)) if storage.stat(path) else None
    except ValidationError:
        return None


def _write_record(to: str, record: _Record) -> None:
    storage.write(f"{to}/{RECORD}", record.model_dump_json(exclude_defaults=True).encode() + b"\n")


@contextmanager
def staging_in(runner: Runner, to: str) -> Iterator[tuple[Staging, Confirm]]:
    """Locks the folder and tidies up after a killed export. What is not committed by the end is removed."""
    with folder_lock(to) as confirm_lock:
        _finish_swap(to)
        storage.delete_folder(f"{to}/{_STAGING}")
        storage.delete([file.path for file in storage.list_files(to, _is_partial, depth=1)])
        record = _read_record(to)
        staging = Staging(to, uuid.uuid4().hex, image_root=to)
        if record and record.files:
            staging = staging._replace(image_root=staging.folder)
        else:
            # With no export to spare, images go straight to their place, which saves a copy of each on S3.
            if record:
                _remove_unstaged_images(runner, staging)
            _write_record(to, _Record(files=[]))
        try:
            yield staging, confirm_lock
        except StoreDown:
            raise
        except BaseException:
            with suppress(OSError):
                if not ((record := _read_record(to)) and record.staged):
                    _discard(staging)
            raise
        _discard(staging)


def _is_partial(name: str) -> bool:
    return bool(_PARTIAL_NAME.fullmatch(name))


def _discard(staging: Staging) -> None:
    storage.delete_folder(staging.folder)
    if not storage.is_remote(staging.to):
        with suppress(OSError):
            Path(staging.folder).parent.rmdir()


def commit_export(
    runner: Runner, staging: Staging, confirm_lock: Confirm, shards: Mapping[str, str], last_files: Mapping[str, bytes]
) -> None:
    """Replaces the earlier export. `shards` maps each final name to the staged one; `last_files` appear in order."""
    to, has_staged_images = staging.to, staging.image_root != staging.to
    for name, content in last_files.items():
        storage.write(f"{staging.folder}/{name}", content)
    if has_staged_images:
        # They are named by content, so adding them changes nothing for the earlier export.
        runner.map("link", partial(_add_images, staging), _IMAGE_FOLDERS)
    staged = {name: f"{staging.name}/{shards.get(name, name)}" for name in (*shards, *last_files)}
    earlier = _read_record(to)
    confirm_lock()
    try:
        _write_record(to, _Record(files=earlier.files if earlier else [], staged=staged))
        _finish_swap(to)
    except KeyboardInterrupt:
        _finish_swap(to)  # stopping here would leave neither export in place
        raise
    if has_staged_images:
        confirm_lock()
        _remove_unstaged_images(runner, staging)


def _finish_swap(to: str) -> None:
    """May be repeated. The files that make an export look finished go first and come last."""
    record = _read_record(to)
    if not (record and record.staged):
        return
    storage.delete([f"{to}/{name}" for name in (CARD, INDEX, f"{REWARD_MODULE}.py") if name in record.files])
    leftovers = storage.list_files(f"{to}/{DATA}", _is_partial)
    storage.delete([*(f"{to}/{name}" for name in record.files), *(file.path for file in leftovers)])
    links = {name: (f"{to}/{_STAGING}/{staged}", f"{to}/{name}") for name, staged in record.staged.items()}
    shards = [links.pop(name) for name in record.staged if name.startswith(f"{DATA}/")]
    # Without its staged files, which a user may have deleted, all that is left to do is to clear the folder.
    is_whole = all(storage.overlapped(to, storage.stat, (staged for staged, _ in (*shards, *links.values()))))
    if is_whole:
        storage.link_all(shards)
        for link in links.values():
            storage.link(*link)
    else:
        storage.delete([f"{to}/{name}" for name in reversed(record.staged)])
    _write_record(to, _Record(files=list(record.staged) if is_whole else []))


def _image_sizes(root: str, folders: Iterable[str]) -> dict[str, int]:
    listings = storage.overlapped(root, lambda folder: storage.list_files(f"{root}/{folder}"), folders)
    return {file.path.removeprefix(f"{root}/"): file.size for files in listings for file in files}


def _add_images(staging: Staging, folders: list[str]) -> None:
    staged = _image_sizes(staging.folder, folders)
    present = _image_sizes(staging.to, set(map(posixpath.dirname, staged)))
    missing = [name for name, size in staged.items() if present.get(name) != size]
    if missing:
        storage.link_all([(f"{staging.folder}/{name}", f"{staging.to}/{name}") for name in missing])


def _remove_unstaged_images(runner: Runner, staging: Staging) -> None:
    runner.map("clear", partial(_remove_unstaged, staging), _IMAGE_FOLDERS)


def _remove_unstaged(staging: Staging, folders: list[str]) -> None:
    present = _image_sizes(staging.to, folders)
    unused = present.keys() - _image_sizes(staging.folder, set(map(posixpath.dirname, present)))
    storage.delete([f"{staging.to}/{name}" for name in unused if _IMAGE_NAME.fullmatch(name) or _is_partial(name)])
