"""Lists the documents, and where each one's file is: in the source, in a WARC or on the web."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel

from jori.infra import cache
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.schemas.pdf import DownloadSettings
from jori.tasks.data.pdf.url_lists import Listed, read_list
from jori.tasks.data.pii.record import DEFAULT_TOKENS
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.readers.formats import WARC_KINDS
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.records import PAGES_STEP
from jori.tasks.recipes.pdf.sources import URL_LIST, unique_names

ARCHIVES_STEP = "archives"
_MAX_ID_CHARS = 500
_LOGIN = re.compile(r"(?<=//)[^/?#]*@")
_SECRET = re.compile(
    r"([?&;][\w.-]{0,40}(?:signature|sig|token|credential|password|secret|sessionid|key)=)[^&;]+", re.I
)


class Original(NamedTuple):
    name: str  # the document's id
    part: Part  # its own files, or the list or the WARC that has it
    listed: Listed | None = None
    place: tuple[int, int] | None = None  # in the WARC
    is_truncated: bool = False
    verdict: Verdict | None = None  # if it is known to be unreadable

    @property
    def is_in_source(self) -> bool:
        return self.part.kind not in (URL_LIST, *WARC_KINDS)

    def may_be_downloaded(self, settings: DownloadSettings) -> bool:
        return bool(self.listed) or (self.is_truncated and settings.truncated)

    def key(self, step_key: str, settings: DownloadSettings) -> str:
        """An address stands for its file, so a list may change around it."""
        if self.part.kind == URL_LIST:
            return fingerprint(step_key, self.name, self.part.names, self.listed and self.listed.url, str(self.verdict))
        stamps = [(file.path, file.stamp) for file in self.part.files]
        within = [] if self.is_in_source else [self.place, self.may_be_downloaded(settings)]
        return fingerprint(step_key, self.name, self.part.names, stamps, *within)


def list_originals(run: Run) -> tuple[list[Original], list[str]]:
    """Sorted by name. Also returns the cache entries that say where the PDFs in WARCs are."""
    originals = [Original(part.name, part) for part in run.source.parts]
    containers = [original.part for original in originals if not original.is_in_source]
    if not containers:
        return originals, []
    known = cache.finished(run.output, ARCHIVES_STEP)
    keys = [
        fingerprint(run.recipe.revisions[PAGES_STEP], part.files[0].path, part.files[0].stamp) for part in containers
    ]
    found = run.runner.map("list", partial(_list, run.output), containers, keys, [known.get(key) for key in keys])
    originals = [original for original in originals if original.is_in_source]
    originals += [original for listed, _ in found for original in listed]
    if not originals:
        raise UserError(f"The source {run.source.given} holds no PDF, and lists none.")
    names = unique_names([original.name for original in originals])
    named = (original._replace(name=name) for original, name in zip(originals, names, strict=True))
    return sorted(named, key=lambda original: original.name), [entry for _, entry in found if entry]


def _id_of(url: str) -> str:
    """Ids are in every table and export, so they hold no personal data and no key."""
    plain = _SECRET.sub(r"\1[SECRET]", _LOGIN.sub("", url.partition("#")[0], count=1))
    return mask_reference(plain, DEFAULT_TOKENS)[:_MAX_ID_CHARS]


def unreadable(reason: str, detail: str) -> Verdict:
    return Verdict(stage="read", reason=reason, detail=detail)


class _Archived(BaseModel):
    id: str | None = None
    place: tuple[int, int]
    is_truncated: bool = False
    verdict: Verdict | None = None


class _Archive(BaseModel):
    pdfs: list[_Archived]


def _list(output: str, part: Part, key: str, entry: cache.Entry | None) -> tuple[list[Original], str | None]:
    if part.kind == URL_LIST:
        return [
            Original(_id_of(row.url), part, row)
            if isinstance(row, Listed)
            else Original(f"{part.name}:{number}", part, verdict=unreadable(row.reason, row.detail))
            for number, row in read_list(part.files[0])
        ], None
    entry = entry or cache.put_record(output, ARCHIVES_STEP, key, "0", _Archive(pdfs=list(_search(part))))
    return [
        Original(pdf.id or f"{part.name}:{pdf.place[0]}", part, None, pdf.place, pdf.is_truncated, pdf.verdict)
        for pdf in cache.get_record(output, entry.name, _Archive).pdfs
    ], entry.name


def _search(part: Part) -> Iterator[_Archived]:
    from jori.tasks.data.readers import warc, warc_framing

    with warc.opened(part.files[0], part.kind) as frames:
        for raw in frames.records(0, float("inf")):
            if isinstance(raw, warc_framing.Damage):
                verdict = unreadable("damaged_record", "The bytes from here to the next record are damaged or missing.")
                yield _Archived(place=(raw.offset, 0), verdict=verdict)
                continue
            found = _Archived(place=(raw.offset, raw.inner_offset))
            try:
                if not (pdf := warc.archived_pdf(raw.content)):
                    continue
                found.id, found.is_truncated = _id_of(pdf.url), pdf.is_truncated
                if not raw.is_whole:
                    limit = warc_framing.MAX_RECORD_BYTES >> 20
                    found.verdict = unreadable("too_large", f"The record is over the limit of {limit} MiB.")
            except BadRow as bad:
                found.verdict = unreadable(bad.reason, bad.detail)
            yield found
