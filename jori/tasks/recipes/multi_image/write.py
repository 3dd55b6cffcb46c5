"""Writes a group's rows into a version's tables, each twin after its original."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.ledger import Reasons
from jori.tasks.engine.pieces import Piece, Place, write_files
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.recipes.multi_image.drafts import Twin, draft_twin
from jori.tasks.recipes.multi_image.originals import is_answerable, original_exchanges
from jori.tasks.recipes.multi_image.reading import TWIN_SUFFIX
from jori.tasks.recipes.multi_image.replacements import Pool
from jori.tasks.recipes.multi_image.rows import Row, load_table, rows_of
from jori.tasks.recipes.multi_image.setup import Setup
from jori.tasks.recipes.multi_image.tables import TABLES
from jori.tasks.recipes.multi_image.twins import Exchange

Columns = dict[str, Any]
_IMAGE_REASONS = {"missing": "missing_image", "broken": "broken_image", "not_an_image": "broken_image"}


def write_group(
    setup: Setup, pool: Pool, group: RowGroup, place: Place, verified: Mapping[str, Twin] | None = None
) -> Piece:
    """Without `verified` twins, it makes them itself."""
    rows: dict[str, list[Columns]] = {name: [] for name in TABLES}
    reasons: dict[str, Reasons] = defaultdict(Counter)
    for row in rows_of(load_table(place.output, group)):
        twin = None
        if row.luck < setup.settings.share and row.may_get_twin:
            twin = draft_twin(setup, pool, row) if verified is None else verified[row.id]
        for columns in _usable(setup, row, twin) if row.is_usable else [_unusable(row)]:
            reasons["twins" if columns["twin"] else "rows"][columns.get("stage"), columns.get("reason")] += 1
            rows["signals"].append(columns)
            if columns.get("stage"):
                rows["rejected"].append(columns)
            else:
                rows["kept"].append(columns | {"images": [image["location"] for image in columns["images"]]})
    tables = {name: pa.Table.from_pylist(rows[name], schema) for name, schema in TABLES.items()}
    return Piece(*write_files(place, tables), reasons, Counter(), [])


def _origin(row: Row) -> Columns:
    return {"id": row.id, "source_file": row.source_file, "source_row": row.source_row, "twin": False}


def _unusable(row: Row) -> Columns:
    if row.problem:
        return _origin(row) | {"stage": "read", "reason": row.problem, "detail": row.detail}
    number, image = next((number, image) for number, image in enumerate(row.images, 1) if image["problem"])
    return _origin(row) | {
        "stage": "images",
        "reason": _IMAGE_REASONS.get(image["problem"], image["problem"]),
        "detail": f"Image {number} ({(image['reference'] or 'embedded')[:200]}): {image['problem']}.",
        "images": row.images,
        "excerpt": default_excerpt([row.sample.turns[0].question]),
    }


def _usable(setup: Setup, row: Row, twin: Twin | None) -> Iterator[Columns]:
    sample = row.sample
    if sample.unchanged:
        conversation, order = sample.unchanged, list(range(len(row.images)))
    else:
        exchanges = original_exchanges(setup, row)
        conversation = _conversation(sample.system, exchanges)
        order = [number for exchange in exchanges for number in exchange.images]
    yield (
        _origin(row)
        | conversation
        | {
            "images": [row.images[number] for number in order],
            "answerable": is_answerable(sample),
            "counterpart": row.id + TWIN_SUFFIX if twin and not twin.stage else sample.counterpart,
            "method": sample.method,
            "language": row.language,
            "luck": row.luck if row.may_get_twin else None,
        }
    )
    if twin:
        question = twin.exchange.question if twin.exchange else sample.turns[0].question
        yield (
            _origin(row)
            | twin._asdict()
            | _conversation(sample.system, [twin.exchange] if twin.exchange else [])
            | {
                "id": row.id + TWIN_SUFFIX,
                "twin": True,
                "answerable": False,
                "counterpart": row.id,
                "changed_image": None if twin.changed is None else order.index(twin.changed) + 1,
                "luck": row.luck,
                "verifier": setup.roles["verifier"].name if setup.roles else None,
                "excerpt": twin.stage and default_excerpt([question]),
            }
        )


def _conversation(system: str | None, exchanges: Sequence[Exchange]) -> Columns:
    messages = [{"role": "system", "content": system}] if system else []
    for exchange in exchanges:
        messages += [{"role": "user", "content": exchange.question}, {"role": "assistant", "content": exchange.answer}]
    shape = next((exchange.shape._asdict() for exchange in exchanges if exchange.shape), {})
    return {"messages": messages} | shape
