"""The rows of an earlier OUTPUT, described as this run's are, for `dedup.against`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from jori.infra import storage
from jori.infra.exchange import Inbox, stash
from jori.tasks.data.image_hashes import content_hash, recorded_hash
from jori.tasks.data.images.near_copies import fingerprint_image
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import DEFAULT_TOKENS
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.engine.earlier import EarlierFile, Signed, sign_texts, signature_column, with_tokens
from jori.tasks.engine.lookup import read_row_range, row_count
from jori.tasks.engine.near_copies import IMAGES
from jori.tasks.engine.shards import with_columns
from jori.tasks.recipes.clean.measure import compared_parts
from jori.tasks.recipes.clean.rows import masked

_ROWS = pa.schema({"id": pa.string(), "exact_hash": pa.uint64(), "images": pa.list_(pa.struct(list(IMAGES)))})


def sign_kept(tokens: Tokens, file: EarlierFile) -> pa.Table:
    """An image that has gone or changed gets no fingerprint, and so matches only by the hash that was recorded."""
    rows: list[dict[str, Any]] = []
    texts = []
    for row in read_row_range(file.path, 0, row_count(file.path)):
        text, exact_hash = compared_parts(_masked_alike(row, file, tokens), file.settings.get("caption_prompt"))
        locations = list(filter(None, row["images"] or ()))
        rows.append({"id": mask_reference(row["id"], DEFAULT_TOKENS), "exact_hash": exact_hash, "images": locations})
        texts.append(text)
    distinct = list(dict.fromkeys(location for row in rows for location in row["images"]))
    images = dict(zip(distinct, storage.overlapped(file.output, partial(_image, file), distinct), strict=True))
    table = pa.Table.from_pylist([row | {"images": [images[name] for name in row["images"]]} for row in rows], _ROWS)
    return with_columns(table, signature=signature_column(sign_texts(texts)))


def _masked_alike(row: Mapping[str, Any], file: EarlierFile, tokens: Tokens) -> dict[str, Any]:
    """What is compared of a row, as it was before any rewrite, and masked as this run masks."""
    renamed = partial(with_tokens, before=file.tokens, after=tokens)
    if "texts" in row:
        return masked({"texts": [text and renamed(text) for text in row["texts"]]}, tokens)
    row = {**row, "messages": row.get("original_messages") or row["messages"]}
    turns = {
        name: [turn | {"content": renamed(turn["content"])} for turn in row[name]]
        for name in ("messages", "chosen", "rejected")
        if name in row
    }
    return masked(turns | {name: row.get(name) for name in ("tools", "objects")}, tokens)


def _image(file: EarlierFile, location: str) -> dict[str, Any]:
    path, recorded = storage.resolve(file.output, location), recorded_hash(file.path, location)
    try:
        content = storage.read(path)
    except FileNotFoundError:
        return {"hash": recorded or path}
    if recorded not in (None, hash := content_hash(content)):
        return {"hash": recorded}
    found = fingerprint_image(content)
    return {"hash": hash, "path": path, "fingerprint": found and found.data}


def stash_images(scratch: str, file: Signed) -> Inbox:
    """As `find_near_copies` takes them. Some may have gone since they were fingerprinted."""
    images = pa.Table.from_struct_array(file.load()["images"].combine_chunks().flatten())
    paths = images["path"].unique().drop_null().to_pylist()
    present = {
        path for path, found in zip(paths, storage.overlapped(file.output, storage.stat, paths), strict=True) if found
    }
    still_there = pa.array([path if path in present else None for path in images["path"].to_pylist()], pa.string())
    return stash(scratch, with_columns(images, path=still_there))
