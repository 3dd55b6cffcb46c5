"""The verdicts on documents in which a model read a personal number.

Such a document's replies are deleted (see `purge.py`), so its verdict is stored in their place. Like them, it goes by
the page images and the models, and so outlasts a new file name, other thresholds and a new jori.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from jori.infra import storage
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import identities, identity
from jori.schemas.models import Role
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.records import Document

VERDICTS, PENDING = "cache/pii/verdicts", "cache/pii/pending"


class StoredVerdict(BaseModel):
    verdict: Verdict
    bill: Counter[str]


class PendingPurge(BaseModel):
    """What has yet to be deleted of one document. Images are relative to OUTPUT."""

    pages: dict[str, list[str]]  # each page's image, and the same page as the reader saw it before it was turned
    chunked: list[str]  # the images of the pages that questions may be about, in order


class VerdictStore(NamedTuple):
    output: str
    reader: str  # the fingerprint of the models behind a verdict on a page
    all_models: str  # and behind one on a question
    kinds: Sequence[str]
    stored: frozenset[str]

    def name_for(self, pixels: str | None) -> str | None:
        """The stored verdict on the document with these pixels, if its kind of number is still rejected."""
        if not (pixels and self.stored):
            return None
        keys = [fingerprint(pixels, models) for models in (self.reader, self.all_models)]
        return next((name for key in keys for kind in self.kinds if (name := f"{key}-{kind}") in self.stored), None)

    def contradicts(self, document: Document) -> bool:
        return bool(document.pixels) and bool(self.name_for(document.pixels)) != bool(document.verdict)

    def read(self, name: str) -> StoredVerdict:
        return StoredVerdict.model_validate_json(storage.read(f"{self.output}/{VERDICTS}/{name}"))

    def write(self, document: Document, found: StoredVerdict, in_question: bool) -> None:
        key = fingerprint(document.pixels, self.all_models if in_question else self.reader)
        pending = PendingPurge(
            pages={page.image: page.other_rotations for page in document.pages if page.image},
            chunked=[page.image for page in document.written_pages if page.image],
        )
        # In this order, so that after a kill no verdict is without its purge.
        storage.write(f"{self.output}/{PENDING}/{key}", pending.model_dump_json().encode())
        storage.write(f"{self.output}/{VERDICTS}/{key}-{found.verdict.reason}", found.model_dump_json().encode())


def verdict_store(output: str, roles: Mapping[str, Role], kinds: Sequence[str], with_stored: bool) -> VerdictStore:
    files = storage.list_files(f"{output}/{VERDICTS}") if with_stored else []
    models = fingerprint(identity(roles["reader"])), fingerprint(identities(roles))
    names = frozenset(file.path.rpartition("/")[2] for file in files)
    return VerdictStore(output, *models, kinds, names)
