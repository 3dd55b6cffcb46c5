"""hf://datasets/OWNER/NAME[@REVISION][/PATH], as huggingface_hub spells it. This module imports no client."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from jori.infra.errors import UserError

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(.*))?", re.ASCII | re.DOTALL
)
_COMMIT = "[0-9a-f]{40}"
_PINNED = re.compile(f"^(hf://datasets/[^/]+/[^/@]+)@{_COMMIT}")


class HubAddress(NamedTuple):
    repository: str
    revision: str
    path: str

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch(_COMMIT, self.revision))

    def __str__(self) -> str:
        return f"hf://datasets/{self.repository}@{quote(self.revision, safe='')}/{self.path}".rstrip("/")


def parse_address(path: str) -> HubAddress:
    if not (found := _ADDRESS.fullmatch(path)):
        raise UserError(f"{path} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    revision = "refs/convert/parquet" if found[2] == "~parquet" else unquote(found[2] or "main")
    return HubAddress(found[1], revision, (found[3] or "").strip("/"))


def unpinned(path: str) -> str:
    """What identifies a file across commits, together with its stamp. Any other path stays as it is."""
    return _PINNED.sub(r"\1", path) if path.startswith(SCHEME) else path
