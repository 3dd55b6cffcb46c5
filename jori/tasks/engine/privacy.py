"""Masks what names a record or its files: ids, source files, image references, and the messages that quote them."""

import functools
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra.hashing import fingerprint
from jori.tasks.data.documents import BETWEEN_BLOCKS, Document, Picture, joined, normalised
from jori.tasks.data.pii.mask import Tokens, digit_runs
from jori.tasks.data.pii.record import DEFAULT_TOKENS, mask_record
from jori.tasks.data.pii.references import SUSPECT, Reference, holds_personal_data, mask_reference
from jori.tasks.data.pii.rule import digits_of
from jori.tasks.engine.shards import with_columns

# Nine digits or more, or a passport's letter and eight. A date has only eight.
_LONG_NUMBER = re.compile(r"\d(?:[-._ ]?\d){8,}|(?<=[A-Z])\d{8}")
_HASH = re.compile(r"(?=[-\d]{0,24}[a-f])[\da-f][-\da-f]{15,}")
_FULL_WIDTH_DIGITS = str.maketrans("０１２３４５６７８９", "0123456789")
_LAST_DIGITS = 7  # which every spelling of a personal number has in common


def blocks_and_fields(document: Document) -> tuple[list[str | Picture], list]:
    """The blocks with adjacent texts joined, and all that is carried beside them: metadata, images' fields and url."""
    blocks: list[str | Picture] = []
    about: list[list] = []
    texts: list[str] = []
    for block in document.blocks:
        if isinstance(block, str):
            texts.append(block)
        else:
            blocks += [joined(texts), block] if texts else [block]
            about.append([block.alt and normalised(block.alt), block.metadata])
            texts = []
    if texts:
        blocks.append(joined(texts))
    return blocks, [document.metadata, about, document.url and Reference(document.url)]


def masked_text(document: Document) -> str:
    """With the default tokens."""
    blocks, fields = blocks_and_fields(document)
    texts, _ = mask_record([block for block in blocks if isinstance(block, str)], fields, DEFAULT_TOKENS)
    return BETWEEN_BLOCKS.join(text.decode() for text in texts)


def masked_id(id: str | None, source_file: str, document: Document | None, text: str) -> tuple[str, int] | None:
    """For a record whose id holds personal data: its new id, and the content hash that goes with it.

    Both come from the masked record alone, so guessing the value cannot confirm it. They use the default tokens, so
    that an id does not change with a setting. A record without an id is named after its file.
    """
    name = source_file if id is None else id
    is_personal = _is_personal_file(name) if id is None else holds_personal_data(name)
    if not (is_personal or (id and document and _LONG_NUMBER.search(id) and _may_repeat_a_value(id, document, text))):
        return None
    blocks, fields = blocks_and_fields(document or Document([], None, {}))
    sources = [block.source for block in blocks if isinstance(block, Picture)]
    fields.append(
        [Reference(source) if isinstance(source, str) else xxhash.xxh3_64_hexdigest(source) for source in sources]
    )
    texts = [block for block in blocks if isinstance(block, str)]
    masked_texts, (masked, *masked_fields) = mask_record(texts, [Reference(name), *fields], DEFAULT_TOKENS)
    if masked == name:
        return None
    digest = fingerprint(masked, [text.decode() for text in masked_texts], ascii(masked_fields))
    return f"{masked}~{digest[:16]}", int(digest[16:], 16)


def _may_repeat_a_value(id: str, document: Document, text: str) -> bool:
    """A number in an id is taken for a post's, unless the record has it too. This spares most records a masking."""
    numbers = _LONG_NUMBER.findall(_HASH.sub("", id))
    endings = {
        digits[-_LAST_DIGITS:]
        for number in numbers
        for _, _, digits in digit_runs(number.encode(), 0)
        if len(digits) > _LAST_DIGITS
    }

    def occurs_in(written: str) -> bool:
        encoded = written.encode(errors="replace")
        if b"\xef\xbc" in encoded:  # how full-width characters begin
            encoded = written.translate(_FULL_WIDTH_DIGITS).encode(errors="replace")
        return any(map(digits_of(encoded).__contains__, endings))

    if not endings or occurs_in(text):
        return bool(endings)
    fields = [document.metadata, [[picture.alt, picture.metadata] for picture in document.pictures]]
    return occurs_in(str(fields)) and mask_record([], [Reference(id), fields], DEFAULT_TOKENS)[1][0] != id


_is_personal_file = functools.lru_cache(16)(holds_personal_data)


def with_masked_references(signals: pa.Table, tokens: Tokens) -> pa.Table:
    mask = functools.partial(mask_reference, tokens=tokens)
    lists = signals["images"].combine_chunks()
    references = lists.values.field("reference")
    if (masked := _masked_strings(references, mask)) is not references:
        columns = {field.name: lists.values.field(field.name) for field in lists.type.value_type} | {
            "reference": masked
        }
        images = pa.StructArray.from_arrays(list(columns.values()), fields=list(lists.type.value_type))
        lists = pa.ListArray.from_arrays(lists.offsets, images, mask=lists.is_null())
    others = {name: _masked_strings(signals[name].combine_chunks(), mask) for name in ("source_file", "detail")}
    return with_columns(signals, images=lists, **others)


def _masked_strings(strings: pa.Array, mask: Callable[[str], str]) -> pa.Array:
    """Python sees each suspect value once. Without any, the array itself is returned."""
    distinct = pc.unique(strings)
    suspects = distinct.filter(pc.match_substring_regex(distinct, SUSPECT))
    if not len(suspects):
        return strings
    masked = pa.array(list(map(mask, suspects.to_pylist())), pa.string())
    return pc.coalesce(masked.take(pc.index_in(strings, suspects)), strings)
