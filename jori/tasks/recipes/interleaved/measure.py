"""Everything that the recipe measures on a document's text. No threshold comes in here."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.interleaved import ColumnSettings, InterleavedSettings
from jori.schemas.tables import LAST_IN_ANY_TIE, MASKED, PARSED, extended
from jori.tasks.data.documents import BETWEEN_BLOCKS, canonical, joined, read_document, read_id
from jori.tasks.data.fields import check_mapping
from jori.tasks.data.pii.record import DEFAULT_TOKENS, mask_record
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.readers.formats import MARKUP_KINDS, format_of
from jori.tasks.data.readers.records import BadRow, Record, Unparsed
from jori.tasks.data.text.prose import prose_of
from jori.tasks.engine.earlier import EarlierFile, sign_texts, signature_column, with_tokens
from jori.tasks.engine.images import IMAGE_SOURCE, image_source
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.privacy import masked_id, masked_text
from jori.tasks.engine.shards import Reader
from jori.tasks.recipes.interleaved.blocklists import Blocklists

_BATCH_CHARS = 200_000  # a batch's arrays stay in the processor's cache
_TOO_MANY_BAD_ROWS = 5
_OWN_FAULTS = ("too_large", "no_text", "http_error", "damaged_record")  # these say nothing against a row's file


class Measuring(NamedTuple):
    """The settings that a signal depends on."""

    columns: ColumnSettings
    language: str
    stop_words: tuple[str, ...]
    short_line_chars: int


class _Row(NamedTuple):
    id: str | None
    source_file: str
    source_row: int
    problem: str | None = None
    detail: str | None = None
    content_hash: int = LAST_IN_ANY_TIE
    images: Sequence[dict[str, Any]] = ()
    text: str = ""
    signed: str | None = None  # the whole text, perhaps masked; only where that differs from the prose
    url: str | None = None
    unparsed: bool = False
    prose: str = ""  # what the rules judge


_DESCRIBED = extended(PARSED, images=pa.list_(IMAGE_SOURCE))  # a _Row, less its texts


def measuring(settings: InterleavedSettings) -> Measuring:
    return Measuring(
        settings.columns, settings.language.code, settings.quality.stop_words, settings.lines.short_line_chars
    )


def reader(settings: InterleavedSettings, lists: Blocklists | None = None) -> Reader:
    """Earlier OUTPUTs have only masked text, so with `dedup.against` a signature is that of the masked text."""
    how, signs_masked = measuring(settings), bool(settings.dedup.against)
    measure = partial(measure_records, how, signs_masked=signs_masked, lists=lists)
    depends_on = (how, "masked") if signs_masked else how
    entries = lists.entries if lists else []
    return Reader(
        measure, partial(_check_opening, how.columns), (depends_on, *entries) if entries else depends_on, rereads=True
    )


def measure_records(
    how: Measuring, records: Iterator[Record], signs_masked: bool = False, lists: Blocklists | None = None
) -> pa.Table:
    described: list[tuple] = []
    signals = defaultdict(list)
    # The empty batch gives a shard without rows the same columns as any other.
    parsed = (_row(record, how.columns, signs_masked) for record in records)
    rows = batches(parsed, lambda row: len(row.text) + 50, _BATCH_CHARS)
    for batch in itertools.chain([next(rows, [])], rows):
        described += [row[: len(_DESCRIBED)] for row in batch]
        signals["unparsed"].append(np.array([row.unparsed for row in batch], bool))
        for name, values in measure_texts([row.prose for row in batch], how).items():
            signals[name].append(values)
        if lists and lists.entries:
            for name, values in lists.measure([row.url for row in batch], [row.text for row in batch]).items():
                signals[name].append(values)
        if others := {place: row.signed for place, row in enumerate(batch) if row.signed is not None}:
            signals["signature"][-1][list(others)] = sign_texts(others.values())

    columns = {
        field.name: pa.array([row[place] for row in described], field.type) for place, field in enumerate(_DESCRIBED)
    }
    unread = columns["problem"].is_valid().to_numpy(zero_copy_only=False)
    signatures = np.concatenate(signals.pop("signature"))
    # All that is known of an unparsed page is that it is in another language.
    unparsed = np.concatenate(signals.pop("unparsed"))
    language_scores = np.where(unparsed, 0, np.concatenate(signals.pop("language_score")))
    return pa.table(
        columns
        | {"language_score": pa.array(language_scores, mask=unread)}
        | {name: pa.array(np.concatenate(values), mask=unread | unparsed) for name, values in signals.items()}
        | {
            "signature": signature_column(signatures),
            "signature_hash": pa.array([xxhash.xxh3_128_digest(row) for row in signatures], pa.binary(16)),
        }
    )


def measure_texts(texts: Sequence[str], how: Measuring) -> dict[str, np.ndarray]:
    # Numba takes a while to import, and only workers need it.
    from jori.tasks.data.dedup.minhash import sign
    from jori.tasks.data.text import language, signals, tokens

    packed = tokens.pack(texts)
    scanned = tokens.scan(packed)
    return {
        "language_score": language.score_language(packed, how.language),
        **signals.measure(scanned, np.diff(packed.offsets) - 1, how.stop_words, how.short_line_chars),
        "signature": sign(scanned),
    }


def sign_kept(file: EarlierFile) -> pa.Table:
    """The documents that an earlier run kept."""
    kept = read_columns(file.path, ["id", "texts"])
    texts = (BETWEEN_BLOCKS.join(filter(None, blocks.as_py())) for blocks in kept["texts"])
    # Masked again, since that run may have masked less than this one does.
    masked = (mask_record([with_tokens(text, file.tokens, DEFAULT_TOKENS)], None, DEFAULT_TOKENS) for text in texts)
    signatures = sign_texts(text.decode() for (text,), _ in masked)
    ids = kept["id"].to_pylist()
    if not MASKED.items() <= (kept.schema.metadata or {}).items():
        ids = [mask_reference(id, DEFAULT_TOKENS) for id in ids]
    return pa.table({"id": pa.array(ids, pa.string()), "signature": signature_column(signatures)})


def _row(record: Record, columns: ColumnSettings, signs_masked: bool = False) -> _Row:
    if isinstance(record.fields, BadRow):
        return _unread_row(record.fields.id, record, record.fields)
    id = read_id(record.fields, columns)
    try:
        document = read_document(record.fields, columns)
        text = joined(document.texts)
        content_hash = xxhash.xxh3_64_intdigest(text.encode("utf-16-le"), xxhash.xxh3_64_intdigest(canonical(document)))
    except BadRow as bad:
        return _unread_row(id, record, bad)
    id, content_hash = masked_id(id, record.file, document, text) or (id, content_hash)
    images = [image_source(picture.source, picture.url, private=True) for picture in document.pictures]
    signed = masked_text(document) if signs_masked else text
    prose = judged_text(record.file, text)
    described = id, record.file, record.row, None, None, content_hash, images
    unparsed = isinstance(record.fields, Unparsed)
    return _Row(*described, text, None if signed == prose else signed, document.url, unparsed, prose)


def judged_text(file: str, text: str) -> str:
    return prose_of(text) if _is_markup(file) else text


@lru_cache(16)
def _is_markup(file: str) -> bool:
    return format_of(file) in MARKUP_KINDS


def _unread_row(id: str | None, record: Record, bad: BadRow) -> _Row:
    masked = masked_id(id, record.file, None, "")
    return _Row(masked[0] if masked else id, record.file, record.row, bad.reason, bad.detail)


def _check_opening(columns: ColumnSettings, records: Iterator[Record]) -> None:
    """A file that opens with nothing but bad rows is the wrong file, or needs its columns mapped."""
    opening: list[_Row] = []
    unknown_fields = None
    for record in check_mapping(records, columns):
        opening.append(_row(record, columns))
        if opening[-1].problem is None:
            return
        if opening[-1].problem == "unknown_layout" and isinstance(record.fields, dict):
            unknown_fields = unknown_fields or list(record.fields)[:30]
    if unknown_fields:
        raise UserError(
            f"{opening[0].source_file} is in no layout that jori knows. Its fields are: {', '.join(unknown_fields)}. "
            "Name the one that holds the text with --set columns.text=FIELD, or parallel lists with columns.texts "
            "and columns.images."
        )
    bad = [row for row in opening if row.problem not in _OWN_FAULTS]
    if len(bad) >= _TOO_MANY_BAD_ROWS and len({row.source_file for row in opening}) == 1:
        raise UserError(
            f"{bad[0].source_file} has no readable row among its first {len(opening)}. "
            f"Row {bad[0].source_row}: {bad[0].detail}"
        )
