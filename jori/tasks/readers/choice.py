"""Which of a folder's files are its data. Shards come first; without any, it is posts or plain .json files."""

import re
from collections.abc import Sequence

from jori.infra.storage import File
from jori.tasks.readers.formats import format_of

# What tools and repositories leave beside data. These never decide what a folder is, and go unread without a word.
_HOUSEKEEPING = re.compile(
    r"/((readme|licen[cs]e|changelog|contributing|code_of_conduct|notice|datasheet)([._-][\w-]+)?\.(md|markdown|html|txt)"
    r"|(package(-lock)?|[tj]sconfig|composer|vercel|search([_-]index)?|manifest|dataset_(infos?|dict)|state|sizes"
    r"|([^/]*_)?stats)\.json|(robots|requirements)\.txt)$",
    re.IGNORECASE,
)


def is_housekeeping(path: str) -> bool:
    return bool(_HOUSEKEEPING.search(path))


def choose(files: Sequence[File]) -> tuple[list[File], list[File]]:
    """The files to read, and those left out that might have been meant as data."""
    groups: dict[str | None, list[File]] = {kind: [] for kind in ("jsonl", "parquet", "webdataset", "posts", "json")}
    for file in files:
        groups["json" if file.path.lower().endswith(".json") else format_of(file.path)].append(file)
    archives = groups["webdataset"]
    # img2dataset writes a table of each tar's captions and URLs beside it.
    stems = {file.path.rpartition(".")[0] for file in archives}
    tables = groups["jsonl"] + [file for file in groups["parquet"] if file.path.rpartition(".")[0] not in stems]
    posts, plain = ([file for file in groups[kind] if not is_housekeeping(file.path)] for kind in ("posts", "json"))

    shards = tables + archives
    if archives and (tables or posts or plain):
        from jori.tasks.readers.webdataset import holds_samples

        shards = tables + list(filter(holds_samples, archives))
    chosen = shards or (plain if len(plain) > len(posts) else groups["posts"]) or groups["json"]
    return sorted(chosen), sorted({*archives, *posts, *plain} - set(chosen))
