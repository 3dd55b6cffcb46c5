"""From --source to the files that a run reads."""

import fnmatch
import re
from typing import NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.versions import ID_LENGTH
from jori.tasks.readers.formats import KNOWN_FILES, format_of
from jori.tasks.readers.records import Part

_WILDCARD = re.compile(r"[*?\[]")
_JORI_TABLE = re.compile(rf"(^|/)versions/[0-9a-f]{{{ID_LENGTH}}}/")


class Source(NamedTuple):
    given: str
    root: str  # the folder that names, and image paths, are relative to
    parts: list[Part]

    @property
    def stamps(self) -> dict[str, str]:
        return {name: file.stamp for part in self.parts for name, file in zip(part.names, part.files, strict=True)}


def find_source(source: str, output: str) -> Source:
    source = storage.absolute(source)
    if file := storage.stat(source):
        if not format_of(source):
            raise UserError(f"{source} is not a kind of file that jori reads: {KNOWN_FILES}.")
        root, files = source.rpartition("/")[0], [file]
    else:
        root, files = source, _list(source, ["**"], output)
        if not files and (wildcard := _WILDCARD.search(source)):
            root = source[: wildcard.start()].rpartition("/")[0]
            files = _list(root, source[len(root) + 1 :].split("/"), output)
    if not files:
        raise UserError(f"The source {source} does not exist, or has no files that jori reads: {KNOWN_FILES}.")
    if root == output:
        raise UserError(f"The output cannot be the source's own folder, {root}. Name another, which may be inside it.")

    formats = [found for file in files if (found := format_of(file.path))]
    first_tier = min(formats)[0]
    parts = [
        Part(kind, (_printable(file.path)[len(root) + 1 :],), (file,))
        for file, (tier, kind) in zip(files, formats, strict=True)
        if tier == first_tier
    ]
    return Source(source, root, parts)


def _printable(path: str) -> str:
    if re.search("[\ud800-\udfff]", path):
        raise UserError(f"The file name {path.encode(errors='surrogateescape')!r} is not UTF-8. Rename the file.")
    return path


def _list(root: str, pattern: list[str], output: str) -> list[storage.File]:
    def wanted(name: str) -> bool:
        if not format_of(name) or _JORI_TABLE.search(name) or name.startswith("__MACOSX/"):
            return False
        inside_output = f"{root}/{name}".startswith(f"{output}/") and not f"{root}/".startswith(f"{output}/")
        return not inside_output and _matches(name.split("/"), pattern)

    return storage.list_files(root, wanted, None if "**" in pattern else len(pattern))


def _matches(names: list[str], pattern: list[str]) -> bool:
    """As in a shell: * stays within one name, and ** crosses folders."""
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
