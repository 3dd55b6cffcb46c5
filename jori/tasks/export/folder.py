"""The folder exported to: which files in it are jori's, and the order in which they go and come."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import orjson
import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import Runner, batches

DATA, CARD, INDEX = "data", "README.md", "dataset_info.json"
REWARD_MODULE = "choice_reward"
# Hidden names, which no loader takes for data.
STAGING = ".jori-unfinished"
_RECORD = ".jori-export"  # lists a file before it is written, so that the next export can clear a stopped one
# Images are too many to list, so they are known by their names, which are shorter than those under an OUTPUT.
_IMAGE_NAME = re.compile(r"images/[0-9a-f]{2}/[0-9a-f]{30}\.(jpg|png|webp)")
_LINKS_A_TASK = 32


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
    if any(is_within(to, f"{output}/{own}") for own in ("versions", "images", "cache")):
        raise UserError(f"{to} is among the files that jori manages in {output}. Export to another folder.")
    if not storage.is_remote(to):
        nearest = next(folder for folder in (Path(to), *Path(to).parents) if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"Cannot export to {to}: {nearest} is not a folder that you may write in.")
    own = _recorded(to)

    def is_own(name: str) -> bool:
        is_left_by_training = name.startswith(f"__pycache__/{REWARD_MODULE}.")
        return own is not None and bool(name in own or _IMAGE_NAME.fullmatch(name) or is_left_by_training)

    foreign = storage.list_files(to, lambda name: not is_own(name))
    if foreign:
        raise UserError(
            f"{to} holds files that no jori export wrote, such as {foreign[0].path}. "
            "Move them, or export to a new or empty folder."
        )


def _recorded(to: str) -> set[str] | None:
    """The files of the export in this folder, but for its images; None if it holds no export."""
    path = f"{to}/{_RECORD}"
    if not storage.stat(path):
        return None
    try:
        return set(orjson.loads(storage.read(path))["files"])
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None


def _record(to: str, names: list[str]) -> None:
    storage.write(f"{to}/{_RECORD}", orjson.dumps({"files": names}, option=orjson.OPT_APPEND_NEWLINE))


def clear_folder(runner: Runner, to: str) -> None:
    """Removes the previous export, starting with the files that make it look finished."""
    if (own := _recorded(to)) is not None:
        storage.delete([f"{to}/{name}" for name in (CARD, INDEX, f"{REWARD_MODULE}.py") if name in own])
        storage.delete([file.path for file in storage.list_files(f"{to}/{DATA}", lambda name: f"{DATA}/{name}" in own)])
        storage.delete_folder(f"{to}/{STAGING}")
        folders = [f"images/{prefix:02x}" for prefix in range(256)]
        tasks = list(batches(folders, lambda _: 1, 16))
        runner.map("clear", _delete_images, [to] * len(tasks), tasks)
    _record(to, [])


def _delete_images(to: str, folders: list[str]) -> None:
    for files in storage.overlapped(to, lambda folder: storage.list_files(f"{to}/{folder}"), folders):
        storage.delete([file.path for file in files if _IMAGE_NAME.fullmatch(file.path.removeprefix(f"{to}/"))])


def finish_folder(runner: Runner, to: str, shards: Mapping[str, str], last_files: Mapping[str, bytes]) -> None:
    """Gives the staged shards their names, then writes `last_files` in order."""
    _record(to, [*shards.values(), *last_files])
    links = [(f"{to}/{staged}", f"{to}/{name}") for staged, name in shards.items()]
    runner.map("link", storage.link_all, list(batches(links, lambda _: 1, _LINKS_A_TASK)))
    storage.delete_folder(f"{to}/{STAGING}")
    for name, content in last_files.items():
        storage.write(f"{to}/{name}", content)
